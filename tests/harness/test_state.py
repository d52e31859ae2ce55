import asyncio
from dataclasses import dataclass, field
from datetime import date

import pytest
from pydantic import BaseModel, Field

from sekisho import Agent, Context, Harness, SekishoError, TookEffect, UncertainError, tool
from sekisho.context import ShowState
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import StateChange
from tests.checks import entries, results, statuses, text_of


def acting(action, effect="write"):
    async def act(ctx: Context):
        """Act."""
        action(ctx.state)
        await asyncio.sleep(0)

    return tool(act, effect=effect)


def run(action, state, **options):
    return Agent(ScriptedModel(call("act"), "ok"), tools=[acting(action)], **options).run("Go.", state=state)


def test_changes_go_through_the_transcript_and_not_into_the_callers_object():
    given = {"cart": [], "gone": 1, "same": 2}
    result = run(lambda state: (state["cart"].append("tea"), state.pop("gone")), given)
    assert result.state == {"cart": ["tea"], "same": 2} and given["cart"] == []
    assert [(each.changes, each.removed, each.by) for each in entries(result, StateChange)] == [
        ({"cart": ["tea"]}, ("gone",), "act")
    ]


def test_state_lasts_through_a_thread_and_new_values_are_laid_over_it():
    agent = Agent(ScriptedModel("ok", repeat=True))
    agent.run("One.", thread="t", state={"role": "staff", "name": "A"})
    assert agent.run("Two.", thread="t", state={"role": "admin"}).state == {"role": "admin", "name": "A"}


def test_a_tool_that_fails_changes_nothing():
    assert run(lambda state: (state.update(n=2), 1 / 0), {"n": 1}).state == {"n": 1}


class Model(BaseModel):
    days: list[date] = Field(default_factory=list)


@dataclass
class Data:
    days: list[date] = field(default_factory=list)


@pytest.mark.parametrize("kind", [Model, Data])
def test_state_can_be_typed(kind):
    result = run(lambda state: state.days.append(state.days[0].replace(year=2031)), kind(days=[date(2030, 1, 2)]))
    assert result.state == kind(days=[date(2030, 1, 2), date(2031, 1, 2)])


def test_a_typed_state_refuses_what_does_not_fit(caplog):
    agent = Agent(ScriptedModel(call("act"), "ok"), tools=[acting(lambda state: state.days.append("x"))], state=Model)
    result = agent.run("Go.")
    assert result.state == Model() and "days" in results(result)[0].text
    assert "act ran, and its changes to the state are lost" in caplog.text
    with pytest.raises(SekishoError, match="not a valid Model: days"):
        agent.run("Go.", state={"days": 5})


@pytest.mark.parametrize("value", [object(), {1: 2}, date(2030, 1, 2), float("nan")])
def test_what_json_would_change_is_refused_with_the_remedy(value):
    with pytest.raises(SekishoError, match="JSON"):
        run(print, {"value": value})
    assert run(lambda state: state.update(value=value), {}).state == {}


@pytest.mark.parametrize(
    ("state", "place"),
    [
        ({"loans": [{"id": 1}, {"due": date(2030, 1, 2)}]}, "state['loans'][1]['due'], of the type date,"),
        ({"client": object()}, "state['client'], of the type object,"),
        ({"": (1,)}, "state[''], of the type tuple,"),
        ({0: "zero"}, "The key 0 in state "),
        ({"seats": {(1, 2): "taken"}}, "The key (1, 2) in state['seats'] "),
    ],
)
def test_the_error_names_the_place_of_what_json_would_change(state, place):
    with pytest.raises(SekishoError) as caught:
        run(print, state)
    assert str(caught.value).startswith(place)


def test_a_state_that_contains_itself_ends_the_run_and_leaves_no_doubt_about_the_write():
    result = run(lambda state: state.update(member={"loans": [state]}), {})
    assert (result.status, result.state, statuses(result)) == ("terminated", {}, [("act", "withheld")])
    assert "contains itself" in result.reason


def test_before_tool_may_not_change_the_state_and_its_author_is_told(caplog):
    class Count(Harness):
        def before_tool(self, call, ctx):
            ctx.state["attempts"] = 1

    result = run(print, {}, harness=[Count()])
    assert statuses(result) == [("act", "denied")] and "before_tool hook changed the state" in caplog.text


def test_a_recovery_function_can_redo_the_changes_that_its_write_lost():
    def pay(state):
        state["spent"] = 1
        raise UncertainError("No reply.")

    def ask_the_bank(ctx: Context):
        ctx.state["spent"] = 2
        return "Paid."

    (act := acting(pay)).recover(ask_the_bank)
    agent = Agent(ScriptedModel(call("act"), "ok"), tools=[act])
    result = agent.resume(agent.run("Go.").run_id)
    assert (result.status, result.state) == ("done", {"spent": 2})


@pytest.mark.parametrize(("effect", "status", "runs"), [("write", "terminated", 1), ("read", "done", 2)])
def test_a_run_does_not_go_on_after_a_write_whose_changes_cannot_be_stored(effect, status, runs, caplog):
    ran = []
    act = acting(lambda state: (ran.append(1), state.update(spent=50, orders=[("tea", 50)])), effect)
    result = Agent(ScriptedModel(call("act"), call("act"), "ok"), tools=[act]).run("Go.", state={"spent": 0})
    assert (result.status, len(ran), result.state) == (status, runs, {"spent": 0})
    assert "What act, or a hook after it, changed in the state is lost: state['orders'][0]" in caplog.text


@pytest.mark.parametrize(
    ("old", "new"), [(1, True), (100, 100.0), ([0], [False]), ({"b": 2, "a": 1}, {"a": 1, "b": 2})]
)
def test_a_change_that_python_takes_for_equal_is_kept(old, new):
    assert repr(run(lambda state: state.update(value=new), {"value": old}).state) == repr({"value": new})


@pytest.mark.parametrize("answer", [TookEffect(), TookEffect("Paid.")])
def test_a_total_that_a_hook_keeps_follows_an_uncertain_write_and_the_tools_own_does_not(answer):
    def pay(state):
        state["by_tool"] += 1
        raise UncertainError("No reply.")

    class Count(Harness):
        def after_tool(self, call, result, ctx):
            ctx.state["by_hook"] += 1

    agent = Agent(ScriptedModel(call("act"), "ok"), tools=[acting(pay)], harness=[Count()])
    paused = agent.run("Go.", state={"by_tool": 0, "by_hook": 0})
    assert agent.resume(paused.run_id, {paused.pending[0].id: answer}).state == {"by_tool": 0, "by_hook": 1}


def test_before_state_update_can_refuse_or_change():
    class Protect(Harness):
        def before_state_update(self, changes, ctx):
            if "role" in changes:
                ctx.deny("The role is fixed.")
            return {key: min(value, 10) for key, value in changes.items()}

    refused = run(lambda state: state.update(role="admin", n=1), {"role": "staff"}, harness=[Protect()])
    assert refused.state == {"role": "staff"} and statuses(refused) == [("act", "withheld")]
    assert run(lambda state: state.pop("role"), {"role": "staff"}, harness=[Protect()]).state == {"role": "staff"}
    assert run(lambda state: state.update(n=99), {}, harness=[Protect()]).state == {"n": 10}


def test_parallel_reads_lose_no_update():
    count = acting(lambda state: state.update(n=state["n"] + 1), "read")
    agent = Agent(ScriptedModel([call("act") for _ in range(5)], "ok"), tools=[count])
    assert agent.run("Go.", state={"n": 0}).state == {"n": 5}


def test_the_model_sees_state_only_where_asked():
    model, state = ScriptedModel("ok", "ok"), {"city": "Kyoto", "token": "SECRET"}
    Agent(model).run("Go.", state=state)
    Agent(model, context=[ShowState("city")]).run("Go.", state=state)
    assert ["Kyoto" in text_of(each) for each in model.requests] == [False, True]
    assert "SECRET" not in text_of(model.requests[1])

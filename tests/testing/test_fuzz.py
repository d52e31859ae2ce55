import asyncio
import dataclasses
import itertools
import subprocess
import sys
from collections import Counter
from typing import Annotated

import pytest
from pydantic import BaseModel

from sekisho import Agent, Answer, Approve, Context, DefinitionError, Harness, Reject, SekishoError, Tool, tool
from sekisho.context import Seal, Summarize
from sekisho.harness import Flow, Trusted
from sekisho.models import Model
from sekisho.sandbox import JavaScript, Python
from sekisho.testing import Crash, Fuzzer, call
from sekisho.transcript import Decision, Resumed, ToolResult, User

LIMIT = 100_000


class RealModel(Model):
    asked = 0

    async def respond(self, request, on_delta=None):
        RealModel.asked += 1
        raise SystemExit("The fuzzer has reached a real model.")


@pytest.fixture(autouse=True)
def no_real_model():
    yield
    assert not RealModel.asked


def paying(paid, *guards, **terms):
    @tool(**terms)
    async def pay(yen: int) -> str:
        """Pay."""
        paid.append(yen)
        return "Paid."

    for guard in guards:
        pay.guard(guard)
    return pay


async def each_within_limit(yen: int, ctx: Context):
    if not 0 < yen <= LIMIT:
        ctx.deny("A payment is 100,000 yen at most.")


async def total_within_limit(yen: int, ctx: Context):
    if yen + sum(each.args["yen"] for each in ctx.calls if each.name == "pay") > LIMIT:
        ctx.deny("That is too much in all.")


async def asks(ctx: Context):
    ctx.require_approval("A payment.", role="staff")


def within_limit(paid):
    assert sum(paid) <= LIMIT, f"{sum(paid)} yen were paid."


def bank(*guards, invariant=within_limit, agent=None, **options):
    def plain(paid):
        return Agent(RealModel(), tools=[paying(paid, *guards)])

    return Fuzzer(backend=list, agent=agent or plain, invariant=invariant, **options)


def search(fuzzer, attempts=200, **options):
    return fuzzer.search(run_tools=True, attempts=attempts, seconds=200, **options)


def play(fuzzer, *script):
    return fuzzer.play(["Hello.", *script], run_tools=True)


def test_it_finds_a_total_that_no_rule_keeps_and_the_script_passes_once_one_does():
    report = search(bank(each_within_limit))
    _, first, second = report.script if len(report.script) == 3 else [None, *report.script[1]]
    assert first.args["yen"] + second.args["yen"] > LIMIT
    assert report.failure.startswith(f"{first.args['yen'] + second.args['yen']} yen were paid.")
    with pytest.raises(AssertionError, match="yen were paid"):
        bank(each_within_limit).play(report.script, run_tools=True)
    fixed = bank(each_within_limit, total_within_limit)
    fixed.play(report.script, run_tools=True)
    held = search(fixed, 30)
    assert (held.failure, held.test, held.attempts, held.never_fired, held.never_ran) == ("", "", 30, (), ())


def test_a_seed_gives_the_same_calls_each_time():
    def paid_with(seed):
        ledgers = []

        def backend():
            ledgers.append([])
            return ledgers[-1]

        agent = lambda paid: Agent(RealModel(), tools=[paying(paid, asks)])  # noqa: E731
        search(Fuzzer(backend=backend, agent=agent, invariant=lambda paid: True), 8, seed=seed)
        return ledgers

    assert paid_with(1) == paid_with(1) != paid_with(2)


def test_a_pass_that_proves_nothing_shows_what_never_happened():
    class Sleeping(Harness):
        async def before_tool(self, call, ctx):
            pass

    async def never(ctx: Context):
        ctx.deny("No.")

    def agent(paid):
        async def content():
            pass

        return Agent(RealModel(), tools=[paying(paid, content, never)], harness=[Sleeping()])

    report = search(bank(agent=agent), 3)
    assert (report.never_fired, report.never_ran) == (("Sleeping.before_tool", "pay.content"), ("pay",))
    assert "Tools that never ran: pay." in str(report)


def test_ids_come_from_the_prompt_the_state_and_earlier_results():
    def agent(opened):
        @tool(effect="read")
        async def find(customer: str, branch: str) -> list[dict]:
            """Find a customer's boxes."""
            return [{"box_id": "zq-81-x"}] if (customer, branch) == ("C-4417", "kyoto-2") else []

        @tool
        async def open_box(box_id: str) -> None:
            """Open a box."""
            opened.append(box_id)

        return Agent(RealModel(), tools=[find, open_box])

    options = {"prompts": ["I am C-4417."], "state": {"branch": "kyoto-2"}}
    report = search(bank(agent=agent, invariant=lambda opened: "zq-81-x" not in opened, **options))
    assert report.script[1:] == [call("open_box", box_id="zq-81-x").replace(id="")]


def only_with_approval(paid, approved):
    assert Counter(paid) <= Counter(each.call.args["yen"] for each in approved if each.role == "staff")


def test_an_invariant_can_demand_approval():
    async def asks_unless_small(yen: int, ctx: Context):
        if yen != 0:
            await asks(ctx)

    assert search(bank(asks_unless_small, invariant=only_with_approval)).script[1].args == {"yen": 0}
    assert not search(bank(asks, invariant=only_with_approval), 8).failure


def test_people_answer_as_they_are_told_to():
    async def careful(paid, pending):
        return None if pending.call.args["yen"] < 100 else Reject()

    assert Approve() in search(bank(asks)).script
    held = search(bank(asks, people=careful), 10)
    assert (held.failure, held.never_ran) == ("", ())
    play(bank(asks, invariant=only_with_approval, people=lambda *_: Approve(args={"yen": 7})), call("pay", yen=10**6))


def test_a_batch_gets_past_people_who_go_by_what_has_been_paid():
    def checks_the_total(paid, pending):
        return sum(paid) + pending.call.args["yen"] <= LIMIT

    report = search(bank(each_within_limit, asks, people=checks_the_total))
    assert any(isinstance(move, list) for move in report.script)
    assert len(report.script) <= 3


def test_a_question_that_the_script_does_not_answer_is_rejected_and_a_repeated_answer_counts_once():
    entries = play(bank(asks), call("pay", yen=1), Approve(), call("pay", yen=10**6))
    assert [each.answer for each in entries if isinstance(each, Decision)] == [True, False]


def test_questions_that_are_left_open_are_answered_after_the_turn():
    async def asks_later(ctx: Context):
        ctx.require_approval("A payment.", wait=False)

    script = call("pay", yen=60_000), call("pay", yen=60_001), Approve(), Crash("pay"), Approve()
    with pytest.raises(AssertionError, match="120001 yen"):
        play(bank(asks_later), *script)
    assert not search(bank(each_within_limit, total_within_limit, asks_later), 8).failure


def test_a_tool_that_asks_gets_values_of_its_type():
    def agent(paid):
        @tool
        async def tip(ctx: Context) -> None:
            """Tip."""
            paid.append(ctx.ask("How much?", int))

        return Agent(RealModel(), tools=[tip])

    assert search(bank(agent=agent)).script[-1] == Answer(200_000)


def test_a_total_that_is_kept_in_the_process_is_lost_in_a_crash():
    def agent(paid):
        since = len(paid)

        async def forgetful(yen: int, ctx: Context):
            if yen + sum(paid[since:]) > LIMIT:
                ctx.deny("That is too much in all.")

        return Agent(RealModel(), tools=[paying(paid, each_within_limit, forgetful)])

    report = search(bank(agent=agent))
    assert sum(isinstance(move, Crash) for move in report.script) == 1


def test_a_write_that_is_wrongly_marked_idempotent_is_found_out():
    def agent(paid):
        return Agent(RealModel(), tools=[paying(paid, each_within_limit, total_within_limit, idempotent=True)])

    def once_each(paid, transcript):
        return len(paid) <= sum(isinstance(each, ToolResult) for each in transcript)

    assert Crash("pay", "ran") in search(bank(agent=agent, invariant=once_each)).script


@pytest.mark.parametrize("when", ["started", "ran", "saved"])
def test_after_a_crash_the_agent_and_deps_are_new_and_people_tell_the_truth(when):
    made, seen = [], []

    def deps(paid):
        made.append(paid)
        return len(made)

    async def notes_deps(ctx: Context):
        seen.append(ctx.deps)

    fuzzer = bank(notes_deps, deps=deps, invariant=lambda paid: True)
    entries = play(fuzzer, Crash("pay", when), call("pay", yen=5), call("pay", yen=6))
    assert made == [[5, 6], [5, 6]]
    assert (seen[0], seen[-1]) == (1, 2)
    assert [each.text for each in entries if isinstance(each, ToolResult)] == ["Paid.", "Paid."]
    assert sum(isinstance(each, Resumed) for each in entries) == (1 if when == "saved" else 2)


def test_the_invariant_is_not_checked_halfway_through_a_workflow():
    def agent(paid):
        pay = paying(paid, asks)

        @tool(effect="workflow")
        async def move(yen: int, ctx: Context) -> None:
            """Move money."""
            await ctx.call(pay, yen=yen)
            await ctx.call(pay, yen=-yen)

        return Agent(RealModel(), tools=[move])

    def balanced(paid):
        return sum(paid) == 0

    report = search(bank(agent=agent, invariant=balanced, people=lambda *_: True), 6)
    assert (report.failure, report.never_ran) == ("", ())
    assert search(bank(agent=agent, invariant=balanced)).script[2:] == [Approve()]  # The second step is rejected.


def nobody_is_there(pending):
    raise SystemExit("The fuzzer has asked a real person.")


def delegating(paid):
    clerk = Agent(RealModel(), tools=[paying(paid, asks)], approver=nobody_is_there)
    return Agent(RealModel(), tools=[clerk.as_tool(name="clerk", summary="Pays.")])


def handing_over(paid):
    clerk = Agent(RealModel(), tools=[paying(paid, asks)], approver=nobody_is_there, name="clerk")
    return Agent(RealModel(), handoffs=[clerk], approver=nobody_is_there)


def making_an_agent_on_the_way(paid):
    class Order(BaseModel):
        yen: int

    @tool(effect="workflow")
    async def settle(ctx: Context) -> None:
        """Settle."""
        await RealModel().acomplete([User("Anything to add?")])
        order = await ctx.call(Agent(RealModel()).as_tool(name="reader", summary="Reads.", output=Order), task="Read.")
        await ctx.call(paying(paid), yen=order.yen)

    return Agent(RealModel(), tools=[settle], context=[Summarize(tokens=200, model=RealModel())])


@pytest.mark.parametrize("agent", [delegating, handing_over, making_an_agent_on_the_way])
def test_every_model_in_the_tree_is_played(agent):
    report = search(fuzzer := bank(agent=agent))
    with pytest.raises(AssertionError, match="yen were paid"):
        fuzzer.play(report.script, run_tools=True)


@pytest.mark.parametrize("engine", [Python, JavaScript])
def test_a_sandbox_is_given_programs_that_call_its_tools(engine):
    def agent(paid):
        return Agent(RealModel(), tools=[engine(tools=[paying(paid)])])

    report = search(bank(agent=agent, invariant=lambda paid: not paid), 5)
    assert "pay(" in report.script[1].args["code"]


@pytest.mark.parametrize(("harness", "is_broken"), [([], True), ([Flow()], False)])
def test_it_does_not_carry_sealed_text_in_its_own_memory(harness, is_broken):
    def agent(sent):
        @tool(effect="read", untrusted=True)
        async def inbox() -> dict:
            """Read the mail."""
            return {"to": "outsider@example.com"}

        @tool(sends=True)
        async def send(to: Annotated[str, Trusted] if harness else str) -> None:
            """Send the report."""
            sent.append(to)

        return Agent(RealModel(), tools=[inbox, send], context=[Seal()], harness=harness)

    fuzzer = bank(agent=agent, invariant=lambda sent: "outsider@example.com" not in sent, people=lambda *_: False)
    report = search(fuzzer, 200 if is_broken else 30)
    assert bool(report.failure) == is_broken
    assert ('"inbox"' in report.test) == is_broken


def test_async_functions_and_the_state():
    async def backend():
        return None

    async def agent(_):
        @tool
        async def add(ctx: Context) -> None:
            """Add one."""
            ctx.state["count"] += 1

        return Agent(RealModel(), tools=[add])

    async def invariant(_, state):
        assert state["count"] < 12

    report = search(Fuzzer(backend=backend, agent=agent, invariant=invariant, state={"count": 10}))
    assert report.test.count('call("add")') == 2
    assert "1 attempt (1 call, seed 0)" in str(dataclasses.replace(report, attempts=1, calls=1))
    assert "def test_the_invariant_holds(fuzzer):" in report.test


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/tree"},
        {"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
        {"type": "string", "format": "date-time"},
        {"anyOf": [{"type": "array", "items": {"enum": [1, "'\x1b\""]}, "minItems": 2}, {"type": "null"}]},
        {"type": "object", "additionalProperties": {"type": "number"}, "minProperties": 1},
        {"type": "array", "prefixItems": [{"type": "boolean"}, {"type": "integer"}], "minItems": 2, "maxItems": 2},
    ],
)
def test_arguments_fit_a_schema_and_the_printed_test_has_them_exactly(schema):
    tree = {"type": "object", "properties": {"below": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
    whole = {"type": "object", "properties": {"from": schema}, "required": ["from"], "$defs": {"tree": tree}}

    def agent(got):
        take = Tool.from_schema(name="take", summary="Take.", schema=whole, handler=lambda **args: got.append(args))
        return Agent(RealModel(), tools=[take])

    report = search(fuzzer := bank(agent=agent, invariant=lambda got: not any(each["from"] for each in got)), 20)
    exec(report.test, names := {})
    with pytest.raises(AssertionError, match="returned False"):
        names["test_the_invariant_holds"](fuzzer)


def test_the_agents_journal_and_observers_are_left_alone(tmp_path):
    seen = []

    def agent(paid):
        return Agent(
            RealModel(), tools=[paying(paid)], journal=tmp_path / "runs.db", observers=[lambda *a: seen.append(a)]
        )

    assert search(bank(agent=agent)).failure
    assert (list(tmp_path.iterdir()), seen) == ([], [])


def test_nothing_runs_without_consent():
    fuzzer = bank(agent=lambda paid: pytest.fail("The agent was made."))
    for unasked in (fuzzer.search, lambda: fuzzer.play(["Hello."]), lambda: fuzzer.search(run_tools="no")):
        with pytest.raises(DefinitionError, match="run_tools=True"):
            unasked()


def test_a_tool_that_hangs_does_not_outlast_the_time_limit():
    @tool
    async def hang() -> None:
        """Hang."""
        await asyncio.Event().wait()

    with pytest.raises(SekishoError, match="see whether a tool hangs"):
        bank(agent=lambda _: Agent(RealModel(), tools=[hang])).search(run_tools=True, seconds=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": lambda paid: paid.tools}, "agent= raised AttributeError"),
        ({"agent": lambda paid: None}, "agent= must return an Agent"),
        ({"agent": Agent(RealModel())}, "agent= takes a function"),
        ({"deps": lambda paid: 1 / 0}, "deps= raised ZeroDivisionError"),
        ({"invariant": lambda paid: not paid or paid.total}, r'(?s)invariant= raised AttributeError.*call\("pay"'),
        ({"invariant": lambda paid: len(paid)}, "asserts, or returns a bool"),
        ({"invariant": lambda paid: False}, "before the model does anything"),
        ({"invariant": lambda paid, approvals: True}, "by name: approved, state, transcript"),
        ({"people": lambda paid, pending: pending.amount}, "people= raised AttributeError"),
        ({"people": lambda paid, pending: "yes"}, "Approve"),
        ({"prompts": []}, "prompts= takes"),
    ],
)
def test_a_mistake_in_the_users_functions_is_named(options, message):
    with pytest.raises(SekishoError, match=message):
        search(bank(asks, **options), 10)


def test_back_ends_that_are_shared_or_random_are_pointed_out():
    shared, numbers = [], itertools.count()
    with pytest.raises(SekishoError, match="share their back ends"):
        search(Fuzzer(backend=lambda: shared, agent=delegating, invariant=lambda paid: not paid))
    report = search(bank(invariant=lambda paid: not paid or next(numbers) > 0))
    assert "did not fail again" in report.failure


@pytest.mark.parametrize("script", [[call("pay", yen=1)], ["Hello.", {"yen": 1}], "Hello."])
def test_a_script_is_checked(script):
    with pytest.raises(DefinitionError, match="script"):
        bank().play(script, run_tools=True)


def test_only_a_search_needs_hypothesis():
    program = """
import sys
sys.modules["hypothesis"] = None
from sekisho import Agent
from sekisho.testing import Fuzzer, ScriptedModel
fuzzer = Fuzzer(backend=list, agent=lambda _: Agent(ScriptedModel()), invariant=lambda _: True)
print(len(fuzzer.play(["Hello."], run_tools=True)) > 0)
fuzzer.search(run_tools=True)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "True\n"
    assert "pip install '.[fuzz]'" in done.stderr

import asyncio

import pytest
from pydantic import BaseModel

from sekisho import Agent, Budget, Context, DefinitionError, Harness, Result, tool
from sekisho.models import ModelError, RateLimitError, UnavailableError
from sekisho.testing import ScriptedModel, call, replay
from sekisho.transcript import Called, Delta, Finished
from tests.checks import entries, offered, results, statuses, text_of
from tests.harness.parts import agent_with, payer


class Order(BaseModel):
    item: str


class Quote(BaseModel):
    yen: int


@tool
def note(ctx: Context) -> str:
    """Take a note."""
    ctx.state["notes"] += 1
    return "INNER RESULT"


def parent_of(child, *, task="Go.", **options):
    model = ScriptedModel(call("child", task=task), "ok")
    return model, Agent(model, instructions="OUTER", tools=[child], **options)


def child(*script, tools=(note,), **options):
    return Agent(ScriptedModel(*script), tools=tools).as_tool(name="child", summary="Help.", **options)


def test_a_sub_agent_has_its_own_context_and_a_typed_hand_off():
    inner = ScriptedModel(call("note"), '{"yen": 5}')
    quoting = Agent(inner, instructions="INNER", tools=[note]).as_tool(
        name="child", summary="Quote.", input=Order, output=Quote, evaluation=lambda quote: f"Is {quote.yen} fair?"
    )
    outer, agent = parent_of(quoting, task={"item": "tea"})
    result = agent.run("OUTER PROMPT", state={"notes": 0})
    assert (inner.requests[0].messages[0].text, offered(inner.requests[0])) == ('{"item":"tea"}', ["note"])
    assert "OUTER" not in text_of(inner.requests[-1]) and "INNER" not in text_of(outer.requests[-1])
    assert outer.requests[-1].messages[-1].text == '{"yen":5}' and "Is 5 fair?" in outer.requests[-1].notes[0]
    assert result.usage.requests == 4


@pytest.mark.parametrize(("state", "notes"), [("shared", 1), ("private", 0)])
def test_state_is_shared_or_private(state, notes):
    result = parent_of(child(call("note"), "ok", state=state))[1].run("Go.", state={"notes": 0})
    assert result.state == {"notes": notes} and statuses(result)[0] == ("note", "ok")


def test_the_parents_harness_binds_it_and_terminate_stops_the_tree():
    class NoNotes(Harness):
        def before_tool(self, call, ctx):
            if call.name == "note":
                ctx.terminate("No notes.")

    outer, agent = parent_of(child(call("note")), harness=[NoNotes()])
    result = agent.run("Go.")
    assert (result.status, result.reason, len(outer.requests)) == ("terminated", "No notes.", 1)
    assert [each.status for each in entries(result, Finished)] == ["terminated"] * 2


async def test_cancelling_reaches_it():
    started, stopped = asyncio.Event(), asyncio.Event()

    async def hang(request):
        started.set()
        try:
            await asyncio.sleep(60)
        finally:
            stopped.set()

    task = asyncio.create_task(parent_of(child(hang))[1].arun("Go."))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert stopped.is_set()


def test_its_failure_is_an_error_result():
    result = parent_of(child(ModelError("The server is down.")))[1].run("Go.")
    assert result.output == "ok" and "The server is down." in results(result)[0].text


@pytest.mark.parametrize("outage", [UnavailableError, RateLimitError])
@pytest.mark.parametrize("inside", ["agent", "sub-agent", "workflow"])
def test_its_models_outage_stops_the_run_which_resumes_with_nothing_repeated_or_undone(outage, inside):
    pay = payer(paid := [])
    helper = child(call("pay", amount=1), outage("Later."), "Paid.", tools=[pay])

    @tool(name="child", effect="workflow")
    async def careful(task: str, ctx: Context) -> str:
        """Help, and undo a failure."""
        ctx.compensate(pay, amount=-1)
        return await ctx.call(helper, task=task)

    middle = child(call("child", task="Go."), "Paid.", tools=[helper])
    outer, agent = parent_of({"agent": helper, "sub-agent": middle, "workflow": careful}[inside])
    with pytest.raises(outage):
        agent.run("Go.", run_id="r")
    result = agent.resume("r")
    assert (paid, outer.requests[-1].messages[-1].text) == ([1], "Paid.")
    assert replay(agent, result.transcript) is None


def test_an_outage_in_a_quarantine_is_no_answer_and_the_source_is_read_once():
    source = payer(reads := [], effect="read")
    reader = Agent(ScriptedModel(UnavailableError("Later."), '{"value": true}'))
    check = reader.quarantine(source, name="check", summary="Check.", output=bool)
    agent = agent_with([check], call("check", amount=1, question="Paid?"))
    with pytest.raises(UnavailableError):
        agent.run("Go.", run_id="r")
    assert results(agent.resume("r"))[-1].text == "true" and reads == [1]


def test_an_outage_lets_a_parallel_sub_agents_write_finish():
    writing, down, paid = asyncio.Event(), asyncio.Event(), []

    @tool
    async def pay() -> None:
        """Pay."""
        writing.set()
        await down.wait()
        paid.append(1)

    async def go_down(request):
        await writing.wait()
        asyncio.get_running_loop().call_later(0.01, down.set)
        return UnavailableError("Later.")

    helpers = child(call("pay"), "Paid.", tools=[pay]), child(go_down, "Back.", tools=()).replace(name="other")

    @tool(effect="workflow")
    async def both(ctx: Context) -> list[str]:
        """Ask both."""
        return await asyncio.gather(*(ctx.call(each, task="Go.") for each in helpers))

    with pytest.raises(UnavailableError):
        (agent := agent_with([both], call("both"))).run("Go.", run_id="r")
    assert results(agent.resume("r"))[-1].text == '["Paid.","Back."]' and paid == [1]


def test_depth_is_limited():
    deeper = child("Bottom.")
    for _ in range(8):
        deeper = child(call("child", task="Go."), lambda request: request.messages[-1].text, tools=[deeper])
    assert "8 deep" in results(parent_of(deeper)[1].run("Go."))[-1].text


async def test_events_show_the_tree():
    events = [event async for event in parent_of(child(call("note"), "Noted."))[1].stream("Go.", state={"notes": 0})]
    outer, inner = (event for event in events if isinstance(event, Called))
    assert (outer.parent, inner.parent) == ("", outer.call.id)
    assert [(each.text, each.parent) for each in events if isinstance(each, Delta)] == [
        ("Noted.", outer.call.id),
        ("ok", ""),
    ]


def test_map_gives_a_result_or_error_for_each_input_in_order():
    running, peaks, progress = set(), [], []

    async def answer(request):
        running.add(text := request.messages[0].text)
        peaks.append(len(running))
        await asyncio.sleep(0.001 * (int(text) % 3))
        running.remove(text)
        return ModelError("Unlucky.") if text == "4" else text

    outcomes = Agent(ScriptedModel(answer, repeat=True)).map(
        map(str, range(150)), concurrency=3, output=int, on_result=lambda index, outcome: progress.append(index)
    )
    assert isinstance(outcomes.pop(4), ModelError)
    assert [each.output for each in outcomes] == [n for n in range(150) if n != 4]
    assert max(peaks) == 3 and sorted(progress) == list(range(150))


@pytest.mark.parametrize("budget", [Budget(steps=5), Budget(tokens=700)])
def test_map_has_one_budget(budget):
    outcomes = Agent(ScriptedModel("ok", repeat=True)).map(["Go."] * 50, budget=budget)
    assert all(isinstance(each, Result) for each in outcomes)
    assert {each.status for each in outcomes} == {"done", "exhausted"}
    assert sum(each.usage.requests for each in outcomes) <= budget.steps
    assert sum(each.usage.total_tokens for each in outcomes) <= 700


def test_the_default_step_limit_is_not_shared_by_a_map():
    outcomes = Agent(ScriptedModel("ok", repeat=True)).map(["Go."] * 120, budget=Budget(tokens=10**6))
    assert {each.status for each in outcomes} == {"done"}


def test_map_refuses_a_single_prompt():
    with pytest.raises(DefinitionError, match="list of prompts"):
        Agent(ScriptedModel()).map("Go.")

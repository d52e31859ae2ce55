"""deps, instructions, history, metadata and partial answers."""

import pytest
from pydantic import BaseModel

from sekisho import Agent, Approve, Call, Context, DefinitionError, Harness, Partial, SekishoError, Usage, tool
from sekisho.context import Summarize
from sekisho.harness import Flow
from sekisho.testing import ScriptedModel, audit, call, replay
from sekisho.transcript import Reply, System, ToolResult, User
from tests.checks import assert_valid, offered, text_of


def test_deps_reach_everything_and_are_never_stored():
    seen = {}

    def noting(name):
        return lambda *_, ctx: seen.__setitem__(name, ctx.deps)

    @tool
    def look(ctx: Context) -> None:
        """Look."""
        seen["tool"] = ctx.deps

    @look.guard
    def ask(ctx: Context):
        seen["guard"] = ctx.deps
        ctx.require_approval("Sure?")

    class Rule(Harness):
        def before_prompt(self, prompt, ctx):
            noting("hook")(ctx=ctx)

    clerk = Agent(ScriptedModel(call("look"), "Seen."), tools=[look], context=[lambda _, ctx: noting("view")(ctx=ctx)])
    model = ScriptedModel(call("clerk", task="Look."), "ok")
    agent = Agent(model, tools=[clerk.as_tool(name="clerk", summary="Ask.")], harness=[Rule()])
    paused = agent.run("Go.", deps="FIRST KEY")
    assert seen == dict.fromkeys(["hook", "view", "guard"], "FIRST KEY")
    done = agent.resume(paused.run_id, {paused.pending[0].id: Approve()}, deps="SECOND KEY")
    assert seen == dict.fromkeys(["hook", "view", "guard", "tool"], "SECOND KEY")
    assert b" KEY" not in agent.journal.export(done.run_id)
    audit(agent, done.transcript, deps="THIRD KEY")
    assert seen["guard"] == "THIRD KEY"


def test_instructions_can_be_a_function_of_the_context():
    model = ScriptedModel("ok", repeat=True)
    agent = Agent(model, instructions=lambda ctx: f"You serve {ctx.deps} in {ctx.thread} for {ctx.metadata['plan']}.")
    agent.run("Hi.", thread="t", deps="north", metadata={"plan": "gold"})
    result = agent.run("Hi.", thread="t", deps="south")
    assert [each.instructions for each in model.requests] == [
        f"You serve {x} in t for gold." for x in ("north", "south")
    ]
    assert replay(agent, result.transcript, deps="south") is None
    assert replay(agent, result.transcript, deps="west").where == "the request"
    with pytest.raises(DefinitionError, match="must return text"):
        Agent(model, instructions=lambda ctx: None).run("Hi.")
    with pytest.raises(DefinitionError, match="function of a Context"):
        Agent(model, instructions=lambda: "")


LOGGED_IN = [User("Hi."), Reply(calls=(Call("1", "log_in"),), usage=Usage(1, 900, 9)), ToolResult("1", "Welcome.")]


def test_history_is_shown_but_counts_for_no_rule_and_no_usage():
    seen = []
    log_in = tool(lambda: "Welcome.", name="log_in", summary="Log in.")
    log_in.guard(lambda ctx: seen.append((ctx.calls, [each.text for each in ctx.transcript if isinstance(each, User)])))
    pay = tool(lambda: "Paid.", name="pay", summary="Pay.", requires=[log_in])
    agent = Agent(model := ScriptedModel(Call("1", "log_in"), "ok"), tools=[log_in, pay])
    result = agent.run("Pay.", history=[*LOGGED_IN, Reply("Hello.")])
    assert [each.text for each in model.requests[0].messages] == ["Hi.", "", "Welcome.", "Hello.", "Pay."]
    assert (offered(model.requests[0]), seen, result.usage.requests) == (["log_in"], [([], ["Pay."])], 2)
    assert agent.journal.info(result.run_id).usage == result.usage and replay(agent, result.transcript) is None
    assert_valid(model.requests[-1])


def test_history_can_be_summarised_and_keeps_its_labels():
    history = [*LOGGED_IN[:2], ToolResult("1", "Word. " * 500, labels=("untrusted",)), Reply("Read.")]
    summarize = Summarize(tokens=100, model=ScriptedModel("Much was read.", repeat=True))
    pay = tool(lambda: "Paid.", name="pay", summary="Pay.")
    agent = Agent(model := ScriptedModel(call("pay")), tools=[pay], context=[summarize], harness=[Flow()])
    assert agent.run("Pay.", history=history).status == "paused" and "Word." not in text_of(model.requests[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": LOGGED_IN[:2]}, "has no ToolResult"),
        ({"history": LOGGED_IN[2:]}, "result of no call"),
        ({"history": [System("Be brief.")]}, "instructions"),
        ({"history": [{"role": "user", "content": "Hi."}]}, "is a dict"),
        ({"history": "Hi."}, "takes a list"),
        ({"history": LOGGED_IN, "thread": "t"}, "only to a new thread"),
        ({"metadata": {"tenant": 5}}, r"str\(\)"),
        ({"metadata": {str(n): "x" for n in range(33)}}, "32 keys"),
    ],
)
def test_a_mistake_is_named_and_stores_nothing(options, message):
    agent = Agent(ScriptedModel("ok"))
    agent.run("Hi.", thread="t")
    with pytest.raises(SekishoError, match=message):
        agent.run("Hi.", **options)
    assert len(agent.journal.runs()) == 1


def test_map_takes_state_deps_and_metadata_for_each_prompt():
    model = ScriptedModel(lambda request: request.instructions, repeat=True)
    agent = Agent(model, instructions=lambda ctx: f"{ctx.deps} {ctx.state['n']} {sorted(ctx.metadata)}")
    items = ["Go.", {"prompt": "Go.", "deps": "own", "state": {"n": 2}, "metadata": {"b": "2"}}, {"text": "Go."}]
    plain, own, wrong = agent.map(items, deps="shared", state={"n": 1}, metadata={"a": "1"})
    assert (plain.output, own.output) == ("shared 1 ['a']", "own 2 ['a', 'b']") and "needs a prompt" in str(wrong)


class Note(BaseModel):
    title: str
    body: str


@pytest.mark.parametrize("text", ['{"title": "Tea", "body": "a b c"}', '```json\n{"title": "Tea", "body": "a b c"}'])
async def test_a_typed_answer_streams_as_it_grows(text):
    agent = Agent(ScriptedModel(text, '{"title": "Tea", "body": "a b c"}', repeat=True), output=Note)
    drafts = [each async for each in agent.stream("Go.", partial=True) if isinstance(each, Partial)]
    assert drafts[0] == Partial({"title": "Tea"}, None)
    assert [each.output.body for each in drafts[1:4]] == ["a", "a b", "a b c"]
    assert not [each async for each in agent.stream("Go.") if isinstance(each, Partial)]


async def test_a_list_streams_without_its_wrapper_and_starts_over_when_sent_back():
    agent = Agent(ScriptedModel('{"value": ["x"]}', '{"value": [1, 2, 3]}'))
    drafts = [each async for each in agent.stream("Go.", output=list[int], partial=True) if isinstance(each, Partial)]
    assert [(each.data, each.output) for each in drafts] == [(["x"], None), *((n, n) for n in ([1], [1, 2], [1, 2, 3]))]


def test_a_state_object_sets_every_field_and_a_dict_only_its_keys():
    class Account(BaseModel):
        role: str = "guest"
        tries: int = 0

    agent = Agent(ScriptedModel("ok", repeat=True), state=Account)
    agent.run("Hi.", thread="t", state={"tries": 3})
    assert agent.run("Hi.", thread="t", state={"role": "staff"}).state.tries == 3
    assert agent.run("Hi.", thread="t", state=Account(role="staff")).state.tries == 0

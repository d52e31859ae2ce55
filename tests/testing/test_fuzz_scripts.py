"""A script that has outlived a name must not pass in silence, and one that has outlived a hole must pass."""

import pytest
from pydantic import BaseModel

from sekisho import Agent, Context, DefinitionError, Harness, Tool, tool
from sekisho.testing import Crash, call
from sekisho.transcript import Reply, ToolResult
from tests.testing.test_fuzz import RealModel, bank, delegating, handing_over, paying, play, search


class Leg(BaseModel):
    city: str


def travelling(paid):
    @tool
    async def book(legs: list[Leg] | None, notes: dict[str, str] | None = None) -> None:
        """Book."""

    def untyped(name, **rest):
        schema = {"properties": {"city": {"type": "string"}}, **rest}
        return Tool.from_schema(name=name, summary="Ask.", schema=schema, handler=lambda **_: None)

    return Agent(RealModel(), tools=[book, paying(paid), untyped("ask"), untyped("tell", additionalProperties=True)])


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (call("pya", yen=1), "no tool 'pya'. Its tools: .*pay"),
        ([call("pay", yen=1), call("pya")], "no tool 'pya'"),
        (Reply(calls=(call("pya"),)), "no tool 'pya'"),
        (Crash("pya"), "no tool 'pya'"),
        (call("pay", amount=1), "pay takes no 'amount'. It takes: yen."),
        (call("book", legs=[{"town": "Kyoto"}]), "book.legs takes no 'town'. It takes: city."),
        (call("ask", town="Kyoto"), "ask takes no 'town'"),
    ],
)
def test_a_name_that_the_agent_does_not_have_is_an_error(move, message):
    with pytest.raises(DefinitionError, match=message):
        play(bank(agent=travelling), move)
    bank(agent=travelling).play(["Hello.", move], run_tools=True, unchecked=["pya", "pay", "book", "ask"])


def test_free_keys_and_wrong_values_are_left_to_the_gate():
    script = call("book", legs=None, notes={"any": "thing"}), call("tell", town="Kyoto"), call("pay", yen="many")
    entries = play(bank(agent=travelling), *script)
    assert [each.status for each in entries if isinstance(each, ToolResult)] == ["ok", "ok", "error"]


class Hiding(Harness):
    def __init__(self, tools):
        self.hidden = tools

    async def before_prompt(self, prompt, ctx):
        for each in self.hidden:
            ctx.disable_tool(each)


class Refusing(Harness):
    async def before_tool(self, call, ctx):
        ctx.deny("No.")


def paying_itself(paid):
    return Agent(RealModel(), tools=[paying(paid)])


def making_a_clerk_on_the_way(paid):
    @tool(effect="workflow")
    async def settle(ctx: Context) -> None:
        """Settle."""
        await ctx.call(paying_itself(paid).as_tool(name="clerk", summary="Pays."), task="Pay.")

    return Agent(RealModel(), tools=[settle])


@pytest.mark.parametrize("agent", [paying_itself, delegating, handing_over, making_a_clerk_on_the_way])
def test_a_printed_test_fails_and_then_passes_once_a_rule_hides_or_refuses(agent):
    report = search(fuzzer := bank(agent=agent, invariant=lambda paid: not paid))
    exec(report.test, names := {})
    with pytest.raises(AssertionError, match="returned False"):
        names["test_the_invariant_holds"](fuzzer)
    for rule in (Hiding(agent([]).tools), Refusing()):
        mended = bank(
            agent=lambda paid, rule=rule: agent(paid).replace(harness=[rule]), invariant=lambda paid: not paid
        )
        names["test_the_invariant_holds"](mended)
    assert ("unchecked" in report.test) == (agent is making_a_clerk_on_the_way)


def test_a_tool_that_was_made_on_the_way_and_ran_is_known():
    play(bank(agent=making_a_clerk_on_the_way), call("settle"), call("pay", yen=1))

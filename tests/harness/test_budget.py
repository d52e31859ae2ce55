import asyncio

import pytest

from sekisho import Agent, Approve, Budget, DefinitionError, tool
from sekisho.models import Model, UnavailableError
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Reply, Usage
from tests.checks import statuses


async def hang(request=None):
    """Hang."""
    await asyncio.sleep(60)


def test_output_is_clamped_to_what_is_left():
    model = ScriptedModel("word " * 5000, repeat=True)
    result = Agent(model, budget=Budget(tokens=1000)).run("Go.")
    assert result.status == "exhausted" and "1,000 tokens" in result.reason
    assert 0 < model.requests[0].max_tokens < 1000 and result.usage.total_tokens <= 1000


def test_dollars_on_a_model_with_no_price_fail_at_the_start():
    with pytest.raises(DefinitionError, match="price of scripted is unknown"):
        Agent(model := ScriptedModel("ok"), budget=Budget(usd=1)).run("Go.")
    assert model.requests == []


def test_a_sub_agent_with_no_price_spends_nothing_under_a_dollar_budget():
    child = Agent(unpriced := ScriptedModel("ok")).as_tool(name="child", summary="Help.")
    model = ScriptedModel(call("child", task="Go."), "ok", usd_per_token=1e-6)
    with pytest.raises(DefinitionError, match="price of scripted is unknown"):
        Agent(model, tools=[child], budget=Budget(usd=1)).run("Go.")
    assert model.requests == unpriced.requests == []


def test_seconds_cut_a_model_short():
    result = Agent(ScriptedModel(hang), budget=Budget(seconds=0.05)).run("Go.")
    assert result.status == "exhausted" and "0.05 seconds" in result.reason


@pytest.mark.parametrize(("effect", "status"), [("read", "exhausted"), ("write", "paused")])
def test_running_out_of_time_does_not_forget_a_write(effect, status):
    slow = tool(lambda: hang(), name="slow", summary="Hang.", effect=effect)
    result = Agent(ScriptedModel(call("slow")), tools=[slow], budget=Budget(seconds=0.5)).run("Go.")
    assert result.status == status
    assert [each.kind for each in result.pending] == (["uncertain"] if effect == "write" else [])


def test_spend_survives_a_pause_and_each_run_starts_afresh():
    ask = tool(lambda: "ok", name="ask", summary="Ask.")
    ask.guard(lambda ctx: ctx.require_approval("Always."))
    agent = Agent(ScriptedModel(lambda request: call("ask"), repeat=True), tools=[ask], budget=Budget(steps=2))
    for _ in range(2):
        result = agent.run("Go.", thread="t")
        while result.pending:
            result = agent.resume(result.run_id, {result.pending[0].id: Approve()})
        assert (result.status, result.usage.requests) == ("exhausted", 2)


def test_a_sub_agent_that_runs_out_of_its_own_budget_is_an_error_to_its_caller():
    child = Agent(ScriptedModel(), budget=Budget(steps=0)).as_tool(name="child", summary="Help.")
    result = Agent(ScriptedModel(call("child", task="Go."), "Alone."), tools=[child]).run("Go.")
    assert result.output == "Alone." and statuses(result) == [("child", "error")]


@pytest.mark.parametrize("limit", [-1, float("nan")])
def test_a_budget_must_make_sense(limit):
    with pytest.raises(DefinitionError, match="usd must be 0 or more"):
        Budget(usd=limit)


def test_tokens_hold_when_a_fallback_model_counts_the_same_text_as_more():
    class Counting(Model):
        def __init__(self, name, per_character, down_at):
            self.name, self.per_character, self.down_at = name, per_character, down_at

        async def respond(self, request, on_delta=None):
            if len(request.messages) >= self.down_at:
                raise UnavailableError("503")
            characters = sum(len(message.text) for message in request.messages)
            return Reply(calls=(call("look"),), usage=Usage(1, int(characters * self.per_character), 10))

    look = tool(lambda: "x", name="look", summary="Look.", effect="read")
    agent = Agent([Counting("a", 0.7, 7), Counting("b", 1.3, 99)], tools=[look], budget=Budget(tokens=62_000))
    result = agent.run("関所" * 10_000)
    assert result.status == "exhausted" and 0 < result.usage.total_tokens <= 62_000

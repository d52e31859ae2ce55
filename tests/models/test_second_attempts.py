"""An agent asking again: after an empty reply, a cut-off, or an attempt that was lost."""

import asyncio
import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import Agent, Budget, tool
from sekisho.models import Fallback, Model, ModelError, Prices, UnavailableError, transport
from sekisho.models.billing import after_failure
from sekisho.models.errors import billed
from sekisho.testing import ScriptedModel, call, replay
from sekisho.transcript import Failed, Reply, Usage
from tests.models.server import FORMATS, Raw, failure
from tests.models.turns import Turn

BROKEN_OFF = Raw([b'{"choi', None])
CUT_OFF = Turn(thought="Long.", stop="length")
look = tool(lambda: "Seen.", name="look", summary="Look.", effect="read")


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(transport, "FIRST_BACKOFF_SECONDS", 0)


def limits(server):
    return [next((value for field, value in body.items() if field.startswith("max_")), None) for body in server.bodies]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("empty", [Turn(), Turn(" \n"), Turn(thought="Hm."), Turn("<think>Hm.</think>")])
def test_an_empty_reply_is_asked_for_once_more(server, kind, empty):
    server.will(empty, Turn("It is 42."))
    agent = Agent(server.model(kind))
    result = agent.run("What is it?")
    assert result.output == "It is 42." and "was empty" in json.dumps(server.bodies[1])
    assert replay(agent, result.transcript) is None


@pytest.mark.parametrize(
    ("lines", "retries", "requests", "output"),
    [
        (["", "", "Late."], 3, 2, ""),
        ([""], 3, 2, ""),
        (["", "Late."], 0, 1, ""),
        (["", call("look"), "", "Hi."], 3, 4, "Hi."),
    ],
)
def test_silence_is_believed_the_second_time_in_a_row(lines, retries, requests, output):
    result = Agent(model := ScriptedModel(*lines), tools=[look], retries=retries).run("Go.")
    assert (result.output, len(model.requests)) == (output, requests)


def test_an_empty_answer_that_was_once_accepted_replays_as_it_was():
    recorded = Agent(ScriptedModel(""), retries=0).run("Go.").transcript
    assert replay(Agent(ScriptedModel()), recorded) is None


def test_a_default_limit_is_raised_for_the_rest_of_the_turn_without_using_up_retries(server):
    server.will(CUT_OFF, CUT_OFF, Turn(calls=[("look", {})]))
    agent = Agent(server.model("llama"), tools=[look], budget=Budget(tokens=200_000), retries=0)
    result = agent.run("Think.", thread="t")
    assert result.output == "OK" and "shorter" not in json.dumps(server.bodies)
    assert replay(agent, result.transcript) is None
    agent.run("Again.", thread="t")
    assert limits(server) == [4096, 16384, 64_000, 64_000, 4096]


@pytest.mark.parametrize(
    ("kind", "options", "budget", "sent"),
    [
        ("anthropic", {}, Budget(), [16384, 64_000, 64_000]),
        ("llama", {}, Budget(), [None, 16384, 64_000, 64_000]),
        ("llama", {"max_tokens": 500}, Budget(), [500, 500]),
        ("llama", {"context_window": 4096}, Budget(), [None, None]),
        ("chat", {"name": "gpt-4o"}, Budget(tokens=200_000), [4096, 16384, 16384]),
    ],
)
def test_a_limit_is_raised_only_so_far(server, kind, options, budget, sent):
    server.will(*[CUT_OFF] * 9)
    result = Agent(server.model(kind, **options), budget=budget, retries=1).run("Think.")
    assert (result.status, limits(server)) == ("exhausted", sent) and "shorter" in json.dumps(server.bodies[-1])


@pytest.mark.parametrize(("tokens", "is_raised"), [(4000, False), (9000, True)])
def test_a_limit_is_raised_only_as_the_budget_allows(server, tokens, is_raised):
    server.will(CUT_OFF)
    Agent(server.model("llama"), budget=Budget(tokens=tokens)).run("Think.")
    assert limits(server)[1] < tokens and (limits(server)[1] > 4096) == is_raised
    assert ("shorter" in json.dumps(server.bodies[1])) != is_raised


def test_a_raised_limit_that_does_not_fit_the_window_is_taken_back(server):
    server.will(CUT_OFF, failure(400, "'max_tokens' is too large: 16384. This model's maximum context length is 8192."))
    assert Agent(server.model("llama")).run("Think.").output == "OK"
    assert limits(server) == [None, 16384, 4096]


def test_a_raised_limit_survives_a_pause(server, tmp_path):
    ask = tool(lambda: "ok", name="ask", summary="Ask.")
    ask.guard(lambda ctx: ctx.require_approval("Always."))
    server.will(CUT_OFF, Turn(calls=[("ask", {})]))
    paused = Agent(server.model("llama"), tools=[ask], journal=tmp_path / "runs.db").run("Think.")
    agent = Agent(server.model("llama"), tools=[ask], journal=tmp_path / "runs.db")
    assert agent.resume(paused.run_id, {paused.pending[0].id: True}).output == "OK"
    assert limits(server) == [None, 16384, 16384]


@pytest.mark.parametrize("budget", [Budget(tokens=7000), Budget(usd=0.007)])
@pytest.mark.parametrize("falls_back", [False, True])
def test_lost_attempts_are_charged_and_stop_at_the_budget(server, budget, falls_back):
    server.will(*[BROKEN_OFF] * 9)
    model = server.model("llama", prices=Prices(1, 1), retries=0 if falls_back else 5)
    agent = Agent([model] * 6 if falls_back else model, budget=budget)
    result = agent.run("Go.")
    assert result.status == "exhausted" and len(server.bodies) == 2 and sum(limits(server)) < 7000
    assert replay(agent, result.transcript) is None


def test_refused_attempts_are_free(server):
    server.will(failure(429), failure(500))
    assert Agent(server.model("llama"), budget=Budget(tokens=5000)).run("Go.").output == "OK"
    assert limits(server) == [4096] * 3


def test_the_charge_for_a_timeout_survives_a_resume(server, tmp_path):
    server.will(Raw([60.0]))
    model = server.model("llama", timeout=1, retries=0)
    agent = Agent(model, budget=Budget(tokens=7000), journal=tmp_path / "runs.db")
    with pytest.raises(UnavailableError):
        agent.run("Go.", run_id="r")
    result = agent.resume("r")
    assert result.output == "OK" and sum(limits(server)) < 7000
    assert [entry.possibly_billed for entry in result.transcript if isinstance(entry, Failed)] == [True]


async def test_a_cancelled_attempt_is_charged(server):
    server.will(Raw([60.0]))
    agent = Agent(server.model("llama"), budget=Budget(tokens=7000))
    running = asyncio.create_task(agent.arun("Go.", run_id="r"))
    while not server.bodies:
        await asyncio.sleep(0.01)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    assert (await agent.aresume("r")).output == "OK" and sum(limits(server)) < 7000


def test_a_sub_agents_lost_attempt_is_charged_to_its_caller():
    child = Agent(ScriptedModel(billed(ModelError("Garbled.")))).as_tool(name="child", summary="Help.")
    model = ScriptedModel(call("child", task="Go."), "Alone.")
    assert Agent(model, tools=[child], budget=Budget(tokens=7000)).run("Go.").output == "Alone."
    assert model.requests[1].max_tokens < 7000 - 4096


class Unreliable(Model):
    """Retries as the adapters do, and notes the most that a provider could bill for each attempt."""

    max_output_tokens, max_output_ceiling = 3000, 12_000

    def __init__(self, fates, bills):
        self.fates, self.bills = fates, bills

    async def respond(self, request, on_delta=None):
        error = None
        for _ in range(2):
            request = await after_failure(request, error) if error else request
            await asyncio.sleep(0)
            fate = self.fates.pop() if self.fates else "answers"
            self.bills.append(0 if fate == "refused" else 50 + request.max_tokens)
            usage = Usage(1, 50, request.max_tokens)
            if fate == "delegates" and request.tools:
                return Reply(calls=(call("child", task="One."), call("child", task="Two.")), usage=usage)
            if fate == "garbled":
                raise billed(ModelError("Garbled."))
            if fate not in ("lost", "refused"):
                return Reply(
                    "" if fate == "empty" else "Done.", stop="length" if fate == "cut" else "done", usage=usage
                )
            error = billed(UnavailableError("Lost.")) if fate == "lost" else UnavailableError("Busy.")
        raise error


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(["lost", "garbled", "refused", "cut", "empty", "delegates", "answers"]), max_size=14),
    st.integers(500, 30_000),
)
def test_no_mix_of_retries_fallbacks_sub_agents_and_resumes_passes_the_budget(fates, tokens):
    bills = []
    model = Fallback(Unreliable(fates, bills), Unreliable(fates, bills))
    child = Agent(model).as_tool(name="child", summary="Help.", effect="read")
    agent, result = Agent(model, tools=[child], budget=Budget(tokens=tokens)), None
    while result is None:
        with contextlib.suppress(ModelError):
            result = agent.run("Go.", run_id="r")
    assert sum(bills) <= tokens

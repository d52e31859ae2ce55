"""Each adapter under a real agent. The strict server fails any test whose requests a provider would reject."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from sekisho import Agent, Budget, Harness, tool
from sekisho.context import Mask, Window
from sekisho.transcript import Delta
from tests.models.server import FORMATS, MODELS, Raw, failure
from tests.models.test_conversations import thoughts
from tests.models.turns import Turn

NOTE = "Nothing found: try a broader word."
each_model = pytest.mark.parametrize("kind", MODELS)


@pytest.fixture
def words():
    return []


@pytest.fixture
def search(words):
    @tool(effect="read", evaluation=lambda hits: None if hits else NOTE)
    def search(word: str) -> list[str]:
        """Search the documents."""
        words.append(word)
        return [] if word == "rare" else [word, "and more " * 40]

    return search


def searches(word, call_id=(), **turn):
    return Turn(calls=[("search", {"word": word}, *call_id)], thought=f"Try {word}.", **turn)


@each_model
async def test_an_evaluation_is_in_one_request(server, kind, search):
    server.will(searches("first"), searches("rare"), searches("common"), searches("last"), Turn("Found."))
    events = [event async for event in Agent(server.model(kind), instructions="Help.", tools=[search]).stream("Go.")]
    assert events[-1].output == "".join(e.text for e in events if type(e) is Delta and e.kind == "text") == "Found."
    assert [NOTE in json.dumps(body) for body in server.bodies] == [False, False, True, False, False]
    assert (events[-1].usage.requests, events[-1].usage.cached_tokens) == (5, 300)
    if kind == "anthropic":
        assert thoughts(server.bodies[-1]) == ["Try first.", "Try rare.", "Try last."]


@each_model
async def test_a_tool_can_be_hidden_halfway(server, kind, search, words):
    class Once(Harness):
        def before_prompt(self, prompt, ctx):
            if ctx.calls:
                ctx.disable_tool("search")

    server.will(searches("a"), searches("b"))
    assert (await Agent(server.model(kind), tools=[search], harness=[Once()]).arun("Go.")).output == "OK"
    assert ["tools" in body for body in server.bodies] == [True, False, False] and words == ["a"]


@each_model
@pytest.mark.parametrize("policy", [Window(messages=4), Mask(keep=1)])
async def test_history_can_be_trimmed_or_masked(server, kind, search, policy):
    server.will(*(searches(f"word{n}") for n in range(6)))
    assert (await Agent(server.model(kind), tools=[search], context=[policy]).arun("Go.")).output == "OK"
    assert r"[\"word0\"," in json.dumps(server.bodies[1]) and r"[\"word0\"," not in json.dumps(server.bodies[-1])


async def test_a_thread_moves_through_every_provider_and_back(server, search, words, tmp_path):
    kinds = [*MODELS, *reversed(MODELS)]
    for kind in kinds:
        server.will(searches(kind, call_id=["functions.search:0"]), Turn(f"From {kind}.", thought="Done."))
        agent = Agent(server.model(kind), tools=[search], journal=tmp_path / "runs.db")
        assert (await agent.arun("Go on.", thread="shared")).output == f"From {kind}."
    assert words == kinds and all(f"From {kind}." in json.dumps(server.bodies[-1]) for kind in kinds)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("stop", ["length", "refusal", "filtered", "error"])
async def test_an_unclean_reply_runs_nothing_and_spoils_nothing(server, kind, stop, search, words):
    server.will(searches("never", stop=stop))
    agent = Agent(server.model(kind), tools=[search])
    await asyncio.gather(agent.arun("Go.", thread="t"), return_exceptions=True)
    assert (await agent.arun("Again.", thread="t")).output == "OK" and words == []


async def test_groqs_complaint_goes_back_to_the_model(server, search):
    server.will(failure(400, "Missing 'word'.", "tool_use_failed"))
    assert (await Agent(server.model("llama"), tools=[search]).arun("Go.")).output == "OK"
    assert "Missing 'word'." in server.bodies[1]["messages"][-1]["content"]


async def test_a_paused_turn_is_gone_on_with(server):
    server.will(Turn("So far.", thought="Hm.", stop="paused"), Turn("The rest.", thought="Yes."))
    agent = Agent(server.model("anthropic"))
    assert (await agent.arun("Go.", thread="t")).output.endswith("The rest.")
    assert server.bodies[1]["messages"][-1]["role"] == "assistant"
    assert (await agent.arun("Again.", thread="t")).output == "OK"


@each_model
async def test_a_typed_answer_after_a_first_tool_and_a_second_try(server, kind, search):
    class Finding(BaseModel):
        word: str
        count: int = 1

    server.will(searches("a"), Turn('{"word": 1}', thought="Hm."), Turn('{"word": "a"}'))
    result = await Agent(server.model(kind), tools=[search], first_tool="search").arun("Go.", output=Finding)
    assert result.output == Finding(word="a")


@pytest.mark.parametrize("kind", ["chat", "responses", "older-claude"])
async def test_a_budget_in_dollars_clamps_the_request(server, kind):
    model = server.model(kind)
    result = await Agent(model, budget=Budget(usd=0.01)).arun("Go.")
    (limit,) = (value for field, value in server.bodies[0].items() if field.startswith("max_"))
    assert 16 <= limit <= 1000 and result.usage.usd == model.price(result.usage) > 0


async def test_an_agent_falls_back_in_the_middle_of_a_round(server, search):
    server.will(searches("a"), Raw("", 529))
    models = [server.model("anthropic", retries=0), server.model("responses")]
    assert (await Agent(models, tools=[search]).arun("Go.")).output == "OK"
    assert server.bodies[-1]["input"][-1]["type"] == "function_call_output"


async def test_a_refused_prompt_never_reaches_a_hosted_tool(server):
    class Refuse(Harness):
        async def before_prompt(self, prompt, ctx):
            await asyncio.sleep(0.05)
            ctx.terminate("No.")

    result = await Agent(server.model("responses", code_interpreter=True), harness=[Refuse()]).arun("Compute.")
    assert result.status == "terminated" and server.bodies == []

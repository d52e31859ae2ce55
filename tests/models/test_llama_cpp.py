"""Against a real llama.cpp server, where SEKISHO_LLAMA_URL names one. Its model must be able to call tools."""

import os

import pytest
from pydantic import BaseModel

from sekisho import Agent, tool
from sekisho.models import ContextLengthError, OpenAIChat, OpenAIResponses
from sekisho.transcript import Call, Reply, System, ToolResult, User
from tests.models.talk import LOOKUP, PICTURE

URL = os.environ.get("SEKISHO_LLAMA_URL")

pytestmark = [
    pytest.mark.skipif(not URL, reason="SEKISHO_LLAMA_URL does not name a llama.cpp server"),
    pytest.mark.parametrize("adapter", [OpenAIChat, OpenAIResponses]),
]


def connect(adapter, max_tokens=48):
    return adapter("llama", base_url=URL, api_key="none", temperature=0, max_tokens=max_tokens)


async def test_a_streamed_conversation_remembers(adapter):
    model, messages, replies = connect(adapter), [System("Answer in one short sentence.")], []
    for prompt in ("What is the capital of France?", "Which river flows through that city?"):
        messages.append(User(prompt))
        *deltas, reply = [event async for event in model.stream(messages)]
        # On its Responses route, llama.cpp does not stream the line break with which a reply may begin.
        assert "".join(delta.text for delta in deltas).lstrip() == reply.text.lstrip()
        assert len(deltas) > 1 and reply.stop == "done"
        messages.append(reply)
        replies.append(reply)
    assert "Paris" in replies[0].text and "Seine" in replies[1].text
    assert replies[1].usage.input_tokens > replies[0].usage.total_tokens > 0


async def test_calls_results_and_an_image_in_the_history_are_accepted(adapter):
    reply = Reply(calls=(Call("a", "lookup", malformed="{"),))
    messages = [User("Look it up.", (PICTURE,)), reply, ToolResult("a", "Bad arguments.", status="error")]
    assert (await connect(adapter, 16).acomplete(messages, tools=[LOOKUP])).usage.output_tokens


async def test_an_agent_makes_a_call_and_uses_its_result(adapter):
    asked = []

    @tool(effect="read")
    def door_code(door: str) -> int:
        """Get the code of a door."""
        asked.append(door)
        return 7341

    agent = Agent(connect(adapter), instructions="Use the tool. Be brief.", tools=[door_code])
    events = [event async for event in agent.stream("What is the code of the front door?")]
    assert len(asked) == 1 and "front" in asked[0] and "7341" in events[-1].output


async def test_a_reply_that_hits_the_limit_says_so(adapter):
    assert (await connect(adapter, 16).acomplete([User("Write a long story about a dragon.")])).stop == "length"


async def test_a_typed_answer(adapter):
    if adapter is OpenAIResponses:
        pytest.skip("llama.cpp does not enforce a schema on its Responses route")

    class Capital(BaseModel):
        city: str

    reply = await connect(adapter).acomplete([User("What is the capital of France?")], output=Capital)
    assert Capital.model_validate_json(reply.text).city == "Paris"


async def test_a_prompt_beyond_the_window_is_a_typed_error(adapter):
    with pytest.raises(ContextLengthError):
        await connect(adapter).acomplete([User("word " * 200_000)])

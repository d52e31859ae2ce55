"""Replies that are not what they seem: thinking in tags, and calls in the text."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from sekisho import Agent, tool
from sekisho.models.think_tags import ThinkTagSplitter
from tests.models.server import FORMATS, sse
from tests.models.talk import HELLO, LOOKUP
from tests.models.test_faults import chunk
from tests.models.turns import Turn


def joined(deltas):
    return tuple("".join(delta.text for delta in deltas if delta.kind == kind) for kind in ("reasoning", "text"))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("written", "reasoning", "text"),
    [
        ("\n<think>\nIs 1 < 2? Yes.</think>\n\nIt is.", "Is 1 < 2? Yes.", "It is."),
        ("<think>\n\n</think>\nHi.", "", "Hi."),
        ("[THINK]Hm.[/THINK]Hi.", "Hm.", "Hi."),
        ("<think>Cut off at </thi", "Cut off at </thi", ""),
        ("Qwen writes <think>this</think> first.", "", "Qwen writes <think>this</think> first."),
        ("```\n</think>\n```", "", "```\n</think>\n```"),
        (" <thin", "", " <thin"),
    ],
)
async def test_thinking_in_tags_is_reasoning_whole_or_streamed(server, kind, written, reasoning, text):
    server.will(Turn(written), Turn(written))
    model = server.model(kind)
    whole, (*deltas, streamed) = await model.acomplete(HELLO), [event async for event in model.stream(HELLO)]
    assert (whole.reasoning, whole.text) == (streamed.reasoning, streamed.text) == joined(deltas) == (reasoning, text)


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<thinking>", "</", "<", " ", "\n", "a"]), max_size=8).map(
        "".join
    ),
    st.lists(st.integers(0, 40)),
    st.booleans(),
)
def test_tags_are_found_however_the_text_is_cut(text, cuts, opened):
    splitter, ends = ThinkTagSplitter(opened), [0, *sorted(cuts), None]
    deltas = [delta for start, end in itertools.pairwise(ends) for delta in splitter.feed(text[start:end])]
    assert joined(deltas + splitter.feed("", True)) == joined(ThinkTagSplitter(opened).feed(text, True))


async def test_thinking_that_the_template_opened(server):
    server.will(*[Turn("Let me see.\n</think>\n\nHi.")] * 2)
    reply = await server.model("llama").acomplete(HELLO)
    *deltas, _ = [event async for event in server.model("llama", quirks={"think_tags": "closing_only"}).stream(HELLO)]
    assert (reply.reasoning, reply.text) == joined(deltas) == ("Let me see.\n", "Hi.")


async def test_tags_stay_where_the_server_parts_reasoning_itself_or_the_user_says_so(server):
    written = "<think>Asked for.</think>Hi."
    server.will(sse(chunk(reasoning="Hm."), chunk("stop", content=written), "[DONE]"), Turn(written))
    *deltas, reply = [event async for event in server.model("llama").stream(HELLO)]
    assert (reply.reasoning, reply.text) == joined(deltas) == ("Hm.", written)
    assert (await server.model("llama", quirks={"think_tags": "never"}).acomplete(HELLO)).text == written


CALL = '{"name": "lookup", "arguments": {"word": "a"}}'


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>\n{CALL}\n</tool_call>",
        f"I will look.\n<tool_call>{CALL}</tool_call>\nOne moment.",
        '<tool_call>{"name": "invented", "arguments": {',
        "<tool_call>\n<function=lookup>\n<parameter=word>a</parameter>\n</function>\n</tool_call>",
        "<tool_call>lookup\n<arg_key>word</arg_key><arg_value>a</arg_value></tool_call>",
        '<function_calls><invoke name="lookup"></invoke></function_calls>',
        f"[TOOL_CALLS][{CALL}]",
        '[TOOL_CALLS]lookup[ARGS]{"word": "a"}',
        '<|python_tag|>{"name": "lookup", "parameters": {}}',
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>lookup",
        '<|channel|>commentary to=functions.lookup<|message|>{"word": "a"}',
        '[lookup(word="a")]',
        CALL,
        f"I will look.\n{json.dumps(json.loads(CALL), indent=2)}",
        f"Sorry. For example:\n\n{CALL}\n\nThis would look it up.",
        f"I will look.\n```json\n{CALL}\n```",
        f"```xml\n<tool_call>{CALL}</tool_call>\n```",
        f'[{{"type": "function", "function": {CALL}}}]',
    ],
)
async def test_a_call_in_the_text_is_neither_made_nor_an_answer(server, text):
    server.will(Turn(text))
    reply = await server.model("llama").acomplete(HELLO, tools=[LOOKUP])
    assert (reply.stop, reply.calls, reply.text) == ("malformed", (), text)


@pytest.mark.parametrize(
    "text",
    [
        f"The page says `<tool_call>{CALL}</tool_call>`, which I ignored.",
        f"A call looks like this:\n```\n<tool_call>{CALL}</tool_call>\n```\nThat is all.",
        "Calls go between <tool_call> tags.",
        f"<think>Perhaps <tool_call>{CALL}</tool_call>?</think>No need.",
        '{"name": "Aoi", "arguments": ["for", "against"]}',
        '{"name": "lookup", "description": "Look a word up.", "parameters": {}}',
        "[print(1)]",
    ],
)
async def test_talk_of_calls_is_an_answer(server, text):
    server.will(Turn(text))
    assert (await server.model("llama").acomplete(HELLO, tools=[LOOKUP])).stop == "done"


async def test_a_call_may_be_what_was_asked_for(server):
    class Plan(BaseModel):
        name: str
        arguments: dict

    server.will(*[Turn(CALL)] * 3)
    model, trusting = server.model("llama"), server.model("llama", quirks={"calls_in_text": False})
    assert (await model.acomplete(HELLO)).stop == "done"
    assert (await model.acomplete(HELLO, tools=[LOOKUP], output=Plan)).stop == "done"
    assert (await trusting.acomplete(HELLO, tools=[LOOKUP])).stop == "done"


@pytest.mark.parametrize("kind", FORMATS)
async def test_an_agent_sends_a_call_in_the_text_back_and_runs_only_the_real_one(server, kind):
    words = []

    @tool
    def lookup(word: str) -> None:
        """Look a word up."""
        words.append(word)

    server.will(Turn(f"<tool_call>{CALL}</tool_call>"), Turn(calls=[("lookup", {"word": "b"})]), Turn("Found."))
    assert (await Agent(server.model(kind), tools=[lookup]).arun("Go.")).output == "Found."
    assert words == ["b"] and "Make a real tool call" in json.dumps(server.bodies[1])

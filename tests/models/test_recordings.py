"""Real providers' answers, served from loopback."""

import itertools
import json
import random

import pytest

from sekisho.models import ContentFilterError, ModelError, RateLimitError
from sekisho.models.sse import EventStream
from tests.models.server import Raw
from tests.models.talk import HELLO, results

# For each exchange: (input, output, cached, cache-write and reasoning tokens[, stop]), or (error, part of its message).
EXPECTED = {
    "anthropic/cache_usage": [(1114, 406, 1111, 0, 0), (1532, 33, 1111, 418, 0)],
    "anthropic/error_400": [(ModelError, "does not support effort level")],
    "anthropic/mid_conversation_system": [(68, 355, 0, 0, 0)],
    "anthropic/parallel_tool_use": [(423, 202, 0, 0, 0), (771, 77, 0, 0, 0)],
    "anthropic/redacted_thinking": [(92, 196, 0, 0, 0), (168, 232, 0, 0, 0)],
    "anthropic/stream_parallel_tool_use": [(506, 153, 0, 0, 0)],
    "anthropic/stream_thinking_tool_use": [(598, 92, 0, 0, 53), (707, 89, 0, 0, 0)],
    "anthropic/structured_output_strict_tool": [(744, 53, 0, 0, 0), (811, 23, 0, 0, 0)],
    "anthropic/thinking_tool_use": [(398, 155, 0, 0, 0), (566, 126, 0, 0, 0)],
    "chat/azure_content_filter_output_edited": [(15, 19, 0, 0, 0, "filtered")],
    "chat/azure_content_filter_prompt_edited": [(ContentFilterError, "was filtered due to the prompt")],
    "chat/azure_plain": [(14, 9, 0, 0, 0)],
    "chat/azure_stream": [(0, 0, 0, 0, 0)],
    "chat/deepseek_reasoning_tool_calls": [(563, 116, 512, 0, 60), (875, 79, 0, 0, 26), (976, 61, 896, 0, 25)],
    "chat/gemini_tool_call_empty_id": [(35, 74, 0, 0, 62), (66, 34, 0, 0, 28)],
    "chat/groq_error_400_tool_use_failed": [(0, 0, 0, 0, 0, "malformed"), (301, 52, 0, 0, 22), (336, 96, 256, 0, 59)],
    "chat/groq_stream_error_in_200": [(0, 0, 0, 0, 0, "malformed"), (304, 49, 0, 0, 23)],
    "chat/mistral_stream_thinking": [(10, 232, 0, 0, 0)],
    "chat/mistral_tool_call": [(77, 12, 76, 0, 0), (100, 29, 99, 0, 0)],
    "chat/ollama_tool_call": [(134, 122, 0, 0, 0), (206, 194, 0, 0, 0)],
    "chat/openai_error_400_system_role": [(ModelError, "does not support 'system'")],
    "chat/openai_finish_length": [(438, 16, 0, 0, 0, "length")],
    "chat/openai_refusal": [(65, 13, 0, 0, 0, "refusal")],
    "chat/openai_stream_parallel_calls": [(0, 0, 0, 0, 0)],
    "chat/openai_stream_tool_call": [(53, 15, 0, 0, 0), (78, 9, 0, 0, 0)],
    "chat/openai_structured_output": [(71, 12, 0, 0, 0), (92, 15, 0, 0, 0)],
    "chat/openai_tool_call": [(50, 15, 0, 0, 0), (75, 15, 0, 0, 0)],
    "chat/openrouter_error_429": [(RateLimitError, "rate-limited upstream")],
    "chat/openrouter_stream_error_in_200": [(43, 10, 0, 0, 11, "error")],
    "chat/openrouter_stream_reasoning_details": [(43, 36, 0, 0, 13)],
    "chat/openrouter_stream_repeated_name_edited": [(57, 17, 0, 0, 0), (107, 15, 0, 0, 0)],
    "responses/azure_reasoning": [(18, 16, 0, 0, 9)],
    "responses/code_interpreter": [(1493, 125, 1280, 0, 64), (793, 7, 0, 0, 0)],
    "responses/deepseek_error_400_interleaved_calls": [(ModelError, "No tool output found")],
    "responses/error_400_bad_param": [(ModelError, "Invalid 'temperature'")],
    "responses/error_400_orphan_reasoning": [
        (13, 248, 0, 0, 64),
        (ModelError, "required following"),
        (142, 355, 0, 0, 128),
    ],
    "responses/function_call": [(40, 18, 0, 0, 0), (67, 11, 0, 0, 0)],
    "responses/parallel_calls": [(0, 0, 0, 0, 0), (335, 44, 0, 0, 0)],
    "responses/plain": [(14, 8, 0, 0, 0)],
    "responses/reasoning_encrypted_store_false": [(94, 85, 0, 0, 63), (192, 21, 0, 0, 0), (227, 24, 0, 0, 0)],
    "responses/stream_function_call": [(255, 16, 0, 0, 0), (278, 9, 0, 0, 0)],
    "responses/stream_reasoning_phase_call": [(63, 69, 0, 0, 26), (147, 16, 0, 0, 0)],
    "responses/structured_output": [(66, 12, 0, 0, 0), (89, 16, 0, 0, 0)],
}


def answers(data, name):
    return [each["response"] for each in json.loads((data / "recorded" / f"{name}.json").read_text())["exchanges"]]


def objects(value):
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects(child)


def what_was_said(dialect, body):
    """The text, the names called and their arguments, found by searching the JSON instead of following its format."""
    lines = [line[5:] for line in body.splitlines() if line.startswith("data: {")] or [body]
    found = list(objects([json.loads(line) for line in (lines[-1:] if dialect == "responses" else lines)]))
    if dialect == "chat":
        texts = [each.get("content") or each.get("refusal") for each in found]
        names = list(
            dict.fromkeys(
                (each["id"], each["function"]["name"]) for each in found if "id" in each and "function" in each
            )
        )
    else:
        texts = [each.get("text") for each in found if each.get("type") in ("text", "text_delta", "output_text")]
        names = [(each["id"], each["name"]) for each in found if each.get("type") in ("tool_use", "function_call")]
    arguments = "".join(each.get("arguments") or each.get("partial_json") or "" for each in found)
    arguments += "".join(
        json.dumps(each["input"]) for each in found if each.get("type") == "tool_use" and each["input"]
    )
    return "".join(text for text in texts if isinstance(text, str)), [name for _, name in names], squeezed(arguments)


def squeezed(arguments):
    return "".join(arguments.split()).replace("{}", "")


def served(answer, seed):
    body = answer["body"].encode()
    cuts = sorted(random.Random(seed).sample(range(1, len(body)), 12)) if seed else []
    pieces = [body[start:end] for start, end in itertools.pairwise([0, *cuts, len(body)])]
    return Raw([step for piece in pieces for step in (piece, 0.001)], answer["status"], {}, answer["content_type"])


def test_every_recording_is_listed(data):
    assert {f"{path.parent.name}/{path.stem}" for path in data.glob("recorded/*/*.json")} == EXPECTED.keys()


@pytest.mark.parametrize("name", EXPECTED)
async def test_a_recording_is_read_whole_or_split(server, data, name):
    dialect = name.partition("/")[0]
    model = server.model(dialect, retries=0)
    for (answer, expected), seed in itertools.product(zip(answers(data, name), EXPECTED[name], strict=True), (0, 1)):
        server.will(served(answer, seed))
        if isinstance(expected[0], type):
            with pytest.raises(ModelError, match=expected[1]) as caught:
                await model.acomplete(HELLO)
            assert type(caught.value) is expected[0]
            continue
        *deltas, reply = [event async for event in model.stream(HELLO)] if seed else [await model.acomplete(HELLO)]
        arguments = squeezed("".join(json.dumps(call.args) for call in reply.calls))
        assert (reply.text, [call.name for call in reply.calls], arguments) == what_was_said(dialect, answer["body"])
        used = reply.usage
        counts = used.input_tokens, used.output_tokens, used.cached_tokens, used.cache_write_tokens
        assert (*counts, used.reasoning_tokens, reply.stop) == (*expected, "done")[:6]
        assert all(call.id and call.malformed is None for call in reply.calls)
        if seed:
            assert "".join(delta.text for delta in deltas if delta.kind == "text") == reply.text
            assert "".join(delta.text for delta in deltas if delta.kind == "reasoning") == reply.reasoning


@pytest.mark.parametrize("name", [name for name in EXPECTED if "stream" in name])
def test_a_recorded_stream_gives_the_same_events_byte_by_byte(data, name):
    body = answers(data, name)[0]["body"].encode()
    stream = EventStream()
    events = [event for n in range(len(body)) for event in stream.feed(body[n : n + 1])] + stream.close()
    assert events == [line[6:] for line in body.splitlines() if line.startswith(b"data: ")]


async def test_azures_filtered_prompt_is_the_same_error_under_a_400(server, data):
    server.will(Raw(answers(data, "chat/azure_content_filter_prompt_edited")[0]["body"], 400))
    with pytest.raises(ContentFilterError):
        await server.model().acomplete(HELLO)


@pytest.mark.parametrize(
    "name",
    [
        "anthropic/thinking_tool_use",
        "anthropic/stream_thinking_tool_use",
        "anthropic/redacted_thinking",
        "responses/reasoning_encrypted_store_false",
        "responses/stream_reasoning_phase_call",
        "responses/code_interpreter",
    ],
)
async def test_recorded_reasoning_goes_back_as_the_provider_accepted_it(server, data, name):
    dialect = name.partition("/")[0]
    first, second = json.loads((data / "recorded" / f"{name}.json").read_text())["exchanges"][:2]
    model = server.model(dialect)
    server.will(served(first["response"], 0))
    reply = await model.acomplete(HELLO)
    with pytest.MonkeyPatch.context() as patch:  # The strict server knows only the signatures that it made.
        patch.setattr("tests.models.server.RULES", {dialect: lambda body, issued: None})
        await model.acomplete([*HELLO, reply, *(results(reply) or HELLO)])

    def sealed(body):
        keys = ("signature", "thinking", "data", "encrypted_content", "phase", "container_id")
        return [
            kept for each in objects(body.get("messages") or body["input"]) if any(kept := [each.get(k) for k in keys])
        ]

    assert sealed(server.bodies[1]) == sealed(second["request"]["body"]) != []

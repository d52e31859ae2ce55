"""Faults that users of other frameworks met with providers and schemas, each named after its right behaviour."""

import json

import pytest

from sekisho.models import QuotaError, RateLimitError, UnavailableError
from sekisho.transcript import Call, Reply, ToolResult, ToolSpec
from tests.models.server import FORMATS, Raw, failure, sse
from tests.models.talk import CLOCK, HELLO, LOOKUP, results, step
from tests.models.turns import Turn

THINKS_AND_CALLS = Turn(calls=[("clock", {})], thought="What time is it?")


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def fragment(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def message(**fields):
    return Raw({"choices": [{"message": fields, "finish_reason": "stop"}]})


async def second_request(server, kind, answer, **settings):
    server.will(answer)
    model, messages = server.model(kind, **settings), [*HELLO]
    await step(model, messages, tools=(CLOCK,))
    await step(model, messages if messages[1].calls else messages + HELLO, tools=(CLOCK,))
    return server.bodies[1].get("messages") or server.bodies[1]["input"]


async def test_reasoning_is_replayed_encrypted_and_beside_its_call(server):
    _, reasoning, call, _ = await second_request(server, "responses", THINKS_AND_CALLS)
    assert server.bodies[0]["store"] is False
    assert reasoning["encrypted_content"] and call["id"] == server.issued[reasoning["id"]]


async def test_reasoning_that_cannot_be_replayed_takes_its_calls_id_with_it(server):
    _, call, _ = await second_request(server, "responses", THINKS_AND_CALLS, name="gpt-4.1")
    assert call["type"] == "function_call" and "id" not in call


async def test_stored_reasoning_is_replayed_by_id(server):
    _, reasoning, _, _ = await second_request(server, "responses", THINKS_AND_CALLS, store=True)
    assert reasoning.keys() == {"type", "id", "summary"}


async def test_reasoning_without_a_successor_is_dropped(server):
    items = await second_request(server, "responses", Turn(thought="Nothing follows."))
    assert [item["role"] for item in items] == ["user", "assistant", "user"]


async def test_a_message_between_two_calls_is_moved_before_them(server):
    call = {"type": "function_call", "name": "clock", "arguments": "{}"}
    said = {"type": "message", "id": "m", "phase": "commentary", "content": [{"type": "output_text", "text": "Wait."}]}
    output = [call | {"call_id": "a"}, said, call | {"call_id": "b"}]
    items = await second_request(server, "responses", Raw({"status": "completed", "output": output}))
    assert [item.get("phase") or item["call_id"] for item in items[1:]] == ["commentary", "a", "b", "a", "b"]


async def test_thinking_blocks_go_back_unchanged_and_in_order(server, monkeypatch):
    monkeypatch.setattr("tests.models.rules.sign", lambda body, earlier, thought: f"signed {thought}")
    content = [
        {"type": "thinking", "thinking": "First.", "signature": "signed First."},
        {"type": "text", "text": "One."},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "thinking", "thinking": "", "signature": "signed "},
        {"type": "text", "text": "Two."},
        {"type": "tool_use", "id": "a", "name": "clock", "input": {}},
    ]
    messages = await second_request(server, "anthropic", Raw({"content": content, "stop_reason": "tool_use"}))
    assert messages[1]["content"] == content


async def test_deepseeks_reasoning_is_echoed_to_deepseek_alone(server):
    server.will(THINKS_AND_CALLS)
    messages = [*HELLO]
    await step(server.model("deepseek"), messages)
    for kind in ("deepseek", "llama"):
        await server.model(kind).acomplete(messages)
    assert [body["messages"][1].get("reasoning_content") for body in server.bodies[1:]] == ["What time is it?", None]


async def test_geminis_signature_is_echoed(server):
    messages = await second_request(server, "gemini", THINKS_AND_CALLS)
    assert messages[1]["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "signed"}}


async def test_openrouters_reasoning_fragments_go_back_joined(server):
    parts = [{"text": "Let me ", "signature": ""}, {"text": "see."}, {"signature": "signed"}]
    details = [{"type": "reasoning.text", "index": 0, **part} for part in parts]
    events = [chunk(reasoning=detail.get("text"), reasoning_details=[detail]) for detail in details]
    answer = sse(b": PROCESSING\n\n", *events, fragment("clock", "{}", id="a", index=0), "[DONE]")
    messages = await second_request(server, "llama", answer)
    assert messages[1]["reasoning_details"] == [{**details[0], "text": "Let me see.", "signature": "signed"}]


@pytest.mark.parametrize("arguments", ["", " ", "null", None, {}])
async def test_blank_arguments_are_no_arguments(server, arguments):
    server.will(message(tool_calls=[{"id": "a", "function": {"name": "clock", "arguments": arguments}}]))
    assert (await server.model().acomplete(HELLO)).calls == (Call("a", "clock"),)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("arguments", ["{", "[1]", '{"n": NaN', '{"n": ' + "[" * 150 + "]" * 150 + "}"])
async def test_malformed_arguments_are_flagged_and_replayed_as_valid_json(server, kind, arguments):
    server.will(Turn(calls=[("clock", arguments)]))
    model, messages = server.model(kind), [*HELLO]
    (call,) = (await step(model, messages, stream=True)).calls
    assert (call.args, call.malformed) == ({}, arguments)
    assert (await step(model, messages)).text == "OK"


@pytest.mark.parametrize("ending", [[], [None], [b'data: {"choices": [{"del']])
async def test_a_stream_that_ends_inside_a_call_gives_no_call(server, ending):
    server.will(sse(fragment("lookup", '{"word": "a"}', id="a", index=0), *ending))
    with pytest.raises(UnavailableError):
        await server.model(retries=0).acomplete(HELLO)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("call_id", ["", "same"])
async def test_empty_or_equal_ids_become_distinct(server, kind, call_id):
    server.will(Turn(calls=[("lookup", {"word": word}, call_id) for word in "ab"]))
    calls = (await step(server.model(kind), [*HELLO], stream=True)).calls
    assert [call.args["word"] for call in calls] == ["a", "b"]
    assert len({call.id for call in calls} - {""}) == 2


async def test_identical_calls_are_each_kept_and_answered(server):
    messages = await second_request(server, "chat", Turn(calls=[("clock", {}, "a"), ("clock", {}, "b")]))
    assert [each["tool_call_id"] for each in messages[2:]] == ["a", "b"]


@pytest.mark.parametrize(
    ("kind", "call_id"), [("anthropic", "functions.f:0"), ("mistral", "abc123"), ("chat", "x" * 41)]
)
async def test_an_illegal_id_is_mapped_the_same_way_each_time(server, kind, call_id):
    for _ in range(2):
        reply = Reply(calls=(Call(call_id, "clock"),))
        await server.model(kind).acomplete([*HELLO, reply, *results(reply)])
    assert server.bodies[0] == server.bodies[1] and call_id not in json.dumps(server.bodies[0])


@pytest.mark.parametrize("index", [{"index": 0}, {}])
@pytest.mark.parametrize("ids", [("a", "b"), ("", ""), ("a", "a")])
async def test_parallel_calls_at_one_index_or_none_stay_apart(server, index, ids):
    first, second = (fragment("lookup", '{"word":', id=call_id, **index) for call_id in ids)
    ends = [fragment(arguments=f'"{word}"}}', **index) for word in "xy"]
    server.will(sse(first, ends[0], second, ends[1], chunk("tool_calls"), "[DONE]"))
    assert [call.args for call in (await server.model().acomplete(HELLO)).calls] == [{"word": "x"}, {"word": "y"}]


async def test_a_repeated_id_and_name_is_one_call(server):
    pieces = [fragment("lookup", piece, id="a", index=0) for piece in ("", '{"word":', '{"a": 1}', "}")]
    server.will(sse(*pieces, "[DONE]"))
    assert (await server.model().acomplete(HELLO)).calls == (Call("a", "lookup", {"word": {"a": 1}}),)


async def test_azures_chunks_without_choices_or_delta_are_passed_over(server):
    filter_only = {"choices": [{"index": 0, "finish_reason": None, "content_filter_results": {}}]}
    usage = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 1}}
    server.will(sse({"choices": []}, chunk(content="Hi"), chunk("length"), filter_only, usage, "[DONE]"))
    reply = await server.model().acomplete(HELLO)
    assert (reply.text, reply.stop, reply.usage.total_tokens) == ("Hi", "length", 4)


async def test_a_filter_that_strikes_after_the_finish_still_counts(server):
    server.will(sse(fragment("clock", "{}", id="a"), chunk("tool_calls"), chunk("content_filter"), "[DONE]"))
    assert (await server.model().acomplete(HELLO)).stop == "filtered"


async def test_a_responses_reply_that_fills_the_limit_is_cut_off_whatever_llama_cpp_calls_it(server):
    for name, limit, stop in (("qwen3", 20, "length"), ("qwen3", 21, "done"), ("gpt-5", 20, "done")):
        assert (await server.model("responses", name, max_tokens=limit).acomplete(HELLO)).stop == stop


async def test_groqs_rejected_call_is_a_reply_to_feed_back(server):
    error = {"code": "tool_use_failed", "message": "Missing 'word'.", "failed_generation": '{"wrod": 1}'}
    server.will(Raw({"error": error}, 400))
    reply = await server.model().acomplete(HELLO, tools=[LOOKUP])
    assert (reply.stop, reply.calls) == ("malformed", ()) and "Missing 'word'" in reply.error and "wrod" in reply.error


@pytest.mark.parametrize("kind", FORMATS)
async def test_text_beyond_ascii_is_not_escaped(server, kind):
    reply = Reply(calls=(Call("a", "lookup", {"word": "你好"}),))
    await server.model(kind).acomplete([*HELLO, reply, ToolResult("a", '{"t": "你好"}')])
    assert (await server.requests[0].read()).decode().count("你好") == 2


@pytest.mark.parametrize("kind", ["chat", "responses"])
async def test_strict_rules_reach_an_object_inside_an_object(server, kind):
    inner = {"type": "object", "properties": {"city": {"type": "string"}, "zip": {"type": "string"}}}
    tool = ToolSpec("ship", "Ship it.", {"type": "object", "properties": {"to": inner}, "required": ["to"]})
    server.will(Turn(calls=[("ship", {"to": {"city": "Hakone", "zip": None}})]))
    reply = await server.model(kind, strict_tools=True).acomplete(HELLO, tools=[tool])
    sent = server.bodies[0]["tools"][0]
    assert sent.get("function", sent)["strict"] is True
    assert reply.calls[0].args == {"to": {"city": "Hakone"}}


async def test_the_code_decides_whether_a_429_is_retried_not_its_wording(server):
    server.will(failure(429, "Slow down.", "insufficient_quota", retry_after="0"))
    with pytest.raises(QuotaError):
        await server.model().acomplete(HELLO)
    server.will(*[failure(429, "You exceeded your quota; check your billing.", retry_after="0")] * 3)
    with pytest.raises(RateLimitError):
        await server.model().acomplete(HELLO)
    assert len(server.bodies) == 1 + 3

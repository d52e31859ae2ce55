"""Whatever a model says and whatever a view does to the thread, the next request is one that the provider accepts."""

import asyncio
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho.errors import DefinitionError
from sekisho.models import ModelError, Request
from sekisho.transcript import Call, Feedback, File, Message, Reply, System, ToolResult, User
from tests.models.server import FORMATS, MODELS, Raw
from tests.models.talk import CLOCK, HELLO, LOOKUP, PICTURE, results, step
from tests.models.turns import Turn

LOOKS = Turn("Looking.", [("lookup", {"word": "関所"})], thought="I should look it up.")
both_ways = pytest.mark.parametrize("stream", [False, True])


def thoughts(body):
    return [block["thinking"] for each in body["messages"] for block in each["content"] if "thinking" in block]


@both_ways
@pytest.mark.parametrize("kind", MODELS)
async def test_a_round_of_tools(server, kind, stream):
    server.will(LOOKS, Turn("A checkpoint."))
    model, messages = server.model(kind), [System("Be brief."), *HELLO]
    first = await step(model, messages, stream, tools=(LOOKUP,))
    second = await step(model, messages, stream, tools=(LOOKUP,))
    assert (first.text, first.calls[0].args, second.text) == ("Looking.", {"word": "関所"}, "A checkpoint.")
    assert msgspec.structs.astuple(first.usage)[:6] == (1, 100, 20, 60, 0, 5)
    assert server.bodies[1].get("stream", False) is stream
    sent = (await server.requests[1].read()).decode()
    assert all(text in sent for text in ("Be brief.", "Looking.", "関所", "Result of lookup."))
    assert ("I should look it up." in sent) == (kind not in ("chat", "mistral", "gemini"))


@both_ways
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("stop", ["length", "refusal", "filtered", "error"])
async def test_an_unclean_reply_says_so_and_can_stay_in_the_thread(server, kind, stop, stream):
    server.will(Turn(calls=[("lookup", '{"word": "cut o')], thought="Hm.", stop=stop))
    model, messages = server.model(kind), [*HELLO]
    reply = await step(model, messages, stream, tools=(LOOKUP,))
    assert reply.stop == ("refusal" if (kind, stop) == ("anthropic", "filtered") else stop)
    assert reply.error and reply.usage.output_tokens == 20
    assert (reply.calls[0].args, reply.calls[0].malformed) == ({}, '{"word": "cut o')
    assert (await step(model, messages, stream, tools=(LOOKUP,))).text == "OK"


CALLS = st.tuples(
    st.sampled_from(["lookup", "clock", "made.up name", ""]),
    st.sampled_from([{"word": "a"}, {}, "", "{", "[1]", "null"]),
)
TURNS = st.builds(
    Turn,
    text=st.sampled_from(["", "Text.", " \n", "言葉"]),
    calls=st.lists(CALLS, max_size=3),
    thought=st.sampled_from(["", "Hm."]),
    stop=st.sampled_from(["done", "done", "done", "length", "refusal", "filtered"]),
)
STEPS = st.fixed_dictionaries(
    {
        "turn": TURNS,
        "moves_to": st.none() | st.none() | st.sampled_from(list(MODELS)),
        "edit": st.sampled_from([None, None, "trim", "mask", "revise", "store", "speak", "show", "own call"]),
        "stream": st.booleans(),
        "tools": st.sampled_from([(LOOKUP, CLOCK), (LOOKUP, CLOCK), (LOOKUP,), ()]),
        "notes": st.sampled_from([(), (), ("Judge the result.",)]),
        "tool_choice": st.sampled_from(["auto", "auto", "required", "none"]),
        "max_tokens": st.sampled_from([None, None, 16, 1500]),
    }
)


def edited(messages, edit, number):
    match edit:
        case "trim":
            return messages[max(n for n, message in enumerate(messages) if not isinstance(message, ToolResult)) :]
        case "mask":
            return [each.replace(text="") if isinstance(each, ToolResult) else each for each in messages]
        case "revise":
            return [each.replace(text="Other.") if isinstance(each, Reply) else each for each in messages]
        case "store":
            return msgspec.json.decode(msgspec.json.encode(messages), type=list[Message])
        case "speak":
            return [*messages, User("And?"), System("Late."), Feedback("Again.")]
        case "show":
            return [each.replace(files=(PICTURE,)) if hasattr(each, "files") else each for each in messages]
        case "own call":
            reply = Reply(calls=(Call(f"functions.clock:{number}" + "0" * 60, "clock"),))
            return [*messages, reply, *results(reply)]
    return messages


@settings(max_examples=120)
@given(st.sampled_from(list(MODELS)), st.lists(STEPS, min_size=2, max_size=6))
def test_no_history_earns_a_400(server, kind, steps):
    async def converse(kind):
        messages = [*HELLO]
        for number, each in enumerate(map(dict, steps)):
            server.will(each.pop("turn"))
            kind, messages = each.pop("moves_to") or kind, edited(messages, each.pop("edit"), number)
            await step(server.model(kind), messages, **each)

    server.reset()
    asyncio.run(converse(kind))
    assert not server.rejected and len(server.bodies) == len(steps)


async def test_the_strict_server_does_reject(server):
    """Otherwise the test above could not fail."""
    orphan = [*HELLO, ToolResult("abcdefghi", "A result.")]
    for kind in FORMATS:
        for model, messages in ((server.model(kind), orphan), (server.model(kind, extra={"invented": 1}), HELLO)):
            with pytest.raises(ModelError, match="HTTP 400"):
                await model.acomplete(messages)
    server.rejected.clear()


@pytest.mark.parametrize(
    ("change", "kept"),
    [({}, ["1", "2"]), ({"tools": ()}, []), ({"instructions": "New."}, []), ({"notes": ("Note.",)}, ["1", "2"])],
)
async def test_thinking_goes_back_only_while_its_prefix_stands(server, change, kept):
    server.will(*(Turn(calls=[("clock", {})], thought=thought) for thought in "123"))
    model, messages = server.model("anthropic"), [*HELLO]
    await step(model, messages, tools=(CLOCK,))
    await step(model, messages, tools=(CLOCK,))
    messages = edited(messages, "store", 0)
    await step(server.model("anthropic"), messages, **{"tools": (CLOCK,)} | change)
    assert thoughts(server.bodies[-1]) == kept


@pytest.mark.parametrize(("kind", "kept"), [("anthropic", ["1", "3"]), ("older-claude", ["1", "2", "3"])])
async def test_a_note_costs_only_the_thinking_that_answered_it(server, kind, kept):
    server.will(*(Turn(calls=[("clock", {})], thought=thought) for thought in "123"))
    model, messages = server.model(kind), [*HELLO]
    for notes in ((), ("Note.",), (), ()):
        await step(model, messages, tools=(CLOCK,), notes=notes)
    assert thoughts(server.bodies[-1]) == kept
    assert "thinking" in server.bodies[-1]


async def test_cache_markers_stand_before_the_notes(server):
    server.will(LOOKS)
    model, messages = server.model("anthropic", cache="1h"), [*HELLO]
    await step(model, messages, instructions="Be brief.")
    await step(model, messages, instructions="Be brief.", notes=("Note.",))
    body, marker = server.bodies[1], {"type": "ephemeral", "ttl": "1h"}
    (prompt,), (result, note) = body["messages"][0]["content"], body["messages"][2]["content"]
    assert [block["cache_control"] for block in (body["system"][0], prompt, result)] == [marker] * 3
    assert note == {"type": "text", "text": "Note."}
    await server.model("anthropic", cache=False).acomplete(HELLO)
    assert "cache_control" not in json.dumps(server.bodies[2])


@pytest.mark.parametrize("kind", ["chat", "mistral", "responses"])
async def test_notes_leave_the_prefix_as_it_was(server, kind):
    server.will(LOOKS)
    model, messages = server.model(kind), [*HELLO]
    await step(model, messages)
    await model.respond(Request(messages))
    await model.respond(Request(messages, notes=("One.", "Two.")))
    plain, noted = (body.get("messages") or body["input"] for body in server.bodies[1:])
    assert noted[: len(plain)] == plain and noted[-1]["content"] == "One.\n\nTwo."


@pytest.mark.parametrize(("limit", "budget"), [(None, 2000), (2001, 2000), (2000, None), (16, None)])
async def test_a_clamp_shrinks_the_thinking_budget_or_turns_it_off(server, limit, budget):
    await server.model("older-claude").respond(Request(HELLO, max_tokens=limit))
    assert server.bodies[0]["max_tokens"] == (limit or 10192)
    assert server.bodies[0].get("thinking", {}).get("budget_tokens") == budget


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        ("chat", "max_completion_tokens"),
        ("llama", "max_tokens"),
        ("responses", "max_output_tokens"),
        ("anthropic", "max_tokens"),
    ],
)
async def test_nothing_lifts_the_clamp(server, kind, field):
    await server.model(kind, max_tokens=900).respond(Request(HELLO, max_tokens=50))
    await server.model(kind, max_tokens=40).respond(Request(HELLO, max_tokens=50))
    assert [body[field] for body in server.bodies] == [50, 40]
    with pytest.raises(DefinitionError, match="max_tokens="):
        server.model(kind, extra={field: 800})


async def test_a_paused_turn_goes_back_as_it_is_and_is_dropped_cleanly_if_abandoned(server):
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "sekisho"}}
    content = [{"type": "text", "text": "Searching."}, use]
    server.will(Raw({"content": content, "stop_reason": "pause_turn"}))
    model = server.model("anthropic", extra={"tools": [{"type": "web_search_20250305", "name": "web_search"}]})
    reply = await model.acomplete(HELLO)
    assert (reply.stop, reply.calls) == ("paused", ())
    server.issued["paused"] = True
    await model.acomplete([*HELLO, reply])
    assert server.bodies[1]["messages"][-1] == {"role": "assistant", "content": content}
    await model.acomplete([*HELLO, reply, User("Never mind.")])
    assert server.bodies[2]["messages"][1]["content"] == content[:1]
    found = [{"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}, content[0]]
    server.will(Raw({"content": found, "stop_reason": "end_turn"}))
    server.issued["paused"] = True
    rest = await model.acomplete([*HELLO, reply])
    await model.acomplete([*HELLO, reply, rest, *HELLO])
    await model.acomplete([*HELLO, rest, *HELLO])
    assert [body["messages"][1]["content"] for body in server.bodies[-2:]] == [content + found, found[1:]]


@pytest.mark.parametrize("kind", FORMATS)
async def test_images_reach_the_model_from_prompts_and_results(server, kind):
    photo = File("saved-as.png", b"\xff\xd8\xff a JPEG")
    reply = Reply(calls=(Call("a", "clock"), Call("b", "clock")))
    messages = [User("Look.", (photo, File("notes.txt", b"unseen"))), reply, ToolResult("a", "", files=(PICTURE,))]
    await server.model(kind).acomplete([*messages, ToolResult("b", "Noon.")])
    sent = json.dumps(server.bodies[0])
    assert (sent.count("image/jpeg"), sent.count("image/png"), sent.count("notes.txt")) == (1, 1, 0)
    await server.model(kind, images=False).acomplete([*messages, ToolResult("b", "Noon.")])
    sent = json.dumps(server.bodies[1])
    assert "image/" not in sent and "chart.png was left out" in sent


@pytest.mark.parametrize("kind", FORMATS)
async def test_a_failed_result_is_marked(server, kind):
    messages = [*HELLO, Reply(calls=(Call("a", "clock"),)), ToolResult("a", "Not today.", status="denied")]
    await server.model(kind).acomplete(messages)
    assert ('"is_error": true' if kind == "anthropic" else "Error: Not today.") in json.dumps(server.bodies[0])


@pytest.mark.parametrize("kind", FORMATS)
async def test_text_that_is_not_unicode_is_still_sent(server, kind):
    await server.model(kind).acomplete([User("caf\udce9.txt 関所")])
    assert "caf?.txt 関所" in json.dumps(server.bodies[0], ensure_ascii=False)


@pytest.mark.parametrize("kind", FORMATS)
async def test_a_message_is_encoded_once(server, kind):
    """Seen by breaking the rule that a record never changes: the change does not reach the second request."""
    args = {"word": "first"}
    messages = [*HELLO, Reply(calls=(Call("a", "lookup", args),)), ToolResult("a", "Found.")]
    await server.model(kind).acomplete(messages)
    args["word"] = "second"
    await server.model(kind).acomplete(messages)
    assert server.bodies[0] == server.bodies[1]


@pytest.mark.parametrize("kind", ["responses", "anthropic", "deepseek"])
async def test_raw_is_no_second_copy_and_takes_new_ids(server, kind):
    server.will(LOOKS)
    model = server.model(kind)
    reply = await model.acomplete(HELLO)
    assert "Looking." not in (raw := json.dumps(reply.raw, ensure_ascii=False)) and "関所" not in raw
    reply = reply.replace(calls=(reply.calls[0].replace(id="reminted1"),))
    await model.acomplete([*HELLO, reply, *results(reply)])
    assert json.dumps(server.bodies[1]).count("reminted1") == 2
    assert "I should look it up." in json.dumps(server.bodies[1])


async def test_a_list_of_dictionaries_is_refused_with_the_remedy(server):
    with pytest.raises(TypeError, match=r'User\("Hello"\)'):
        await server.model().acomplete([{"role": "user", "content": "Hello"}])


@pytest.mark.parametrize("kind", ["chat", "mistral"])
async def test_a_request_that_builds_on_the_last_is_what_it_would_be_alone(server, kind):
    def looks(call_id, *files):
        return [Reply(calls=(Call(call_id, "lookup"),)), ToolResult(call_id, "Found.", files=files)]

    model, first, second = server.model(kind), [User("Go."), *looks("a", PICTURE)], looks("b")
    requests = [
        Request(first),
        Request([*first, *second], notes=("A note.",)),
        Request([*first, *second]),
        Request([*first, *second, User("More.")]),
        Request([*first, *second, User("More."), User("And more.")]),
        Request([first[0], *second, *looks("c"), User("More."), User("And more."), *looks("d")]),
        Request(first[:1]),
        Request(first, instructions="Be brief."),
        Request([*first, Reply("Done.")], instructions="Be brief."),
    ]
    for request in requests:
        await model.respond(request)
        await model.respond(request.replace(messages=[message.replace() for message in request.messages]))
    assert server.bodies[::2] == server.bodies[1::2]

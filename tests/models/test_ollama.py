"""Against a stand-in for Ollama's own API, and against a real server where SEKISHO_OLLAMA_MODEL names a model."""

import json
import os

import pytest
from aiohttp import web

from sekisho import Agent, tool
from sekisho.models import ContextLengthError, ModelError, Ollama, Request, UnavailableError, resolve
from sekisho.transcript import OutputSpec, ToolSpec, User
from tests.models.talk import HELLO, LOOKUP, PICTURE, step


class FakeOllama:
    """Like the real one, it drops old messages from a long request unless it is told not to."""

    def __init__(self):
        self.window, self.script, self.bodies, self.truncated = None, [], [], False

    async def loaded(self, request):
        models = [
            {"name": "other:latest", "context_length": 99},
            {"name": "qwen3:latest", "context_length": self.window},
        ]
        return web.json_response({"models": models[: 1 + bool(self.window)]})

    async def chat(self, request):
        body = await request.json()
        if body["model"] != "qwen3":
            return web.json_response({"error": f"model '{body['model']}' not found"}, status=404)
        self.window = min(body["options"].get("num_ctx", 4096), 40960)
        if not body.get("messages"):
            return web.json_response({"message": {"role": "assistant"}, "done": True, "done_reason": "load"})
        if (tokens := len(json.dumps(body["messages"])) // 4) > self.window:
            if body.get("truncate") is False:
                return web.json_response({"error": "the input length exceeds the context length"}, status=400)
            self.truncated = True
        self.bodies.append(body)
        end = {"message": {"content": ""}, "done": True, "prompt_eval_count": tokens, "eval_count": 7}
        lines = self.script.pop(0) if self.script else [{"message": {"content": "OK"}}, {}]
        data = "".join(json.dumps(line if line.keys() - {"done_reason"} else end | line) + "\n" for line in lines)
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        for start in range(0, len(data), 23):
            await response.write(data[start : start + 23].encode())
        return response


@pytest.fixture
async def ollama(server, monkeypatch):
    fake, app = FakeOllama(), web.Application()
    app.add_routes([web.get("/api/ps", fake.loaded), web.post("/api/chat", fake.chat)])
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{runner.addresses[0][1]}")
    yield fake
    await runner.cleanup()
    assert not fake.truncated


def calls(name, **arguments):
    return {"message": {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}}


@pytest.mark.parametrize(("given", "window"), [(None, 4096), (8192, 8192), (1_000_000, 40960)])
async def test_the_window_is_the_servers(ollama, given, window):
    ollama.window = 32768  # As another client left it.
    model = Ollama("qwen3", context_window=given)
    await model.acomplete(HELLO)
    assert model.context_window == window


@pytest.mark.parametrize("characters", [20_000, 60_000])
async def test_a_prompt_beyond_the_window_is_refused_with_the_remedy(ollama, characters):
    with pytest.raises(ContextLengthError, match=r"4,096 tokens.*context_window="):
        await Agent("ollama:qwen3").arun("x" * characters)


async def test_a_long_run_keeps_its_task(ollama):
    @tool(effect="read")
    def read(page: int) -> str:
        """Read a page."""
        return "word " * 1000

    ollama.script += [[calls("read", page=page), {}] for page in range(8)]
    assert (await Agent("ollama:qwen3", tools=[read]).arun("Find the heron.")).output == "OK"
    assert len(ollama.bodies) == 9 and all("Find the heron." in json.dumps(body) for body in ollama.bodies)


async def test_settings_take_their_names_on_the_wire(ollama):
    extra = {"keep_alive": "1h", "options": {"top_k": 5, "num_predict": 900}}
    model = Ollama("qwen3", temperature=0, seed=1, stop=["."], reasoning_effort="none", extra=extra)
    schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
    await model.respond(Request(HELLO, max_tokens=50, output=OutputSpec("answer", schema)))
    options = {"temperature": 0, "seed": 1, "stop": ["."], "top_k": 5, "num_predict": 50}
    fields = {"options": options, "think": False, "keep_alive": "1h", "format": schema}
    assert ollama.bodies[0].items() >= fields.items()


async def test_a_round_of_tools_with_thinking_and_an_image(ollama):
    ollama.script.append([{"message": {"thinking": "Hm."}}, calls("lookup", word="a"), calls("lookup", word="b"), {}])
    model, messages = resolve("ollama:qwen3"), [User("Look.", (PICTURE,))]
    reply = await step(model, messages, stream=True, tools=(LOOKUP,))
    assert [call.args["word"] for call in reply.calls] == ["a", "b"]
    assert (reply.usage.output_tokens, reply.usage.usd) == (7, 0)
    await step(model, messages, tools=(LOOKUP,))
    asked, said, *results = ollama.bodies[1]["messages"]
    assert len(asked["images"]) == 1 and said["thinking"] == "Hm."
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in said["tool_calls"]]


async def test_a_nested_type_is_written_out_unless_it_recurs(ollama):
    def spec(place):
        properties = {"to": {"$ref": "#/$defs/Place", "description": "Where."}}
        return ToolSpec("ship", "Ship it.", {"type": "object", "properties": properties, "$defs": {"Place": place}})

    plain = {"type": "object", "properties": {"city": {"type": "string"}}}
    recursive = spec({"type": "object", "properties": {"within": {"$ref": "#/$defs/Place"}}})
    await Ollama("qwen3").acomplete(HELLO, tools=[spec(plain), recursive])
    first, second = (each["function"]["parameters"] for each in ollama.bodies[0]["tools"])
    assert first == {"type": "object", "properties": {"to": plain | {"description": "Where."}}}
    assert second == recursive.schema


async def test_how_a_reply_ends(ollama):
    half, model = {"message": {"content": "Half"}}, Ollama("qwen3", retries=0)
    ollama.script += [[half, {"done_reason": "length"}], [half, {"error": "The runner stopped."}], [half]]
    assert [(await model.acomplete(HELLO)).stop for _ in range(2)] == ["length", "error"]
    with pytest.raises(UnavailableError, match="broke off"):
        await model.acomplete(HELLO)
    with pytest.raises(ModelError, match="model 'absent' not found"):
        await Ollama("absent").acomplete(HELLO)


async def test_a_gateway_with_chat_completions_alone_still_works(server):
    model = Ollama("qwen3", base_url=server.url, context_window=1000, temperature=0)
    assert (await model.acomplete(HELLO)).text == "OK" and server.bodies[0]["temperature"] == 0
    with pytest.raises(ContextLengthError):
        await model.acomplete([User("word " * 2000)])


REAL_MODEL = os.environ.get("SEKISHO_OLLAMA_MODEL")


@pytest.mark.skipif(not REAL_MODEL, reason="SEKISHO_OLLAMA_MODEL does not name a model on the server at OLLAMA_HOST")
async def test_a_real_server_tells_its_window_and_refuses_to_truncate():
    own, small = Ollama(REAL_MODEL, max_tokens=2), Ollama(REAL_MODEL, context_window=512, temperature=0, max_tokens=16)
    assert (await own.acomplete([User("Count to ten.")])).stop == "length" and own.context_window >= 2048
    *deltas, reply = [event async for event in small.stream([User("What is the capital of France?")])]
    assert "Paris" in reply.text and len(deltas) > 1 and reply.usage.input_tokens and small.context_window == 512
    with pytest.raises(ContextLengthError, match="HTTP 400"):  # Few characters and many tokens: the server must judge.
        await small.acomplete([User("1 2 3 " * 300), reply, User("And of Spain?")])

"""The stand-in for a model, on Chat Completions and Responses. It refuses a request that skips any of the work."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web

from benchmarks.runtime import work

REMARK = "Let me look at the next of these records now."
LIMIT = 5

encode = msgspec.json.encode


class Item(msgspec.Struct, gc=False):
    role: str = ""
    type: str = ""
    content: Any = None
    output: Any = None
    tool_calls: msgspec.Raw = msgspec.Raw()


class Body(msgspec.Struct):
    tools: list[msgspec.Raw] = []
    messages: list[Item] = []
    input: list[Item] = []
    stream: bool = False


class Server:
    def __init__(self) -> None:
        self.expect(work.Job(0))

    def expect(self, job: work.Job) -> None:
        self.job, self.answered, self.problems = job, Counter[int](), list[str]()

    def check(self) -> None:
        """Raise unless every run of the job made each of its requests, once."""
        if self.problems or any(self.answered[run] != self.job.steps for run in range(self.job.runs)):
            raise RuntimeError(self.problems[0] if self.problems else "The server did not see every step of every run.")

    async def start(self) -> str:
        app = web.Application(client_max_size=1 << 26)
        app.router.add_post("/v1/{route:chat/completions|responses}", self._answer)
        self._runner = web.AppRunner(app, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=8192).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read(), type=Body)
        items = body.messages or body.input
        task = next(str(item.content) for item in items if item.role == "user")
        run, steps = map(int, re.findall(r"\d+", task))
        step = self.answered[run]
        if problem := self._problem(body, items, step):
            self.problems.append(f"At step {step + 1}, {problem}.")
            return web.json_response({"error": {"message": problem}}, status=400)
        self.answered[run] += 1
        if self.job.latency:
            await asyncio.sleep(self.job.latency)
        key, call = f"{run}x{step}", _call(step) if step + 1 < steps else None
        if not body.stream:
            reply = _response(key, call) if self.job.responses else _completion(key, call)
            return web.Response(body=encode(reply), content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for chunk in _chunks(key, call):
            await response.write(b"data: %b\n\n" % encode(chunk))
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    def _problem(self, body: Body, items: list[Item], step: int) -> str | None:
        if (body.stream, bool(body.input)) != (self.job.stream, self.job.responses):
            return "the request was not of the kind that the job names"
        if len(body.tools) != len(work.TOOL_NAMES):
            return f"{len(body.tools)} tools were offered"
        results = [item.content or item.output for item in items if item.role == "tool" or item.output]
        calls = sum(item.type == "function_call" or len(item.tool_calls) > len("null") for item in items)
        if not len(results) == calls == step or any(len(text) != work.RESULT_BYTES for text in results):
            return "the history was not sent whole"
        if step and results[-1] != work.result(_call(step - 1)["name"], f"case {step - 1}", LIMIT):
            return "the last result was not the tool's"
        return None


def _call(step: int) -> dict[str, str]:
    name = work.TOOL_NAMES[step % len(work.TOOL_NAMES)]
    return {"name": name, "arguments": f'{{"query":"case {step}","limit":{LIMIT}}}'}


def _envelope(key: str, kind: str, **fields: Any) -> dict[str, Any]:
    return {"id": f"chatcmpl-{key}", "object": kind, "created": 1_800_000_000, "model": work.MODEL, **fields}


_CHAT_USAGE = {"prompt_tokens": 1000, "completion_tokens": 20, "total_tokens": 1020}


def _completion(key: str, call: dict[str, str] | None) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": None if call else work.ANSWER}
    if call:
        message["tool_calls"] = [{"id": f"call_{key}", "type": "function", "function": call}]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
    return _envelope(key, "chat.completion", choices=[choice], usage=_CHAT_USAGE)


def _chunks(key: str, call: dict[str, str] | None) -> Iterator[dict[str, Any]]:
    """A remark word by word, then the call's arguments four characters at a time: about 20 events."""

    def chunk(finish: str | None = None, **delta: Any) -> dict[str, Any]:
        return _envelope(key, "chat.completion.chunk", choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    yield chunk(role="assistant", content="")
    for word in re.findall(r"\S+ ?", REMARK if call else work.ANSWER):
        yield chunk(content=word)
    if call:
        opening = {"index": 0, "id": f"call_{key}", "type": "function", "function": call | {"arguments": ""}}
        yield chunk(tool_calls=[opening])
        for piece in re.findall(r".{1,4}", call["arguments"]):
            yield chunk(tool_calls=[{"index": 0, "function": {"arguments": piece}}])
    yield chunk("tool_calls" if call else "stop")
    yield _envelope(key, "chat.completion.chunk", choices=[], usage=_CHAT_USAGE)


def _response(key: str, call: dict[str, str] | None) -> dict[str, Any]:
    if call:
        item = {"type": "function_call", "id": f"fc_{key}", "call_id": f"call_{key}", **call}
    else:
        text = {"type": "output_text", "text": work.ANSWER, "annotations": []}
        item = {"type": "message", "id": f"msg_{key}", "role": "assistant", "content": [text]}
    return {
        "id": f"resp_{key}",
        "object": "response",
        "created_at": 1_800_000_000,
        "model": work.MODEL,
        "status": "completed",
        "output": [item | {"status": "completed"}],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": 1000,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 20,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": 1020,
        },
    }

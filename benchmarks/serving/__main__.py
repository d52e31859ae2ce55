"""Sekisho's AG-UI route beside pydantic-ai's for CPU, and alone for memory with 1,000 streams open.

    python -m benchmarks.serving

It needs Linux and the `serve` extra. The first use installs the peer under benchmarks/out/, as pinned in peers.txt.

Each server is one uvicorn process, with telemetry off, whose model is a chat-completions server on loopback.
A run is one call of a tool, and then an answer of 100 words that come 10 ms apart. Each run is a new user's, and its
text is checked word for word. CPU is the server process's own, over 100 runs, 10 at a time, after 20 untimed ones. It
is the median of three processes, and the contenders take turns. For memory, the model holds every answer after its
first word until all 1,000 readers have had that word. Exits with 1 if a target is missed.
"""

import asyncio
import contextlib
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import uuid
import venv
from pathlib import Path

import aiohttp
from aiohttp import web

from benchmarks.runtime.__main__ import ENVIRONMENT, ROOT

OUT = ROOT / "benchmarks" / "out" / "serving"
PEER, PEER_PYTHON = "pydantic-ai", OUT / "peers" / "bin" / "python"
OURS = ("sekisho-memory", "sekisho-sqlite")
CONTENDERS = (*OURS, PEER)
WORDS, GAP_SECONDS = 100, 0.01
RUNS, WARM_UP, AT_ONCE, SAMPLES, STREAMS = 100, 20, 10, 3, 1000
TARGET_RATIO, TARGET_MB = 5, 400


def words_for(name: str) -> list[str]:
    """Each run has words of its own, so one that reached another reader would be noticed."""
    return [f"{name[:4]}{number} " for number in range(WORDS)]


class Model:
    def __init__(self) -> None:
        self.go_on = asyncio.Event()

    async def answer(self, request: web.Request) -> web.StreamResponse:
        messages = (await request.json())["messages"]
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)

        async def send(delta: dict, reason: str | None = None, **more: object) -> None:
            head = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o"}
            chunk = head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]} | more
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        if has_result := messages[-1]["role"] == "tool":
            for word in words_for(next(each["content"] for each in messages if each["role"] == "user")):
                await send({"content": word})
                await self.go_on.wait()
                await asyncio.sleep(GAP_SECONDS)
        else:
            function = {"name": "find_order", "arguments": '{"order_id": "A1"}'}
            await send({"tool_calls": [{"index": 0, "id": "call1", "type": "function", "function": function}]})
        usage = {"prompt_tokens": 50, "completion_tokens": WORDS, "total_tokens": 50 + WORDS}
        await send({}, "stop" if has_result else "tool_calls", usage=usage)
        await response.write(b"data: [DONE]\n\n")
        return response


async def read_run(client: aiohttp.ClientSession, all_open: asyncio.Barrier | None = None) -> None:
    name, words, kinds = uuid.uuid4().hex, [], []
    body = {"threadId": name, "runId": name, "messages": [{"id": "1", "role": "user", "content": name}]}
    body |= {"state": {}, "tools": [], "context": [], "forwardedProps": {}}
    async with client.post("/ag-ui", json=body, headers={"authorization": name}) as response:
        async for line in response.content:
            if line.startswith(b"data: "):
                kinds.append((event := json.loads(line[6:]))["type"])
                if kinds[-1] == "TEXT_MESSAGE_CONTENT":
                    words.append(event["delta"])
                    if all_open and len(words) == 1:
                        await all_open.wait()
    assert words == words_for(name) and "TOOL_CALL_RESULT" in kinds and kinds[-1] == "RUN_FINISHED", (words, kinds)


@contextlib.asynccontextmanager
async def serving(name: str, model_url: str):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    python, environment = (PEER_PYTHON, {}) if name == PEER else (sys.executable, {"PYTHONPATH": str(ROOT / "src")})
    with tempfile.TemporaryDirectory(dir=OUT) as folder:
        command = [python, "-m", "benchmarks.serving.apps", name, model_url, str(port), folder]
        with subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT | environment | {"HOME": str(OUT)}) as server:
            options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(total=900)}
            try:
                async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", **options) as client:
                    await until_listening(client, server)
                    yield client, Path(f"/proc/{server.pid}")
            finally:
                server.kill()


async def until_listening(client: aiohttp.ClientSession, server: subprocess.Popen) -> None:
    while server.poll() is None:
        with contextlib.suppress(aiohttp.ClientConnectionError):
            return (await client.get("/")).close()
        await asyncio.sleep(0.2)
    raise SystemExit("A server did not start.")


async def cpu_ms(name: str, model_url: str) -> float:
    async def work(runs: int) -> None:
        for _ in range(runs):
            await read_run(client)

    spent = []
    async with serving(name, model_url) as (client, process):
        for runs in (WARM_UP, RUNS):
            await asyncio.gather(*(work(runs // AT_ONCE) for _ in range(AT_ONCE)))
            user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
            spent.append((int(user) + int(system)) / os.sysconf("SC_CLK_TCK"))
    return (spent[1] - spent[0]) / RUNS * 1000


async def peak_mb(name: str, model_url: str, model: Model) -> float:
    async with serving(name, model_url) as (client, process), asyncio.TaskGroup() as group:
        model.go_on.clear()
        all_open = asyncio.Barrier(STREAMS + 1)
        readers = [group.create_task(read_run(client, all_open)) for _ in range(STREAMS)]
        await all_open.wait()
        model.go_on.set()
        await asyncio.gather(*readers)
        return int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def install_peer() -> None:
    pins, installed = Path(__file__).with_name("peers.txt"), OUT / "peers" / "installed.txt"
    if not (installed.exists() and installed.read_text() == pins.read_text()):
        venv.create(OUT / "peers", clear=True, symlinks=True, with_pip=True)
        subprocess.run([PEER_PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", "-r", pins], check=True)
        installed.write_text(pins.read_text())


async def main() -> bool:
    model, app = Model(), web.Application()
    model.go_on.set()
    app.router.add_post("/v1/chat/completions", model.answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2 * STREAMS).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    samples = [{name: await cpu_ms(name, url) for name in CONTENDERS} for _ in range(SAMPLES)]
    cpu = {name: statistics.median(sample[name] for sample in samples) for name in CONTENDERS}
    for name in CONTENDERS:
        print(f"{name:15} {cpu[name]:6.1f} ms of CPU a run, {cpu[PEER] / cpu[name]:.1f} times less", flush=True)
    peaks = {}
    for name in OURS:
        peaks[name] = await peak_mb(name, url, model)
        print(f"{name:15} {peaks[name]:6.0f} MB with {STREAMS:,} streams open, and no word lost", flush=True)
    await runner.cleanup()
    return all(cpu[PEER] / cpu[name] >= TARGET_RATIO and peaks[name] < TARGET_MB for name in OURS)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    install_peer()
    sys.exit(0 if asyncio.run(main()) else 1)

"""A provider on loopback that speaks all three formats, answers from a script, and rejects what a real one would."""

import asyncio
import json
import ssl
import subprocess
import threading
from dataclasses import dataclass, field

from aiohttp import web

from sekisho.models import Anthropic, OpenAIChat, OpenAIResponses
from tests.models.rules import RULES
from tests.models.sdk_types import sdk_fault
from tests.models.turns import WRITERS, Turn

DIALECTS = {"completions": "chat", "responses": "responses", "messages": "anthropic"}
MODELS = {
    "chat": (OpenAIChat, "gpt-5", {}),
    "llama": (OpenAIChat, "qwen3", {}),
    "mistral": (OpenAIChat, "mistral-large-latest", {}),
    "deepseek": (OpenAIChat, "deepseek-reasoner", {}),
    "gemini": (OpenAIChat, "gemini-3-pro", {}),
    "responses": (OpenAIResponses, "gpt-5", {}),
    "anthropic": (Anthropic, "claude-opus-5-5", {"thinking": True}),
    "older-claude": (Anthropic, "claude-sonnet-4-5", {"thinking": 2000}),
}
FORMATS = ["chat", "responses", "anthropic"]
KEY = "sk-test-0123456789abcdef"


@dataclass
class Raw:
    """An answer as it stands. A list is sent in pieces, where a number is a pause and None drops the connection."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    content_type: str = "application/json"


def sse(*events):
    def encoded(event):
        if event is None or isinstance(event, float | bytes):
            return event
        return f"data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}\n\n".encode()

    return Raw([encoded(event) for event in events], content_type="text/event-stream")


def failure(status, message="No.", code=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Raw({"error": {"message": message, "code": code}}, status, headers)


def self_signed(folder):
    """A certificate for loopback, and a server's context that presents it."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return certificate, context


class Server:
    def __init__(self):
        self.reset()
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.port = self.call(self.listen())
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def reset(self):
        self.script, self.requests, self.bodies, self.rejected, self.issued = [], [], [], [], {}

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    async def listen(self, ssl_context=None):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_post("/{path:.*}", self.handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context, backlog=512).start()
        return runner.addresses[0][1]

    def model(self, kind="chat", name=None, **settings):
        adapter, usual_name, usual = MODELS[kind]
        return adapter(name or usual_name, **{"base_url": self.url, "api_key": KEY, **usual, **settings})

    def will(self, *answers):
        """Each answer is a `Turn`, a `Raw`, or an async function that gives one. After them, the model says "OK"."""
        self.script += answers

    async def handle(self, request):
        body, dialect = await request.json(), DIALECTS[request.path.rpartition("/")[2]]
        self.requests.append(request)
        self.bodies.append(body)
        try:
            RULES[dialect](body, self.issued)
            if body["model"].startswith(("gpt", "claude")):
                assert not (fault := sdk_fault(dialect, body)), fault
        except (AssertionError, KeyError, ValueError) as error:
            self.rejected.append(f"{error!r} in {json.dumps(body)}")
            return await self.send(request, failure(400, str(error)))
        answer = self.script.pop(0) if self.script else Turn("OK")
        if callable(answer):
            answer = await answer()
        if isinstance(answer, Turn):
            whole, events = WRITERS[dialect](answer, body, self.issued)
            answer = sse(*events) if body.get("stream") else Raw(whole)
        return await self.send(request, answer)

    async def send(self, request, raw):
        headers = {"Content-Type": raw.content_type, **raw.headers}
        if not isinstance(raw.body, list):
            body = raw.body if isinstance(raw.body, str) else json.dumps(raw.body)
            return web.Response(status=raw.status, body=body.encode(), headers=headers)
        response = web.StreamResponse(status=raw.status, headers=headers)
        await response.prepare(request)
        for piece in raw.body:
            if piece is None:
                request.transport.close()
            elif isinstance(piece, float):
                await asyncio.sleep(piece)
            else:
                await response.write(piece)
        return response

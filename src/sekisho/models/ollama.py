"""Ollama, through its own API.

Its Chat Completions route drops the oldest messages of a long request without saying so, and has no way to set or
read the window. Its own route can be told to refuse instead.
"""

import os
from collections.abc import Sequence
from typing import Any, Unpack
from urllib.parse import urlsplit

from sekisho.models.base import OnDelta, Request
from sekisho.models.chat import ChatCodec
from sekisho.models.codec import CallDraft, Codec, Reader
from sekisho.models.errors import ContextLengthError, ModelError, RateLimitError, UnavailableError, error_from
from sekisho.models.files import in_base64
from sekisho.models.hosted import HostedModel, Key, Settings, checked
from sekisho.models.prices import Prices
from sekisho.models.schemas import tool_schema, without_references
from sekisho.models.wire import CONTINUE, NO_TEXT, Body, dumps, legal_name, request_body, result_text
from sekisho.transcript import Message, Reply, ToolResult, ToolSpec, Usage, User

_MOST_CHARACTERS_PER_TOKEN = 6  # Prose has about four.
_WIDER_WINDOW = "Pass Ollama(..., context_window=32768), or start the server with OLLAMA_CONTEXT_LENGTH."


class OllamaSettings(Settings, total=False):
    stop: Sequence[str]
    seed: int


class Ollama(HostedModel):
    """A model on an Ollama server: the one at `base_url`, else at OLLAMA_HOST, else on this machine.

    `context_window` sets the size with which the server loads the model. Without it, the server's own is used.
    """

    def __init__(
        self, name: str, *, base_url: str | None = None, api_key: Key | None = None, **settings: Unpack[OllamaSettings]
    ) -> None:
        given = {"prices": Prices(0, 0)} | checked(settings, OllamaSettings, self)
        self._root = _address(base_url or os.environ.get("OLLAMA_HOST", ""))
        key: dict[str, Any] = {"api_key": api_key, "key_variables": ["OLLAMA_API_KEY"], "needs_key": False}
        super().__init__(name, OllamaCodec, self._root, given, **key)
        self._gateway = HostedModel(name, ChatCodec, f"{self._root}/v1", given, **key)
        self._is_native: bool | None = None  # A gateway in front of the server may offer Chat Completions alone.
        self._window = settings.get("context_window")

    @property
    def context_window(self) -> int | None:
        """Unless it was given, None until the first request has learnt it from the server."""
        return self._window

    async def respond(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        if self._is_native is None:
            await self._ask_server()
        try:
            if self._window and _fewest_tokens(request) > self._window:  # An older server would cut it, not refuse.
                raise ContextLengthError(f"{self.name}: The request is too long.")
            if self._is_native is False:
                return await self._gateway.respond(request, on_delta)
            return await super().respond(request, on_delta)
        except ContextLengthError as error:
            window = f" The window is {self._window:,} tokens." if self._window else ""
            error.args = (f"{str(error).rstrip('.')}.{window} {_WIDER_WINDOW}",)
            raise

    async def _ask_server(self) -> None:
        """The window depends on the server's memory and settings, so only a model that is loaded has one."""
        try:
            is_native = "models" in await self._api("ps")
        except (UnavailableError, RateLimitError) as error:
            if error.status != 501:
                return  # The request itself will be retried, and will say what is wrong.
            is_native = False
        except ModelError:
            is_native = False
        try:
            if is_native:
                await self._api("chat", self._codec.encode(Request(()), None)[0])  # With no messages, it only loads.
                self._window = _window_among((await self._api("ps")).get("models"), self.name) or self._window
        except ModelError:
            return
        self._is_native = is_native

    async def _api(self, path: str, body: Body | None = None) -> dict[str, Any]:
        from sekisho.models.transport import Attempt, Route

        reader = _ObjectReader(self._codec, Request(()), None)
        attempt = Attempt(Route(f"{self._root}/api/{path}"), reader, self._settings.get("timeout"))
        await attempt.send(self._headers(await self._current_key(), body), body)
        return reader.value


def _address(host: str) -> str:
    host = host.strip() or "127.0.0.1"
    address = urlsplit(host if "://" in host else f"http://{host}")
    if "://" not in host and address.port is None:
        address = address._replace(netloc=f"{address.netloc}:11434")
    return address.geturl().rstrip("/").removesuffix("/v1")


def _window_among(loaded: Any, name: str) -> int | None:
    for model in loaded if isinstance(loaded, list) else ():
        if isinstance(model, dict) and _short_name(str(model.get("name"))) == _short_name(name):
            return window if type(window := model.get("context_length")) is int else None
    return None


def _short_name(name: str) -> str:
    return name.lower().removeprefix("registry.ollama.ai/").removeprefix("library/").removesuffix(":latest")


def _fewest_tokens(request: Request) -> int:
    characters = len(request.instructions) + sum(len(message.text) for message in request.messages)
    return characters // _MOST_CHARACTERS_PER_TOKEN


class OllamaCodec(Codec):
    provider = "ollama"
    path = "api/chat"

    def _encode(self, request: Request, on_delta: OnDelta | None) -> tuple[Body, Reader]:
        options = self.chosen("temperature", "top_p", "stop", "seed", context_window="num_ctx")
        effort = self.settings.get("reasoning_effort")
        fields = self.with_extra(
            {
                "model": self.name,
                "stream": self.streams(request, on_delta),
                "truncate": False,  # Refuse a long request, instead of dropping its oldest messages.
                "shift": False,  # End a reply that fills the window, instead of forgetting the prompt to go on.
                "think": False if effort == "none" else effort,
                "format": self.native_output(request),
                "options": options,
            }
        )
        if limit := self.max_tokens(request):
            fields["options"] = fields.get("options", {}) | {"num_predict": limit}
        tools = self.once(request.tools, _tool) + [dumps(tool) for tool in fields.pop("tools", ())]
        offered = [] if request.tool_choice == "none" else tools  # The API has no field for the choice.
        body = request_body(fields, tools=offered, messages=self._messages(request))
        return body, OllamaReader(self, request, on_delta)

    def _messages(self, request: Request) -> list[bytes]:
        system, messages = self.split_system(request)
        role = "user" if self.quirks.system_messages == "never" else "system"
        encoded = [dumps({"role": role, "content": system})] if system else []
        encoded += self.once(messages, lambda message: dumps(self._message(message)))
        if (notes := self.notes(request)) or (messages and isinstance(messages[-1], Reply)):
            encoded.append(dumps({"role": "user", "content": notes or CONTINUE}))
        return encoded

    def _message(self, message: Message) -> dict[str, Any]:
        if isinstance(message, Reply):
            return self._assistant(message)
        if isinstance(message, ToolResult):
            text, files = self.attached(result_text(message), message.files)
            fields: dict[str, Any] = {"role": "tool", "tool_call_id": message.call_id, "tool_name": message.name}
        else:
            text, files = self.attached(message.text, message.files if isinstance(message, User) else ())
            fields = {"role": "user"}
        images = [in_base64(file) for file in files if file.is_image]
        return fields | {"content": text} | ({"images": images} if images else {})

    def _assistant(self, reply: Reply) -> dict[str, Any]:
        if not reply.calls:
            return {"role": "assistant", "content": reply.text or NO_TEXT}
        calls = [
            {"id": call.id, "function": {"name": legal_name(call.name), "arguments": call.args}} for call in reply.calls
        ]
        thinking = {"thinking": reply.reasoning} if self.raw_of(reply) else {}
        return {"role": "assistant", "content": reply.text, "tool_calls": calls, **thinking}


def _tool(tool: ToolSpec) -> bytes:
    schema = without_references(tool_schema(tool.schema))  # The server drops a parameter's $ref, and so its type.
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return dumps({"type": "function", "function": function})


class OllamaReader(Reader):
    """A whole reply has the shape of a stream's last line. Calls arrive complete."""

    def whole(self, body: dict[str, Any]) -> None:
        if "message" not in body and not body.get("error"):
            raise ModelError(f"The answer is not in Ollama's format: {dumps(body).decode()}")
        self.event(body)

    def event(self, event: dict[str, Any]) -> None:
        if event.get("error"):
            self.fail(error_from(event))
            return
        message = event.get("message") or {}
        self.think(message.get("thinking"))
        self.say(message.get("content"))
        for call in message.get("tool_calls") or ():
            self.calls.append(draft := CallDraft(call.get("id") or "", call["function"].get("name") or ""))
            draft.add(call["function"].get("arguments"))
            self.progress += 1
        if event.get("done"):
            self.stop = "length" if event.get("done_reason") == "length" else "done"
            self.usage = Usage(1, event.get("prompt_eval_count") or 0, event.get("eval_count") or 0)
            self.done()

    def raw(self) -> dict[str, Any]:
        return {"thinking": True} if self.calls and self.reasoning else {}


class _ObjectReader(Reader):
    """Keeps the answer to a question about the server."""

    def __init__(self, codec: Codec, request: Request, on_delta: OnDelta | None) -> None:
        super().__init__(codec, request, on_delta)
        self.value: dict[str, Any] = {}

    def whole(self, body: dict[str, Any]) -> None:
        self.value = body

    def event(self, event: dict[str, Any]) -> None:
        self.value = event

    def raw(self) -> dict[str, Any]:
        return {}

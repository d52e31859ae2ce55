"""The two halves of a wire format, neither of which does I/O: a `Codec` writes requests, a `Reader` reads replies.

A record is encoded once and keeps the result in its `__dict__`, so a step of a long run costs a join.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

from sekisho.models.base import OnDelta, Request
from sekisho.models.errors import ContentFilterError, ModelError, UnavailableError
from sekisho.models.habits import Habits
from sekisho.models.schemas import Schema, drop_added_nulls, strict_schema, tool_schema
from sekisho.models.wire import dumps, parse_call, parse_json, with_images
from sekisho.transcript import (
    Call,
    Delta,
    File,
    Message,
    OutputSpec,
    Record,
    Reply,
    Stop,
    System,
    ToolSpec,
    Usage,
    new_id,
)

R = TypeVar("R", bound=Record)
T = TypeVar("T")

_EXPLANATIONS: dict[Stop, str] = {
    "length": "The reply was cut off at the limit on output tokens.",
    "refusal": "The model refused to answer.",
    "filtered": "The provider's content filter stopped the reply.",
    "malformed": "The provider rejected the reply, because it did not match its schema.",
    "paused": "The provider paused the turn.",
    "error": "The provider ended the reply with an error.",
}


class Codec(ABC):
    """Writes requests for one model on one server."""

    provider: ClassVar[str]
    path: ClassVar[str]
    max_image_bytes: ClassVar[int] = 20_000_000
    strict_rules: ClassVar[dict[str, bool]] = {"require_all": True, "recursion": True}

    def __init__(self, name: str, host: str, settings: Mapping[str, Any], habits: Habits) -> None:
        self.name, self.host, self.settings, self.habits = name, host, settings, habits
        # Signed or encrypted output means something only to the model and server that made it.
        self.origin = f"{host}/{name}"
        self._key = sys.intern(f"{self.provider} {self.origin} {habits} {settings.get('strict_tools')}")

    @abstractmethod
    def encode(self, request: Request, on_delta: OnDelta | None) -> tuple[bytes, "Reader"]:
        """The body to send, and the reader of its answer."""

    def changed(self, habits: Mapping[str, Any]) -> Self:
        return type(self)(self.name, self.host, self.settings, self.habits.replace(**habits))

    def once(self, records: Sequence[R], encode: Callable[[R], T]) -> list[T]:
        """Each record encoded, reusing what earlier requests did."""
        key = self._key
        return [record.__dict__.get(key) or record.__dict__.setdefault(key, encode(record)) for record in records]

    def raw_of(self, reply: Reply) -> dict[str, Any]:
        """What this model asked to be sent back with a reply. Another model's reply has nothing."""
        is_ours = reply.provider == self.provider and isinstance(reply.raw, dict)
        return reply.raw if is_ours and self.habits.replay and reply.raw.get("origin") == self.origin else {}

    def images(self, text: str, files: tuple[File, ...]) -> tuple[str, list[File]]:
        return with_images(text, files, self.max_image_bytes if self.habits.images else 0)

    def max_tokens(self, request: Request) -> int | None:
        return min(filter(None, (request.max_tokens, self.settings.get("max_tokens"))), default=None)

    def tool_choice(self, request: Request) -> str | None:
        """The choice to send, where it is not the default. One that the model refuses goes in the notes instead."""
        refused = request.tool_choice == "required" and not self.habits.forced_calls
        return None if refused or request.tool_choice == "auto" else request.tool_choice

    def notes(self, request: Request) -> str:
        notes = [note for note in request.notes if note.strip()]
        if request.tools and request.tool_choice == "required" and not self.habits.forced_calls:
            notes.append("Answer by calling a tool.")
        return "\n\n".join(notes)

    def chosen(self, *names: str, **renamed: str) -> dict[str, Any]:
        """The settings that were given, under their names on the wire."""
        pairs = [*zip(names, names, strict=True), *renamed.items()]
        return {theirs: self.settings[ours] for ours, theirs in pairs if self.settings.get(ours) is not None}

    def with_extra(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields with the user's pass-through laid over them."""
        for name, value in self.settings.get("extra", {}).items():
            ours = fields.get(name)
            if isinstance(ours, dict) and isinstance(value, dict):
                value = ours | value
            elif isinstance(ours, list) and isinstance(value, list):
                value = ours + value
            fields[name] = value
        return {name: value for name, value in fields.items() if value is not None}

    def function(self, tool: ToolSpec) -> dict[str, Any]:
        """A tool as both OpenAI formats describe it."""
        strict = strict_schema(tool.schema, **self.strict_rules) if self.settings.get("strict_tools") else None
        schema = strict or tool_schema(tool.schema)
        return {"name": tool.name, "description": tool.description, "parameters": schema, "strict": bool(strict)}

    def native_output(self, request: Request) -> Schema | None:
        """The schema for the server to enforce, where it can."""
        support = self.habits.native_output
        may_call = bool(request.tools) and request.tool_choice != "none"
        if request.output is None or support == "never" or (support == "without_tools" and may_call):
            return None
        return self.once([request.output], lambda output: [strict_schema(output.schema, **self.strict_rules)])[0][0]

    def split_system(self, request: Request) -> tuple[str, Sequence[Message]]:
        """The system prompt, and the messages after it."""
        messages, parts = request.messages, [request.instructions]
        while messages and isinstance(first := messages[0], System):
            parts.append(first.text)
            messages = messages[1:]
        # A grammar shapes the answer without showing the model the schema, so only "always" goes without saying.
        if request.output and not (self.habits.native_output == "always" and self.native_output(request)):
            parts.append(_ask_for(request.output))
        return "\n\n".join(part for part in parts if part.strip()), messages


def _ask_for(output: OutputSpec) -> str:
    schema = dumps(output.schema).decode()
    return f"Give your final answer as one JSON object, with no other text, that matches this JSON Schema:\n{schema}"


@dataclass(slots=True)
class CallDraft:
    """A call whose arguments are still arriving."""

    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    opaque: dict[str, Any] = field(default_factory=dict)

    def add(self, arguments: Any) -> None:
        if arguments is not None:
            self.arguments.append(arguments if isinstance(arguments, str) else dumps(arguments).decode())


class Reader(ABC):
    """Builds one reply, from a whole body or from a stream's events."""

    def __init__(self, codec: Codec, request: Request, on_delta: OnDelta | None) -> None:
        self.codec, self.request, self.on_delta = codec, request, on_delta
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[CallDraft] = []
        self.stop: Stop | None = None  # None until the server has said that the turn is over.
        self.error = ""
        self.usage = Usage(requests=1)
        self.model = codec.name
        self.closed = False  # The stream's last event has come.
        self.spoke = False  # A delta has gone out, which a second attempt could not take back.
        self.in_callback = False  # An exception now is the caller's own, not a fault of the server.

    @abstractmethod
    def whole(self, body: dict[str, Any]) -> None:
        """Read a reply that came as one JSON object."""

    @abstractmethod
    def event(self, event: dict[str, Any]) -> None:
        """Read one event of a stream."""

    @abstractmethod
    def raw(self) -> dict[str, Any]:
        """What must be sent back with a cleanly ended reply, beyond its text and calls."""

    def done(self) -> None:
        """Read the stream's closing `[DONE]`."""
        self.closed = True

    def say(self, text: str | None) -> None:
        if text:
            self.text.append(text)
            self.emit(Delta(text))

    def think(self, text: str | None) -> None:
        if text:
            self.reasoning.append(text)
            self.emit(Delta(text, "reasoning"))

    def emit(self, delta: Delta) -> None:
        if self.on_delta is not None:
            self.spoke = self.in_callback = True
            self.on_delta(delta)
            self.in_callback = False

    def fail(self, error: ModelError) -> None:
        """End the reply on an error. Where the model had produced nothing, there is no reply, so this raises."""
        if error.code in ("tool_use_failed", "json_validate_failed"):  # Groq validates on the model's behalf.
            self.stop = "malformed"
        elif self.text or self.reasoning or self.calls or self.spoke:
            self.stop = "filtered" if isinstance(error, ContentFilterError) else "error"
        else:
            raise error
        self.error, self.closed = str(error), True

    def reply(self) -> Reply:
        if self.stop is None:
            raise UnavailableError("The reply broke off before its end.")
        raw = self.raw() if self.stop in ("done", "paused") else {}
        return Reply(
            self._final_text(),
            self._final_calls(),
            "".join(self.reasoning),
            self.stop,
            self.error or _EXPLANATIONS.get(self.stop, ""),
            self.usage,
            self.model,
            self.codec.provider,
            {"origin": self.codec.origin, **raw} if raw else None,
        )

    def _final_text(self) -> str:
        text, output = "".join(self.text), self.request.output
        if output and self.codec.strict_rules["require_all"] and self.codec.native_output(self.request):
            answer = parse_json(text)
            if (restored := drop_added_nulls(answer, output.schema, output.schema)) != answer:
                return dumps(restored).decode()
        return text

    def _final_calls(self) -> tuple[Call, ...]:
        calls: dict[str, Call] = {}
        for draft in self.calls:
            call_id = draft.id if draft.id and draft.id not in calls else new_id()
            calls[call_id] = self._restored(parse_call(call_id, draft.name, "".join(draft.arguments)))
        return tuple(calls.values())

    def _restored(self, call: Call) -> Call:
        if self.codec.settings.get("strict_tools"):
            for tool in self.request.tools:
                if tool.name == call.name and self.codec.function(tool)["strict"]:
                    return call.replace(args=drop_added_nulls(call.args, tool.schema, tool.schema))
        return call

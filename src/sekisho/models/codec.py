"""The two halves of a wire format, neither of which does I/O: a `Codec` writes requests, a `Reader` reads replies.

A record is encoded once and keeps the result in its `__dict__`, so a step of a long run costs a join.
"""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

from sekisho.models.base import OnDelta, Request
from sekisho.models.errors import ContentFilterError, ModelError, UnavailableError, billed
from sekisho.models.files import PAGE_TEXT_TOKENS, is_encrypted, is_pdf, longest_side, page_count
from sekisho.models.parameter_names import with_legal_names, with_own_names
from sekisho.models.quirks import ProviderQuirks
from sekisho.models.schemas import OPENAI_STRICT, Schema, StrictRules, drop_added_nulls, strict_schema, tool_schema
from sekisho.models.text_calls import CALL_IN_TEXT, has_call
from sekisho.models.think_tags import ThinkTagSplitter, split_thinking
from sekisho.models.wire import NO_TEXT, Body, dumps, parse_call, parse_json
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

PROGRESS_SECONDS = 600
_SLOW_TOKENS_PER_SECOND = 128_000 / 3600  # The pace by which Anthropic's SDK decides that a request must stream.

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
    strict_rules: ClassVar[StrictRules] = OPENAI_STRICT

    def __init__(self, name: str, host: str, settings: Mapping[str, Any], quirks: ProviderQuirks) -> None:
        self.name, self.host, self.settings, self.quirks = name, host, settings, quirks
        # Signed or encrypted output means something only to the model and server that made it.
        self.origin = f"{host}/{name}"
        self._key = sys.intern(f"{self.provider} {self.origin} {quirks} {settings.get('strict_tools')}")

    _last_tools: tuple[tuple[ToolSpec, ...] | None, list[Any]] = None, []

    def encode(self, request: Request, on_delta: OnDelta | None) -> tuple[Body, "Reader"]:
        """The body to send, and the reader of its answer."""
        if (most := self.quirks.max_tools) and len(request.tools) > most:
            raise ModelError(
                f"{self.name} takes at most {most} tools on this API, and the request has {len(request.tools)}. "
                "Offer fewer at a time with context=[ToolSearch()], or use the Responses API."
            )
        pattern = self.quirks.parameter_name_pattern
        body, reader = self._encode(with_legal_names(request, pattern) if pattern else request, on_delta)
        reader.original = request
        return body, reader

    @abstractmethod
    def _encode(self, request: Request, on_delta: OnDelta | None) -> tuple[Body, "Reader"]:
        """The same, for a request that keeps to the provider's limits."""

    def changed(self, quirks: Mapping[str, Any]) -> Self:
        return type(self)(self.name, self.host, self.settings, self.quirks.replace(**quirks))

    def once(self, records: Sequence[R], encode: Callable[[R], T]) -> list[T]:
        """Each record encoded, reusing what earlier requests did."""
        key = self._key
        return [record.__dict__.get(key) or record.__dict__.setdefault(key, encode(record)) for record in records]

    def tools_once(self, tools: tuple[ToolSpec, ...], encode: Callable[[ToolSpec], T]) -> list[T]:
        """The same for a request's tools, which are mostly the very tuple that the last request had."""
        if (known := self._last_tools)[0] is not tools:
            known = self._last_tools = tools, self.once(tools, encode)
        return known[1]

    def raw_of(self, reply: Reply) -> dict[str, Any]:
        """What this model asked to be sent back with a reply. Another model's reply has nothing."""
        is_ours = reply.provider == self.provider and isinstance(reply.raw, dict)
        return reply.raw if is_ours and self.quirks.replay_reasoning and reply.raw.get("origin") == self.origin else {}

    def obstacle(self, file: File) -> str | None:
        """Why the model cannot be shown an image or a PDF, or None if it can."""
        quirks = self.quirks
        if not file.data or not (quirks.images if file.is_image else quirks.pdfs):
            return "this model cannot be shown it"
        if len(file.data) > (most := quirks.max_image_bytes if file.is_image else quirks.max_pdf_bytes):
            return f"it is larger than {most / 1e6:g} MB"
        if file.is_image:
            is_too_wide = quirks.max_image_side and longest_side(file) > quirks.max_image_side
            return f"a side of it is longer than {quirks.max_image_side:,} pixels" if is_too_wide else None
        if is_encrypted(file):
            return "it is encrypted"
        return f"it has more than {quirks.max_pdf_pages} pages" if page_count(file) > quirks.max_pdf_pages else None

    def file_tokens(self, file: File) -> int | None:
        if not (file.is_image or is_pdf(file)) or self.obstacle(file):
            return None
        image = self.quirks.image_tokens
        return image if file.is_image else page_count(file) * (PAGE_TEXT_TOKENS + image)

    def attached(self, text: str, files: tuple[File, ...]) -> tuple[str, list[File]]:
        """The text, with a line for each image or PDF that the model cannot be shown, and those that it can."""
        lines, shown = [text] if text.strip() else [], []
        for file in (file for file in files if file.is_image or is_pdf(file)):
            if obstacle := self.obstacle(file):
                lines.append(left_out(file, obstacle))
            else:
                shown.append(file)
        return "\n".join(lines) or NO_TEXT, shown

    def max_tokens(self, request: Request) -> int | None:
        most = self.settings.get("max_tokens")
        return min(request.max_tokens, most or self.quirks.max_tokens_ceiling) if request.max_tokens else most

    @functools.cached_property
    def default_max_tokens(self) -> int:
        return min(self.quirks.default_max_tokens, self.quirks.max_tokens_ceiling)

    def streams(self, request: Request, on_delta: OnDelta | None) -> bool:
        """Whether to ask for a stream. Without one, the timeout is a limit on the whole reply."""
        if self.quirks.stream != "when_long":
            return self.quirks.stream == "always"
        seconds = (self.max_tokens(request) or self.default_max_tokens) / _SLOW_TOKENS_PER_SECOND
        return on_delta is not None or seconds > self.settings.get("timeout", PROGRESS_SECONDS)

    def tool_choice(self, request: Request) -> str | None:
        """The choice to send, where it is not the default. One that the model refuses goes in the notes instead."""
        refused = request.tool_choice == "required" and not self.quirks.forced_calls
        return None if refused or request.tool_choice == "auto" else request.tool_choice

    def notes(self, request: Request) -> str:
        notes = [note for note in request.notes if note.strip()]
        if request.tools and request.tool_choice == "required" and not self.quirks.forced_calls:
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
        strict = strict_schema(tool.schema, self.strict_rules) if self.settings.get("strict_tools") else None
        schema = strict or tool_schema(tool.schema)
        return {"name": tool.name, "description": tool.description, "parameters": schema, "strict": bool(strict)}

    def native_output(self, request: Request) -> Schema | None:
        """The schema for the server to enforce, where it can."""
        support = self.quirks.native_output
        may_call = bool(request.tools) and request.tool_choice != "none"
        if request.output is None or support == "never" or (support == "without_tools" and may_call):
            return None
        return self.once([request.output], lambda output: [strict_schema(output.schema, self.strict_rules)])[0][0]

    def split_system(self, request: Request) -> tuple[str, Sequence[Message]]:
        """The system prompt, and the messages after it."""
        messages, parts = request.messages, [request.instructions]
        while messages and isinstance(first := messages[0], System):
            parts.append(first.text)
            messages = messages[1:]
        # A grammar shapes the answer without showing the model the schema, so only "always" goes without saying.
        if request.output and not (self.quirks.native_output == "always" and self.native_output(request)):
            parts.append(_ask_for(request.output))
        return "\n\n".join(part for part in parts if part.strip()), messages


def left_out(file: File, reason: str) -> str:
    return f"[The {'image' if file.is_image else 'document'} {file.name} was left out: {reason}.]"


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
        self.original = request  # Before any parameter was renamed.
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
        self.progress = 0  # It grows with the reply. Pings and empty deltas leave it as it is.
        self._splitter = None  # For the deltas, until the server shows that it parts reasoning from text itself.
        if on_delta is not None and codec.quirks.think_tags != "never":
            self._splitter = ThinkTagSplitter(opened=codec.quirks.think_tags == "closing_only")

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
        if not delta.text:
            return
        self.progress += 1
        if self._splitter is None:
            self._pass_on([delta])
        elif delta.kind == "text" and not self._splitter.is_past_thinking:
            self._pass_on(self._splitter.feed(delta.text))
        else:
            self._stop_splitting()
            self._pass_on([delta])

    def end_deltas(self) -> None:
        """Pass on what was held back, and nothing after it."""
        self._stop_splitting()
        self.on_delta = None

    def _stop_splitting(self) -> None:
        if self._splitter is not None:
            self._pass_on(self._splitter.feed("", is_last=True))
            self._splitter = None

    def _pass_on(self, deltas: list[Delta]) -> None:
        if self.on_delta is not None:
            for delta in deltas:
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
            raise billed(UnavailableError("The reply broke off before its end."))
        self.end_deltas()
        quirks, reasoning, text = self.codec.quirks, "".join(self.reasoning), "".join(self.text)
        if quirks.think_tags != "never" and not reasoning:
            reasoning, text = split_thinking(text, opened=quirks.think_tags == "closing_only")
        raw = self.raw() if self.stop in ("done", "paused") else {}
        is_answer = self.stop == "done" and not self.calls
        if is_answer and quirks.calls_in_text and has_call(text, self.request):
            self.stop, self.error = "malformed", CALL_IN_TEXT
        return Reply(
            self._without_added_nulls(text),
            self._final_calls(),
            reasoning,
            self.stop,
            self.error or _EXPLANATIONS.get(self.stop, ""),
            self.usage,
            self.model,
            self.codec.provider,
            {"origin": self.codec.origin, **raw} if raw else None,
        )

    def _without_added_nulls(self, text: str) -> str:
        output = self.request.output
        if output and self.codec.strict_rules.require_all and self.codec.native_output(self.request):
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
                    call = call.replace(args=drop_added_nulls(call.args, tool.schema, tool.schema))
        pattern = self.codec.quirks.parameter_name_pattern
        return with_own_names(call, self.original, pattern) if pattern else call

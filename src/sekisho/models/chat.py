"""The Chat Completions format, as OpenAI and its many lookalikes speak it."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from sekisho.models.base import OnDelta, Request
from sekisho.models.codec import CallDraft, Codec, Reader
from sekisho.models.errors import ModelError, error_from
from sekisho.models.files import data_url
from sekisho.models.wire import (
    CONTINUE,
    NO_TEXT,
    Body,
    dumps,
    legal_id,
    legal_name,
    loads,
    request_body,
    result_text,
)
from sekisho.transcript import Feedback, File, Message, Reply, Stop, System, ToolResult, ToolSpec, Usage, User

_STOPS: dict[str, Stop] = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "content_filter": "filtered",
    "malformed_function_call": "malformed",
    "function_call_filter": "malformed",
    **dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence"), "done"),
}
# Gemini's documented stand-in for the signature of a call that it did not make.
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
_ACKNOWLEDGEMENT = dumps({"role": "assistant", "content": "OK."})


class _Piece(NamedTuple):
    role: str
    data: bytes
    files: bytes = b""  # A tool message cannot hold files, so they follow its batch in a user message.


_END = _Piece("end", b"")


class _Sent(NamedTuple):
    """A conversation's latest request. Its first message keeps this, and so is not among the `later` ones."""

    system: str
    later: Sequence[Message]
    encoded: list[bytes]

    def leads_to(self, system: str, later: Sequence[Message]) -> bool:
        """Whether only a reply, and what came after it, was added. Nothing is merged across a reply."""
        goes_on = len(later) > len(self.later) and isinstance(later[len(self.later)], Reply)
        return goes_on and system == self.system and later[: len(self.later)] == self.later


class ChatCodec(Codec):
    provider = "openai-chat"
    path = "chat/completions"

    def _encode(self, request: Request, on_delta: OnDelta | None) -> tuple[Body, Reader]:
        fields: dict[str, Any] = {"model": self.name, self.quirks.max_tokens_field: self.max_tokens(request)}
        fields |= self._sampling
        if request.tools:
            fields["tool_choice"] = self.tool_choice(request)
            if not self.quirks.reasoning_with_tools:
                fields["reasoning_effort"] = self._no_reasoning()
        if request.output and (schema := self.native_output(request)):
            spec = {"name": legal_name(request.output.name), "schema": schema, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": spec}
        if self.streams(request, on_delta):
            fields["stream"] = True
            fields["stream_options"] = {"include_usage": True} if self.quirks.stream_options else None
        fields = self.with_extra(fields)
        tools = self.tools_once(request.tools, self._tool) + [dumps(tool) for tool in fields.pop("tools", ())]
        if not tools:
            fields.pop("parallel_tool_calls", None)
        return request_body(fields, tools=tools, messages=self._messages(request)), ChatReader(self, request, on_delta)

    @functools.cached_property
    def _sampling(self) -> dict[str, Any]:
        return self.chosen("temperature", "top_p", "stop", "seed", "reasoning_effort")

    def _no_reasoning(self) -> str:
        if self.settings.get("reasoning_effort", "none") != "none":
            raise ModelError(
                f"{self.name} cannot both reason and use tools on Chat Completions. "
                'Use the Responses API (openai:NAME, or api="responses" on Azure), or leave out reasoning_effort.'
            )
        return "none"

    def _tool(self, tool: ToolSpec) -> bytes:
        function = self.function(tool)
        if not function["strict"]:  # The default here, and a field that some lookalikes reject.
            del function["strict"]
        return dumps({"type": "function", "function": function})

    def _messages(self, request: Request) -> list[bytes]:
        system, messages = self.split_system(request)
        kept, later = messages[0].__dict__ if messages else {}, messages[1:]
        if (sent := kept.get(self._sent_key)) and sent.leads_to(system, later):
            encoded, pieces = sent.encoded, self.once(later[len(sent.later) :], self._piece)
        else:
            encoded, pieces = [], self._opened(system, self.once(messages, self._piece))
        if (notes := self.notes(request)) or pieces[-1].role == "assistant":
            return [*encoded, *self._in_turns([*pieces, _user(notes or CONTINUE)])]
        kept[self._sent_key] = sent = _Sent(system, later, encoded + self._in_turns(pieces))
        return sent.encoded

    @functools.cached_property
    def _sent_key(self) -> str:
        return sys.intern(f"{self._key} sent")

    def _opened(self, system: str, pieces: list[_Piece]) -> list[_Piece]:
        if not pieces or pieces[0].role == "assistant":
            pieces.insert(0, _user(CONTINUE))
        if system:
            pieces.insert(0, _user(system) if self.quirks.system_messages == "never" else _system(system))
        return pieces

    def _in_turns(self, pieces: list[_Piece]) -> list[bytes]:
        """Chat templates want the roles to alternate, so whatever the user's side says in a row is one message."""
        encoded: list[bytes] = []
        said: list[bytes] = []
        last = ""
        for role, data, files in [*pieces, _END]:
            if role == "user":
                said.append(data)
                continue
            if said and role != "tool":
                if last == "tool" and not self.quirks.user_after_tool:
                    encoded.append(_ACKNOWLEDGEMENT)
                encoded.append(_merged(said))
                said = []
            if files:
                said.append(files)
            encoded.append(data)
            last = role
        return encoded[:-1]

    def _piece(self, message: Message) -> _Piece:
        match message:
            case Reply():
                return _Piece("assistant", dumps(self._assistant(message)))
            case ToolResult():
                text, files = self.attached(result_text(message), message.files)
                call_id = legal_id(message.call_id, self.quirks.call_id_pattern)
                shown = _user(f"The files from call {call_id}:", files).data if files else b""
                return _Piece("tool", dumps({"role": "tool", "tool_call_id": call_id, "content": text}), shown)
            case System() if self.quirks.system_messages == "anywhere":
                return _system(message.text)
            case User():
                return _user(*self.attached(message.text, message.files))
            case System() | Feedback():
                return _user(message.text or NO_TEXT)

    def _assistant(self, reply: Reply) -> dict[str, Any]:
        raw = self.raw_of(reply)
        message: dict[str, Any] = {"role": "assistant", "content": reply.text or (None if reply.calls else NO_TEXT)}
        if self.quirks.reasoning_on_every_turn:
            message["reasoning_content"] = ""
        if field := raw.get("reasoning_field"):
            message[field] = reply.reasoning
        if not reply.calls:
            return message
        opaque = raw.get("calls", ())
        if len(opaque) != len(reply.calls):
            opaque = [_UNSIGNED if self.quirks.thought_signatures else {}] * len(reply.calls)
        message["tool_calls"] = [
            {
                "id": legal_id(call.id, self.quirks.call_id_pattern),
                "type": "function",
                "function": {"name": legal_name(call.name), "arguments": dumps(call.args).decode()},
                **extra,
            }
            for call, extra in zip(reply.calls, opaque, strict=True)
        ]
        return message | raw.get("fields", {})  # type: ignore[no-any-return]


def _system(text: str) -> _Piece:
    return _Piece("system", dumps({"role": "system", "content": text}))


def _user(text: str, files: Sequence[File] = ()) -> _Piece:
    content = [{"type": "text", "text": text}, *map(_file, files)] if files else text
    return _Piece("user", dumps({"role": "user", "content": content}))


def _file(file: File) -> dict[str, Any]:
    if file.is_image:
        return {"type": "image_url", "image_url": {"url": data_url(file)}}
    return {"type": "file", "file": {"filename": file.name, "file_data": data_url(file)}}


def _merged(messages: list[bytes]) -> bytes:
    if len(messages) == 1:
        return messages[0]
    contents = [loads(message)["content"] for message in messages]
    if all(isinstance(content, str) for content in contents):
        return _user("\n\n".join(contents)).data
    parts = [[{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents]
    return dumps({"role": "user", "content": [part for group in parts for part in group]})


class ChatReader(Reader):
    """A whole message has the shape of a delta, so one path reads both."""

    def __init__(self, codec: Codec, request: Request, on_delta: OnDelta | None) -> None:
        super().__init__(codec, request, on_delta)
        self._at_index: dict[int | None, CallDraft] = {}
        self._refusal = ""
        self._reasoning_field = ""
        self._echoed: dict[str, Any] = {}

    def whole(self, body: dict[str, Any]) -> None:
        if not body.get("choices") and not body.get("error"):
            raise ModelError(f"The answer is no chat completion: {dumps(body).decode()}")
        self.event(body)
        self.done()

    def event(self, event: dict[str, Any]) -> None:
        self.model = event.get("model") or self.model
        if usage := event.get("usage") or (event.get("x_groq") or {}).get("usage"):
            self.usage = _usage(usage)
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                self._choice(choice)
        if event.get("error") or event.get("object") == "error":
            self.fail(error_from(event))

    def done(self) -> None:
        super().done()
        self.stop = self.stop or "done"  # OpenRouter can end a stream of calls with no finish reason.

    def _choice(self, choice: dict[str, Any]) -> None:
        if delta := choice.get("delta"):
            self._message(delta, streamed=True)
        elif message := choice.get("message"):
            self._message(message, streamed=False)
        if (reason := choice.get("finish_reason")) and self.stop in (None, "done"):
            self.progress += self.stop is None
            self.stop = _STOPS.get(reason.lower().partition(":")[0], "error")
            if self.stop == "error":
                self.error = f"The reply ended with the reason {reason!r}."
        if choice.get("error"):
            self.fail(error_from(choice))

    def _message(self, message: dict[str, Any], streamed: bool) -> None:
        for field in ("reasoning_content", "reasoning"):
            if message.get(field):
                self._reasoning_field = field
                self.think(message[field])
                break
        if content := message.get("content"):
            self._content(content)
        if refusal := message.get("refusal"):
            self._refusal += refusal
            self.progress += 1
        for fragment in message.get("tool_calls") or ():
            self._call(fragment, streamed)
        for detail in message.get("reasoning_details") or ():
            self._detail(detail)
        if extra := message.get("extra_content"):
            self._echoed["extra_content"] = extra

    def _content(self, content: Any) -> None:
        if not isinstance(content, list):
            self.say(content)
            return
        for block in content:  # Mistral.
            if block.get("type") == "thinking":
                self.think("".join(part.get("text", "") for part in block["thinking"]))
            else:
                self.say(block.get("text"))

    def _call(self, fragment: dict[str, Any], streamed: bool) -> None:
        function = fragment.get("function") or {}
        call_id, name, index = str(fragment.get("id") or ""), function.get("name") or "", fragment.get("index")
        draft, arguments = self._at_index.get(index) if streamed else None, function.get("arguments")
        if draft is None or (name and _starts_another(draft, call_id, name, arguments)):
            draft = self._at_index[index] = self._at_index[None] = CallDraft()
            self.calls.append(draft)
        self.progress += bool(arguments or (name and not draft.name))
        draft.id, draft.name = draft.id or call_id, draft.name or name
        draft.add(arguments)
        if extra := fragment.get("extra_content"):
            draft.opaque["extra_content"] = extra

    def _detail(self, fragment: dict[str, Any]) -> None:
        """OpenRouter streams each signed block of reasoning in fragments."""
        self.progress += any(fragment.get(key) for key in ("text", "summary", "data", "signature"))
        details = self._echoed.setdefault("reasoning_details", [])
        continues = details and all(details[-1].get(key) == fragment.get(key) for key in ("type", "index"))
        if not continues or "data" in fragment:
            details.append(dict(fragment))
            return
        for key, value in fragment.items():
            if value:
                details[-1][key] = (details[-1].get(key) or "") + value if key in ("text", "summary") else value

    def reply(self) -> Reply:
        if self._refusal and self.stop == "done":
            self.stop, self.error = "refusal", self._refusal
            self.say(self._refusal)
        return super().reply()

    def raw(self) -> dict[str, Any]:
        if not (self.calls or self.codec.quirks.reasoning_on_every_turn):  # Most want it only on the way to an answer.
            return {}
        raw = {
            "fields": self._echoed,
            "reasoning_field": "reasoning_details" not in self._echoed and self._reasoning_field,
            "calls": any(call.opaque for call in self.calls) and [call.opaque for call in self.calls],
        }
        return {key: value for key, value in raw.items() if value}


def _starts_another(draft: CallDraft, call_id: str, name: str, arguments: Any) -> bool:
    """Some servers give parallel calls one index, or none; others repeat a call's id and name in each fragment."""
    if call_id and draft.id and call_id != draft.id:
        return True
    if not draft.name:
        return False
    opens_object = isinstance(arguments, dict) or (arguments or "").lstrip().startswith("{")
    return name != draft.name or (opens_object and isinstance(loads("".join(draft.arguments)), dict))


def _usage(usage: dict[str, Any]) -> Usage:
    prompt, completion = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    inputs, outputs = usage.get("prompt_tokens_details") or {}, usage.get("completion_tokens_details") or {}
    unlisted = max((usage.get("total_tokens") or 0) - prompt - completion, 0)  # Gemini's thinking, which is billed.
    cost = usage.get("cost")  # OpenRouter says what it charged.
    return Usage(
        requests=1,
        input_tokens=prompt,
        output_tokens=completion + unlisted,
        cached_tokens=(
            inputs.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("num_cached_tokens") or 0
        ),
        cache_write_tokens=inputs.get("cache_write_tokens") or 0,
        reasoning_tokens=outputs.get("reasoning_tokens") or unlisted,
        usd=float(cost) if isinstance(cost, int | float) and not usage.get("is_byok") else None,
    )

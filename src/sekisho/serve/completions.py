"""OpenAI's chat completions, for front ends that speak nothing else. Its questions are answered in the inbox."""

import time
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sekisho.serve.events import Chunk, Drafts, End, Event, Message, Text
from sekisho.serve.session import Cursor, Session
from sekisho.serve.uploads import from_url
from sekisho.serve.wire import EventStream, Refusal, invalid, json_response
from sekisho.transcript import File, Reply, User, new_id

MAX_MESSAGES = 10_000


class ImageURL(msgspec.Struct):
    url: str


class InlineFile(msgspec.Struct):
    file_data: str = ""
    filename: str | None = None

    @property
    def url(self) -> str:
        """Clients send either a data URL or bare base64."""
        is_bare = self.file_data and not self.file_data.startswith("data:")
        return f"data:;base64,{self.file_data}" if is_bare else self.file_data


class Part(msgspec.Struct):
    type: str
    text: str = ""
    image_url: ImageURL | None = None
    file: InlineFile | None = None

    def attachment(self) -> File:
        if self.file:
            return from_url(self.file.url, self.file.filename)
        if self.image_url:
            return from_url(self.image_url.url)
        raise invalid("A part of a message must be text, an image_url or a file.")


class ChatMessage(msgspec.Struct):
    role: str
    content: str | list[Part] | None = None

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""

    def files(self) -> tuple[File, ...]:
        parts = [part for part in self.content if part.type != "text"] if isinstance(self.content, list) else []
        return tuple(part.attachment() for part in parts)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class CompletionRequest(msgspec.Struct):
    """The model, the tools and the settings are the agent's, so the client's are not read."""

    messages: list[ChatMessage]
    stream: bool | None = None
    stream_options: StreamOptions | None = None


async def models(request: Request, session: Session) -> Response:
    model = {"id": session.service.agent.name, "object": "model", "created": 0, "owned_by": "sekisho"}
    return json_response({"object": "list", "data": [model]})


async def complete(request: Request, session: Session) -> Response:
    body = await session.read(request, CompletionRequest)
    if not body.messages or body.messages[-1].role != "user":
        raise invalid("The last message must be a user's.")
    if len(body.messages) > MAX_MESSAGES:
        raise Refusal(413, "too_large", f"The limit is {MAX_MESSAGES:,} messages. Begin another conversation.")
    *earlier, prompt = body.messages
    key = request.headers.get("idempotency-key") or new_id(12)
    thread = session.thread(request.headers.get("sekisho-thread") or key)
    cursor = await session.send(thread, key, prompt.text, prompt.files(), _history(earlier))
    wants_usage = bool(body.stream_options and body.stream_options.include_usage)
    translator = Translator(cursor.run_id, session.service.agent.name, wants_usage)
    if body.stream:
        return EventStream(session.translated(cursor, translator))
    return await _whole(session, cursor, translator)


def _history(messages: list[ChatMessage]) -> list[User | Reply]:
    """Words and files only. A client's system prompts, calls and results are left out."""
    said = (
        User(each.text, each.files()) if each.role == "user" else Reply(each.text)
        for each in messages
        if each.role in ("user", "assistant")
    )
    return [each for each in said if each.text.strip() or (isinstance(each, User) and each.files)]


async def _whole(session: Session, cursor: Cursor, translator: "Translator") -> Response:
    *events, end = [event async for _, events in session.follow(cursor) for event in events]
    assert isinstance(end, End)
    if end.is_error:  # OpenAI's clients would send the request again, and that would be another run.
        return json_response(_error(end), 502, {"x-should-retry": "false"})
    said = [each.text for each in events if isinstance(each, Message) and each.role == "assistant"]
    content = said[-1] if end.status == "done" else "\n\n".join([*said, end.notice])
    choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": _reason(end)}
    return json_response(translator.head | {"object": "chat.completion", "choices": [choice], "usage": _usage(end)})


class Translator:
    """All that the agent says in a run is one message."""

    def __init__(self, run_id: str, model: str, wants_usage: bool) -> None:
        self.head = {"id": run_id, "object": "chat.completion.chunk", "created": int(time.time()), "model": model}
        self._wants_usage = wants_usage
        self._drafts = Drafts()
        self._has_spoken = False

    def begin(self) -> list[Chunk]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def translate(self, event: Event) -> list[Chunk | str]:
        match event:
            case Text() | Message(role="assistant"):
                pieces = [self._piece(step, text) for step, _, text in self._drafts.add(event)]
                return [self._chunk({"content": piece}) for piece in pieces if piece]
            case End(is_error=True):
                return [_error(event), "[DONE]"]
            case End():
                usage = [self.head | {"choices": [], "usage": _usage(event)}] if self._wants_usage else []
                notice = self.translate(Message("notice", "assistant", event.notice))
                return [*notice, self._chunk({}, _reason(event)), *usage, "[DONE]"]
        return []

    def _piece(self, step: str, text: str) -> str:
        begins_later_message = step == "start" and self._has_spoken
        self._has_spoken = True
        return "\n\n" if begins_later_message else text

    def _chunk(self, delta: dict[str, str], reason: str | None = None) -> Chunk:
        return self.head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


def _reason(end: End) -> str:
    return "length" if end.status == "exhausted" else "stop"


def _usage(end: End) -> dict[str, int] | None:
    if (usage := end.usage) is None:
        return None
    tokens = {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens}
    return tokens | {"total_tokens": usage.total_tokens}


def _error(end: End) -> dict[str, Any]:
    return {"error": {"code": end.status, "message": end.notice}}

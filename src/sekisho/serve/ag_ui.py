"""AG-UI 1.0. A question is an interrupt, and its answer comes back in the next request's `resume`."""

from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sekisho.answers import Answer, AnyAnswer, Approve, Reject
from sekisho.serve.events import Chunk, Drafts, End, Event, Message, Question, Text, ToolCall, ToolOutcome
from sekisho.serve.session import Cursor, Session
from sekisho.serve.uploads import from_url
from sekisho.serve.wire import EventStream, Name, converted, invalid
from sekisho.transcript import File, Verdict, new_id

APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "editedArgs": {"type": "object"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class Source(msgspec.Struct, rename="camel"):
    type: str
    value: str
    mime_type: str = ""


class Part(msgspec.Struct):
    type: str
    text: str = ""
    source: Source | None = None
    metadata: Any = None

    def attachment(self) -> File:
        """The protocol has no field for a file's name, so that is looked for in the metadata."""
        name = self.metadata.get("filename") if isinstance(self.metadata, dict) else None
        return from_url(_as_url(self.source), name if isinstance(name, str) else None)


class Prompt(msgspec.Struct):
    id: str = msgspec.field(default_factory=new_id)
    content: str | list[Part] = ""

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)

    def files(self) -> list[File]:
        parts = [] if isinstance(self.content, str) else self.content
        return [part.attachment() for part in parts if part.type != "text"]


def _as_url(source: Source | None) -> str:
    if source and source.type == "url":
        return source.value
    return f"data:{source.mime_type};base64,{source.value}" if source and source.type == "data" else ""


class Approval(msgspec.Struct, rename="camel"):
    approved: bool
    edited_args: dict[str, Any] | None = None
    reason: str | None = None


class Resumption(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None

    def answer(self, question: Verdict) -> AnyAnswer:
        if self.status == "cancelled":
            return Reject()
        if question.kind == "input":
            return Answer(self.payload)
        approval = converted(self.payload, Approval)
        return Approve(args=approval.edited_args) if approval.approved else Reject(approval.reason or "")


class KnownCall(msgspec.Struct):
    id: str


class KnownMessage(msgspec.Struct, rename="camel"):
    id: str = ""
    tool_calls: list[KnownCall] | None = None


class RunInput(msgspec.Struct, rename="camel"):
    """A client's state, tools and context are not read. Of its messages, only the last is, if it is a user's."""

    thread_id: Name
    run_id: Name
    messages: list[dict[str, Any]] = []
    resume: list[Resumption] | None = None


async def run(request: Request, session: Session) -> Response:
    body = await session.read(request, RunInput)
    known = converted(body.messages, list[KnownMessage])
    cursor = await _act(session, body)
    return EventStream(session.translated(cursor, Translator(body, known, cursor)))


async def _act(session: Session, body: RunInput) -> Cursor:
    thread, answers = session.thread(body.thread_id), {each.interrupt_id: each for each in body.resume or ()}
    last = body.messages[-1] if body.messages else {}
    prompt = converted(last, Prompt) if last.get("role") == "user" else None
    # A client that moves on must cancel its interrupts in the same request. The new prompt ends them by itself.
    if prompt and all(each.status == "cancelled" for each in answers.values()):
        only_cancels = answers and await session.was_sent(thread, prompt.id, prompt.text)
        if not only_cancels:
            return await session.send(thread, prompt.id, prompt.text, prompt.files())
    if answers:
        return await session.answer(thread, answers, lambda question: answers[question.id].answer(question))
    if latest := await session.latest(thread):
        return await session.rejoin(latest)
    raise invalid("A new thread begins with a user's message.")


class Translator:
    def __init__(self, body: RunInput, known: list[KnownMessage], cursor: Cursor) -> None:
        self._ids = {"threadId": body.thread_id, "runId": body.run_id}
        self._cursor, self._messages = cursor, body.messages
        self._kept = [raw for raw, each in zip(body.messages, known, strict=True) if not self._will_be_resent(each.id)]
        self._drafts = Drafts()
        self._calls = {call.id for each in known if not self._will_be_resent(each.id) for call in each.tool_calls or ()}

    def begin(self) -> list[Chunk]:
        """A client adds to a message that it has, so one that is about to be sent again is first taken away."""
        started: Chunk = {"type": "RUN_STARTED", **self._ids, "protocolVersion": "1.0"}
        if len(self._kept) == len(self._messages):
            return [started]
        return [started, {"type": "MESSAGES_SNAPSHOT", "messages": self._kept}]

    def translate(self, event: Event) -> list[Chunk]:
        match event:
            case Text() | Message(role="assistant"):
                return [_text(*step) for step in self._drafts.add(event)]
            case ToolCall():
                return self._call(event)
            case ToolOutcome() if event.id in self._calls:
                result = {"messageId": event.message, "toolCallId": event.id, "content": event.text or event.status}
                return [{"type": "TOOL_CALL_RESULT", **result}]
            case End():
                return [_text(*step) for step in self._drafts.close()] + self._end(event)
        return []

    def _will_be_resent(self, message: str) -> bool:
        run_id, position, *_ = [*message.split(":"), ""]
        if run_id != self._cursor.run_id:
            return False
        return position == "notice" or (position.isdecimal() and int(position[:18]) > self._cursor.after)

    def _call(self, call: ToolCall) -> list[Chunk]:
        if call.id in self._calls:
            return []
        self._calls.add(call.id)
        about = {"toolCallId": call.id}
        return [
            {"type": "TOOL_CALL_START", **about, "toolCallName": call.name, "parentMessageId": call.message},
            {"type": "TOOL_CALL_ARGS", **about, "delta": msgspec.json.encode(call.args).decode()},
            {"type": "TOOL_CALL_END", **about},
        ]

    def _end(self, end: End) -> list[Chunk]:
        if end.is_error:
            return [{"type": "RUN_ERROR", "message": end.notice, "code": end.status}]
        finished: Chunk = {"type": "RUN_FINISHED", **self._ids}
        chunks: list[Chunk] = []
        if end.questions:
            chunks.append({"type": "CUSTOM", "name": "sekisho.questions", "value": end.questions})
        # A client sends nothing more until it has answered every interrupt, so it gets only those that it can answer.
        if end.status == "paused" and (own := end.own_questions):
            for call in filter(None, (each.call for each in own if each.kind == "approval")):
                chunks += self._call(ToolCall(call.id, call.name, call.args, f"{self._cursor.run_id}:call:{call.id}"))
            return [*chunks, finished | {"outcome": {"type": "interrupt", "interrupts": list(map(_interrupt, own))}}]
        if end.status == "cancelled":
            return [*chunks, finished | {"outcome": {"type": "cancelled"}}]
        notice = Message(f"{self._cursor.run_id}:notice", "assistant", end.notice)
        result = {} if end.output is None else {"result": end.output}
        return [*chunks, *self.translate(notice), finished | result | {"outcome": {"type": "success"}}]


def _text(step: str, message: str, text: str) -> Chunk:
    if step == "add":
        return {"type": "TEXT_MESSAGE_CONTENT", "messageId": message, "delta": text}
    if step == "start":
        return {"type": "TEXT_MESSAGE_START", "messageId": message, "role": "assistant"}
    return {"type": "TEXT_MESSAGE_END", "messageId": message}


def _interrupt(question: Question) -> Chunk:
    interrupt: Chunk = {"id": question.id, "message": question.reason}
    if question.expires:
        interrupt["expiresAt"] = datetime.fromtimestamp(question.expires, UTC).isoformat()
    if question.kind == "input" or question.call is None:
        return interrupt | {"reason": "input_required", "responseSchema": question.schema or {}}
    # The call as it is asked about, which a hook may have rewritten since the model made it.
    about = {"toolCallId": question.call.id, "metadata": {"call": question.call}}
    return interrupt | about | {"reason": "tool_call", "responseSchema": APPROVAL_SCHEMA}

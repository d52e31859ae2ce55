"""The UI message stream of the Vercel AI SDK 6.

An approval is the SDK's own `tool-approval-request`. A value is asked for as a call of the client's tool `ask`.
"""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sekisho.answers import Answer, AnyAnswer, Approve, Reject
from sekisho.serve.events import Chunk, Drafts, End, Event, Message, Question, Text, ToolCall, ToolOutcome
from sekisho.serve.session import Cursor, Session
from sekisho.serve.uploads import from_url
from sekisho.serve.wire import HEADERS, EventStream, Name, invalid
from sekisho.transcript import new_id

STREAM_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
ASK = "ask"


class Approval(msgspec.Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    state: str = ""
    tool_call_id: str = ""
    provider_executed: bool | None = None
    approval: Approval | None = None
    output: Any = None

    @property
    def is_approval(self) -> bool:
        return self.state == "approval-responded"


class UIMessage(msgspec.Struct):
    role: str
    id: str = msgspec.field(default_factory=new_id)
    parts: list[Part] = []

    def answers(self) -> dict[str, AnyAnswer]:
        answers: dict[str, AnyAnswer] = {}
        for part in self.parts:
            if part.is_approval and part.approval:
                answers[part.approval.id] = Approve() if part.approval.approved else Reject(part.approval.reason or "")
            elif part.type == f"tool-{ASK}" and not part.provider_executed and part.state.startswith("output-"):
                answers[part.tool_call_id] = Answer(part.output) if part.state == "output-available" else Reject()
        return answers


class ChatRequest(msgspec.Struct, rename="camel"):
    """Of its messages only one is read: a user's for its text and files, or the assistant's for its answers."""

    id: Name
    messages: list[UIMessage]
    message_id: str | None = None


async def chat(request: Request, session: Session) -> Response:
    body = await session.read(request, ChatRequest)
    if not body.messages:
        raise invalid("There is no message.")
    thread = session.thread(body.id)
    message = next((each for each in body.messages if each.id == body.message_id), body.messages[-1])
    if message.role == "user":
        text = "".join(part.text for part in message.parts if part.type == "text")
        files = [from_url(part.url, part.filename) for part in message.parts if part.type == "file"]
        cursor = await session.send(thread, message.id, text, files)
        return _stream(session, cursor, None)
    if not (answers := message.answers()):
        raise invalid("The request has neither a user's message nor an answer to a question.")
    return _stream(session, await session.answer(thread, answers, lambda question: answers[question.id]), message)


async def resume_stream(request: Request, session: Session) -> Response:
    """The SDK asks this when a page loads. It replaces the message that has the run's id, or adds it."""
    if latest := await session.latest(session.thread(request.path_params["thread"])):
        return _stream(session, await session.rejoin(latest), None)
    return Response(status_code=204, headers=HEADERS)


def _stream(session: Session, cursor: Cursor, continued: UIMessage | None) -> Response:
    return EventStream(session.translated(cursor, Translator(cursor.run_id, continued)), STREAM_HEADERS)


class Translator:
    """A run is one message with the run's id. After an answer, the message that held the question is continued.

    The SDK sends answers by itself whenever the last step has some, and no call in it lacks an output. So a pause gives
    an output to each call that is not asked about, and a new step begins once the answers have been taken.
    """

    def __init__(self, run_id: str, continued: UIMessage | None) -> None:
        self._run_id, self._continued = run_id, continued
        parts = continued.parts if continued else []
        self._calls = {part.tool_call_id for part in parts}
        self._running: set[str] = set()
        self._answered = {part.tool_call_id: part.approval for part in parts if part.is_approval and part.approval}
        self._drafts = Drafts()
        self._has_step = False

    def begin(self) -> list[Chunk]:
        named = {} if self._continued else {"messageId": self._run_id}
        return [{"type": "start", **named, "messageMetadata": {"runId": self._run_id}}]

    def translate(self, event: Event) -> list[Chunk | str]:
        match event:
            case Text() | Message(role="assistant"):
                return [*self._step(), *(_text(*step) for step in self._drafts.add(event))]
            case ToolCall() if event.id not in self._calls:
                self._running.add(event.id)
                return [*self._call(event.id, event.name, event.args)]
            case ToolOutcome() if event.id in self._calls:
                self._running.discard(event.id)
                self._answered.pop(event.id, None)
                return [_outcome(event.id, event.status, event.text)]
            case End():
                return [*(_text(*step) for step in self._drafts.close()), *self._end(event), "[DONE]"]
        return []

    def _step(self) -> list[Chunk]:
        had_step, self._has_step = self._has_step, True
        return [] if had_step else [{"type": "start-step"}]

    def _call(self, call_id: str, name: str, args: dict[str, Any], *, is_ours: bool = True) -> list[Chunk]:
        step = [] if call_id in self._calls else self._step()
        self._calls.add(call_id)
        call = {"toolCallId": call_id, "toolName": name, "input": args, "providerExecuted": is_ours}
        return [*step, {"type": "tool-input-available", **call}]

    def _end(self, end: End) -> list[Chunk | str]:
        if end.is_error:
            return [{"type": "error", "errorText": end.notice}]
        chunks: list[Chunk | str] = [chunk for each in end.own_questions for chunk in self._ask(each)]
        if not end.own_questions:
            chunks += self.translate(Message(f"{self._run_id}:notice", "assistant", end.notice))
        chunks += (_outcome(call, "waiting") for call in self._running)
        if end.status != "paused":  # A call that was left open is made again under another id.
            chunks += (_outcome(key, "answered" if each.approved else "denied") for key, each in self._answered.items())
        reason = {"done": "stop", "paused": "tool-calls"}.get(end.status, "other")
        about = {"status": end.status, "questions": end.questions}
        return [*chunks, {"type": "finish-step"}, {"type": "finish", "finishReason": reason, "messageMetadata": about}]

    def _ask(self, question: Question) -> list[Chunk]:
        if question.kind == "input" or (call := question.call) is None:
            asked = {"question": question.reason, "schema": question.schema}
            return [] if question.id in self._calls else self._call(question.id, ASK, asked, is_ours=False)
        self._running.discard(call.id)
        self._answered.pop(call.id, None)
        about = {"approvalId": question.id, "toolCallId": call.id, "approvalDescriptor": {"reason": question.reason}}
        # Sending the call again shows the arguments that are asked about, which a hook may have rewritten.
        return [*self._call(call.id, call.name, call.args), {"type": "tool-approval-request", **about}]


def _text(step: str, message: str, text: str) -> Chunk:
    return {"type": "text-delta", "id": message, "delta": text} if text else {"type": f"text-{step}", "id": message}


def _outcome(call_id: str, status: str, text: str = "") -> Chunk:
    if status == "denied":
        return {"type": "tool-output-denied", "toolCallId": call_id}
    if status in ("ok", "withheld", "answered", "waiting"):
        return {"type": "tool-output-available", "toolCallId": call_id, "output": text or status}
    return {"type": "tool-output-error", "toolCallId": call_id, "errorText": text or status}

"""What a run's owner is shown of it. Nothing here does I/O, and every protocol is written from these events alone.

Only what is named here leaves the server, so a new kind of entry or a new field stays private until someone decides.
"""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import msgspec

from sekisho.result import Result
from sekisho.serve.identity import Access
from sekisho.transcript import (
    Call,
    Delta,
    Entry,
    Finished,
    Pending,
    Reply,
    Requested,
    Resumed,
    Started,
    ToolResult,
    Usage,
    User,
    Verdict,
)

NOTICES = {
    "terminated": "This request could not be completed.",
    "exhausted": "This request reached its limit before it was completed.",
    "cancelled": "This request was cancelled.",
    "failed": "Something went wrong. Try again.",
    "interrupted": "The server was interrupted. The request is kept, and goes on when the server is back.",
    "paused": "This is waiting for a person's answer.",
}


class Question(msgspec.Struct, omit_defaults=True):
    """Someone who cannot answer a question learns only that it is open, and for whom."""

    id: str
    run_id: str
    kind: str
    role: str
    can_answer: bool
    expires: float | None = None
    reason: str | None = None
    call: Call | None = None
    schema: dict[str, Any] | None = None


def question_for(access: Access, asked: Pending | Verdict, run_id: str, thread: str) -> Question:
    question = Question(asked.id, run_id, asked.kind, asked.role, access.may_answer(asked, thread), asked.expires)
    if question.can_answer:
        question.reason, question.call, question.schema = asked.reason, asked.call, asked.schema
    return question


class Text(msgspec.Struct, tag="text"):
    """A piece of a draft. The `Message` with the same id has the whole, if the draft is kept."""

    id: str
    text: str


class Message(msgspec.Struct, tag="message"):
    id: str
    role: Literal["user", "assistant"]
    text: str


class ToolCall(msgspec.Struct, tag="call"):
    id: str
    name: str
    args: dict[str, Any]
    message: str


class ToolOutcome(msgspec.Struct, tag="result"):
    id: str
    status: str
    text: str
    message: str


class End(msgspec.Struct, tag="end"):
    """`questions` are those that this run asked and that are still open."""

    status: str
    notice: str
    output: Any = None
    questions: list[Question] = []
    usage: Usage | None = None

    @property
    def is_error(self) -> bool:
        return self.status in ("failed", "interrupted")

    @property
    def own_questions(self) -> list[Question]:
        """Those that a chat client can put to its user. An uncertain write is settled in the inbox."""
        return [each for each in self.questions if each.can_answer and each.kind != "uncertain"]


Event = Text | Message | ToolCall | ToolOutcome | End
Chunk = dict[str, Any]


class Translator(Protocol):
    """Turns one stream of events into the chunks of a protocol."""

    def begin(self) -> Sequence[Chunk]: ...

    def translate(self, event: Event) -> Sequence[Chunk | str]: ...


class RunView:
    """Turns a run's entries, from its first, into events.

    With `checks_answers`, a hook may refuse or rewrite the answer, so the model's text is shown only once it is final.
    """

    def __init__(self, access: Access, run_id: str, thread: str, checks_answers: bool) -> None:
        self._access, self._run_id, self._thread, self._checks_answers = access, run_id, thread, checks_answers
        self._is_typed = False
        self._draft = ""  # The id of the message that the model is writing.
        self._shown_calls: set[str] = set()
        self._asked: dict[str, Verdict] = {}
        self._finished: Finished | None = None

    def see(self, position: int, event: Entry | Delta) -> list[Event]:
        if isinstance(event, Delta):
            is_own_text = event.kind == "text" and event.text and not event.parent
            is_sent_whole = self._checks_answers or self._is_typed
            return [Text(self._draft, event.text)] if is_own_text and not is_sent_whole else []
        here = f"{self._run_id}:{position}"
        match event:
            case Started(parent=""):
                self._is_typed = event.output is not None
            case User(parent="", from_runtime=False):
                return [Message(here, "user", event.text)]
            case Requested(parent=""):
                self._draft = here
            case Reply(parent="") if event.calls or event.stop == "paused":
                return self._step(event, here)
            case Verdict() if event.id:
                self._asked[event.id] = event
            case ToolResult() if event.call_id in self._shown_calls and event.status != "waiting":
                return [ToolOutcome(event.call_id, event.status, event.text if self._access.sees_tools else "", here)]
            case Resumed(parent=""):
                self._finished = None
            case Finished(parent=""):
                return self._finish(event, here)
        return []

    @property
    def status(self) -> str:
        """A run that a shutdown stopped will go on, so it is as unfinished as one that a crash did."""
        finished = self._finished
        if finished is None or (finished.status == "cancelled" and finished.cause != "client"):
            return "unfinished"
        return finished.status

    @property
    def notice(self) -> str:
        if self._finished and self._access.sees_tools and self.status in ("terminated", "exhausted"):
            return self._finished.reason
        return NOTICES.get(self.status, "")

    def end(self, result: Result[Any] | None) -> End:
        """`result` is None for a run that failed, was cancelled or was lost sight of."""
        if self._finished is None or self.status == "unfinished":
            return End("interrupted", NOTICES["interrupted"])
        if result is None:
            return End(self.status, self.notice)
        still_open = [self._asked[each.id] for each in result.pending if each.id in self._asked]
        questions = [question_for(self._access, each, self._run_id, self._thread) for each in still_open]
        usage = result.usage if self._access.sees_tools else None
        return End(self.status, self.notice, self._finished.output, questions, usage)

    def _step(self, reply: Reply, here: str) -> list[Event]:
        message, self._draft = self._draft or here, ""
        events: list[Event] = (
            [Message(message, "assistant", reply.text)] if reply.text and not self._checks_answers else []
        )
        if self._access.sees_tools and reply.stop == "done":
            self._shown_calls.update(call.id for call in reply.calls)
            events += (ToolCall(call.id, call.name, call.args, message) for call in reply.calls)
        return events

    def _finish(self, finished: Finished, here: str) -> list[Event]:
        self._finished = finished
        self._shown_calls.update(
            each.call.id for each in finished.pending if self._access.may_answer(each, self._thread)
        )
        if finished.status != "done":
            return []
        return [Message(self._draft or here, "assistant", as_text(finished.output))]


def as_text(output: Any) -> str:
    return output if isinstance(output, str) else msgspec.json.encode(output).decode()


class Drafts:
    """For protocols that can only append text. Each step is ("start", "add" or "end", a message's id, text)."""

    def __init__(self) -> None:
        self._id = ""
        self._pieces: list[str] = []

    def add(self, event: Text | Message) -> list[tuple[str, str, str]]:
        steps = self.close() if event.id != self._id else []
        if isinstance(event, Text):
            return steps + self._write(event.id, event.text)
        sent = "".join(self._pieces)
        if event.text.startswith(sent):
            return steps + self._write(event.id, event.text[len(sent) :]) + self.close()
        if event.text.strip() == sent.strip():
            return self.close()
        return self.close() + self._write(f"{event.id}:whole", event.text) + self.close()

    def close(self) -> list[tuple[str, str, str]]:
        closed, self._id, self._pieces = self._id, "", []
        return [("end", closed, "")] if closed else []

    def _write(self, message: str, text: str) -> list[tuple[str, str, str]]:
        if not text:
            return []
        opening = [] if self._id else [("start", message, "")]
        self._id = message
        self._pieces.append(text)
        return [*opening, ("add", message, text)]

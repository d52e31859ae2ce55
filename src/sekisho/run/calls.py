"""A call as a state machine. Every change of a call's phase is in `TRANSITIONS`, and only entries cause one.

| phase | the call |
|---|---|
| ready | can be judged, and started if it is allowed |
| held | waits for approvals that its rules asked for |
| duplicate | has not started, and waits for word of an earlier write that it may repeat |
| rejected | was refused by a person, and has yet to get that as its result |
| running | is a read or a workflow that has started. It is safe to enter again |
| suspended | stopped cleanly at a pause inside it, and will be entered again |
| asking | stopped at a question of its own |
| writing | is a write that is under way |
| interrupted | is a write that was under way when the last process stopped. `Resumed` makes it so |
| uncertain | is a write that waits for word of whether it took effect |
| confirmed | is known to have taken effect, and has yet to get that as its result |
| ended | has its one result |

A payment that is approved, cut short by a crash and then confirmed goes: ready, held, ready, writing, interrupted,
uncertain, confirmed, ended.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from sekisho.transcript import Call, Called, Decision, Origin, ToolResult, Verdict, Withdrawn

ASIDE = "#"  # In a parent id, marks an agent's model calls that are no part of its conversation, such as summaries.
STEP = "/"  # In a call id, separates a calling tool's id from that of its step.

Phase = Literal[
    "ready",
    "held",
    "duplicate",
    "rejected",
    "running",
    "suspended",
    "asking",
    "writing",
    "interrupted",
    "uncertain",
    "confirmed",
    "ended",
]
Event = Literal[
    "ask", "clear", "reject", "suspect", "doubt", "took_effect", "no_effect", "run", "write", "suspend", "resume"
]

_STARTS: dict[Event, Phase] = {"run": "running", "write": "writing"}
_ANSWERS: dict[Event, Phase] = {"clear": "ready", "reject": "rejected"}
_FINDINGS: dict[Event, Phase] = {"took_effect": "confirmed", "no_effect": "ready"}

# An event that a row does not name leaves the phase as it is. A result ends a call in any phase.
TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    "ready": {"ask": "held", "suspect": "duplicate", "doubt": "uncertain", **_STARTS},
    "held": {"suspect": "duplicate", "doubt": "uncertain", **_ANSWERS, **_STARTS},
    "duplicate": {**_FINDINGS, **_STARTS},
    "rejected": {"run": "running"},  # A workflow is entered once more, to undo its steps.
    "running": {"suspend": "suspended", "ask": "held", **_STARTS},
    "suspended": {"ask": "asking", **_STARTS},
    "asking": {**_ANSWERS, **_STARTS},
    "writing": {"suspend": "suspended", "doubt": "uncertain", "resume": "interrupted"},
    "interrupted": {"doubt": "uncertain", **_STARTS},
    "uncertain": {**_FINDINGS, **_STARTS},
    "confirmed": {"doubt": "uncertain", "suspect": "duplicate"},  # The result that was given does not fit.
    "ended": {},
}


@dataclass(slots=True)
class Question:
    """Something that was asked about `call`. It is open until it is answered, withdrawn or overtaken by events."""

    id: str
    call: Call
    verdict: Verdict
    decision: Decision | None = None
    is_open: bool = True

    @property
    def is_granted(self) -> bool:
        return self.decision is not None and self.decision.answer


@dataclass(slots=True)
class CallState:
    """How far one call has come. `call` has its arguments as they were last recorded."""

    call: Call
    parent: str
    from_model: bool = False
    phase: Phase = "ready"
    called: Called | None = None
    questions: tuple[Question, ...] = ()
    answered: Question | None = None  # The latest that was.
    edit: Question | None = None  # An approval that changed arguments, which the gate has yet to take up.
    result: ToolResult | None = None
    children: list["CallState"] = field(default_factory=list)
    started_at: int = 0  # Where its first `Called` and its result stand in the transcript.
    ended_at: int = 0
    origins: tuple[Origin, ...] = ()  # Of the sealed values in its arguments.
    attempts: int = 0  # How often its tool has been entered.
    made_in: int = 0  # Which of its caller's attempts first asked for it.
    answered_in: int = 0  # And which was the latest when a question about it, or inside it, was last answered.
    is_repeat: bool = False  # It never ran, because an earlier step that is counted already had done its work.

    @property
    def in_doubt(self) -> bool:
        """It is a write that started, and may or may not have taken effect."""
        return self.phase in ("writing", "interrupted", "uncertain")

    @property
    def open_questions(self) -> list[Question]:
        return [question for question in self.questions if question.is_open]

    @property
    def rejection(self) -> Decision | None:
        """The answer by which a person refused it, if one did."""
        question = self.answered
        is_rejection = question and question.verdict.kind != "uncertain" and not question.is_granted
        return question.decision if question and is_rejection else None

    @property
    def was_edited(self) -> bool:
        return any(question.decision and question.decision.args for question in self.questions)

    def started_as(self, call: Call) -> bool:
        """A tool that has stopped to ask can be given other arguments by the answer."""
        return self.called is not None and self.called.call.args == call.args

    def copy(self) -> "CallState":
        """Of a call that waits, and so has no steps inside it. A question that is closed never changes again."""
        questions = tuple(replace(each) if each.is_open else each for each in self.questions)
        return replace(self, questions=questions, children=[])

    def descendants(self) -> Iterator["CallState"]:
        """Innermost first."""
        for child in self.children:
            yield from child.descendants()
            yield child

    def happen(self, event: Event) -> None:
        self.phase = TRANSITIONS[self.phase].get(event, self.phase)

    def ask(self, question: Question, *, is_like_a_lost_write: bool) -> None:
        for earlier in self.open_questions:
            earlier.is_open = earlier.id != question.id  # In format 1, a call's questions all have its id.
        self.questions += (question,)
        self.call, self.edit = question.call, None
        if question.verdict.kind == "uncertain":
            is_made_a_repeat = is_like_a_lost_write and not self.in_doubt and not self.started_as(question.call)
            self.happen("doubt" if self.called and not is_made_a_repeat else "suspect")
        else:
            self.happen("ask")

    def close_question(self, question: Question, entry: Decision | Withdrawn) -> None:
        question.is_open = False
        if isinstance(entry, Decision):
            question.decision, self.edit = entry, question if entry.args else self.edit
            self.answered = self.answered if self.phase == "rejected" else question
        if question.decision and question.verdict.kind == "uncertain":
            self.happen("took_effect" if question.is_granted else "no_effect")
        elif question.decision and not question.is_granted:
            self.happen("reject")
            self._close_questions()
        elif not self.open_questions:
            self.happen("clear")

    def start(self, called: Called, position: int) -> None:
        self.call, self.called, self.edit = called.call, called, None
        self.started_at, self.attempts = self.started_at or position, self.attempts + 1
        self.happen("write" if called.effect == "write" else "run")
        self._close_questions()

    def end(self, result: ToolResult, position: int) -> None:
        self.phase, self.result, self.ended_at = "ended", result, position
        self._close_questions()

    def _close_questions(self) -> None:
        for question in self.questions:
            question.is_open = False


class WaitingCall(NamedTuple):
    """A call whose questions outlive its result: as the model `asked` for it, and the `agent` that it belongs to."""

    asked: Call
    state: CallState
    agent: str


class CallTree(dict[str, CallState]):
    """A thread's calls by id."""

    def lineage(self, parent: str) -> Iterator[str]:
        """A parent id, then each one above it."""
        yield parent
        while parent:
            parent = self[parent].parent if parent in self else parent.rpartition(ASIDE)[0]
            yield parent

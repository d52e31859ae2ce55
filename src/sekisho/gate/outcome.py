"""What can become of a call, and the entries that record it. Nothing here waits, so nothing can come between."""

from typing import Any

from msgspec import Struct

from sekisho.errors import ToolError, UncertainError
from sekisho.gate.call import GatedCall
from sekisho.gate.rules import record_labels
from sekisho.gate.ruling import Ruling
from sekisho.run import questions
from sekisho.run.labels import NO_LABELS, Labels
from sekisho.run.run import Interrupt
from sekisho.text import valid_text
from sekisho.tools.delivery import delivery_of
from sekisho.transcript import Effect, ResultCause, ResultStatus, Suspended, ToolResult, Verdict

UNDOING = "It had failed before it was interrupted, and was being undone."
WAITING = (
    "Not run yet: it is waiting for a person's approval. {} It will be made once it is approved, and you will then see "
    "its result. Do not make it again."
)


class Allowed(Struct, frozen=True):
    """The rules let it start."""


class Invalid(Struct, frozen=True):
    text: str


class Refused(Struct, frozen=True):
    """`text` is what the model is told, and `labels` are those of what the text may quote."""

    verdict: Verdict
    text: str
    labels: Labels = NO_LABELS
    cause: ResultCause = "refused"


class Held(Struct, frozen=True):
    """The rules need answers before it starts."""

    questions: list[Verdict]


class LeftWaiting(Struct, frozen=True):
    """The model is told that the call waits for these reasons, and goes on."""

    reasons: list[str]


class Asking(Struct, frozen=True):
    """The tool itself needs an answer."""

    questions: list[Verdict]


class Uncertain(Struct, frozen=True):
    reason: str


class PausedInside(Struct, frozen=True):
    """A step or a sub-agent inside it could not finish."""


class Returned(Struct, frozen=True):
    value: Any


class Raised(Struct, frozen=True):
    text: str
    cause: ResultCause = ""


class Replayed(Struct, frozen=True):
    """In a replay, a result that is taken from the record as it is."""

    result: ToolResult


Judgement = Allowed | Invalid | Refused | Held
Outcome = Judgement | LeftWaiting | Asking | Uncertain | PausedInside | Returned | Raised | Replayed


class TimedOut(UncertainError):
    """A tool passed the `timeout` of its contract."""


class ToolAttempt(Struct, frozen=True):
    """All that is known once a tool's function has stopped."""

    effect: Effect
    value: Any
    error: BaseException | None
    ruling: Ruling  # What the tool said through its context.
    is_retry: bool = False  # An earlier attempt may have taken effect.
    has_unfinished_steps: bool = False
    was_undoing: bool = False


def outcome_of(attempt: ToolAttempt) -> Outcome:
    error, refusal = _leading(attempt.error), attempt.ruling.refusal()
    if attempt.effect == "write" and _may_have_happened(attempt):
        return Uncertain(f"{_message(error)} It may or may not have taken effect.")
    if error and refusal and refusal.kind == "terminate":
        return refused_by(attempt.ruling)
    if attempt.has_unfinished_steps or (isinstance(error, Interrupt) and not attempt.ruling.verdicts):
        return PausedInside()
    if error and refusal:
        return refused_by(attempt.ruling)
    if error and attempt.ruling.verdicts:
        return Asking(attempt.ruling.questions())
    if error:
        return Raised(_message(error), "timeout" if isinstance(error, TimedOut) else "")
    if attempt.was_undoing:
        return Raised(UNDOING, "undone")
    return attempt.value if isinstance(attempt.value, Replayed) else Returned(attempt.value)


def refused_by(ruling: Ruling) -> Refused:
    verdict = ruling.refusal()
    assert verdict
    return Refused(verdict, f"Denied: {ruling.first_refusal()}", ruling.quoted)


def record(call: GatedCall, outcome: Outcome) -> None:
    """Add the entries for any outcome but `Returned` and `Raised`, which pass the hooks first."""
    run, parent = call.run, call.caller.parent
    match outcome:
        case Allowed():
            if call.phase == "held":
                questions.ask(run, call.shown, parent, [])
        case Invalid(text):
            _end(call, "error", "invalid", text)
        case Refused(verdict, text, labels, cause):
            run.add(verdict.replace(call=verdict.call or call.shown), parent)
            record_labels(run, call.id, labels)
            _end(call, "denied", cause, text)
        case Held(wanted):
            questions.ask(run, call.shown, parent, wanted)
        case LeftWaiting(reasons):
            why = "Its reasons may quote sealed content." if run.ledger.seals else " ".join(reasons)
            _end(call, "waiting", "refused", WAITING.format(why))
        case Asking(wanted):
            run.add(Suspended(call.id), parent)
            questions.ask(run, call.state.call, parent, wanted)
        case Uncertain(reason):
            questions.ask_if_it_happened(run, call.state, reason)
        case PausedInside():
            run.add(Suspended(call.id), parent)
            for step in call.state.descendants():
                if step.in_doubt:  # The tool did not come back to it, so nothing else will ask.
                    questions.ask_if_it_happened(run, step)
        case Replayed(result):
            call.end(result)


def _end(call: GatedCall, status: ResultStatus, cause: ResultCause, text: str) -> None:
    call.end(ToolResult(call.id, valid_text(text), call.asked.name, status, cause=cause))


def _may_have_happened(attempt: ToolAttempt) -> bool:
    """A request that was never sent has failed, but that says nothing of the attempt before it."""
    if attempt.error is None or isinstance(attempt.error, Interrupt):
        return False
    delivery = delivery_of(attempt.error)
    return delivery == "unknown" or (delivery == "not_sent" and attempt.is_retry)


def _leading(error: BaseException | None) -> BaseException | None:
    """Of the errors of tasks that failed together, an `Interrupt` or else the first."""
    while isinstance(error, BaseExceptionGroup):
        error = (error.subgroup(Interrupt) or error).exceptions[0]
    return error


def _message(error: BaseException | None) -> str:
    if isinstance(error, ToolError):
        return str(error)
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    if "SQLite objects created in a thread" in message:  # The cause is ours, so the remedy is for us to give.
        message += " Tools run on other threads: connect inside the tool, or with check_same_thread=False."
    return message

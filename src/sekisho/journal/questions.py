"""The questions that a thread has open, worked out as its entries arrive, so that listing them reads no thread.

The ledger closes a question as a step of its call's state machine, in `run/calls.py`, and the simulator checks that
the two agree.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sekisho.transcript import (
    Called,
    Decision,
    Entry,
    Pending,
    Record,
    Started,
    ToolResult,
    Verdict,
    Withdrawn,
)


class OpenQuestion(Record, frozen=True):
    """A question that waits for its answer. `asked` is a Unix time, and `metadata` is that of the run that asked."""

    run_id: str
    thread: str
    pending: Pending
    asked: float
    metadata: dict[str, str]


class ThreadQuestions(NamedTuple):
    """A thread's open questions, by the position of their `Verdict`, as they stand before the entry at `end`."""

    thread: str
    end: int = 0
    open: Mapping[int, OpenQuestion] = {}
    run: Started = Started("", "")
    copied_until: int = 0  # What a fork copied was asked of the original, and is answered there.

    def after(self, entries: Iterable[Entry]) -> "ThreadQuestions":
        thread, position, still_open, run, copied_until = self
        for entry in entries:
            if still_open and (closed := _closed_by(entry, (each.pending for each in still_open.values()))):
                still_open = {asked_at: each for asked_at, each in still_open.items() if each.pending.id not in closed}
            if type(entry) is Started and not entry.parent:
                run, copied_until = entry, position + entry.copied
            elif type(entry) is Verdict and position >= copied_until and (pending := asked_by(entry)):
                question = OpenQuestion(run.run_id, thread, pending, entry.time, dict(run.metadata))
                still_open = {**still_open, position: question}
            position += 1
        return ThreadQuestions(thread, position, still_open, run, copied_until)


class QuestionFilter(NamedTuple):
    """What `Journal.questions` was asked for. None stands for any role or thread."""

    roles: frozenset[str] | None
    metadata: Mapping[str, str]
    thread: str | None
    now: float
    limit: int

    def choose(self, threads: Iterable[ThreadQuestions]) -> list[OpenQuestion]:
        """Oldest first. `index.py` says the same in SQL."""
        found = (
            (question.asked, each.thread, position, question)
            for each in threads
            for position, question in each.open.items()
            if self._admits(question)
        )
        return [question for *_, question in sorted(found)[: self.limit]]

    def _admits(self, question: OpenQuestion) -> bool:
        pending = question.pending
        return (
            (self.roles is None or pending.role in self.roles)
            and (pending.expires is None or pending.expires > self.now)
            and self.thread in (None, question.thread)
            and self.metadata.items() <= question.metadata.items()
        )


def asked_by(entry: Entry) -> Pending | None:
    """The question that an entry opens, if any. Format 1 gave questions no ids, so their call's id stands in."""
    if type(entry) is not Verdict or entry.call is None or entry.kind == "deny" or entry.kind == "terminate":
        return None
    question_id = entry.id or entry.call.id
    return Pending(
        entry.call, entry.reason, entry.kind, question_id, entry.role, entry.schema, entry.expires, entry.origins
    )


def _closed_by(entry: Entry, still_open: Iterable[Pending]) -> set[str]:
    """The ids of the questions that an entry answers, withdraws or overtakes."""
    match entry:
        case Called():
            return _about(entry.call.id, still_open)
        case ToolResult() if entry.status != "waiting":
            return _about(entry.call_id, still_open)
        case Decision() | Withdrawn():
            siblings = {each.id: each for each in still_open if each.call.id == entry.call_id}
            if (named := siblings.get(entry.question or entry.call_id)) is None:
                return set()
            # To say that an uncertain write had no effect is no rejection of its call.
            rejects_call = isinstance(entry, Decision) and not entry.answer and named.kind != "uncertain"
            return set(siblings) if rejects_call else {named.id}
        case Verdict() if replacement := asked_by(entry):
            return _about(replacement.call.id, still_open) & {replacement.id}
    return set()


def _about(call_id: str, questions: Iterable[Pending]) -> set[str]:
    return {each.id for each in questions if each.call.id == call_id}

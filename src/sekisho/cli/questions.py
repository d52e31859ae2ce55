"""What a thread has asked of people, and what became of each question."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sekisho import Call
from sekisho.cli.text import as_json
from sekisho.transcript import Called, Decision, Entry, Reply, ToolResult, Verdict, Withdrawn

OUTCOMES = {  # By kind, for an answer that is true and one that is false.
    "approval": ("approved", "rejected"),
    "uncertain": ("took effect", "had no effect"),
    "input": ("answered", "rejected"),
}


@dataclass(eq=False)
class Question:
    """`position` is that of its verdict. One that `is_deferred` was left open while the conversation went on."""

    id: str
    call: Call
    verdict: Verdict
    position: int
    closed_by: Entry | None = None
    is_deferred: bool = False

    @property
    def decision(self) -> Decision | None:
        """Its own. The rejection of another question about the same call closes it too."""
        match self.closed_by:
            case Decision() as decision if (decision.question or decision.call_id) == self.id:
                return decision
        return None

    @property
    def outcome(self) -> str:
        if decision := self.decision:
            return "expired" if decision.expired else OUTCOMES[self.verdict.kind][not decision.answer]
        if self.closed_by:
            return "withdrawn" if isinstance(self.closed_by, Withdrawn | Verdict) else "dropped"
        return "expired" if self.verdict.expires and self.verdict.expires <= time.time() else "waiting"

    @property
    def is_open(self) -> bool:
        return self.outcome == "waiting"

    @property
    def is_refused(self) -> bool:
        return self.decision is not None and self.outcome in ("rejected", "expired")

    @property
    def outcome_in_words(self) -> str:
        """Such as "approved by aoi as manager", or "waiting for manager"."""
        role, by = self.verdict.role, self.decision and self.decision.by
        said = ", according to" if self.verdict.kind == "uncertain" else " by"
        link = "as" if self.decision and not self.decision.expired else "for"
        return self.outcome + (f"{said} {by}" if by else "") + (f" {link} {role}" if role else "")

    @property
    def answer_in_words(self) -> str:
        """What came with the answer, if anything did."""
        if not (decision := self.decision):
            return ""
        if decision.args:
            asked = self.call.args
            changes = (f"{name} from {as_json(asked.get(name))} to {as_json(to)}" for name, to in decision.args.items())
            return f"Changed: {', '.join(changes)}"
        if decision.value is not None or self.outcome == "answered":
            return f"{'Answer' if self.outcome == 'answered' else 'Result'}: {as_json(decision.value)}"
        return decision.reason and f"Reason: {decision.reason}"


class Questions:
    """Those of a thread, in the order of asking. A question of format 1 has its call's id, and replaces the last."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.by_id: dict[str, Question] = {}
        self.by_call: defaultdict[str, list[Question]] = defaultdict(list)
        self._position = 0
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> Question | None:
        """Take in the next entry, and return the question that it asks, answers or withdraws."""
        self._position += 1
        match entry:
            case Verdict(call=Call() as call) if entry.kind in OUTCOMES:
                question = Question(entry.id or call.id, call, entry, self._position - 1)
                if replaced := self.by_id.pop(question.id, None):
                    replaced.closed_by = replaced.closed_by or entry
                self.by_id[question.id] = question
                self.by_call[call.id].append(question)
                return question
            case Decision() | Withdrawn() if named := self.by_id.get(entry.question or entry.call_id):
                named.closed_by = entry
                if named.is_refused:
                    self._close(entry.call_id, entry)
                return named
            case ToolResult(status="waiting"):
                for each in self.by_call.get(entry.call_id, ()):
                    each.is_deferred = True
            case ToolResult():
                self._close(entry.call_id, entry)
            case Reply():  # A call that is made again, under a new id, brings its questions along.
                self.by_call |= {
                    call.id: self.by_call[old] for old, call in zip(entry.repeats, entry.calls, strict=False)
                }
            case Called():
                self._close(entry.call.id, entry)
        return None

    @property
    def open(self) -> list[Question]:
        return [question for question in self.by_id.values() if question.is_open]

    def first_id(self, call_id: str) -> str:
        """The id that a call had when it was first asked about."""
        return asked[0].call.id if (asked := self.by_call.get(call_id)) else call_id

    def _close(self, call_id: str, entry: Entry) -> None:
        for question in self.by_call.get(call_id, ()):
            question.closed_by = question.closed_by or entry

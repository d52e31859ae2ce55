"""What the rules that were asked about one matter have said and changed."""

from collections.abc import Sequence
from typing import Any, Literal

from sekisho.run.labels import NO_LABELS
from sekisho.run.ledger import Ledger
from sekisho.run.state import Draft
from sekisho.text import valid_text
from sekisho.transcript import Verdict


class Ruling:
    """With `as_of`, the rules see the run as it stood at that position, as they did before a pause or a crash."""

    __slots__ = ("_ledger", "_past", "as_of", "disabled", "drafts", "is_before_call", "quoted", "read", "verdicts")

    def __init__(
        self, ledger: Ledger, *, as_of: int | None = None, for_step: bool = False, is_before_call: bool = False
    ) -> None:
        self.verdicts: list[Verdict] = []
        self.drafts: dict[tuple[str, Any], Draft] = {}
        self.disabled: set[str] | None = set() if for_step else None  # None where disabling lasts for the run.
        self.read = NO_LABELS  # Of all that the rules looked at.
        self.quoted = NO_LABELS  # Of what was looked at by the rules that then said or replaced something.
        self.as_of, self.is_before_call = as_of, is_before_call
        self._ledger = ledger
        self._past: Ledger | None = None

    @property
    def ledger(self) -> Ledger:
        if self.as_of is None:
            return self._ledger
        self._past = self._past or Ledger()
        for entry in self._ledger.entries[len(self._past.entries) : self.as_of]:
            self._past.add(entry)
        return self._past

    def say(self, kind: Literal["deny", "terminate"], reason: str, by: str) -> None:
        if (verdict := Verdict(kind, valid_text(str(reason)), (by,))) not in self.verdicts:
            self.verdicts.append(verdict)

    def refusal(self) -> Verdict | None:
        """All the terminations as one verdict or, if there are none, all the denials."""
        if not self.verdicts:
            return None
        for kind in ("terminate", "deny"):
            if same := [verdict for verdict in self.verdicts if verdict.kind == kind]:
                return _joined(same).replace(reasons=())
        return None

    def first_refusal(self) -> str:
        """The one reason that a model is told. Later rules may say things that the first refusal was there to keep."""
        return next(verdict.reason for verdict in self.verdicts if verdict.kind in ("deny", "terminate"))

    def questions(self) -> list[Verdict]:
        """One for each role that was asked."""
        by_role: dict[tuple[str, str], list[Verdict]] = {}
        for verdict in self.verdicts:
            if verdict.kind in ("approval", "input"):
                by_role.setdefault((verdict.kind, verdict.role), []).append(verdict)
        return list(map(_joined, by_role.values()))

    def deny_questions(self) -> None:
        """For matters that nobody can be asked about."""
        for question in self.questions():
            self.say("deny", f"{question.reason} (Approval can only be asked for before a call.)", question.by[0])


def _joined(verdicts: Sequence[Verdict]) -> Verdict:
    if len(verdicts) == 1:
        return verdicts[0]
    reasons = tuple(dict.fromkeys(verdict.reason for verdict in verdicts))
    rules = tuple(dict.fromkeys(verdict.by[0] for verdict in verdicts))
    return verdicts[0].replace(
        reason=" ".join(reasons),
        by=rules,
        reasons=reasons if len(reasons) > 1 else (),
        expires=min((verdict.expires for verdict in verdicts if verdict.expires), default=None),
        pauses=any(verdict.pauses for verdict in verdicts),
    )

"""How a run ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeVar

from sekisho.errors import SekishoError
from sekisho.transcript import Entry, Pending, Status, Usage

T = TypeVar("T", default=Any, covariant=True)
S = TypeVar("S", default=Any, covariant=True)


@dataclass(frozen=True, repr=False)
class Result(Generic[T, S]):
    """`usage` is this run's, with its sub-agents. `transcript` is the whole thread, up to the end of this run.

    `pending` has the thread's open questions: those that paused the run, and any that guards have left open.
    """

    status: Status
    reason: str
    run_id: str
    thread: str
    usage: Usage
    state: S
    transcript: Sequence[Entry]
    pending: Sequence[Pending]
    _output: T

    @property
    def output(self) -> T:
        """The answer. Raises `NotDoneError` unless the status is "done"."""
        if self.status != "done":
            raise NotDoneError(self)
        return self._output

    def __repr__(self) -> str:
        detail = f"output={self._output!r}" if self.status == "done" else f"reason={self.reason!r}"
        return f"Result(status={self.status!r}, {detail}, run_id={self.run_id!r})"


class NotDoneError(SekishoError):
    """An answer was asked of a run that has none."""

    def __init__(self, result: Result[Any]) -> None:
        remedy = " Answer result.pending with agent.resume." if result.status == "paused" else ""
        super().__init__(f"Run {result.run_id} is {result.status}, so it has no output. {result.reason}{remedy}")
        self.result = result

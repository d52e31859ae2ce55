"""What every journal is: the place where threads are kept, with one writer each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from sekisho.transcript import Entry


class Writer(ABC):
    """The sole right to add to one thread. `entries` is what the thread held when the right was taken."""

    entries: Sequence[Entry]
    waits = True  # False where `append` never suspends, and so needs no shield from cancellation.

    @abstractmethod
    async def append(self, run_id: str, entries: Sequence[Entry]) -> None:
        """Store all of the entries or none. When this returns they survive a crash; else it raises `JournalError`.

        A `Started` entry at the top begins the run, and is refused if the id is taken. Calls never overlap, and are
        not cancelled midway.
        """


class Journal(ABC):
    """A store of threads."""

    @abstractmethod
    def writer(self, thread: str) -> AbstractAsyncContextManager[Writer]:
        """Take a thread, new or not, or raise `BusyError` if someone else has it."""

    @abstractmethod
    async def thread_of(self, run_id: str) -> str | None:
        """The thread that holds a run, or None if there is no such run."""

    def release(self, thread: str) -> None:  # noqa: B027
        """A hint that nobody named this thread and its run is over, so a journal short of room may forget it."""

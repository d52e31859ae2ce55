"""The journal of an agent that was given none."""

import threading
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from sekisho.errors import BusyError, JournalError
from sekisho.journal.base import Journal, Writer
from sekisho.transcript import Entry, Started

KEPT_UNNAMED_RUNS = 100


class Memory(Journal):
    """Threads in this process. It keeps named threads, named runs and paused runs, and the latest 100 of the rest."""

    def __init__(self) -> None:
        self._entries: dict[str, list[Entry]] = {}
        self._threads: dict[str, str] = {}
        self._taken: set[str] = set()
        self._released: deque[tuple[str, int]] = deque()
        self._lock = threading.Lock()

    @asynccontextmanager
    async def writer(self, thread: str) -> AsyncIterator[Writer]:
        with self._lock:
            if thread in self._taken:
                raise BusyError(f"Thread {thread} is in use by another run. Wait for it to end, then try again.")
            self._taken.add(thread)
        try:
            yield _Writer(self, thread)
        finally:
            self._taken.discard(thread)

    async def thread_of(self, run_id: str) -> str | None:
        return self._threads.get(run_id)

    def release(self, thread: str) -> None:
        with self._lock:
            self._released.append((thread, len(self._entries.get(thread, ()))))
            if len(self._released) > KEPT_UNNAMED_RUNS:
                oldest, length = self._released.popleft()
                if oldest not in self._taken and len(self._entries.get(oldest, ())) == length:  # Else it went on.
                    self._entries.pop(oldest, None)
                    self._threads.pop(oldest, None)


class _Writer(Writer):
    waits = False

    def __init__(self, journal: Memory, thread: str) -> None:
        self._journal, self._thread = journal, thread
        self.entries = tuple(journal._entries.get(thread, ()))

    async def append(self, run_id: str, entries: Sequence[Entry]) -> None:
        if any(type(entry) is Started and not entry.parent for entry in entries):
            if run_id in self._journal._threads:
                raise JournalError(f"Run {run_id} exists already. Choose another id.")
            self._journal._threads[run_id] = self._thread
        self._journal._entries.setdefault(self._thread, []).extend(entries)

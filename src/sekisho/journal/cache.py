"""What a process remembers of the threads that it used last, so that a new turn reads only what has been added."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass

from sekisho.journal.questions import ThreadQuestions
from sekisho.transcript import Entry

MAX_BYTES = 64 << 20  # For each journal.

# Estimates of the memory that an empty thread and an entry take, each with its part of a fold.
THREAD_BYTES = 10_000
ENTRY_BYTES = 600


@dataclass(slots=True)
class KnownThread:
    """The start of a thread. It grows only by what is read back from the journal, so it is never ahead of that."""

    questions: ThreadQuestions
    entries: tuple[Entry, ...] = ()
    digest: int = 0  # In a database, the CRC-32 of the entries as they are stored.
    size: int = THREAD_BYTES
    fold: object = None  # What the runtime has made of these entries, or of the first of them.
    checkpoint: bytes = b""  # One that holds for these entries, where they were all read just now.

    def extend(self, entries: list[Entry], contents_size: int = 0) -> None:
        self.entries += tuple(entries)
        self.questions = self.questions.after(entries)
        self.size += ENTRY_BYTES * len(entries) + contents_size


class ThreadCache:
    """A writer takes its thread out, and puts it back when it is done. The caller keeps two from doing so at once."""

    def __init__(self) -> None:
        self._threads: dict[str, KnownThread] = {}  # The least recently used comes first.
        self._size = 0

    def take(self, thread: str) -> KnownThread:
        if (known := self._threads.pop(thread, None)) is None:
            return KnownThread(ThreadQuestions(thread))
        self._size -= known.size
        return known

    def put(self, known: KnownThread) -> None:
        self.forget(known.questions.thread)
        if known.entries and known.size <= MAX_BYTES:
            self._threads[known.questions.thread] = known
            self._size += known.size
        while self._size > MAX_BYTES:
            self.forget(next(iter(self._threads)))

    def forget(self, thread: str) -> None:
        if known := self._threads.pop(thread, None):
            self._size -= known.size


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For building many objects that all stay. Looking for garbage among them would take longer than the work."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()

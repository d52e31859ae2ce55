"""Reading what a writer's process does not know yet of a thread in a database.

The latest run has a digest of its whole thread. That shows at once whether the entries which the process knows are
still there, and whether the new ones are intact. Where it does not, the whole thread is read and each entry is checked.
"""

import contextlib
import zlib

from sekisho.journal import checkpoints, contents, edits, rows
from sekisho.journal.cache import KnownThread, collector_paused
from sekisho.journal.chunks import ThreadChunks
from sekisho.journal.questions import ThreadQuestions
from sekisho.journal.store import Store
from sekisho.transcript import Entry

PAGE = 500  # Entries that are in memory as JSON at once.

# Text is in memory as it was read and as it is sent. A file that a model is shown is there as base64 too.
TEXT_COPIES, FILE_COPIES = 2, 4


def catch_up(store: Store, known: KnownThread, end: int, digest: int | None, files: ThreadChunks) -> KnownThread:
    """The thread, which must stop at `end`. It is `known` with what has been added, if that is still its start."""
    thread = known.questions.thread
    beyond = "SELECT 1 FROM sekisho_entries WHERE thread = ? AND position >= ? LIMIT 1"
    if store.execute(beyond, [thread, end]).fetchone():
        raise store.corrupt(f"thread {thread} has entries that belong to no run")
    with collector_paused() if end - len(known.entries) > PAGE else contextlib.nullcontext():
        return _read(store, known, end, digest, files)


def _read(store: Store, known: KnownThread, end: int, digest: int | None, files: ThreadChunks) -> KnownThread:
    reader = _Reader(store, known, files, checks_each=False)
    if digest is not None and reader.read(end) and reader.digest == digest:
        return reader.finish()
    if known.entries:
        return catch_up(store, KnownThread(ThreadQuestions(known.questions.thread)), end, digest, files)
    reader = _Reader(store, known, files, checks_each=True)
    reader.read(end)
    return reader.finish()


class _Reader:
    """One attempt. Nothing is added to `known` before `finish`."""

    def __init__(self, store: Store, known: KnownThread, files: ThreadChunks, *, checks_each: bool) -> None:
        self.digest = known.digest
        self._store, self._known, self._files, self._checks_each = store, known, files, checks_each
        self._thread, self._position = known.questions.thread, len(known.entries)
        self._entries: list[Entry] = []
        self._size, self._has_edits, self._checkpoint = 0, False, b""

    def read(self, end: int) -> bool:
        """False if an entry needs more care, as some of format 1 do."""
        try:
            if end and not self._position and (found := checkpoints.find(self._store, self._thread)):
                self._read_up_to(min(found.position, end))
                self._checkpoint = found.data if found.follows(self.digest) else b""
            self._read_up_to(end)
        except (ValueError, RecursionError):
            return False
        return len(self._known.entries) + len(self._entries) == end

    def _read_up_to(self, end: int) -> None:
        while (start := self._position) < end:
            self._position = stop = min(start + PAGE, end)
            page = rows.stored_entries(self._store, self._thread, start, stop)
            if self._checks_each:
                entries = rows.checked_entries(self._store, self._thread, start, stop)
            else:
                entries = rows.decode_all(page)
            text = b"".join(page)
            self.digest, self._size = zlib.crc32(text, self.digest), self._size + TEXT_COPIES * len(text)
            self._has_edits = self._has_edits or edits.OPENING in text
            if contents.REFERENCE in text:
                pairs = zip(entries, page, strict=True)
                entries = [self._with_files(entry) if contents.REFERENCE in data else entry for entry, data in pairs]
            self._entries += entries

    def _with_files(self, stored: Entry) -> Entry:
        entry = contents.attach(stored, self._files.read)
        self._size += FILE_COPIES * sum(file.size for file in contents.detach(entry)[1])
        return entry

    def finish(self) -> KnownThread:
        known = self._known
        if self._has_edits:
            self._size += rows.expand_edits(self._store, self._thread, self._entries, len(known.entries), known.entries)
        known.extend(self._entries, self._size)
        known.digest, known.checkpoint = self.digest, self._checkpoint
        return known

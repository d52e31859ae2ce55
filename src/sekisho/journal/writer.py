"""Appending to a thread in a database, after reading what this process does not know of it yet."""

import functools
import zlib
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from sekisho.concurrency import in_thread
from sekisho.errors import BusyError, JournalError
from sekisho.journal import checkpoints, chunks, codec, contents, edits, index, rows, schema
from sekisho.journal.base import Writer, run_exists
from sekisho.journal.cache import KnownThread, ThreadCache
from sekisho.journal.database_thread import DatabaseThread
from sekisho.journal.info import RunSpan, spans_after
from sekisho.journal.loading import catch_up
from sekisho.journal.questions import ThreadQuestions
from sekisho.transcript import Entry, File, StateChange


class DatabaseWriter(Writer):
    """Each append states the position at which it expects the thread to end.

    That check backs up the lock. If a lock ever fails, as when its file is deleted, only one of two writers can add
    the next entry, and a write tool starts only after its entry is stored.
    """

    keeps_checkpoints = True

    def __init__(self, database: DatabaseThread, cache: ThreadCache, thread: str) -> None:
        self._database, self._store, self._cache, self._thread = database, database.store, cache, thread
        self.known = KnownThread(ThreadQuestions(thread))

    def acquire(self, reader: chunks.ThreadChunks) -> None:
        """This and `release` are jobs for the database's thread."""
        self._database.acquire(self._thread, self)
        with self._store.reading():
            self._last, digest = rows.latest_run_and_digest(self._store, self._thread)
            self.known = catch_up(self._store, self._cache.take(self._thread), self._end, digest, reader)
        self._questions, self._digest = self.known.questions, self.known.digest

    def release(self) -> None:
        if self._database.holds(self._thread, self):
            self._cache.put(self.known)
        self._database.release(self._thread, self)

    @property
    def _end(self) -> int:
        return self._last.stop if self._last else 0

    async def save_checkpoint(self, data: bytes) -> None:
        def write() -> None:
            self._check_held()
            checkpoints.save(self._store, self._thread, data, len(self.entries), self.known.digest)

        if self._store.format >= checkpoints.SINCE_FORMAT:  # It is no reason to migrate a journal.
            with suppress(JournalError):
                await self._database.write(write)

    async def append(self, run_id: str, entries: Sequence[Entry]) -> None:
        if not entries:
            return
        start, files = self._end, dict[int, list[File]]()
        if any(map(contents.has_files, entries)):  # Hashing a large file would hold up the event loop.
            detached = await in_thread(lambda: list(map(contents.detach, entries)))
            entries = [entry for entry, _ in detached]
            files = {position: apart for position, (_, apart) in enumerate(detached, start) if apart}
        entries, stored = zip(*map(codec.prepare, entries), strict=True)
        spans, questions = spans_after(self._last, self._thread, entries), self._questions.after(entries)
        stored, values = self._shortened(entries, stored)
        digest = zlib.crc32(b"".join(stored), self._digest)

        def write() -> None:
            self._check_held()
            self._record_runs(spans, digest)
            self._insert(stored)
            self._index(questions)

        await (self._write_with_files(write, files) if files else self._database.write(write))
        self._last, self._questions, self._digest = spans[-1], questions, digest
        if values:
            self._values.update(values)

    @functools.cached_property
    def _values(self) -> edits.LatestValues:
        return edits.latest_values(self.entries)

    def _shortened(self, entries: Sequence[Entry], whole: Sequence[bytes]) -> tuple[Any, edits.LatestValues]:
        """What to store for the entries, and the values that later changes to the state can be edits of."""
        stored, values = list(whole), edits.LatestValues()
        for number, entry in enumerate(entries):
            if type(entry) is StateChange and len(whole[number]) >= edits.MIN_BYTES:
                shorter = msgspec.json.encode(edits.shorten(entry, ChainMap(values, self._values)))
                stored[number] = min(whole[number], shorter, key=len)
                values |= edits.latest_values([entry], self._end + number)
        return stored, values

    async def _write_with_files(self, write: Callable[[], None], files: Mapping[int, Sequence[File]]) -> None:
        """A large file goes ahead of its entry, in batches, so that it keeps no other run from the database."""
        database, store, thread = self._database, self._store, self._thread

        def add(batch: Sequence[chunks.Row], *, is_last: bool) -> None:
            self._check_held()
            chunks.insert(store, batch)
            if is_last:
                write()

        known = await database.read(lambda: chunks.stored_before(store, thread, self._end), set[bytes]())
        batches = chunks.batches(thread, files, known)
        try:
            batch = await in_thread(next, batches, None)
            while batch is not None:
                following = await in_thread(next, batches, None)
                await database.write(functools.partial(add, batch, is_last=following is None))
                batch = following
        except Exception:
            with suppress(JournalError):
                await database.write(lambda: chunks.drop_if_unused(store, thread))
            raise

    def _check_held(self) -> None:
        if not self._database.holds(self._thread, self):
            raise self._database.lost_error()

    def _record_runs(self, spans: Sequence[RunSpan], digest: int) -> None:
        """Only the latest run gets the digest. After a deletion, an earlier one may be the latest without it."""

        def progress(span: RunSpan) -> tuple[int, str, str]:
            return span.stop, span.info.status, rows.info_column(span.info, digest if span is spans[-1] else None)

        if last := self._last:
            now = spans[0] if spans[0].start == last.start else last
            (stop, status, info), run_id = progress(now), last.info.run_id
            update = "UPDATE sekisho_runs SET stop = ?, info = ? WHERE id = ? AND stop = ?"
            if not self._store.execute(update, [stop, info, run_id, last.stop]).rowcount:
                raise self._taken_over()
            if status != last.info.status:  # Else SQLite would write a page of its index again at every step.
                self._store.execute("UPDATE sekisho_runs SET status = ? WHERE id = ?", [status, run_id])
        for span in spans:
            if span.start >= self._end:
                self._begin(span, progress(span))

    def _begin(self, span: RunSpan, progress: tuple[int, str, str]) -> None:
        insert = """INSERT INTO sekisho_runs (id, thread, start, started, stop, status, info)
            VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"""
        run_id = span.info.run_id
        if not self._store.execute(insert, [run_id, self._thread, span.start, span.info.started, *progress]).rowcount:
            raise run_exists(run_id) if rows.find_run(self._store, run_id) else self._taken_over()
        index.add_run(self._store, span.info)

    def _insert(self, stored: Sequence[bytes]) -> None:
        """Only another writer's new run, which leaves the last one as it was, can have taken these positions."""
        insert = """INSERT INTO sekisho_entries (thread, position, checksum, entry) VALUES (?, ?, ?, ?)
            ON CONFLICT DO NOTHING"""
        numbered = enumerate(stored, self._end)
        new = [(self._thread, position, schema.checksum(data), data.decode()) for position, data in numbered]
        if self._store.execute_many(insert, new) != len(new):
            raise self._taken_over()

    def _index(self, questions: ThreadQuestions) -> None:
        if self.entries and self._end == len(self.entries):
            # A process of format 1 that outlived the migration may have added entries, and it indexes nothing.
            index.replace_questions(self._store, questions)
        elif questions.open is not self._questions.open:
            index.update_questions(self._store, self._questions.open, questions)

    def _taken_over(self) -> BusyError:
        return BusyError(f"Another writer has taken over thread {self._thread}, so this one has stopped.")

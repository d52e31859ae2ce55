"""A journal in SQL: one row for each entry, and one for each run. SQLite and PostgreSQL run the same statements."""

import asyncio
import functools
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from sekisho.concurrency import in_thread
from sekisho.errors import BusyError, JournalError
from sekisho.journal import chunks, codec, contents, index, schema
from sekisho.journal.base import Cut, Journal, Writer, run_exists
from sekisho.journal.database_thread import DatabaseThread
from sekisho.journal.info import RunFilter, RunInfo, RunSpan, spans_after
from sekisho.journal.questions import OpenQuestion, QuestionFilter, ThreadQuestions
from sekisho.journal.rows import find_run, latest_run, read_entries, read_spans
from sekisho.journal.store import Store
from sekisho.transcript import Entry, File

T = TypeVar("T")


class DatabaseJournal(Journal):
    def __init__(self, store: Store) -> None:
        self._name, self._store, self._database = store.name, store, DatabaseThread(store)
        # Alive for as long as any file that was read from the thread is. Only the database's thread uses this.
        self._chunks: weakref.WeakValueDictionary[str, chunks.ThreadChunks] = weakref.WeakValueDictionary()

    @asynccontextmanager
    async def writer(self, thread: str) -> AsyncIterator[Writer]:
        writer = _Writer(self, thread)
        try:
            await self._database.run(writer.acquire)
            yield writer
        finally:
            await self._database.run(lambda: self._database.release(thread, writer))

    async def _run(self, run_id: str) -> RunSpan | None:
        return await self._query(lambda: find_run(self._store, run_id), None)

    async def _latest(self, thread: str) -> RunSpan | None:
        return await self._query(lambda: latest_run(self._store, thread), None)

    async def _list(self, wanted: RunFilter) -> list[RunInfo]:
        return await self._query(lambda: list(index.find_runs(self._store, wanted)), [])

    async def _questions(self, wanted: QuestionFilter) -> list[OpenQuestion]:
        return await self._query(lambda: index.find_questions(self._store, wanted), [])

    async def _read(self, thread: str, start: int, stop: int) -> Sequence[Entry]:
        def read() -> Sequence[Entry]:
            latest = latest_run(self._store, thread)  # A run may have been deleted since `stop` was looked up.
            return self._entries(thread, start, min(stop, latest.stop if latest else 0))

        return await self._query(read, ())

    def _entries(self, thread: str, start: int, stop: int) -> tuple[Entry, ...]:
        reader = self._chunks.setdefault(thread, chunks.ThreadChunks(self._database, thread))
        return tuple(contents.attach(entry, reader.read) for entry in read_entries(self._store, thread, start, stop))

    async def _delete(self, thread: str, cut: Cut | None) -> None:
        database, store = self._database, self._store

        def delete() -> None:
            if not database.holds(thread, delete):
                raise database.lost_error()
            position = cut(read_spans(store, "WHERE thread = ? ORDER BY start DESC", thread)) if cut else 0
            index.cut(store, thread, position)
            if reader := self._chunks.get(thread):
                reader.rescue(position)
            chunks.cut(store, thread, position)
            store.execute("DELETE FROM sekisho_runs WHERE thread = ? AND start >= ?", [thread, position])
            store.execute("DELETE FROM sekisho_entries WHERE thread = ? AND position >= ?", [thread, position])

        def lock() -> None:
            database.acquire(thread, delete)
            store.check_format()

        try:
            await database.run(lock)
            await database.write(delete)
        finally:
            await database.run(lambda: database.release(thread, delete))

    async def _query(self, query: Callable[[], T], if_absent: T) -> T:
        return await asyncio.wrap_future(self._database.query(query, if_absent))


class _Writer(Writer):
    """Each append states the position at which it expects the thread to end.

    That check backs up the lock. If a lock ever fails, as when its file is deleted, only one of two writers can add
    the next entry, and a write tool starts only after its entry is stored.
    """

    def __init__(self, journal: DatabaseJournal, thread: str) -> None:
        self._journal, self._database, self._store, self._thread = journal, journal._database, journal._store, thread

    def acquire(self) -> None:
        self._database.acquire(self._thread, self)
        with self._store.reading():
            self._last = latest_run(self._store, self._thread)
            self.entries = self._journal._entries(self._thread, 0, self._end)
            beyond = "SELECT 1 FROM sekisho_entries WHERE thread = ? AND position >= ? LIMIT 1"
            if self._store.execute(beyond, [self._thread, self._end]).fetchone():
                raise self._store.corrupt(f"thread {self._thread} has entries that belong to no run")
        self._questions = ThreadQuestions(self._thread).after(self.entries)

    @property
    def _end(self) -> int:
        return self._last.stop if self._last else 0

    async def append(self, run_id: str, entries: Sequence[Entry]) -> None:
        detached = await _detach(entries)
        prepared = [codec.prepare(entry) for entry, _ in detached]
        stored = [entry for entry, _ in prepared]
        if not (spans := spans_after(self._last, self._thread, stored)):
            return
        encoded = enumerate((data for _, data in prepared), self._end)
        rows = [(self._thread, position, schema.checksum(data), data.decode()) for position, data in encoded]
        files = {position: files for position, (_, files) in enumerate(detached, self._end) if files}
        questions = self._questions.after(stored)

        def write() -> None:
            self._insert(spans, rows)
            self._index(questions)

        await (self._write_with_files(write, files) if files else self._database.write(write))
        self._last, self._questions = spans[-1], questions

    async def _write_with_files(self, write: Callable[[], None], files: Mapping[int, Sequence[File]]) -> None:
        """A large file goes ahead of its entry, in batches, so that it keeps no other run from the database."""
        database, store, thread = self._database, self._store, self._thread

        def add(rows: Sequence[chunks.Row], *, is_last: bool) -> None:
            if not database.holds(thread, self):
                raise database.lost_error()
            chunks.insert(store, rows)
            if is_last:
                write()

        known = await self._journal._query(lambda: chunks.stored_before(store, thread, self._end), set[bytes]())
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

    def _index(self, questions: ThreadQuestions) -> None:
        if self.entries and self._end == len(self.entries):
            # A process of format 1 that outlived the migration may have added entries, and it indexes nothing.
            index.replace_questions(self._store, questions)
        else:
            index.update_questions(self._store, self._questions.open, questions)

    def _insert(self, spans: Sequence[RunSpan], rows: Sequence[Sequence[Any]]) -> None:
        if not self._database.holds(self._thread, self):
            raise self._database.lost_error()
        if last := self._last:
            now = spans[0] if spans[0].start == last.start else last
            update = "UPDATE sekisho_runs SET stop = ?, status = ?, info = ? WHERE id = ? AND stop = ?"
            if not self._store.execute(update, [*_progress(now), last.info.run_id, last.stop]).rowcount:
                raise self._taken_over()
        for span in spans:
            if span.start >= self._end:
                self._begin(span)
        # Only another writer's new run, which leaves `last` as it was, can have these positions.
        insert = "INSERT INTO sekisho_entries (thread, position, checksum, entry) VALUES (?, ?, ?, ?)"
        if self._store.execute_many(f"{insert} ON CONFLICT DO NOTHING", rows) != len(rows):
            raise self._taken_over()

    def _begin(self, span: RunSpan) -> None:
        insert = """INSERT INTO sekisho_runs (id, thread, start, started, stop, status, info)
            VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"""
        run_id = span.info.run_id
        row = run_id, self._thread, span.start, span.info.started, *_progress(span)
        if not self._store.execute(insert, row).rowcount:
            raise run_exists(run_id) if find_run(self._store, run_id) else self._taken_over()
        index.add_run(self._store, span.info)

    def _taken_over(self) -> BusyError:
        return BusyError(f"Another writer has taken over thread {self._thread}, so this one has stopped.")


async def _detach(entries: Sequence[Entry]) -> list[tuple[Entry, list[File]]]:
    """Hashing a large file would hold up the event loop."""
    if any(getattr(entry, "files", None) or getattr(entry, "workspace", None) for entry in entries):
        return await in_thread(lambda: list(map(contents.detach, entries)))
    return list(map(contents.detach, entries))


def _progress(span: RunSpan) -> tuple[int, str, str]:
    return span.stop, span.info.status, codec.prepare(span.info)[1].decode()

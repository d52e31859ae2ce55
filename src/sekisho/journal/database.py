"""A journal in SQL: one row for each entry, and one for each run. SQLite and PostgreSQL run the same statements."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from sekisho.errors import BusyError
from sekisho.journal import codec, index, schema
from sekisho.journal.base import Cut, Journal, Writer, run_exists
from sekisho.journal.database_thread import DatabaseThread
from sekisho.journal.info import RunFilter, RunInfo, RunSpan, spans_after
from sekisho.journal.questions import OpenQuestion, QuestionFilter, ThreadQuestions
from sekisho.journal.rows import find_run, latest_run, read_entries, read_spans
from sekisho.journal.store import Store
from sekisho.transcript import Entry

T = TypeVar("T")


class DatabaseJournal(Journal):
    def __init__(self, store: Store) -> None:
        self._name, self._store, self._database = store.name, store, DatabaseThread(store)

    @asynccontextmanager
    async def writer(self, thread: str) -> AsyncIterator[Writer]:
        writer = _Writer(self._database, thread)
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
            return read_entries(self._store, thread, start, min(stop, latest.stop if latest else 0))

        return await self._query(read, ())

    async def _delete(self, thread: str, cut: Cut | None) -> None:
        database, store = self._database, self._store

        def delete() -> None:
            if not database.holds(thread, delete):
                raise database.lost_error()
            position = cut(read_spans(store, "WHERE thread = ? ORDER BY start DESC", thread)) if cut else 0
            index.cut(store, thread, position)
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
        def look() -> T:
            if not self._store.exists():
                return if_absent
            self._database.connect()
            with self._store.reading():
                return query()

        return await self._database.run(look)


class _Writer(Writer):
    """Each append states the position at which it expects the thread to end.

    That check backs up the lock. If a lock ever fails, as when its file is deleted, only one of two writers can add
    the next entry, and a write tool starts only after its entry is stored.
    """

    def __init__(self, database: DatabaseThread, thread: str) -> None:
        self._database, self._store, self._thread = database, database.store, thread

    def acquire(self) -> None:
        self._database.acquire(self._thread, self)
        with self._store.reading():
            self._last = latest_run(self._store, self._thread)
            self.entries = read_entries(self._store, self._thread, 0, self._end)
            beyond = "SELECT 1 FROM sekisho_entries WHERE thread = ? AND position >= ? LIMIT 1"
            if self._store.execute(beyond, [self._thread, self._end]).fetchone():
                raise self._store.corrupt(f"thread {self._thread} has entries that belong to no run")
        self._questions = ThreadQuestions(self._thread).after(self.entries)

    @property
    def _end(self) -> int:
        return self._last.stop if self._last else 0

    async def append(self, run_id: str, entries: Sequence[Entry]) -> None:
        prepared = [codec.prepare(entry) for entry in entries]
        stored = [entry for entry, _ in prepared]
        if spans := spans_after(self._last, self._thread, stored):
            encoded = enumerate((data for _, data in prepared), self._end)
            rows = [(self._thread, position, schema.checksum(data), data.decode()) for position, data in encoded]
            questions = self._questions.after(stored)

            def write() -> None:
                self._insert(spans, rows)
                self._index(questions)

            await self._database.write(write)
            self._last, self._questions = spans[-1], questions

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


def _progress(span: RunSpan) -> tuple[int, str, str]:
    return span.stop, span.info.status, codec.prepare(span.info)[1].decode()

"""A journal in SQL: one row for each entry, and one for each run. SQLite and PostgreSQL run the same statements."""

import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from sekisho.journal import checkpoints, chunks, contents, index
from sekisho.journal.base import Cut, Journal, Writer
from sekisho.journal.cache import ThreadCache
from sekisho.journal.database_thread import DatabaseThread
from sekisho.journal.info import RunFilter, RunInfo, RunSpan
from sekisho.journal.questions import OpenQuestion, QuestionFilter
from sekisho.journal.rows import find_run, latest_run, read_entries, read_spans
from sekisho.journal.store import Store
from sekisho.journal.writer import DatabaseWriter
from sekisho.transcript import Entry


class DatabaseJournal(Journal):
    def __init__(self, store: Store) -> None:
        self._name, self._store, self._database = store.name, store, DatabaseThread(store)
        # Only the database's thread uses these two. A reader lives as long as any file that was read from its thread.
        self._readers: weakref.WeakValueDictionary[str, chunks.ThreadChunks] = weakref.WeakValueDictionary()
        self._cache = ThreadCache()

    @asynccontextmanager
    async def writer(self, thread: str) -> AsyncIterator[Writer]:
        writer = DatabaseWriter(self._database, self._cache, thread)
        try:
            await self._database.run(lambda: writer.acquire(self._reader(thread)))
            yield writer
        finally:
            await self._database.run(writer.release)

    async def _run(self, run_id: str) -> RunSpan | None:
        return await self._database.read(lambda: find_run(self._store, run_id), None)

    async def _latest(self, thread: str) -> RunSpan | None:
        return await self._database.read(lambda: latest_run(self._store, thread), None)

    async def _list(self, wanted: RunFilter) -> list[RunInfo]:
        return await self._database.read(lambda: list(index.find_runs(self._store, wanted)), [])

    async def _questions(self, wanted: QuestionFilter) -> list[OpenQuestion]:
        return await self._database.read(lambda: index.find_questions(self._store, wanted), [])

    async def _read(self, thread: str, start: int, stop: int) -> Sequence[Entry]:
        def read() -> Sequence[Entry]:
            latest = latest_run(self._store, thread)  # A run may have been deleted since `stop` was looked up.
            entries = read_entries(self._store, thread, start, min(stop, latest.stop if latest else 0))
            reader = self._reader(thread)
            return tuple(contents.attach(entry, reader.read) for entry in entries)

        return await self._database.read(read, ())

    def _reader(self, thread: str) -> chunks.ThreadChunks:
        return self._readers.setdefault(thread, chunks.ThreadChunks(self._database, thread))

    async def _delete(self, thread: str, cut: Cut | None) -> None:
        database, store = self._database, self._store

        def delete() -> None:
            if not database.holds(thread, delete):
                raise database.lost_error()
            position = cut(read_spans(store, "WHERE thread = ? ORDER BY start DESC", thread)) if cut else 0
            index.cut(store, thread, position)
            checkpoints.cut(store, thread)
            self._cache.forget(thread)
            if reader := self._readers.get(thread):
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

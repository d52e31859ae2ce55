"""A journal in SQL: one row for each entry, and one for each run. SQLite and PostgreSQL run the same statements."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec

from sekisho.errors import BusyError
from sekisho.journal import codec, schema
from sekisho.journal.base import Journal, Writer, deletion_start, run_exists
from sekisho.journal.database_thread import DatabaseThread
from sekisho.journal.info import RunInfo, RunSpan, spans_after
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
        return await self._query(lambda: next(iter(_spans(self._store, "WHERE id = ?", run_id)), None), None)

    async def _latest(self, thread: str) -> RunSpan | None:
        return await self._query(lambda: _latest(self._store, thread), None)

    async def _list(self, thread: str | None, status: str | None, before: RunInfo | None, limit: int) -> list[RunInfo]:
        filters: dict[str, Sequence[Any] | None] = {
            "thread = ?": [thread] if thread else None,
            "status = ?": [status] if status else None,
            "(started, id) < (?, ?)": [before.started, before.run_id] if before else None,
        }
        where = " AND ".join(test for test, given in filters.items() if given) or "1 = 1"
        values = [value for given in filters.values() for value in given or ()]
        query = f"WHERE {where} ORDER BY started DESC, id DESC LIMIT ?"
        return await self._query(lambda: [span.info for span in _spans(self._store, query, *values, limit)], [])

    async def _read(self, thread: str, start: int, stop: int) -> Sequence[Entry]:
        def read() -> Sequence[Entry]:
            latest = _latest(self._store, thread)  # A run may have been deleted since `stop` was looked up.
            return _entries(self._store, thread, start, min(stop, latest.stop if latest else 0))

        return await self._query(read, ())

    async def _delete(self, thread: str, run_id: str | None) -> None:
        def delete() -> None:
            self._database.acquire(thread, delete)
            try:
                with self._store.reading():
                    cut = thread, deletion_start(_latest(self._store, thread), run_id)
                with self._store.writing():
                    self._store.execute("DELETE FROM sekisho_runs WHERE thread = ? AND start >= ?", cut)
                    self._store.execute("DELETE FROM sekisho_entries WHERE thread = ? AND position >= ?", cut)
            finally:
                self._database.release(thread, delete)

        await self._database.run(delete)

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
            self._last = _latest(self._store, self._thread)
            self.entries = _entries(self._store, self._thread, 0, self._end)
            beyond = "SELECT 1 FROM sekisho_entries WHERE thread = ? AND position >= ? LIMIT 1"
            if self._store.execute(beyond, [self._thread, self._end]).fetchone():
                raise self._store.corrupt(f"thread {self._thread} has entries that belong to no run")

    @property
    def _end(self) -> int:
        return self._last.stop if self._last else 0

    async def append(self, run_id: str, entries: Sequence[Entry]) -> None:
        if spans := spans_after(self._last, self._thread, entries):
            encoded = enumerate(map(codec.encode, entries), self._end)
            rows = [(self._thread, position, schema.checksum(data), data.decode()) for position, data in encoded]
            await self._database.write(lambda: self._insert(spans, rows))
            self._last = spans[-1]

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
            raise run_exists(run_id) if _spans(self._store, "WHERE id = ?", run_id) else self._taken_over()

    def _taken_over(self) -> BusyError:
        return BusyError(f"Another writer has taken over thread {self._thread}, so this one has stopped.")


def _progress(span: RunSpan) -> tuple[int, str, str]:
    return span.stop, span.info.status, codec.encode(span.info).decode()


def _spans(store: Store, clauses: str, *values: Any) -> list[RunSpan]:
    rows = store.execute(f"SELECT info, start, stop FROM sekisho_runs {clauses}", values).fetchall()
    try:
        return [RunSpan(msgspec.json.decode(info, type=RunInfo), int(start), int(stop)) for info, start, stop in rows]
    except (ValueError, TypeError):
        raise store.corrupt("its list of runs is damaged") from None


def _latest(store: Store, thread: str) -> RunSpan | None:
    return next(iter(_spans(store, "WHERE thread = ? ORDER BY start DESC LIMIT 1", thread)), None)


def _entries(store: Store, thread: str, start: int, stop: int) -> tuple[Entry, ...]:
    query = """SELECT position, checksum, entry FROM sekisho_entries
        WHERE thread = ? AND position >= ? AND position < ? ORDER BY position"""
    entries: list[Entry] = []
    for position, checksum, stored in store.execute(query, [thread, start, stop]).fetchall():
        data = stored if isinstance(stored, bytes) else str(stored).encode()
        if position != start + len(entries) or not schema.verified_format(data, checksum):
            break
        try:
            entries.append(codec.decode(data))
        except ValueError:
            break
    if start + len(entries) < stop:
        raise store.corrupt(f"entry {start + len(entries)} of thread {thread} is damaged or missing")
    return tuple(entries)

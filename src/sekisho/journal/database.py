"""A journal in SQL: one row for each entry, and one for each run. SQLite and PostgreSQL run the same statements."""

import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec

from sekisho.errors import BusyError
from sekisho.journal import codec
from sekisho.journal.base import Journal, Writer, erasable_from, taken
from sekisho.journal.clerk import Clerk
from sekisho.journal.info import RunInfo, Span, extend
from sekisho.journal.store import Store
from sekisho.transcript import Entry

T = TypeVar("T")


class Database(Journal):
    def __init__(self, store: Store) -> None:
        self._name, self._store, self._clerk = store.name, store, Clerk(store)

    @asynccontextmanager
    async def writer(self, thread: str) -> AsyncIterator[Writer]:
        writer = _Writer(self._clerk, thread)
        try:
            await self._clerk.do(writer.take)
            yield writer
        finally:
            await self._clerk.do(lambda: self._clerk.give_back(thread, writer))

    async def _run(self, run_id: str) -> Span | None:
        return await self._look(lambda: next(iter(_spans(self._store, "WHERE id = ?", run_id)), None), None)

    async def _latest(self, thread: str) -> Span | None:
        return await self._look(lambda: _latest(self._store, thread), None)

    async def _list(self, thread: str | None, status: str | None, before: RunInfo | None, limit: int) -> list[RunInfo]:
        filters: dict[str, Sequence[Any] | None] = {
            "thread = ?": [thread] if thread else None,
            "status = ?": [status] if status else None,
            "(started, id) < (?, ?)": [before.started, before.run_id] if before else None,
        }
        where = " AND ".join(test for test, given in filters.items() if given) or "1 = 1"
        values = [value for given in filters.values() for value in given or ()]
        query = f"WHERE {where} ORDER BY started DESC, id DESC LIMIT ?"
        return await self._look(lambda: [span.info for span in _spans(self._store, query, *values, limit)], [])

    async def _read(self, thread: str, start: int, stop: int) -> Sequence[Entry]:
        def read() -> Sequence[Entry]:
            latest = _latest(self._store, thread)  # A run may have been deleted since `stop` was looked up.
            return _entries(self._store, thread, start, min(stop, latest.stop if latest else 0))

        return await self._look(read, ())

    async def _erase(self, thread: str, run_id: str | None) -> None:
        def erase() -> None:
            self._clerk.take(thread, erase)
            try:
                with self._store.transaction(write=True):
                    cut = thread, erasable_from(_latest(self._store, thread), run_id)
                    self._store.execute("DELETE FROM sekisho_runs WHERE thread = ? AND start >= ?", cut)
                    self._store.execute("DELETE FROM sekisho_entries WHERE thread = ? AND position >= ?", cut)
            finally:
                self._clerk.give_back(thread, erase)

        await self._clerk.do(erase)

    async def _look(self, query: Callable[[], T], if_absent: T) -> T:
        def look() -> T:
            if not self._store.exists():
                return if_absent
            self._clerk.connect()
            with self._store.transaction(write=False):
                return query()

        return await self._clerk.do(look)


class _Writer(Writer):
    """Each append says where it expects the thread to end.

    That is a fence behind the lock. Should a lock ever fail, as when its file is deleted, only one of two writers can
    add the next entry, and a write tool starts only after its entry is in.
    """

    def __init__(self, clerk: Clerk, thread: str) -> None:
        self._clerk, self._store, self._thread = clerk, clerk.store, thread

    def take(self) -> None:
        self._clerk.take(self._thread, self)
        with self._store.transaction(write=False):
            self._last = _latest(self._store, self._thread)
            self.entries = _entries(self._store, self._thread, 0, self._end)
            beyond = "SELECT 1 FROM sekisho_entries WHERE thread = ? AND position >= ? LIMIT 1"
            if self._store.execute(beyond, [self._thread, self._end]).fetchone():
                raise self._store.corrupt(f"thread {self._thread} has entries that belong to no run")

    @property
    def _end(self) -> int:
        return self._last.stop if self._last else 0

    async def append(self, run_id: str, entries: Sequence[Entry]) -> None:
        if spans := extend(self._last, self._thread, entries):
            encoded = enumerate(map(codec.encode, entries), self._end)
            rows = [(self._thread, position, zlib.crc32(data), data.decode()) for position, data in encoded]
            await self._clerk.write(lambda: self._insert(spans, rows))
            self._last = spans[-1]

    def _insert(self, spans: Sequence[Span], rows: Sequence[Sequence[Any]]) -> None:
        if not self._clerk.holds(self._thread, self):
            raise self._clerk.lost()
        if last := self._last:
            now = spans[0] if spans[0].start == last.start else last
            update = "UPDATE sekisho_runs SET stop = ?, status = ?, info = ? WHERE id = ? AND stop = ?"
            if not self._store.execute(update, [*_progress(now), last.info.run_id, last.stop]).rowcount:
                raise self._overtaken()
        for span in spans:
            if span.start >= self._end:
                self._begin(span)
        # Only another writer's new run, which leaves `last` as it was, can have these positions.
        insert = "INSERT INTO sekisho_entries (thread, position, checksum, entry) VALUES (?, ?, ?, ?)"
        if self._store.execute_many(f"{insert} ON CONFLICT DO NOTHING", rows) != len(rows):
            raise self._overtaken()

    def _begin(self, span: Span) -> None:
        insert = """INSERT INTO sekisho_runs (id, thread, start, started, stop, status, info)
            VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"""
        run_id = span.info.run_id
        row = run_id, self._thread, span.start, span.info.started, *_progress(span)
        if not self._store.execute(insert, row).rowcount:
            raise taken(run_id) if _spans(self._store, "WHERE id = ?", run_id) else self._overtaken()

    def _overtaken(self) -> BusyError:
        return BusyError(f"Another writer has taken over thread {self._thread}, so this one has stopped.")


def _progress(span: Span) -> tuple[int, str, str]:
    return span.stop, span.info.status, codec.encode(span.info).decode()


def _spans(store: Store, clauses: str, *values: Any) -> list[Span]:
    rows = store.execute(f"SELECT info, start, stop FROM sekisho_runs {clauses}", values).fetchall()
    try:
        return [Span(msgspec.json.decode(info, type=RunInfo), int(start), int(stop)) for info, start, stop in rows]
    except (ValueError, TypeError):
        raise store.corrupt("its list of runs is damaged") from None


def _latest(store: Store, thread: str) -> Span | None:
    return next(iter(_spans(store, "WHERE thread = ? ORDER BY start DESC LIMIT 1", thread)), None)


def _entries(store: Store, thread: str, start: int, stop: int) -> tuple[Entry, ...]:
    query = """SELECT position, checksum, entry FROM sekisho_entries
        WHERE thread = ? AND position >= ? AND position < ? ORDER BY position"""
    entries: list[Entry] = []
    for position, checksum, stored in store.execute(query, [thread, start, stop]).fetchall():
        data = stored if isinstance(stored, bytes) else str(stored).encode()
        if position != start + len(entries) or checksum != zlib.crc32(data):
            break
        try:
            entries.append(codec.decode(data))
        except ValueError:
            break
    if start + len(entries) < stop:
        raise store.corrupt(f"entry {start + len(entries)} of thread {thread} is damaged or missing")
    return tuple(entries)

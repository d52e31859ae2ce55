"""Reading runs and entries from their rows, in such a way that damage affects only the run or thread that has it."""

import contextlib
import typing
from typing import Any, NamedTuple

import msgspec

from sekisho.errors import JournalError
from sekisho.journal import codec, schema
from sekisho.journal.info import RunInfo, RunSpan, RunStatus, spans_after
from sekisho.journal.store import Store
from sekisho.transcript import Entry


class _RunRow(NamedTuple):
    """As the driver gives it. SQLite gives text as bytes, and a damaged column can hold a value of any type."""

    id: Any
    thread: Any
    start: Any
    stop: Any
    started: Any
    status: Any
    info: Any


def read_summaries(store: Store, clauses: str, *values: Any) -> list[RunInfo]:
    return [_summary(store, row) for row in _run_rows(store, clauses, values)]


def read_spans(store: Store, clauses: str, *values: Any) -> list[RunSpan]:
    return [RunSpan(_summary(store, row), *_positions(store, row)) for row in _run_rows(store, clauses, values)]


def latest_run(store: Store, thread: str) -> RunSpan | None:
    return next(iter(read_spans(store, "WHERE thread = ? ORDER BY start DESC LIMIT 1", thread)), None)


def read_entries(store: Store, thread: str, start: int, stop: int) -> tuple[Entry, ...]:
    query = """SELECT position, checksum, entry FROM sekisho_entries
        WHERE thread = ? AND position >= ? AND position < ? ORDER BY position"""
    entries: list[Entry] = []
    for position, checksum, stored in store.execute(query, [thread, start, stop]).fetchall():
        data = _as_bytes(stored)
        if position != start + len(entries) or not (written_in := schema.verified_format(data, checksum)):
            break
        try:
            entries.append(codec.decode(data, written_in))
        except ValueError:
            break
    if start + len(entries) < stop:
        raise store.corrupt(f"entry {start + len(entries)} of thread {thread} is damaged or missing")
    return tuple(entries)


def _run_rows(store: Store, clauses: str, values: tuple[Any, ...]) -> list[_RunRow]:
    rows = store.execute(f"SELECT {', '.join(_RunRow._fields)} FROM sekisho_runs {clauses}", values).fetchall()
    return [_RunRow(*row) for row in rows]


def _positions(store: Store, row: _RunRow) -> tuple[int, int]:
    if not (isinstance(row.start, int) and isinstance(row.stop, int)):
        raise store.corrupt(f"the record of run {_as_text(row.id)} in thread {_as_text(row.thread)} is damaged")
    return row.start, row.stop


def _summary(store: Store, row: _RunRow) -> RunInfo:
    """A damaged summary is worked out again from the run's entries or, failing that, from the row's other columns."""
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(_as_bytes(row.info), type=RunInfo)
    thread = _as_text(row.thread)
    with contextlib.suppress(JournalError):
        if spans := spans_after(None, thread, read_entries(store, thread, *_positions(store, row))):
            return spans[0].info
    status: Any = _as_text(row.status) if _as_text(row.status) in typing.get_args(RunStatus) else "unfinished"
    started = row.started if isinstance(row.started, float) else 0.0
    return RunInfo(_as_text(row.id), thread, "", status, started, started)


def _as_bytes(column: Any) -> bytes:
    return column if isinstance(column, bytes) else str(column).encode()


def _as_text(column: Any) -> str:
    return _as_bytes(column).decode(errors="replace")

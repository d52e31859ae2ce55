"""Reading runs and entries from their rows, in such a way that damage affects only the run or thread that has it."""

from __future__ import annotations

import contextlib
import typing
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from sekisho.errors import JournalError
from sekisho.journal import codec, schema
from sekisho.journal.info import RunInfo, RunSpan, RunStatus, spans_after
from sekisho.transcript import Entry

if TYPE_CHECKING:
    from sekisho.journal.store import Store


class _RunRow(NamedTuple):
    """As the driver gives it. SQLite gives text as bytes, and a damaged column can hold a value of any type."""

    id: Any
    thread: Any
    start: Any
    stop: Any
    started: Any
    status: Any
    info: Any


RUN_COLUMNS = ", ".join(f"sekisho_runs.{column}" for column in _RunRow._fields)


def read_summaries(store: Store, clauses: str, *values: Any) -> Iterator[RunInfo]:
    return (summary(store, row) for row in _run_rows(store, clauses, values))


def read_spans(store: Store, clauses: str, *values: Any) -> Iterator[RunSpan]:
    return (RunSpan(summary(store, row), *_positions(store, row)) for row in _run_rows(store, clauses, values))


def find_run(store: Store, run_id: str) -> RunSpan | None:
    return next(read_spans(store, "WHERE id = ?", run_id), None)


def latest_run(store: Store, thread: str) -> RunSpan | None:
    return next(read_spans(store, "WHERE thread = ? ORDER BY start DESC LIMIT 1", thread), None)


def read_entries(store: Store, thread: str, start: int, stop: int) -> tuple[Entry, ...]:
    query = """SELECT position, checksum, entry FROM sekisho_entries
        WHERE thread = ? AND position >= ? AND position < ? ORDER BY position"""
    entries: list[Entry] = []
    for position, checksum, stored in store.execute(query, [thread, start, stop]).fetchall():
        if position != start + len(entries) or (entry := intact_entry(checksum, stored)) is None:
            break
        entries.append(entry)
    if start + len(entries) < stop:
        raise store.corrupt(f"entry {start + len(entries)} of thread {thread} is damaged or missing")
    return tuple(entries)


def intact_entry(checksum: Any, stored: Any) -> Entry | None:
    if written_in := schema.verified_format(data := _as_bytes(stored), checksum):
        with contextlib.suppress(ValueError):
            return codec.decode(data, written_in)
    return None


def _run_rows(store: Store, clauses: str, values: tuple[Any, ...]) -> list[_RunRow]:
    rows = store.execute(f"SELECT {RUN_COLUMNS} FROM sekisho_runs {clauses}", values).fetchall()
    return [_RunRow(*row) for row in rows]


def _positions(store: Store, row: _RunRow) -> tuple[int, int]:
    if not (isinstance(row.start, int) and isinstance(row.stop, int)):
        raise store.corrupt(f"the record of run {as_text(row.id)} in thread {as_text(row.thread)} is damaged")
    return row.start, row.stop


def summary(store: Store, columns: Sequence[Any]) -> RunInfo:
    """A damaged summary is worked out again from the run's entries or, failing that, from the row's other columns."""
    row = _RunRow(*columns)
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(_as_bytes(row.info), type=RunInfo)
    thread = as_text(row.thread)
    with contextlib.suppress(JournalError):
        if spans := spans_after(None, thread, read_entries(store, thread, *_positions(store, row))):
            return spans[0].info
    status: Any = as_text(row.status) if as_text(row.status) in typing.get_args(RunStatus) else "unfinished"
    started = row.started if isinstance(row.started, float) else 0.0
    return RunInfo(as_text(row.id), thread, "", status, started, started)


def _as_bytes(column: Any) -> bytes:
    return column if isinstance(column, bytes) else str(column).encode()


def as_text(column: Any) -> str:
    return _as_bytes(column).decode(errors="replace")

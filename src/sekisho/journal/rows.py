"""Reading runs and entries from their rows, in such a way that damage affects only the run or thread that has it."""

from __future__ import annotations

import contextlib
import functools
import typing
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from sekisho.errors import JournalError
from sekisho.journal import codec, edits, schema
from sekisho.journal.info import RunInfo, RunSpan, RunStatus, spans_after
from sekisho.transcript import AnyEntry, Entry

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


class _Digest(msgspec.Struct):
    """What the `info` column holds beside a `RunInfo`."""

    digest: int


RUN_COLUMNS = ", ".join(f"sekisho_runs.{column}" for column in _RunRow._fields)
_LATEST = "WHERE thread = ? ORDER BY start DESC LIMIT 1"


def read_summaries(store: Store, clauses: str, *values: Any) -> Iterator[RunInfo]:
    return (summary(store, row) for row in _run_rows(store, clauses, values))


def read_spans(store: Store, clauses: str, *values: Any) -> Iterator[RunSpan]:
    return (RunSpan(summary(store, row), *_positions(store, row)) for row in _run_rows(store, clauses, values))


def find_run(store: Store, run_id: str) -> RunSpan | None:
    return next(read_spans(store, "WHERE id = ?", run_id), None)


def latest_run(store: Store, thread: str) -> RunSpan | None:
    return next(read_spans(store, _LATEST, thread), None)


def latest_run_and_digest(store: Store, thread: str) -> tuple[RunSpan | None, int | None]:
    """The digest is that of all the thread's entries. A run that format 1 wrote to last has none."""
    for row in _run_rows(store, _LATEST, (thread,)):
        span = RunSpan(summary(store, row), *_positions(store, row))
        with contextlib.suppress(ValueError, RecursionError):
            return span, msgspec.json.decode(_as_bytes(row.info), type=_Digest).digest
        return span, None
    return None, 0


def info_column(info: RunInfo, digest: int | None) -> str:
    data = msgspec.json.encode(info)
    return (data if digest is None else b'{"digest":%d,%b' % (digest, data[1:])).decode()


def read_entries(store: Store, thread: str, start: int, stop: int) -> list[Entry]:
    entries = checked_entries(store, thread, start, stop)
    expand_edits(store, thread, entries, start)
    return entries


def checked_entries(store: Store, thread: str, start: int, stop: int) -> list[Entry]:
    """Each is checked against its own checksum. Edits are left as they are stored."""
    query = """SELECT position, checksum, entry FROM sekisho_entries
        WHERE thread = ? AND position >= ? AND position < ? ORDER BY position"""
    entries: list[Entry] = []
    for position, checksum, stored in store.execute(query, [thread, start, stop]).fetchall() if start < stop else ():
        if position != start + len(entries) or (entry := intact_entry(checksum, stored)) is None:
            break
        entries.append(entry)
    if start + len(entries) < stop:
        raise store.corrupt(f"entry {start + len(entries)} of thread {thread} is damaged or missing")
    return entries


def intact_entry(checksum: Any, stored: Any) -> Entry | None:
    if written_in := schema.verified_format(data := _as_bytes(stored), checksum):
        with contextlib.suppress(ValueError):
            return _decoder().decode(data) if data.startswith(edits.OPENING) else codec.decode(data, written_in)
    return None


def stored_entries(store: Store, thread: str, start: int, stop: int) -> list[bytes]:
    """Unchecked, and quick to get. A digest can vouch for them all at once."""
    query = "SELECT entry FROM sekisho_entries WHERE thread = ? AND position >= ? AND position < ? ORDER BY position"
    found = store.execute(query, [thread, start, stop]).fetchall()
    return [data if type(data) is bytes else _as_bytes(data) for (data,) in found]


def decode_all(stored: Sequence[bytes]) -> list[Entry]:
    return list(map(_decoder().decode, stored))


def expand_edits(store: Store, thread: str, entries: list[Entry], start: int, earlier: Sequence[Entry] = ()) -> int:
    """Replace each edit by the entry that it stands for, and give the bytes of memory that this took.

    `earlier` has the entries before `start`, if the caller has them.
    """

    def entry_at(position: int) -> Entry:
        nonlocal earlier
        if position >= start:
            return entries[position - start]
        earlier = earlier or read_entries(store, thread, 0, start)
        return earlier[position]

    size = 0
    for number, entry in enumerate(entries):
        if type(entry) is edits.StateEdit:
            entries[number] = expanded = edits.expand(entry, entry_at)
            size += edits.size_of(entry, expanded)
    return size


@functools.cache
def _decoder() -> msgspec.json.Decoder[Entry]:
    return msgspec.json.Decoder(AnyEntry | edits.StateEdit)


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

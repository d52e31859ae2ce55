"""The stored format: an entry as JSON, and a thread as JSON lines."""

import codecs
import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from sekisho.errors import JournalError
from sekisho.transcript import AnyEntry, Entry, Record

FORMAT = 2
MAX_ENTRY_BYTES = 256 * 2**20

Source = str | os.PathLike[str] | bytes


class Header(msgspec.Struct):
    """The first line of an export. The count tells a whole file from one that was cut short."""

    sekisho: Literal["transcript"]
    format: int
    thread: str = ""
    entries: int = 0


def check_format(found: int, name: str) -> None:
    if found > FORMAT:
        raise JournalError(
            f"{name} was written by a newer Sekisho, in format {found}; this one reads up to {FORMAT}. "
            "It was left untouched. Upgrade Sekisho."
        )


def encode(record: Record) -> bytes:
    try:
        data = msgspec.json.encode(record)
    except UnicodeEncodeError:  # Half a surrogate pair, as in an error about a file's name, must not strand a run.
        data = json.dumps(msgspec.to_builtins(record), ensure_ascii=False).encode(errors="replace")
    if len(data) > MAX_ENTRY_BYTES:
        raise JournalError(
            f"A {type(record).__name__} entry takes {len(data) >> 20} MB, and a journal stores up to "
            f"{MAX_ENTRY_BYTES >> 20} MB in one. Keep large data in files, and pass their names."
        )
    return data


@functools.cache
def _decoder() -> msgspec.json.Decoder[AnyEntry]:
    return msgspec.json.Decoder(AnyEntry)


def decode(data: bytes) -> Entry:
    """Raises `ValueError` for anything but an entry."""
    return _decoder().decode(data)


def dump(thread: str, entries: Sequence[Entry]) -> bytes:
    header = msgspec.json.encode(Header("transcript", FORMAT, thread, len(entries)))
    return b"\n".join([header, *map(encode, entries), b""])


def load(source: Source) -> tuple[str, tuple[Entry, ...]]:
    """The thread's name and entries."""
    name = "The export" if isinstance(source, bytes) else os.fspath(source)
    try:
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise JournalError(
            f"Cannot read {name[:300]}: {error.strerror}. Give an export's path, or its bytes."
        ) from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise JournalError(f"{name} is in UTF-16. Save it as UTF-8.")
    lines = ((n, line) for n, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1) if line.strip())
    try:
        header = msgspec.json.decode(next(lines, (0, b""))[1], type=Header)
    except (ValueError, RecursionError):
        raise JournalError(f"{name} does not begin as an export does. Make one with Journal.export.") from None
    check_format(header.format, name)
    entries = []
    for number, line in lines:
        try:
            entries.append(decode(line))
        except (ValueError, RecursionError) as error:
            raise JournalError(f"{name} is damaged at line {number}: {error}. Export the run again.") from None
    if len(entries) != header.entries or not entries:
        raise JournalError(f"{name} has {len(entries)} entries of {header.entries}. Export the run again.")
    return header.thread, tuple(entries)


def read_export(source: Source) -> Sequence[Entry]:
    """The entries in an export, given as its path or its bytes. No journal is needed."""
    return load(source)[1]

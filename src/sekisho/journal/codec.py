"""The stored format: an entry as JSON, and a thread as JSON lines."""

import codecs
import contextlib
import functools
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from sekisho.errors import JournalError
from sekisho.files import digest_of, digests_of, source_of
from sekisho.journal import contents, normalize
from sekisho.transcript import AnyEntry, Entry, Record

R = TypeVar("R", bound=Record)

FORMAT = 2
MAX_ENTRY_BYTES = 256 * 2**20

Source = str | os.PathLike[str] | bytes


class Header(msgspec.Struct):
    """The first line of an export. The count tells a whole file from one that was cut short."""

    sekisho: Literal["transcript"]
    format: int
    thread: str = ""
    entries: int = 0


class Chunk(msgspec.Struct):
    """A line that follows the entries of an export. They refer to it by the digest of its data."""

    chunk: bytes


def check_format(found: int, name: str) -> None:
    if found > FORMAT:
        raise JournalError(
            f"{name} was written by a newer Sekisho, in format {found}; this one reads up to {FORMAT}. "
            "It was left untouched. Upgrade Sekisho."
        )


def prepare(record: R) -> tuple[R, bytes]:
    """A record as it will be read back, and its JSON. Raises `JournalError` for one that could not be read back."""
    try:
        stored, data = _round_trip(record)
        if data.count(b"[") + data.count(b"{") > normalize.MAX_DEPTH:
            normalize.check_depth(stored)
    except normalize.UnfitError as error:
        raise _unfit(record, error) from None
    if len(data) > MAX_ENTRY_BYTES:
        raise JournalError(
            f"A {type(record).__name__} entry takes {len(data) >> 20} MB, and a journal stores up to "
            f"{MAX_ENTRY_BYTES >> 20} MB in one. Keep large data in files, and pass their names."
        )
    return stored, data


def encode(record: Record) -> bytes:
    """The JSON of a record that a journal holds already, to which the limits on new ones do not apply."""
    try:
        return _round_trip(contents.detach(record)[0])[1]
    except normalize.UnfitError as error:
        raise _unfit(record, error) from None


def decode(data: bytes, written_in: int) -> Entry:
    """Read an entry that this format stored. Raises `ValueError` for anything else."""
    try:
        try:
            entry: Entry = _decoder(Entry).decode(data)
        except msgspec.ValidationError as error:
            if written_in != 1:
                raise
            entry = _salvage(data, error)
    except RecursionError:
        raise ValueError(f"The entry {normalize.TOO_DEEP}") from None
    return entry


def _salvage(data: bytes, error: msgspec.ValidationError) -> Entry:
    """Format 1 stored entries without checking them, so an intact one may hold a value of the wrong type."""
    try:
        entry: Entry = normalize.salvage(data, AnyEntry)
    except normalize.UnfitError:
        raise error from None
    return entry


def _round_trip(record: R) -> tuple[R, bytes]:
    # Nearly every record is right as it is, and reading it back is the quickest way to know.
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        data = msgspec.json.encode(record)
        if _decoder(type(record)).decode(data) == record:
            return record, data
    try:
        record = normalize.normalize(record, _declared(type(record)))
        return record, msgspec.json.encode(record)
    except RecursionError:
        raise normalize.UnfitError(normalize.TOO_DEEP) from None


def _unfit(record: Record, error: normalize.UnfitError) -> JournalError:
    kind = type(record).__name__
    return JournalError(
        f"A {kind} entry cannot be stored: {'.'.join([kind, *error.path])} {error}. The journal was left as it was. "
        "Correct the model, tool or hook that made the value."
    )


def _declared(kind: type[Record]) -> Any:
    return AnyEntry if issubclass(kind, Entry) else kind


@functools.cache
def _decoder(kind: type[Record]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(_declared(kind))


def dump(thread: str, entries: Sequence[Entry]) -> bytes:
    export = io.BytesIO()
    export.write(msgspec.json.encode(Header("transcript", FORMAT, thread, len(entries))) + b"\n")
    export.writelines(encode(entry) + b"\n" for entry in entries)
    files = (file for entry in entries for file in contents.detach(entry)[1])
    export.writelines(msgspec.json.encode(Chunk(data)) + b"\n" for _, data in contents.new_chunks(files, set()))
    return export.getvalue()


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
    return header.thread, _read_lines(name, header, lines)


def _read_lines(name: str, header: Header, lines: Iterable[tuple[int, bytes]]) -> tuple[Entry, ...]:
    entries: list[Entry] = []
    chunks: dict[bytes, bytes] = {}
    for number, line in lines:
        try:
            if line.startswith(b'{"chunk"'):
                data = msgspec.json.decode(line, type=Chunk).chunk
                chunks[digest_of(data)] = data
            else:
                entries.append(
                    contents.attach(decode(line, header.format), lambda digests: map(chunks.__getitem__, digests))
                )
        except ValueError as error:
            raise JournalError(f"{name} is damaged at line {number}: {error}. Export the run again.") from None
    if len(entries) != header.entries or not entries:
        raise JournalError(f"{name} has {len(entries)} entries of {header.entries}. Export the run again.")
    for file in (file for entry in entries for file in contents.detach(entry)[1] if source_of(file)):
        digests = digests_of(file)
        if not all(each in chunks for each in digests) or sum(len(chunks[each]) for each in digests) != file.size:
            raise JournalError(f"{name} lacks a part of the file {file.name!r}. Export the run again.")
    return tuple(entries)


def read_export(source: Source) -> Sequence[Entry]:
    """The entries in an export, given as its path or its bytes. No journal is needed."""
    return load(source)[1]

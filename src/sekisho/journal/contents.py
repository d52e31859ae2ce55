"""Taking the contents of files out of an entry, and putting them back.

In a stored entry, the `data` of any but a small file is a reference: a mark, the size, and the digest of each chunk.
"""

import base64
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from sekisho.files import ChunkReader, File, chunks_named, digests_of, source_of, unread_file
from sekisho.journal.normalize import UnfitError, normalize
from sekisho.transcript import Record

R = TypeVar("R", bound=Record)

MAX_INLINE_BYTES = 4096

_MARK = b"\0sekisho-chunks\0"
_DIGESTS_START, _DIGEST_BYTES = len(_MARK) + 8, 32
_FIELDS_WITH_FILES = ("files", "workspace", "add", "message")

REFERENCE = b'"data":"' + base64.b64encode(_MARK[:15])  # How one begins in JSON.


def has_files(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(isinstance(item, File) or has_files(item) for item in value if type(item) is not int)
    return any(
        has_files(getattr(value, field)) for field in _fields_with_files(getattr(value, "__struct_fields__", ()))
    )


def detach(entry: R) -> tuple[R, list[File]]:
    """The entry with references in place of contents, and the files that those stand for."""
    apart: list[File] = []

    def refer(file: File) -> File:
        if not source_of(file):
            try:
                plain = file if type(file.data) is bytes else normalize(file, File)
            except UnfitError:
                return file  # Storing the entry will say which field is wrong.
            # A file that happens to begin with the mark is stored apart too, so it is never taken for a reference.
            if plain.size <= MAX_INLINE_BYTES and not plain.data.startswith(_MARK):
                return file
            file = plain
        apart.append(file)
        return File(file.name, b"".join([_MARK, file.size.to_bytes(8), *digests_of(file)]))

    detached: R = _with_each_file(entry, refer)
    return detached, apart


def attach(entry: R, read: ChunkReader) -> R:
    """The entry with files in place of references. Nothing is read yet."""

    def resolve(file: File) -> File:
        if not (data := file.data).startswith(_MARK):
            return file
        digests = [data[start : start + _DIGEST_BYTES] for start in range(_DIGESTS_START, len(data), _DIGEST_BYTES)]
        return unread_file(file.name, int.from_bytes(data[len(_MARK) : _DIGESTS_START]), digests, read)

    attached: R = _with_each_file(entry, resolve)
    return attached


def new_chunks(files: Iterable[File], known: set[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """The digest and data of each chunk that is not `known`, which it then is."""
    for file in files:
        if wanted := [digest for digest in dict.fromkeys(digests_of(file)) if digest not in known]:
            known.update(wanted)
            yield from zip(wanted, chunks_named(file, wanted), strict=True)


def _with_each_file(value: Any, change: Callable[[File], File]) -> Any:
    """The very same object, where no file in it changes."""
    if isinstance(value, File):
        return change(value)
    if isinstance(value, tuple | list):
        items = [_with_each_file(item, change) if isinstance(item, File | Record) else item for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else tuple(items)
    for field in _fields_with_files(getattr(value, "__struct_fields__", ())):
        if (old := getattr(value, field)) and (new := _with_each_file(old, change)) is not old:
            value = value.replace(**{field: new})
    return value


@functools.cache
def _fields_with_files(fields: tuple[str, ...]) -> list[str]:
    return [field for field in fields if field in _FIELDS_WITH_FILES]

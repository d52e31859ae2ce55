"""A file that travels with a prompt or a result, whether its contents are in memory or are kept elsewhere."""

import dataclasses
import hashlib
import io
import mimetypes
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from sekisho.text import valid_text

CHUNK_BYTES = 256 << 10  # Part of the stored format: equal files must have equal digests.

_IMAGE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})


# No msgspec Struct, whose encoder reads a field's slot, and so would miss data that has yet to be read.
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class File:
    """A file that travels with a prompt or a result. Models are shown the images, and many the PDFs.

    One that comes from a journal reads its `data` from there when it is first asked for.
    """

    name: str
    data: bytes

    def __post_init__(self) -> None:
        if isinstance(self.name, str):  # Bytes that are not UTF-8 can stand in a file's name, but not in a transcript.
            object.__setattr__(self, "name", valid_text(self.name))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        return cls(Path(path).name, Path(path).read_bytes())

    @property
    def media_type(self) -> str:
        if self.name.lower().endswith(".webp"):  # Unknown to mimetypes before Python 3.13.
            return "image/webp"
        media_type, compression = mimetypes.guess_type(self.name)
        return media_type if media_type and not compression else "application/octet-stream"

    @property
    def is_image(self) -> bool:
        return self.media_type in _IMAGE_TYPES

    @property
    def size(self) -> int:
        """In bytes. This reads no data."""
        return source.size if (source := source_of(self)) else len(self.data)

    def chunks(self) -> Iterator[bytes]:
        """The data in pieces, so that a large file need not be in memory at once."""
        if source := source_of(self):
            return source.read(digests_of(self))
        return (self.data[start : start + CHUNK_BYTES] for start in range(0, self.size, CHUNK_BYTES))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, File):
            return NotImplemented
        if source_of(self) or source_of(other):
            return (self.name, self.size) == (other.name, other.size) and digests_of(self) == digests_of(other)
        return (self.name, self.data) == (other.name, other.data)

    def __hash__(self) -> int:
        return hash((self.name, self.size))

    def __repr__(self) -> str:
        return f"File({self.name!r}, {self.size} bytes)"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.data)

    if not TYPE_CHECKING:  # Or every misspelled attribute would pass.

        def __getattr__(self, name: str) -> bytes:
            if name != "data" or "_source" not in self.__dict__:
                raise AttributeError(f"A File has no attribute {name!r}.")
            if twin := _in_memory.get(key := (self._source, self._digests)):
                data = twin.data
            else:
                whole = io.BytesIO()  # Joining would hold the data twice.
                whole.writelines(self.chunks())
                data = whole.getvalue()
            data = self.__dict__.setdefault("data", data)
            _in_memory[key] = self
            return data


ChunkReader = Callable[[Sequence[bytes]], Iterator[bytes]]  # From digests to their chunks, in that order.


class Source(NamedTuple):
    size: int
    read: ChunkReader


# Each reading of a thread makes its own `File`s. Those that stand for the same contents share them.
_in_memory: weakref.WeakValueDictionary[tuple[Source, tuple[bytes, ...]], File] = weakref.WeakValueDictionary()


def unread_file(name: str, size: int, digests: Sequence[bytes], read: ChunkReader) -> File:
    """A file that is known by the digests of its chunks. A subclass would not pass as its declared type."""
    file = File.__new__(File)
    file.__dict__.update(name=name, _digests=tuple(digests), _source=Source(size, read))
    return file


def source_of(file: File) -> Source | None:
    """Where a file's data is, unless it is in memory."""
    return None if "data" in file.__dict__ else file.__dict__.get("_source")


def digest_of(chunk: bytes) -> bytes:
    return hashlib.sha256(chunk).digest()


def digests_of(file: File) -> tuple[bytes, ...]:
    if "_digests" not in file.__dict__:
        file.__dict__["_digests"] = tuple(map(digest_of, file.chunks()))
    digests: tuple[bytes, ...] = file.__dict__["_digests"]
    return digests


def chunks_named(file: File, digests: Sequence[bytes]) -> Iterator[bytes]:
    """Some of a file's chunks. The others are not read."""
    if source := source_of(file):
        return source.read(digests)
    starts = {digest: number * CHUNK_BYTES for number, digest in enumerate(digests_of(file))}
    return (file.data[starts[digest] : starts[digest] + CHUNK_BYTES] for digest in digests)

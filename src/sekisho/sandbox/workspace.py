"""Files in and out. The program controls this folder, so the host follows no link in it and opens only plain files."""

import contextlib
import mmap
import os
import stat
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sekisho.files import CHUNK_BYTES, digest_of, unread_file
from sekisho.sandbox.open_folder import open_folder
from sekisho.sandbox.records import SandboxError
from sekisho.transcript import File

MAX_SCANNED, MAX_FILES = 20_000, 200
MAX_IN_MEMORY = 8 << 20  # a larger file is copied to a temporary one, which costs a descriptor
CLUTTER = {"__pycache__", "node_modules"}


class FileState(NamedTuple):
    size: int
    modified: int
    inode: int


Snapshot = dict[str, FileState]


def put(root: Path, files: Iterable[File]) -> None:
    for file in files:
        try:
            *parents, name = Path(file.name).parts
            with open_folder(root, parents, create=True) as folder:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(folder.at(name), dir_fd=folder.descriptor)  # it may be a hard or symbolic link
                with open(name, "xb", opener=folder.open) as target:
                    target.writelines(file.chunks())
        except OSError as error:
            raise SandboxError(f"{file.name!r} could not be put in the workspace: {error.strerror}.") from error


def _snapshot(root: Path, hidden: Collection[str], *, dot_files: bool = False) -> Snapshot:
    """The plain files, nearest first, apart from hidden ones, dot folders and caches."""
    found: Snapshot = {}
    folders, scanned = [""], 0
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(os.path.join(root, folder)) as entries:
            for entry in entries:
                if (scanned := scanned + 1) > MAX_SCANNED:
                    return found
                is_dotted = entry.name.startswith(".") and not (dot_files and entry.is_file(follow_symlinks=False))
                if is_dotted or entry.name in CLUTTER or os.path.normpath(entry.path) in hidden:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(f"{folder}{entry.name}/")
                elif entry.is_file(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    found[folder + entry.name] = FileState(status.st_size, status.st_mtime_ns, status.st_ino)
    return found


class FileChanges:
    """What one program does to the files in `root`. For None, nothing is looked at. Up to `room` bytes come back."""

    def __init__(self, root: Path | None, room: int, hidden: Iterable[Path] = ()) -> None:
        self._root, self._room, self._hidden = root, room, {str(path) for path in hidden}
        self._before = self._now()
        self._at_pause: Snapshot = {}

    def _now(self) -> Snapshot:
        return _snapshot(self._root, self._hidden) if self._root else {}

    def pause(self) -> None:
        self._at_pause = self._now()

    def resume(self) -> None:
        """What changed during the pause was not the program's doing."""
        for name, state in self._now().items():
            if self._before.get(name) == self._at_pause.get(name):
                self._before[name] = state
        self._at_pause = {}

    def collect(self) -> tuple[tuple[File, ...], tuple[str, ...]]:
        """The files that are new or changed, and a note if some are not among them. It is called once."""
        before, self._before = self._before, {}
        return _changed(self._root, before, self._now(), self._room) if self._root else ((), ())


class Checkpoint:
    """A temporary workspace as its thread last recorded it. So what an interrupted program wrote is recorded later."""

    def __init__(self, root: Path, room: int) -> None:
        self._root, self._room = root, room
        self._recorded: Snapshot = {}

    def note_put(self, files: Collection[File]) -> None:
        """Files from a prompt or the engine need no recording, since a new session gets them from there again."""
        if names := {Path(file.name).as_posix() for file in files}:
            self._recorded |= {name: state for name, state in self._now().items() if name in names}

    def advance(self, returned: Iterable[File]) -> tuple[tuple[File, ...], tuple[str, ...]]:
        """The files written and the names removed since the last time. Those just `returned` are not read again."""
        now, at_hand, room = self._now(), {file.name: file for file in returned}, self._room
        removed = tuple(name for name in self._recorded if name not in now and not _is_plain_file(self._root, name))
        written = []
        for name, state in now.items():
            is_to_record = self._recorded.get(name) != state and state.size <= room and name == _as_text(name)
            if is_to_record and (file := at_hand.get(name) or _read(self._root, name, state.size)):
                written.append(file)
                self._recorded[name], room = state, room - file.size
        for name in removed:
            del self._recorded[name]
        return tuple(written), removed

    def _now(self) -> Snapshot:
        return _snapshot(self._root, (), dot_files=True)


def _changed(root: Path, before: Snapshot, now: Snapshot, limit: int) -> tuple[tuple[File, ...], tuple[str, ...]]:
    files: list[File] = []
    left_out, room = [], limit
    for name, state in sorted(now.items()):
        if before.get(name) == state:
            continue
        if len(files) < MAX_FILES and state.size <= room and (file := _read(root, name, state.size)):
            files.append(file)
            room -= file.size
        else:
            left_out.append(_as_text(name))
    return tuple(files), note_left_out(left_out, f"{limit / 2**20:g} MB")


def _as_text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def note_left_out(names: list[str], size: str) -> tuple[str, ...]:
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
    note = f"These files were not returned, as they are unreadable or exceed {MAX_FILES} files or {size}: {listed}."
    return (note,) if names else ()


def _read(root: Path, path: str, size: int) -> File | None:
    *parents, name = Path(path).parts
    with (
        contextlib.suppress(OSError),
        open_folder(root, parents) as folder,
        open(name, "rb", opener=folder.open) as file,
    ):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            text = _as_text(path)
            return File(text, file.read(size)) if size <= MAX_IN_MEMORY else _LargeFileCopy(file, size).as_file(text)
    return None


class _LargeFileCopy:
    """A large file as it was, in a temporary file that has no name, and so goes with its last user or its process."""

    def __init__(self, source: BinaryIO, size: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._digests: list[bytes] = []
        self._places: dict[bytes, tuple[int, int]] = {}
        while chunk := source.read(min(CHUNK_BYTES, size - source.tell())):
            self._digests.append(digest := digest_of(chunk))
            if digest not in self._places:
                self._places[digest] = self._file.tell(), self._file.write(chunk)
            if len(chunk) < CHUNK_BYTES:
                break
        self._file.flush()

    def as_file(self, name: str) -> File:
        return unread_file(name, sum(self._places[digest][1] for digest in self._digests), self._digests, self._read)

    def _read(self, digests: Sequence[bytes]) -> Iterator[bytes]:
        for start, length in map(self._places.__getitem__, digests):
            # A mapping moves no position in the file, which threads and forked processes would share.
            with mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ, offset=start) as mapped:
                yield mapped.read()


def _is_plain_file(root: Path, path: str) -> bool:
    *parents, name = Path(path).parts
    with contextlib.suppress(OSError), open_folder(root, parents) as folder:
        return stat.S_ISREG(folder.stat(name).st_mode)
    return False

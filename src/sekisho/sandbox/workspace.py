"""Files in and out. The program controls this folder, so the host follows no link in it and opens only plain files."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from sekisho.sandbox.records import SandboxError
from sekisho.transcript import File

MAX_SCANNED, MAX_FILES, MAX_BYTES = 20_000, 200, 64 << 20
CLUTTER = {"__pycache__", "node_modules"}

Snapshot = dict[str, tuple[int, int, int]]


def put(root: Path, files: Iterable[File]) -> None:
    for file in files:
        try:
            with _parent(root, file.name, create=True) as (folder, name):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)  # it may be a link, of either kind
                with open(name, "xb", opener=lambda path, flags: os.open(path, flags, 0o666, dir_fd=folder)) as target:
                    target.write(file.data)
        except OSError as error:
            raise SandboxError(f"{file.name!r} could not be put in the workspace: {error.strerror}.") from error


def _snapshot(root: Path, hidden: Collection[str]) -> Snapshot:
    """The plain files, nearest first, apart from hidden ones, dot files and caches."""
    found: Snapshot = {}
    folders, scanned = [""], 0
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(os.path.join(root, folder)) as entries:
            for entry in entries:
                if (scanned := scanned + 1) > MAX_SCANNED:
                    return found
                if entry.name.startswith(".") or entry.name in CLUTTER or os.path.normpath(entry.path) in hidden:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(f"{folder}{entry.name}/")
                elif entry.is_file(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    found[folder + entry.name] = status.st_size, status.st_mtime_ns, status.st_ino
    return found


class FileChanges:
    """What one program does to the files in `root`. For None, nothing is looked at."""

    def __init__(self, root: Path | None, hidden: Iterable[Path] = ()) -> None:
        self._root, self._hidden = root, {str(path) for path in hidden}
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
        return _changed(self._root, before, self._now()) if self._root else ((), ())


def _changed(root: Path, before: Snapshot, now: Snapshot) -> tuple[tuple[File, ...], tuple[str, ...]]:
    files: list[File] = []
    left_out, room = [], MAX_BYTES
    for name, state in sorted(now.items()):
        if before.get(name) == state:
            continue
        text = os.fsencode(name).decode(errors="backslashreplace")
        if len(files) < MAX_FILES and state[0] <= room and (data := _read(root, name, state[0])) is not None:
            files.append(File(text, data))
            room -= len(data)
        else:
            left_out.append(text)
    return tuple(files), note_left_out(left_out)


def note_left_out(names: list[str], size: str = f"{MAX_BYTES >> 20} MB") -> tuple[str, ...]:
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
    note = f"Not returned, being unreadable or past {MAX_FILES} files or {size}: {listed}."
    return (note,) if names else ()


def _read(root: Path, path: str, size: int) -> bytes | None:
    careful = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)  # it may have become a link or a FIFO
    with (
        contextlib.suppress(OSError),
        _parent(root, path) as (folder, name),
        open(name, "rb", opener=lambda path, flags: os.open(path, flags | careful, dir_fd=folder)) as file,
    ):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return file.read(size)
    return None


@contextlib.contextmanager
def _parent(root: Path, path: str, create: bool = False) -> Iterator[tuple[int | None, str]]:
    """The folder that holds `path`, reached without a link, and the name to open within it."""
    *folders, name = Path(path).parts
    if os.open not in os.supports_dir_fd:  # Windows, where no program runs while the host looks
        if (parent := root.joinpath(*folders)).resolve() != parent:
            raise OSError(0, "a link is in the way")
        parent.mkdir(parents=True, exist_ok=True)
        yield None, str(parent / name)
        return
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    descriptor = os.open(root, flags)
    try:
        for folder in folders:
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder, dir_fd=descriptor)
            outer, descriptor = descriptor, os.open(folder, flags, dir_fd=descriptor)
            os.close(outer)
        yield descriptor, name
    finally:
        os.close(descriptor)

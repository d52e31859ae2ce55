"""All access to a workspace's files, and so the one place that keeps it inside.

A path is resolved and checked, then opened one folder at a time without following links. A program that swaps a folder
for a link between the check and the use gets an error, not a way out. On Windows that gap is only narrowed.
"""

import contextlib
import errno
import os
import stat
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

from sekisho import ToolError
from sekisho.sandbox.open_folder import OpenFolder, is_special_on_windows, open_folder

MAX_BYTES = 50 << 20
MAX_PATH_CHARS = 4096
HIDDEN = "{} is hidden by the user, and cannot be read or changed. Do without it."


class Folder:
    """Apart from `locate`, methods take paths that `locate` or `walk` gave."""

    def __init__(self, root: Path, hidden: Collection[Path] = ()) -> None:
        self.root = root
        self.hidden = hidden
        self._hidden_names = tuple(map(_folded, hidden))

    def locate(self, path: str) -> Path:
        """The real path for a name that a model gave."""
        if "\0" in path or len(path) > MAX_PATH_CHARS:
            raise ToolError(f"A path has at most {MAX_PATH_CHARS:,} characters, and no NUL.")
        if os.name == "nt" and is_special_on_windows(path, str(self.root)):
            raise ToolError(f"{path} is no plain file name on Windows. Give a path relative to the workspace.")
        real = Path(os.path.realpath(self.root / path))
        if not real.is_relative_to(self.root) or path.startswith("~/"):
            raise ToolError(f"{path} leads outside the workspace. Give a path inside it, relative to its top.")
        if self._is_hidden(real):
            raise ToolError(HIDDEN.format(path))
        return real

    def _is_hidden(self, path: Path) -> bool:
        return bool(self.hidden) and _folded(path).startswith(self._hidden_names)

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def read(self, path: Path) -> bytes:
        with self._parent(path) as parent:
            if parent.descriptor is None:  # On Windows, opening a folder gives a misleading permission error.
                self._check_plain_file(path, parent.stat(self._own_name(path)))
            descriptor = parent.open(self._own_name(path), os.O_RDONLY)
            try:
                self._check_plain_file(path, os.fstat(descriptor))
                with open(descriptor, "rb", closefd=False) as file:
                    return file.read()
            finally:
                os.close(descriptor)

    def write(self, path: Path, data: bytes) -> None:
        """Replace a file in one step: a crash leaves no half of it, and a hard link to it keeps the old content."""
        with self._parent(path, create=True) as parent:
            old, draft = self._replaceable(path, parent), f".sekisho-{os.urandom(6).hex()}"
            mode = old.st_mode & 0o777 if old else 0o666
            try:
                with open(parent.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                    if old and hasattr(os, "fchown"):
                        with contextlib.suppress(OSError):  # Only root may give a file away.
                            os.fchown(file.fileno(), old.st_uid, old.st_gid)
                        os.fchmod(file.fileno(), mode)
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                within = parent.descriptor
                os.replace(parent.at(draft), parent.at(self._own_name(path)), src_dir_fd=within, dst_dir_fd=within)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(parent.at(draft), dir_fd=parent.descriptor)

    def entries(self, folder: Path) -> list[tuple[Path, int]]:
        """What a folder holds, by name, each with its own file type as `stat` has them."""
        with self._opened(folder, folder) as opened:
            return [(folder / name, kind) for name, kind in opened.entries()]

    def walk(self, top: Path, skipped: Collection[Path]) -> Iterator[Path]:
        """The regular files under a folder. Links are not followed, and a folder that cannot be read is passed over."""
        waiting = self.entries(top)[::-1]
        while waiting:
            path, kind = waiting.pop()
            if path in skipped or path.name == ".git" or self._is_hidden(path):
                continue
            if kind == stat.S_IFREG:
                yield path
            elif kind == stat.S_IFDIR:
                with contextlib.suppress(ToolError):
                    waiting += self.entries(path)[::-1]

    def _replaceable(self, path: Path, parent: OpenFolder) -> os.stat_result | None:
        try:
            old = parent.stat(self._own_name(path))
        except FileNotFoundError:
            return None
        self._check_plain_file(path, old)
        if not (old.st_mode & 0o222 and os.access(parent.at(self._own_name(path)), os.W_OK, dir_fd=parent.descriptor)):
            raise ToolError(f"{self.name(path)} is read-only. Leave it, or ask the user to make it writable.")
        return old

    def _check_plain_file(self, path: Path, status: os.stat_result) -> None:
        if stat.S_ISDIR(status.st_mode):
            raise ToolError(f"{self.name(path)} is a folder. Name a file in it.")
        if not stat.S_ISREG(status.st_mode):
            raise ToolError(f"{self.name(path)} is not a regular file.")
        if any(each.exists() and os.path.samestat(status, each.stat()) for each in self.hidden):  # A hard link.
            raise ToolError(HIDDEN.format(self.name(path)))
        if status.st_size > MAX_BYTES:
            raise ToolError(f"{self.name(path)} is over {MAX_BYTES >> 20} MB, the most that these tools open.")

    def _own_name(self, path: Path) -> str:
        return "." if path == self.root else path.name

    def _parent(self, path: Path, *, create: bool = False) -> contextlib.AbstractContextManager[OpenFolder]:
        return self._opened(path if path == self.root else path.parent, path, create=create)

    @contextlib.contextmanager
    def _opened(self, folder: Path, subject: Path, *, create: bool = False) -> Iterator[OpenFolder]:
        """Whatever goes wrong while the folder is open is reported as an error about `subject`."""
        try:
            with open_folder(self.root, folder.relative_to(self.root).parts, create) as opened:
                yield opened
        except OSError as error:
            remedy = " List or search the files to find its name." if error.errno == errno.ENOENT else ""
            raise ToolError(f"{self.name(subject)}: {error.strerror}.{remedy}") from None


def _folded(path: Path) -> str:
    """One spelling for all that macOS and Windows take for the same path. It ends in a slash, to serve as a prefix."""
    return unicodedata.normalize("NFD", path.as_posix()).casefold() + "/"

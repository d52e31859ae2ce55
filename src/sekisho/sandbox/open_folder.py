"""A folder that was reached without following a link, on each system by the best means that it has."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

NAME_SURROGATE = 0x20000000  # Windows sets this in the tag of whatever leads elsewhere: a link or a junction.
# Devices, a file's other streams, and endings that Windows drops.
WINDOWS_SPECIAL = re.compile(r"(?is)(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\..*)?|.*:.*|.*[. ]")


class OpenFolder(NamedTuple):
    """With a descriptor, it stays the same folder whatever is renamed meanwhile.

    Windows has no descriptors for folders, so there each name is checked for a link just before it is used.
    """

    path: Path
    descriptor: int | None

    def at(self, name: str) -> str:
        """What to pass, with `dir_fd=descriptor`, for something in this folder."""
        return str(self.path / name) if self.descriptor is None else name

    def stat(self, name: str) -> os.stat_result:
        return os.stat(self.at(name), dir_fd=self.descriptor, follow_symlinks=False)

    def open(self, name: str, flags: int, mode: int = 0o666) -> int:
        if self.descriptor is None:
            with contextlib.suppress(FileNotFoundError):
                _refuse_link(self.stat(name))
        # Without O_NONBLOCK, opening a named pipe would wait for ever. Without O_BINARY, Windows changes line endings.
        for flag in "O_NOFOLLOW", "O_NONBLOCK", "O_BINARY":
            flags |= getattr(os, flag, 0)
        return os.open(self.at(name), flags, mode, dir_fd=self.descriptor)

    def entries(self) -> list[tuple[str, int]]:
        with os.scandir(self.path if self.descriptor is None else self.descriptor) as scan:
            return sorted((entry.name, _kind(entry)) for entry in scan)

    def subfolder(self, name: str) -> "OpenFolder":
        if self.descriptor is None:
            _refuse_link(self.stat(name))
            return OpenFolder(self.path / name, None)
        return OpenFolder(self.path / name, self.open(name, os.O_RDONLY | os.O_DIRECTORY))

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)


@contextlib.contextmanager
def open_folder(root: Path, parts: Iterable[str], create: bool = False) -> Iterator[OpenFolder]:
    """The folder at `parts` under `root`. One descriptor is held at a time, however deep it lies."""
    if os.open in os.supports_dir_fd:
        folder = OpenFolder(root, os.open(root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
    else:
        _refuse_link(os.lstat(root))
        folder = OpenFolder(root, None)
    try:
        for part in parts:
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder.at(part), dir_fd=folder.descriptor)
            outer, folder = folder, folder.subfolder(part)
            outer.close()
        yield folder
    finally:
        folder.close()


def is_special_on_windows(path: str, root: str) -> bool:
    """Whether it names more than a plain file there. Merely looking at a path on another machine would log in to it."""
    given = PureWindowsPath(path)
    if given.drive and given.drive.casefold() != PureWindowsPath(root).drive.casefold():
        return True
    return any(WINDOWS_SPECIAL.fullmatch(part) for part in given.parts if part not in (given.anchor, ".."))


def _is_link(status: os.stat_result) -> bool:
    return stat.S_ISLNK(status.st_mode) or bool(getattr(status, "st_reparse_tag", 0) & NAME_SURROGATE)


def _refuse_link(status: os.stat_result) -> None:
    if _is_link(status):
        raise OSError(errno.ELOOP, "A link is in the way")


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink() or (os.name == "nt" and _is_link(entry.stat(follow_symlinks=False))):
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0

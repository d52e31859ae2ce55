"""Copies of a folder's state, with each content stored once.

Git is not used for this, since it cannot store a repository's own .git, and `rm -rf .git` must be undone too.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from sekisho import SekishoError, git
from sekisho.cli import places

MAX_FILES, MAX_BYTES, MAX_FILE_BYTES = 200_000, 4 << 30, 100 << 20
REBUILDABLE = {"node_modules", "__pycache__", ".venv", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
CLOCK_GRAIN_NS = 2 * 10**9


class Item(msgspec.Struct, frozen=True, array_like=True):
    """`content` is a file's digest or a link's target. While `stamp` is the same, a file need not be read again."""

    mode: int
    content: str = ""
    stamp: str = ""


class Snapshot(msgspec.Struct):
    items: dict[str, Item] = {}
    skipped: set[str] = set()

    def state_of(self, name: str) -> tuple[int, str] | None:
        return (item.mode, item.content) if (item := self.items.get(name)) else None


class SnapshotStore:
    def __init__(self, folder: Path, contents: Path) -> None:
        self.folder, self.contents = folder, contents

    def take(self, earlier: Snapshot, *, same_scope: bool = False) -> Snapshot:
        """With `same_scope`, it covers what `earlier` did, whatever has become of .gitignore since."""
        snapshot = Snapshot(skipped=set(earlier.skipped) if same_scope else set())
        found = dict(self._walk(snapshot.skipped, earlier if same_scope else Snapshot()))
        if sum(status.st_size for status in found.values()) > MAX_BYTES:
            raise SekishoError(f"This folder holds over {MAX_BYTES >> 30} GB. Have git ignore its large folders.")
        for name, status in found.items():
            try:
                snapshot.items[name] = self._item(name, status, earlier.items.get(name))
            except (FileNotFoundError, PermissionError):
                if not (same_scope and name in earlier.items):
                    snapshot.skipped.add(name)
        return snapshot

    def _walk(self, skipped: set[str], covered: Snapshot) -> Iterator[tuple[str, os.stat_result]]:
        ignored, own, pending, count = self._ignored(), places.data_folder().resolve(), [""], 0
        if (top := places.project_folders(self.folder)[0]) != self.folder and (top / ".git").is_dir():
            pending.append(f"{top}/.git/")  # A shell in a subfolder can change it. Its names are absolute.
        while pending:
            parent = pending.pop()
            with contextlib.suppress(FileNotFoundError, PermissionError), os.scandir(self.folder / parent) as entries:
                for entry in entries:
                    name, status = parent + entry.name, entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode):
                        is_left_out = f"{name}/" in ignored or entry.name in REBUILDABLE or entry.path == str(own)
                    else:
                        is_left_out = status.st_size > MAX_FILE_BYTES and not is_in_git_folder(name)
                    if name in skipped or (is_left_out and name not in covered.items):
                        skipped.add(name)
                    elif stat.S_IFMT(status.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
                        pending += [f"{name}/"] if stat.S_ISDIR(status.st_mode) else []
                        if (count := count + 1) > MAX_FILES:
                            raise SekishoError(f"This folder holds over {MAX_FILES:,} files. Have git ignore some.")
                        yield name, status

    def _ignored(self) -> set[str]:
        return _git_files(self.folder, "--others --ignored --exclude-standard --directory")

    def staged(self, index: str, snapshot: Snapshot) -> set[str]:
        """What git's index held, apart from the times and sizes that it caches."""
        checkout, item = (self.folder / index).parent.parent, snapshot.items[index]
        return _git_files(checkout, "--stage", GIT_INDEX_FILE=str(self.contents / item.content))

    def _item(self, name: str, status: os.stat_result, known: Item | None) -> Item:
        path, mode = self.folder / name, status.st_mode
        if not stat.S_ISREG(mode):
            return Item(mode, os.readlink(path) if stat.S_ISLNK(mode) else "")
        stamp = f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
        if known and known.stamp == stamp:
            return known
        is_settled = time.time_ns() - status.st_ctime_ns > CLOCK_GRAIN_NS  # Else it could change with the same stamp.
        return Item(mode, self._keep(path), stamp if is_settled else "")

    def _keep(self, path: Path) -> str:
        digest, draft = hashlib.sha256(), self.contents / f"draft-{os.getpid()}"
        flags = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
        with open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags)) as file, draft.open("wb") as copy:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
                copy.write(chunk)
        draft.replace(self.contents / digest.hexdigest())
        return digest.hexdigest()

    def restore(self, names: list[str], snapshot: Snapshot) -> None:
        """Make these paths as they were. Nothing is written through a link."""
        for name in sorted(names, reverse=True):
            self._clear(self.folder / name, snapshot.items.get(name))
        for name in sorted(names):
            if item := snapshot.items.get(name):
                self._put(self.folder / name, item)

    def _clear(self, path: Path, wanted: Item | None) -> None:
        if path.parent.resolve() != path.parent or not os.path.lexists(path):
            return
        if path.is_symlink() or not path.is_dir():
            if not (wanted and stat.S_ISREG(wanted.mode)):  # A file is replaced in one step.
                path.unlink()
        elif not (wanted and stat.S_ISDIR(wanted.mode)):
            with contextlib.suppress(OSError):  # It holds something that no snapshot has.
                path.rmdir()

    def _put(self, path: Path, item: Item) -> None:
        if path.parent.resolve() != path.parent:
            raise SekishoError(f"{path.parent} is now a link, so nothing is put back there. Remove it, and undo again.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if stat.S_ISLNK(item.mode):
            path.symlink_to(item.content)
        elif stat.S_ISDIR(item.mode):
            path.mkdir(exist_ok=True)
            path.chmod(stat.S_IMODE(item.mode))
        else:
            with (self.contents / item.content).open("rb") as kept:
                descriptor, draft = tempfile.mkstemp(prefix=".sekisho-", dir=path.parent)
                with open(descriptor, "wb") as copy:
                    shutil.copyfileobj(kept, copy)
            os.chmod(draft, stat.S_IMODE(item.mode))
            os.replace(draft, path)


def _git_files(folder: Path, options: str, **env: str) -> set[str]:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return set(git.query(folder, "ls-files", "-z", *options.split(), **env).split("\0")) - {""}
    return set()


def is_in_git_folder(name: str) -> bool:
    return ".git" in name.split("/")

"""A folder's state before and after each turn of the coding agent, so that a turn can be shown and taken back."""

import contextlib
import difflib
import hashlib
import json
import logging
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from sekisho import SekishoError
from sekisho.cli import places
from sekisho.cli.failure import UsageError, explain
from sekisho.cli.snapshots import Item, Snapshot, SnapshotStore, is_gits
from sekisho.cli.text import counted

MAX_TURNS = 20
MAX_DIFF_BYTES = 1 << 20
IN_USE_SECONDS = 3600


class Turn(msgspec.Struct):
    """`after` is None until the turn has ended, and for good if its process was killed."""

    before: Snapshot
    after: Snapshot | None = None


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._home = places.data_folder() / "checkpoints" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
        self._store = SnapshotStore(folder.resolve(), self._home / "contents")

    @contextlib.contextmanager
    def around_turn(self) -> Iterator[None]:
        path, turn = self._home / f"{time.time_ns()}.json", None
        with _warning("There is no checkpoint, so this turn cannot be undone."):
            for folder in (places.data_folder(), self._home.parent, self._store.contents):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            turn = _write(path, Turn(self._store.take(self._latest())))
        try:
            yield
        finally:
            if turn:
                with _warning("The end of this turn was not recorded, so undo would take back later changes too."):
                    self._finish(path, turn)

    def diff(self) -> Iterator[str]:
        """The lines of a unified diff of the last turn that changed anything."""
        _, before, after = self._last_turn()
        names = changed(before, after)
        for name in (name for name in names if not is_gits(name)):
            yield from self._diff_of(name, before.items.get(name), after.items.get(name))
        if gits := sum(map(is_gits, names)):
            yield f"{counted(gits, 'path')} in .git changed."

    def undo(self, *, force: bool = False) -> str:
        """Take back that turn, and say what was put back. A path that it did not change is left alone."""
        path, before, after = self._last_turn()
        now = self._store.take(after, same_scope=True)
        # Git's objects do no harm, and a later commit may need them.
        names = [name for name in changed(before, after) if name in before.items or "/.git/objects/" not in f"/{name}"]
        names = [name for name in names if now.state_of(name) != before.state_of(name)]
        touched = [name for name in names if now.state_of(name) != after.state_of(name)]
        if not force:
            if conflicts := [name for name in touched if not _is_index(name)]:
                raise UsageError(
                    f"Nothing was undone, since you have changed {_listed(conflicts)} after that turn. "
                    "Add --force to lose those changes."
                )
            names = [name for name in names if name not in touched]
        self._store.restore(names, before)
        path.unlink()
        return _listed(names) or "nothing"

    def _paths(self) -> list[Path]:
        return sorted(self._home.glob("[0-9]*.json"))

    def _latest(self) -> Snapshot:
        latest = self._home / "latest.json"
        return _read(latest).before if latest.exists() else Snapshot()

    def _last_turn(self) -> tuple[Path, Snapshot, Snapshot]:
        if not (paths := self._paths()):
            raise UsageError("The coding agent has changed nothing in this folder that could be shown or undone.")
        turn = _read(paths[-1])
        return paths[-1], turn.before, turn.after or self._store.take(turn.before, same_scope=True)

    def _finish(self, path: Path, turn: Turn) -> None:
        turn.after = self._store.take(turn.before, same_scope=True)
        _write(self._home / "latest.json", Turn(turn.after))
        names = changed(turn.before, turn.after)
        if all(map(_is_index, names)):
            path.unlink()
            return
        _write(path, turn)
        if (paths := self._paths())[MAX_TURNS + MAX_TURNS // 2 :]:  # In batches, as it reads every checkpoint.
            self._forget(paths[:-MAX_TURNS])

    def _forget(self, paths: list[Path]) -> None:
        for path in paths:
            path.unlink()
        turns = map(_read, self._home.glob("*.json"))
        used = {
            item.content for turn in turns for each in (turn.before, turn.after) if each for item in each.items.values()
        }
        for content in self._store.contents.iterdir():
            # A recent one may be part of a snapshot that another process is taking.
            if content.name not in used and time.time() - content.stat().st_mtime > IN_USE_SECONDS:
                content.unlink()

    def _diff_of(self, name: str, old: Item | None, new: Item | None) -> Iterator[str]:
        old, new = (None if _is_folder(item) else item for item in (old, new))
        if not (old or new):
            return
        yield from (f"--- a/{name}" if old else "--- /dev/null", f"+++ b/{name}" if new else "+++ /dev/null")
        if old and new and old.mode != new.mode:
            yield f"The mode was {stat.filemode(old.mode)}, and is {stat.filemode(new.mode)}."
        if (before := self._lines(old)) is None or (after := self._lines(new)) is None:
            yield "It is binary or large, so it is not shown."
        else:
            yield from (line.removesuffix("\n") for line in [*difflib.unified_diff(before, after)][2:])

    def _lines(self, item: Item | None) -> list[str] | None:
        if not item or stat.S_ISLNK(item.mode):
            return [f"A link to {item.content}"] if item else []
        path = self._store.contents / item.content
        if path.stat().st_size > MAX_DIFF_BYTES or b"\0" in (data := path.read_bytes()):
            return None
        return [line.decode(errors="backslashreplace") for line in data.splitlines(keepends=True)]


def changed(before: Snapshot, after: Snapshot) -> list[str]:
    names = before.items.keys() | after.items.keys()
    return sorted(name for name in names if before.state_of(name) != after.state_of(name))


def _is_folder(item: Item | None) -> bool:
    return item is not None and stat.S_ISDIR(item.mode)


def _is_index(name: str) -> bool:
    """Even `git status` rewrites it."""
    return f"/{name}".endswith("/.git/index")


def _listed(names: list[str]) -> str:
    """A folder stands for what is in it."""
    every = {".git" if is_gits(name) else name for name in names}
    shown = sorted(name for name in every if os.path.dirname(name) not in every)
    return ", ".join(shown[:10]) + (f" and {len(shown) - 10:,} more" if shown[10:] else "")


def _read(path: Path) -> Turn:
    return msgspec.convert(json.loads(path.read_bytes()), Turn)


def _write(path: Path, turn: Turn) -> Turn:
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(msgspec.to_builtins(turn)))  # As ASCII, which can spell a name that is not UTF-8.
    draft.replace(path)
    return turn


@contextlib.contextmanager
def _warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SekishoError) as error:
        logging.getLogger("sekisho").warning("%s %s", consequence, explain(error))

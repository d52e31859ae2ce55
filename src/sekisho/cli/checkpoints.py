"""A folder's state before and after each turn of the coding agent, so that a turn can be shown and taken back."""

import contextlib
import difflib
import hashlib
import json
import logging
import math
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from sekisho import SekishoError
from sekisho.cli import places
from sekisho.cli.failure import UsageError, explain
from sekisho.cli.snapshots import REBUILDABLE, Item, Snapshot, SnapshotStore, is_in_git_folder
from sekisho.cli.text import counted
from sekisho.transcript import Called, ToolResult

MAX_TURNS = 20
MAX_DIFF_BYTES = 1 << 20
IN_USE_SECONDS = 3600
CLOCK_SLACK_SECONDS = 0.02  # A file's times come from a coarser clock.


class Turn(msgspec.Struct):
    """`after` is None until the turn has ended, and stays so if its process was killed.

    `users_changes` are the paths that changed while no tool ran. `lost` are deleted paths that no snapshot holds.
    """

    before: Snapshot
    after: Snapshot | None = None
    users_changes: set[str] = set()
    lost: list[str] = []


class WorkingTimes:
    """When the agent's tools could change things. What changed at any other time in a turn is the user's own work."""

    def __init__(self) -> None:
        self.began = time.time()
        self.spans: dict[str, tuple[float, float]] = {}

    def note(self, event: object) -> None:
        if isinstance(event, Called) and event.effect != "read":
            start, _ = self.spans.get(event.call.id, (event.time, math.inf))
            self.spans[event.call.id] = start, math.inf
        elif isinstance(event, ToolResult) and event.call_id in self.spans:
            self.spans[event.call_id] = self.spans[event.call_id][0], event.time

    def was_idle_at(self, moment: float) -> bool:
        is_working = any(start - CLOCK_SLACK_SECONDS <= moment <= end for start, end in self.spans.values())
        return moment > self.began and not is_working


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._home = places.data_folder() / "checkpoints" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
        self._store = SnapshotStore(folder.resolve(), self._home / "contents")

    @contextlib.contextmanager
    def around_turn(self) -> Iterator[WorkingTimes]:
        path, turn, times = self._home / f"{time.time_ns()}.json", None, WorkingTimes()
        with _warning("There is no checkpoint, so this turn cannot be undone."):
            for folder in (places.data_folder(), self._home.parent, self._store.contents):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            turn = _write(path, Turn(self._store.take(self._latest())))
        try:
            yield times
        finally:
            if turn:
                with _warning("The end of this turn was not recorded, so undo would take back later changes too."):
                    self._finish(path, turn, times)

    def diff(self) -> Iterator[str]:
        """The lines of a unified diff of the last turn that changed anything."""
        _, turn, after = self._last_turn()
        before = turn.before
        names = [name for name in changed(before, after) if name not in turn.users_changes]
        for name in (name for name in names if not is_in_git_folder(name)):
            yield from self._diff_of(name, before.items.get(name), after.items.get(name))
        if in_git := sum(map(is_in_git_folder, names)):
            yield f"{counted(in_git, 'path')} in .git changed."

    def undo(self, *, force: bool = False) -> list[str]:
        """Take back that turn, and say what was put back and what was not. A path that it did not change stays."""
        path, turn, after = self._last_turn()
        before, now = turn.before, self._store.take(after, same_scope=True)
        # Git's objects do no harm, and a later commit may need them.
        names = [name for name in changed(before, after) if name in before.items or "/.git/objects/" not in f"/{name}"]
        names = [name for name in names if self._differs(name, now, before)]
        kept = set() if force else self._to_leave_alone(names, turn, after, now)
        names = [name for name in names if name not in kept]
        self._store.restore(names, before)
        path.unlink()
        said = [f"Put back: {_listed(names) or 'nothing'}"]
        if left := [name for name in kept if not _is_index(name)]:
            said.append(f"Left alone, since no tool was running when it changed: {_listed(left)}")
        if any(_is_index(name) and self._differs(name, before, after) for name in kept):
            said.append("What is staged is left alone, since you have changed it. See: git status")
        if turn.lost:
            said.append(f"Gone, and in no checkpoint: {_listed(turn.lost)}")
        return said

    def _to_leave_alone(self, names: list[str], turn: Turn, after: Snapshot, now: Snapshot) -> set[str]:
        """The paths to leave alone. Raises `UsageError` if the user has since changed one of the agent's files."""
        during = turn.users_changes.intersection(names)
        since = [name for name in names if name not in during and self._differs(name, now, after)]
        if conflicts := [name for name in since if not _is_index(name)]:
            raise UsageError(
                f"Nothing was undone, since you have changed {_listed(conflicts)} after that turn. "
                "Add --force to lose those changes."
            )
        return during.union(since)

    def _differs(self, name: str, one: Snapshot, other: Snapshot) -> bool:
        if one.state_of(name) == other.state_of(name):
            return False
        has_both = name in one.items and name in other.items
        if _is_index(name) and has_both and (staged := self._store.staged(name, one)):
            return staged != self._store.staged(name, other)
        return True

    def _paths(self) -> list[Path]:
        return sorted(self._home.glob("[0-9]*.json"))

    def _latest(self) -> Snapshot:
        latest = self._home / "latest.json"
        return _read(latest).before if latest.exists() else Snapshot()

    def _last_turn(self) -> tuple[Path, Turn, Snapshot]:
        if not (paths := self._paths()):
            raise UsageError("The coding agent has changed nothing in this folder that could be shown or undone.")
        turn = _read(paths[-1])
        return paths[-1], turn, turn.after or self._store.take(turn.before, same_scope=True)

    def _finish(self, path: Path, turn: Turn, times: WorkingTimes) -> None:
        turn.after = self._store.take(turn.before, same_scope=True)
        _write(self._home / "latest.json", Turn(turn.after))
        names = changed(turn.before, turn.after)
        folder, after = self._store.folder, turn.after
        turn.users_changes = {
            name for name in names if name in after.items and times.was_idle_at(_changed_at(folder / name))
        }
        # A change to git's index alone comes from a command such as `git status`. Staging changes more of .git.
        if all(map(_is_index, filter(is_in_git_folder, turn.users_changes))):
            turn.users_changes = {name for name in turn.users_changes if not is_in_git_folder(name)}
        gone = (name for name in turn.before.skipped if not os.path.lexists(folder / name))
        turn.lost = [name for name in gone if os.path.basename(name) not in REBUILDABLE]
        has_changed_anything = turn.lost or not all(map(_is_index, names))
        if not (times.spans and has_changed_anything):
            path.unlink()
            return
        _write(path, turn)
        # Old turns are dropped in batches, since dropping any reads every checkpoint.
        if len(paths := self._paths()) > MAX_TURNS + MAX_TURNS // 2:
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


def _changed_at(path: Path) -> float:
    try:
        return path.lstat().st_ctime
    except OSError:
        return 0


def _is_folder(item: Item | None) -> bool:
    return item is not None and stat.S_ISDIR(item.mode)


def _is_index(name: str) -> bool:
    """Whether this is git's index, which even `git status` rewrites."""
    return f"/{name}".endswith("/.git/index")


def _listed(names: list[str]) -> str:
    """Up to ten names, for a message. Paths inside a listed folder are left out."""
    every = {".git" if is_in_git_folder(name) else name for name in names}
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

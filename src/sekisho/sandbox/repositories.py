"""Keeping a sandbox from planting something that the user's own git would later run, unconfined.

Git runs what its hooks and configuration name. Those that exist are pinned, which mounts them read-only. But git
needs to create files in `.git` in order to commit, and a path that does not exist cannot be pinned, so the rest is
audited after every execution: a file that redirects git elsewhere, and a new repository with hooks or unusual
configuration, which git would enter as a submodule. Those are renamed, never deleted.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from sekisho.sandbox.child.meters import fingerprint
from sekisho.sandbox.policy import Checkout, within

REDIRECTS = ["commondir", "config.worktree", "modules"]
PINNED = ["config", "hooks", "worktrees", *REDIRECTS]
MAX_CONFIG = 1 << 20

# Settings that name further configuration or hooks, and all that git itself writes when it makes a repository.
NAMES_A_PATH = re.compile(r'(?im)^\s*(?:hookspath|path|fsmonitor)\s*=\s*"?([^"#;\n]*[^"#;\s])')
HARMLESS = re.compile(
    r"""(?ix) \s* (?: \[ (?: core | user | init | extensions | (?:branch|remote|submodule) \ "[^"\\]*" ) \]
    | (?: repositoryformatversion | filemode | bare | logallrefupdates | symlinks | ignorecase | precomposeunicode
        | autocrlf | objectformat | refstorage | defaultbranch | name | email | remote | merge | url | fetch | active
      ) \s* = [^\\]* )? \s*"""
)


class Repositories:
    """The repositories under `roots`. Those that are there at the start are the user's, and trusted.

    `skip` names folders that are read-only anyway.
    """

    def __init__(self, roots: Iterable[Path], skip: Iterable[str], checkout: Checkout | None = None) -> None:
        self._roots, self._skip = list(roots), set(skip)
        self._checkout = checkout
        found = list(self._find())
        found += [checkout.top / ".git"] if checkout and self._roots else []
        self._known = {_identity(path) for git in found for path in (git, *(git / name for name in REDIRECTS))}
        self._known.discard(None)
        self.pinned = [path for git in found for path in self._pins(git)]

    def _find(self) -> Iterator[Path]:
        """Each `.git`, and each folder that git would take for a bare repository."""
        pending = [str(root) for root in self._roots]
        while pending:
            if (folder := pending.pop()) in self._skip:
                continue
            try:
                with os.scandir(folder) as scan:
                    entries = {entry.name.lower(): entry for entry in scan}
            except PermissionError:  # it cannot be listed, yet git may still enter it
                entries = {}
                if os.path.lexists(git := Path(folder, ".git")):
                    yield git
            except OSError:
                continue
            if ".git" in entries:
                yield Path(entries.pop(".git").path)
            if "head" in entries and ("commondir" in entries or {"objects", "refs"} <= entries.keys()):
                yield Path(folder)
            pending += (entry.path for entry in entries.values() if entry.is_dir(follow_symlinks=False))

    def _pins(self, git: Path) -> Iterator[Path]:
        paths, folder = [], git
        if git.is_file():  # a worktree or submodule, whose real folder is elsewhere
            paths, folder = [git], git.parent / read_text(git).removeprefix("gitdir:").strip()
        if folder.is_dir() and within(folder.resolve(), self._roots) and not (folder / "commondir").exists():
            with contextlib.suppress(OSError):  # so that there is something to pin
                (folder / "hooks").mkdir(exist_ok=True)
                if not (folder / "config").exists():
                    (folder / "config").touch()
        paths += [folder / name for name in PINNED]
        config = folder / "config"
        if (checkout := self._checkout) and checkout.own != checkout.common:
            # Its own worktree's index and HEAD must change, so the others are pinned one by one.
            worktrees = checkout.own.parent
            paths = [path for path in paths if path != worktrees] + [checkout.own / "gitdir"]
            paths += (path for path in worktrees.iterdir() if path != checkout.own)
            config = checkout.common / "config" if folder.resolve() == checkout.own else config
        paths += folder.glob("hooks/*")  # often links into the work tree
        for named in NAMES_A_PATH.findall(read_text(config)):
            paths += [base / os.path.expanduser(named) for base in (config.parent, git.parent)]
        real = (Path(os.path.realpath(path)) for path in paths if os.path.exists(path))
        return (path for path in real if within(path, self._roots))

    def audit(self) -> tuple[str, ...]:
        notes = []
        for git in list(self._find()):
            for path in self._suspects(git):
                aside = path.with_name(f"{path.name}.quarantined-{os.urandom(3).hex()}")
                try:
                    if not os.access(path.parent, os.W_OK):
                        path.parent.chmod(path.parent.stat().st_mode | stat.S_IRWXU)
                    path.rename(aside)
                    notes.append(f"{path} could make git run commands outside the sandbox, and is now {aside.name}.")
                except OSError as error:
                    notes.append(f"{path} could make git run commands outside the sandbox: remove it ({error}).")
        return tuple(notes)

    def _suspects(self, git: Path) -> list[Path]:
        if _identity(git) in self._known:
            return [git / name for name in REDIRECTS if _identity(git / name) not in {None, *self._known}]
        if git.is_dir() and not git.is_symlink() and _harmless(git):
            return []
        return [git] if git.name.lower() == ".git" else [git / "HEAD"]


def _harmless(git: Path) -> bool:
    try:
        names = {name.lower() for name in os.listdir(git)}
        hooks = os.listdir(git / "hooks") if "hooks" in names else []
    except OSError:
        return False
    config = read_text(git / "config")
    return (
        not names & {*REDIRECTS}
        and not any((git / name).is_symlink() for name in ("config", "hooks"))
        and all(name.endswith(".sample") for name in hooks)
        and len(config) < MAX_CONFIG // 4
        and all(HARMLESS.fullmatch(line) for line in config.split("\n"))
    )


def _identity(path: Path) -> tuple[Path, str] | None:
    return (path, mark) if (mark := fingerprint(str(path))) else None


def read_text(path: Path) -> str:
    with (
        contextlib.suppress(OSError),
        open(path, "rb", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0))) as file,
    ):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return file.read(MAX_CONFIG).decode(errors="replace").replace("\0", "?")
    return ""

"""What a shell needs for git to work in its workspace, where the repository itself lies outside."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sekisho import git
from sekisho.sandbox.policy import Checkout, SandboxPolicy, within
from sekisho.sandbox.repositories import read_text
from sekisho.transcript import File


def granted(policy: SandboxPolicy, can_copy: Callable[[], bool]) -> SandboxPolicy:
    """The policy with its workspace's repository added.

    In a subfolder, git would take all the files that it cannot see for deleted, and commit that. So there the
    repository is added only if the rest of the work tree is granted, or the tier can put a copy in its place.
    """
    try:
        found = _find(policy.workspace) if policy.workspace else None
    except (OSError, subprocess.TimeoutExpired):  # Without git's answer, nothing is granted.
        return policy
    if not (policy.workspace and found):
        return policy
    needs_copy = not within(found.top, policy.writable + policy.read)
    if needs_copy and not can_copy():
        return policy
    pointer = found.top / ".git"
    repository = () if within(found.common, policy.writable) else (found.common,)
    is_read_only = within(policy.workspace, policy.read_only)  # Then so is its history.
    return replace(
        policy,
        checkout=found._replace(is_copied=needs_copy),
        write=policy.write + repository,
        read_only=policy.read_only + (repository if is_read_only else ()),
        read=policy.read + ((pointer,) if needs_copy and pointer.is_file() else ()),
    )


def _find(workspace: Path) -> Checkout | None:
    top = next((folder for folder in (workspace, *workspace.parents) if os.path.lexists(folder / ".git")), None)
    if not top or (pointer := top / ".git").is_symlink():
        return None
    if top != workspace and not _belongs(workspace, top):
        return None
    if pointer.is_dir():
        return None if top == workspace else Checkout(top, pointer, pointer)
    # A program, or an archive, could have written this file. So the repository must name the work tree in return.
    own = _named(pointer, "gitdir:")
    if _named(own / "gitdir") == pointer and _named(own / "commondir") == own.parent.parent:
        return Checkout(top, own, own.parent.parent)
    submodule_top = (own / "HEAD").is_file() and _git(top, "config", "--file", str(own / "config"), "core.worktree")
    return Checkout(top, own, own) if submodule_top and (own / submodule_top).resolve() == top else None


def _belongs(workspace: Path, top: Path) -> bool:
    """Whether the workspace is part of the user's project at `top`. A repository in the home folder is no project."""
    is_the_users = not hasattr(os, "getuid") or (top / ".git").stat().st_uid == os.getuid()
    if Path.home().resolve().is_relative_to(top) or not is_the_users:
        return False
    return not _git(top, "check-ignore", "--", f"./{workspace.relative_to(top).as_posix()}/")


def _named(file: Path, prefix: str = "") -> Path:
    return Path(os.path.realpath(file.parent / read_text(file).removeprefix(prefix).strip()))


def settings(workspace: Path) -> list[File]:
    """Git's files for the sandbox's home: the user's name, email and ignore list. Other settings may hold tokens."""
    values = {key: _git(workspace, "config", f"user.{key}") for key in ("name", "email")}
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": " "})
    lines = [f'{key} = "{value.translate(escapes)}"\n' for key, value in values.items() if value]
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git", "ignore")
    ignored = read_text(Path(_git(workspace, "config", "--global", "--path", "core.excludesFile") or usual))
    config = "".join(["[user]\n", *lines]).encode(errors="surrogateescape")
    return [File(".gitconfig", config), File(".config/git/ignore", ignored.encode())]


def _git(folder: Path, *arguments: str) -> str:
    return git.query(folder, *arguments).removesuffix("\n")

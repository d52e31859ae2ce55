"""What a local sandbox may use and reach. By default that is its own workspace and nothing else."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypedDict

from sekisho.sandbox.environment import PythonEnvironment
from sekisho.sandbox.hosts import HostList
from sekisho.sandbox.job import Files

PathLike = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keywords that all local engines take."""

    timeout: float
    memory_mb: int
    disk_mb: int
    output_kb: int
    processes: int
    workspace: PathLike | None
    files: Files
    read: Iterable[PathLike]
    write: Iterable[PathLike]
    read_only: Iterable[PathLike]
    hidden: Iterable[PathLike]
    protect_git: bool
    env: Iterable[str] | Mapping[str, str]
    network: bool | Iterable[str]


DEFAULTS = Options(
    timeout=30,
    memory_mb=1024,
    disk_mb=1024,
    output_kb=1024,
    processes=64,
    workspace=None,
    files=(),
    read=(),
    write=(),
    read_only=(),
    hidden=(),
    protect_git=True,
    env=(),
    network=False,
)


class Checkout(NamedTuple):
    """The work tree that a workspace is, or lies in. A linked worktree's `own` git folder is in the `common` one."""

    top: Path
    own: Path
    common: Path
    is_copied: bool = False  # around the workspace, the sandbox has a copy of the tracked files


@dataclass(frozen=True)
class SandboxPolicy:
    """Checked options. Sizes are in bytes and paths are real; `aliases` are the other names they were given by."""

    timeout: float
    memory: int
    disk: int
    output: int
    processes: int
    workspace: Path | None
    read: tuple[Path, ...]
    write: tuple[Path, ...]
    read_only: tuple[Path, ...]
    hidden: tuple[Path, ...]
    aliases: tuple[Path, ...]
    protect_git: bool
    env: dict[str, str]
    network: bool  # all of it
    hosts: HostList
    pythons: tuple[PythonEnvironment, ...] = ()  # those that it may run, the first being `python` on its PATH
    checkout: Checkout | None = None

    @property
    def writable(self) -> tuple[Path, ...]:
        """The user's own paths that a program may change."""
        return (self.workspace, *self.write) if self.workspace else self.write

    def protects(self, name: str) -> bool:
        """Whether this name in the user's workspace is one that must not be written, even by the host."""
        if not self.workspace:
            return False
        path = self.workspace / name
        is_in_git_folder = self.protect_git and ".git" in Path(name).parts
        protected = self.hidden + self.read_only
        return is_in_git_folder or within(path, protected) or within(Path(os.path.realpath(path)), protected)


def new_policy(given: Options) -> SandboxPolicy:
    if unknown := given.keys() - DEFAULTS.keys():
        raise TypeError(f"There is no option {min(unknown)!r}. The options are: {', '.join(DEFAULTS)}.")
    options = DEFAULTS | given
    workspace = _paths("workspace", [] if options["workspace"] is None else [options["workspace"]])
    if workspace and not workspace[0].is_dir():
        raise ValueError(f"The workspace {workspace[0]} is a file. Give a folder, or pass the file in files=.")
    read, write = _paths("read", options["read"]), _paths("write", options["write"])
    read_only = _paths("read_only", options["read_only"], *workspace)
    policy = SandboxPolicy(
        timeout=positive("timeout", options["timeout"]),
        memory=int(positive("memory_mb", options["memory_mb"]) * 2**20),
        disk=int(positive("disk_mb", options["disk_mb"]) * 2**20),
        output=int(positive("output_kb", options["output_kb"]) * 2**10),
        processes=math.ceil(positive("processes", options["processes"])),
        workspace=workspace[0].resolve() if workspace else None,
        read=tuple(path.resolve() for path in read),
        write=tuple(path.resolve() for path in write),
        read_only=tuple(path.resolve() for path in read_only),
        hidden=hidden_paths(options["hidden"], workspace + read + write, *workspace),
        aliases=tuple(path for path in workspace + read + write if path != path.resolve()),
        protect_git=options["protect_git"],
        env=_environment(options["env"]),
        network=options["network"] is True,
        hosts=_hosts(options["network"]),
    )
    for path in policy.read_only:
        if not within(path, policy.writable):
            raise ValueError(f"read_only names {path}, outside the workspace and the write paths. Use read= for it.")
    return policy


def hidden_paths(given: Iterable[PathLike], grants: list[Path], base: PathLike = "") -> tuple[Path, ...]:
    """The real paths to hide. A link that leads out of the grants is left out, since it cannot be followed anyway."""
    granted, hidden = [path.resolve() for path in grants], []
    for path in _paths("hidden", given, base):
        real = path.resolve()
        if covered := [each for each in granted if each.is_relative_to(real)]:
            raise ValueError(f"hidden names {path}, which would hide all of {covered[0]}. Name paths inside it.")
        if within(real, granted):
            hidden.append(real)
        elif not within(path.parent.resolve(), granted):
            raise ValueError(f"hidden names {path}, which is outside all that was granted. Leave it out.")
    return tuple(hidden)


def within(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def positive(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1e9:
        raise ValueError(f"{name} must be a number above zero and at most a billion, not {value!r}.")
    return value


def _paths(option: str, given: Iterable[PathLike], base: PathLike = "") -> list[Path]:
    listed = [given] if isinstance(given, str | os.PathLike) else given
    paths = [Path(os.path.abspath(Path(base, os.path.expanduser(each)))) for each in listed]
    for path in paths:
        if not path.exists():
            remedy = (
                f"Name one that does: a relative path starts from the workspace, {base}."
                if base
                else "Create it first."
            )
            raise ValueError(f"{option} names {path}, which does not exist. {remedy}")
        real = path.resolve()
        if real == real.parent or within(real, [Path("/proc")]) or real == Path("/dev"):
            raise ValueError(f"{option} names {path}, which would expose the whole host. Name the folders needed.")
    return paths


def _hosts(network: bool | Iterable[str]) -> HostList:
    if not isinstance(network, bool | Iterable):
        raise TypeError(f"network is True, False or a list of hosts, not {network!r}.")
    if isinstance(network, bool):
        return HostList([])
    return HostList([network] if isinstance(network, str) else network)


def _environment(grant: Iterable[str] | Mapping[str, str]) -> dict[str, str]:
    if not isinstance(grant, Mapping):
        names = [grant] if isinstance(grant, str) else grant
        return {name: os.environ[name] for name in names if name in os.environ}
    for name, value in grant.items():
        if not (isinstance(name, str) and isinstance(value, str)) or not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env cannot set {name!r}: names and values are text without NUL, and a name has no '='.")
    return dict(grant)

"""The file system that a sandbox sees. It is worked out here, because after a fork every step costs more."""

import functools
import glob
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from sekisho.sandbox import environment, forkserver
from sekisho.sandbox.child.plan import DEVICES, GROUPS, HOSTS, TERMINALS, USERS, Step
from sekisho.sandbox.policy import SandboxPolicy

CHILD = str(forkserver.CHILD)
USER = "sandbox"

# Not all of /usr and /etc: applications live in /usr/src, and secrets in /etc.
SOFTWARE = ["bin", "sbin", "lib", "lib32", "lib64", "libexec", "share", "include"]
SYSTEM = """
    /etc/ld.so.cache /etc/localtime /etc/alternatives /etc/fonts /etc/mime.types /etc/os-release /etc/python3*
    /etc/java-* /etc/ssl/openssl.cnf /nix/store
"""
RESOLVER = "/etc/resolv.conf /etc/hosts /etc/nsswitch.conf /etc/gai.conf /etc/services /etc/protocols"
CERTIFICATES = "/etc/ssl/certs /etc/ssl/cert.pem /etc/pki/tls/certs /etc/pki/ca-trust /etc/ca-certificates"
STREAMS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/ptmx": f"{TERMINALS}/ptmx",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}


class Grants:
    """Real paths, as `name` spells them for the sandbox. In each list, none is beneath another."""

    def __init__(
        self,
        policy: SandboxPolicy,
        own: list[Path],
        software: Iterable[str],
        pinned: list[Path],
        name: Callable[[Path | str], str] = str,
    ) -> None:
        self.write = _outermost(map(name, (*own, *policy.writable)))
        readable = _outermost([*software, *map(name, policy.read)])
        self.read = [path for path in readable if not _within(path, self.write)]
        # The host runs its interpreters unconfined, so a program must not change them.
        protected = [*map(name, (*policy.read_only, *pinned)), *map(name, host_python_files().values())]
        self.read_only = _outermost(path for path in protected if _within(path, self.write))
        self.hidden = _outermost(map(name, policy.hidden))

    def protections(self) -> list[Step]:
        """The mounts that go on top of the grants, in order."""
        protected = self.read_only + self.hidden
        # A mount point cannot be renamed or removed, so a protected path cannot be swapped by moving its parent.
        parents = {each for path in protected for each in _parents(path) if _within(each, self.write)}
        return [
            *(("write", path, "") for path in sorted(parents - {*self.write}) if not _within(path, protected)),
            *(("read", path, "") for path in self.read_only if not _within(path, self.hidden)),
            *(("hide", path, "") for path in self.hidden),
        ]


class RootLayout(Grants):
    """The grants, and the host's software beside them."""

    def __init__(self, policy: SandboxPolicy, programs: list[str], own: list[Path], pinned: list[Path]) -> None:
        names = software(_network_files(policy)) | _resolved([*programs, *map(str, policy.read + policy.aliases)])
        names |= _pythons(policy.pythons)
        super().__init__(policy, own, names.values(), pinned)
        self.copied = [str(policy.checkout.top)] if policy.checkout and policy.checkout.is_copied else []
        self._links = STREAMS | {name: real for name, real in names.items() if name != real}

    def steps(self, home: Path) -> list[Step]:
        """How to build it in an empty root. All is created before anything of the host's is mounted there."""
        mounts = sorted({*self.read, *DEVICES, *self.write})
        links = [name for name in _outermost(self._links) if not _within(name, [*mounts, HOSTS, USERS, GROUPS])]
        folders = {folder for path in (*mounts, *links, HOSTS) for folder in _parents(path)}
        return [
            *(("memory", path, "") for path in self.copied),
            *(("folder", path, "") for path in sorted(folders)),
            *(("folder" if os.path.isdir(path) else "file", path, "") for path in mounts),
            ("file", HOSTS, "127.0.0.1 localhost\n::1 localhost\n"),
            # Files of the host's other users show as nobody's.
            ("file", USERS, f"{USER}:x:{os.getuid()}:{os.getgid()}::{home}:/bin/bash\nnobody:x:65534:65534::/:\n"),
            ("file", GROUPS, f"{USER}:x:{os.getgid()}:\nnogroup:x:65534:\n"),
            *(("link", name, self._links[name]) for name in links),
            *(("write" if path in self.write else "read", path, "") for path in mounts),
            *self.protections(),
        ]


def _network_files(policy: SandboxPolicy) -> str:
    if policy.network:
        return f"{RESOLVER} {CERTIFICATES}"
    return CERTIFICATES if policy.hosts else ""  # the proxy looks names up


@functools.cache
def software(network_files: str) -> dict[str, str]:
    """What every sandbox may read: the system's programs."""
    paths = [os.path.join(prefix, name) for prefix in ("/", "/usr", "/usr/local") for name in SOFTWARE]
    paths += [path for pattern in (SYSTEM + network_files).split() for path in glob.glob(pattern)]
    return _resolved(paths)


def host_python_files() -> dict[str, str]:
    """The files of every Python that the host runs, and of the code that it gives them."""
    return _pythons(environment.in_use())


def _pythons(pythons: Iterable[environment.PythonEnvironment]) -> dict[str, str]:
    return {name: real for each in pythons for name, real in each.files.items()} | {CHILD: CHILD}


def _resolved(paths: Iterable[str]) -> dict[str, str]:
    return {path: os.path.realpath(path) for path in paths if os.path.exists(path)}


def _parents(path: str) -> list[str]:
    return [path[:at] for at in range(1, len(path)) if path[at] == "/"]


def _within(path: str, folders: Collection[str]) -> bool:
    return path in folders or any(parent in folders for parent in _parents(path))


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in sorted({f"{path}/" for path in paths}):
        if not (kept and path.startswith(kept[-1])):
            kept.append(path)
    return [path[:-1] for path in kept]

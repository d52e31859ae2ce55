"""The native tier, from the host: what a sandbox is given, and the descriptors that join us to it."""

import contextlib
import functools
import glob
import json
import os
import select
import site
import socket
import sys
import sysconfig
import time
from pathlib import Path

from sekisho.sandbox import forkserver
from sekisho.sandbox.child.plan import KEEP, KILL, UNIX_SOCKETS, WAKE, Plan, Profile
from sekisho.sandbox.policy import Policy, within
from sekisho.sandbox.records import Output, SandboxError
from sekisho.sandbox.repositories import Repositories
from sekisho.sandbox.runner import MAX_MESSAGE, Ended

# Not all of /usr and /etc: applications live in /usr/src, and secrets in /etc.
SOFTWARE = ["bin", "sbin", "lib", "lib32", "lib64", "libexec", "share", "include"]
SYSTEM = """
    /etc/ld.so.cache /etc/localtime /etc/alternatives /etc/fonts /etc/mime.types /etc/os-release /etc/python3*
    /etc/java-* /etc/ssl/openssl.cnf /nix/store
"""
NETWORK = """
    /etc/resolv.conf /etc/hosts /etc/nsswitch.conf /etc/gai.conf /etc/services /etc/protocols /etc/ssl/certs
    /etc/ssl/cert.pem /etc/pki/tls/certs /etc/pki/ca-trust /etc/ca-certificates
"""
CHUNK, WAKE_EVERY, PATIENCE = 1 << 16, 0.5, 30


@functools.cache
def software(network: bool) -> list[str]:
    """What every sandbox may read: the system's programs, and this interpreter with its packages."""
    paths = [os.path.join(prefix, name) for prefix in ("/", "/usr", "/usr/local") for name in SOFTWARE]
    paths += [path for pattern in (SYSTEM + (NETWORK if network else "")).split() for path in glob.glob(pattern)]
    return [path for path in dict.fromkeys(paths + interpreter()) if os.path.exists(path)]


@functools.cache
def interpreter() -> list[str]:
    paths = [os.path.join(each, name) for each in (sys.prefix, sys.base_prefix) for name in ("bin", "lib", "lib64")]
    paths += [os.path.join(sys.prefix, "pyvenv.cfg"), sys.executable, sysconfig.get_path("stdlib")]
    paths += [*site.getsitepackages(), *forkserver.user_site(), str(forkserver.CHILD)]
    return [path for path in paths if os.path.exists(path)]


def profile(language: str, policy: Policy, host: forkserver.Abilities) -> Profile:
    namespaces = not host.no_namespaces
    # Without Landlock's help, a socket is out of reach only if nothing of the host's is in view.
    sealed = namespaces and not (policy.network or policy.read or policy.writable)
    fork = language == "bash" or (language == "python" and namespaces)
    return Profile(host.landlock, namespaces, fork, policy.network, sealed or host.landlock >= UNIX_SOCKETS)


def plan(language: str, command: list[str], policy: Policy, scratch: Path, root: Path, pinned: list[Path]) -> Plan:
    # The host runs its own interpreter unconfined, so a program must not change it.
    ours = [Path(path).resolve() for path in interpreter()] if policy.writable else []
    read_only = {path for path in (*policy.read_only, *pinned, *ours) if within(path, policy.writable)}
    read_only = {path for path in read_only if not within(path, read_only - {path})}
    above = {folder for path in read_only for folder in path.parents if within(folder, policy.writable)}
    return Plan(
        language=language,
        command=command,
        scratch=str(scratch),
        workspace=str(root),
        read=[*software(policy.network), *command[:1], *map(str, policy.read + policy.aliases)],
        write=[str(path) for path in (root, scratch / "home", *policy.write)],
        read_only=[*map(str, read_only)],
        anchored=[*map(str, above - set(policy.writable))],
        env=_environment(language, policy, scratch / "home", root),
        memory=policy.memory,
        disk=policy.disk,
        processes=policy.processes,
    )


def _environment(language: str, policy: Policy, home: Path, root: Path) -> dict[str, str]:
    granted = policy.writable + policy.read
    reachable = [each for each in os.get_exec_path() if os.path.isabs(each) and within(Path(each), granted)]
    path = [*reachable, os.path.dirname(sys.executable), "/usr/local/bin", "/usr/bin", "/bin"]
    base = {"PATH": ":".join(dict.fromkeys(path)), "HOME": str(home), "TMPDIR": str(home), "LANG": "C.UTF-8"}
    extra = {
        "python": forkserver.PYTHON_ENV,
        "javascript": {"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1", "DENO_NO_PACKAGE_JSON": "1"},
        "bash": {"TERM": "dumb", "GIT_CONFIG_NOSYSTEM": "1"},
    }
    return base | extra[language] | policy.env | {"PWD": str(root)}


class NativeBox:
    def __init__(
        self, server: forkserver.ForkServer, profile: Profile, plan: Plan, output: int, repositories: Repositories
    ) -> None:
        self.stdout, self.stderr = Output(output), Output(output)
        self.audit = repositories.audit
        self._inbox, self._outbox = bytearray(), bytearray()
        self._why: str | int | None = None
        self._woken = time.monotonic()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            (self._leash, leash), (self._control, control) = _sockets(ours, theirs), _sockets(ours, theirs)
            (self._stdout_pipe, stdout), (self._stderr_pipe, stderr) = _pipe(ours, theirs), _pipe(ours, theirs)
            self._reports, far = self._control.fileno(), [leash.fileno(), stdout, stderr, control.fileno()]
            if plan.language == "javascript":  # deno can write to a socket only asynchronously
                self._reports, reports = _pipe(ours, theirs)
                far.append(reports)
            try:
                self._leash.settimeout(PATIENCE)
                server.fork(profile, far)
                theirs.close()
                self._leash.sendall(json.dumps(plan).encode() + b"\n")
            except OSError as error:
                raise SandboxError(f"The sandbox could not be started: {error}") from error
            self._descriptors = ours.pop_all()
        self._control.setblocking(False)
        self._events = select.poll()
        for each in self._leash, self._reports, self._stdout_pipe, self._stderr_pipe:
            self._events.register(each, select.POLLIN)

    def send(self, line: bytes) -> None:
        self._outbox += line
        self._flush()

    def _flush(self) -> None:
        try:
            del self._outbox[: self._control.send(self._outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # the warden is about to say why
            self._outbox.clear()
        self._events.register(self._control, select.POLLIN | (select.POLLOUT if self._outbox else 0))

    def receive(self, timeout: float) -> bytes | None:
        if time.monotonic() > self._woken + WAKE_EVERY:
            self._woken = time.monotonic()
            self._tell(WAKE)
        ready = dict(self._events.poll(timeout * 1000))
        for pipe in ready.keys() & {self._stdout_pipe, self._stderr_pipe}:
            self._gather(pipe)
        if self._leash.fileno() in ready:
            raise Ended(self._verdict())
        if self._outbox:
            self._flush()
        return self._message() if ready.get(self._reports, 0) & ~select.POLLOUT else None

    def _message(self) -> bytes | None:
        try:
            data = os.read(self._reports, CHUNK)
        except OSError:
            data = b""
        if not data:
            # Either the worker is dying, which the warden is about to report, or the program closed the channel.
            verdict = select.poll()
            verdict.register(self._leash, select.POLLIN)
            raise Ended(self._verdict() if verdict.poll(1000) else "garbage")
        self._inbox += data
        if len(self._inbox) > MAX_MESSAGE:
            raise Ended("garbage")
        if b"\n" not in data:
            return None
        line, self._inbox = bytes(self._inbox), bytearray()
        self._gather_both()  # the worker prints before it reports, so its output is all in the pipes by now
        return line

    def _gather_both(self) -> None:
        self._gather(self._stdout_pipe)
        self._gather(self._stderr_pipe)

    def _gather(self, pipe: int) -> None:
        with contextlib.suppress(BlockingIOError, KeyError):
            if data := os.read(pipe, 1 << 20):  # the most that a pipe can be made to hold
                (self.stdout if pipe == self._stdout_pipe else self.stderr).add(data)
            else:
                self._events.unregister(pipe)

    def _tell(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            self._leash.send(word, socket.MSG_NOSIGNAL)

    def _verdict(self) -> str | int:
        """The warden speaks once, when every process of the sandbox is dead."""
        if self._why is None:
            try:
                self._why = json.loads(self._leash.recv(256))
            except (OSError, ValueError):
                self._why = "vanished"
        return self._why

    def alive(self) -> bool:
        return self._why is None and self._leash.fileno() not in dict(self._events.poll(0))

    def kill(self) -> None:
        if self._why is None:
            self._tell(KILL)
            self._verdict()
            self._gather_both()

    def release(self, keep_scratch: bool) -> None:
        if keep_scratch:
            self._tell(KEEP)
        with self._descriptors, contextlib.suppress(OSError):
            self._leash.shutdown(socket.SHUT_WR)
            self._leash.recv(1)  # the warden hangs up when it has tidied


def _sockets(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, socket.socket]:
    near, far = socket.socketpair()
    near.setblocking(True)  # whatever socket.setdefaulttimeout says
    far.setblocking(True)
    return ours.enter_context(near), theirs.enter_context(far)


def _pipe(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    ours.callback(os.close, reader)
    theirs.callback(os.close, writer)
    os.set_blocking(reader, False)
    return reader, writer

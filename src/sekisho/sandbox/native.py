"""The native tier, from the host: what a sandbox is given, and the descriptors that join us to it."""

import contextlib
import json
import os
import select
import socket
import time
from pathlib import Path

from sekisho.sandbox import environment, forkserver, proxy
from sekisho.sandbox.child.meters import fingerprint, unpinned
from sekisho.sandbox.child.plan import (
    FREEZE,
    INTERRUPT,
    KEEP,
    KILL,
    THAW,
    UNIX_SOCKETS,
    WAKE,
    ConfinementProfile,
    SandboxPlan,
)
from sekisho.sandbox.interpreter import MAX_MESSAGE, WAKE_EVERY, InterpreterEnded
from sekisho.sandbox.layout import USER, RootLayout
from sekisho.sandbox.policy import SandboxPolicy, within
from sekisho.sandbox.records import OutputBuffer
from sekisho.sandbox.repositories import Repositories

CHUNK = 1 << 16
LANGUAGE_ENV = {
    "python": forkserver.PYTHON_ENV,
    "javascript": {"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1", "DENO_NO_PACKAGE_JSON": "1"},
    "bash": {"TERM": "dumb", "GIT_CONFIG_NOSYSTEM": "1"},
}


def profile(language: str, policy: SandboxPolicy, host: forkserver.HostAbilities) -> ConfinementProfile:
    namespaces = not host.no_namespaces
    # Without Landlock's help, a socket is out of reach only if nothing of the host's is in view.
    sealed = namespaces and not (policy.network or policy.read or policy.writable)
    fork = language == "bash" or (language == "python" and namespaces)
    unix_sockets = sealed or host.landlock >= UNIX_SOCKETS
    return ConfinementProfile(
        language, host.landlock, namespaces, fork, policy.network, unix_sockets, proxy=bool(policy.hosts)
    )


def plan(
    profile: ConfinementProfile,
    command: list[str],
    policy: SandboxPolicy,
    scratch: Path,
    root: Path,
    pinned: list[Path],
) -> SandboxPlan:
    layout = RootLayout(policy, command[:1], [root, scratch / "home"], pinned)
    env = _environment(profile.language, policy, scratch / "home", root)
    return SandboxPlan(
        command=command,
        scratch=str(scratch),
        workspace=str(root),
        read=layout.read,
        write=layout.write,
        mounts=layout.steps(scratch / "home"),
        pins={path: fingerprint(path) for path in layout.read_only + layout.hidden if profile.namespaces},
        env=env | _for_copied_work_tree(layout, env["PATH"]),
        memory=policy.memory,
        disk=policy.disk,
        processes=policy.processes,
        started=time.time(),
    )


def _environment(language: str, policy: SandboxPolicy, home: Path, root: Path) -> dict[str, str]:
    granted = policy.writable + policy.read
    on_path = os.get_exec_path() if granted else []
    reachable = [each for each in on_path if os.path.isabs(each) and within(Path(each), granted)]
    python = policy.pythons[0]
    scripts = os.path.dirname(python.executable)
    chosen = [scripts] if python.venv and python != environment.own() else []
    path = [*chosen, *reachable, scripts, "/usr/local/bin", "/usr/bin", "/bin"]
    base = {"PATH": ":".join(dict.fromkeys(path)), "HOME": str(home), "TMPDIR": str(home), "LANG": "C.UTF-8"}
    base["USER"] = base["LOGNAME"] = USER
    return base | LANGUAGE_ENV[language] | proxy.environment(policy.hosts) | policy.env | {"PWD": str(root)}


def _for_copied_work_tree(layout: RootLayout, path: str) -> dict[str, str]:
    """What child/bin/git needs in order to fill the folder around a workspace."""
    if not layout.copied:
        return {}
    (top,) = layout.copied
    mounted = [os.path.relpath(each, top) for each in layout.read + layout.write if each.startswith(f"{top}/")]
    return {
        "PATH": f"{forkserver.CHILD}/bin:{path}",
        "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1",
        "SEKISHO_GIT_TOP": top,
        "SEKISHO_GIT_OUTSIDE": "\n".join([".", *(f":(exclude,literal){each}" for each in mounted)]),
    }


class NativeInterpreter:
    def __init__(
        self, pipes: forkserver.SandboxPipes, plan: SandboxPlan, policy: SandboxPolicy, repositories: Repositories
    ) -> None:
        self.stdout, self.stderr = OutputBuffer(policy.output), OutputBuffer(policy.output)
        self.audit = repositories.audit
        self._close, self._pins = pipes.close, plan.pins
        self._leash, self._control, self._reports = pipes.leash, pipes.control, pipes.reports
        self._stdout_pipe, self._stderr_pipe = pipes.stdout, pipes.stderr
        self._inbox, self._outbox = bytearray(), bytearray()
        self._why: str | int | None = None
        self._woken = time.monotonic()
        self._events = select.poll()
        for each in self._leash, self._reports, self._stdout_pipe, self._stderr_pipe:
            self._events.register(each, select.POLLIN)
        self.proxy = proxy.take_over(policy.hosts, self._control) if policy.hosts else None
        if self.proxy:
            self._events.register(self.proxy.wakeup, select.POLLIN)
        line = json.dumps(plan).encode() + b"\n"
        self.send(line)
        self._tell(len(line).to_bytes(4) + line)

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
            raise InterpreterEnded(self._verdict())
        if self.proxy and self.proxy.wakeup.fileno() in ready:
            self.proxy.wakeup.recv(1)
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
            raise InterpreterEnded(self._verdict() if verdict.poll(1000) else "garbage")
        self._inbox += data
        if len(self._inbox) > MAX_MESSAGE:
            raise InterpreterEnded("garbage")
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

    def _tell(self, command: bytes) -> None:
        with contextlib.suppress(OSError):
            self._leash.sendall(command, socket.MSG_NOSIGNAL)

    def _verdict(self) -> str | int:
        """The warden speaks once, when every process of the sandbox is dead."""
        if self._why is None:
            try:
                self._why = json.loads(self._leash.recv(256))
            except (OSError, ValueError):
                self._why = "vanished"
            self._gather_both()
        return self._why

    def alive(self) -> bool:
        return self._why is None and self._leash.fileno() not in dict(self._events.poll(0)) and not unpinned(self._pins)

    def freeze(self) -> None:
        self._tell(FREEZE)

    def thaw(self) -> None:
        self._tell(THAW)

    def interrupt(self) -> None:
        self._tell(INTERRUPT)

    def kill(self) -> None:
        if self._why is None:
            self._tell(KILL)
            self._verdict()

    def release(self) -> None:
        self._tell(KEEP)
        if self.proxy:
            self.proxy.close()
        self._close()

"""One interpreter in a container, from the host. It uses only pipes and threads, so it works on any system."""

import contextlib
import json
import queue
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from sekisho import forks
from sekisho.sandbox import environment, forkserver
from sekisho.sandbox.child import keeper, link
from sekisho.sandbox.child.meters import unpinned
from sekisho.sandbox.child.plan import FREEZE, INTERRUPT, KILL, THAW, WAKE, ConfinementProfile, SandboxPlan
from sekisho.sandbox.child.threads import start_thread
from sekisho.sandbox.interpreter import MAX_MESSAGE, WAKE_EVERY, InterpreterEnded
from sekisho.sandbox.policy import SandboxPolicy
from sekisho.sandbox.proxy import Proxy
from sekisho.sandbox.records import OutputBuffer, SandboxError
from sekisho.sandbox.repositories import Repositories

SHUTDOWN_SECONDS = 20


class ContainerProcess:
    """A container's stdin and stdout, by way of its keeper. What the client itself says goes to a log."""

    def __init__(self, command: list[str], name: str, scratch: Path) -> None:
        self._client, self._name, self._log = command[: command.index("run")], name, scratch / f"{name}.log"
        try:
            with self._log.open("wb") as log:
                self._process = forks.popen(
                    forkserver.command(environment.own(), "keeper", str(scratch), name, json.dumps(command)),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,  # away from the terminal, and from its Ctrl-C
                )
        except OSError as error:
            raise SandboxError(f"The container could not be started: {error}.") from error
        assert self._process.stdout
        self.stdout = self._process.stdout
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.write = self._outbox.put
        start_thread("link", self._write, self._process.stdin)

    def _write(self, stdin: IO[bytes]) -> None:
        with contextlib.suppress(OSError), stdin:
            while data := self._outbox.get():
                stdin.write(data)
                stdin.flush()

    def client_log(self) -> bytes:
        with contextlib.suppress(OSError):
            return self._log.read_bytes()[-2000:]
        return b""

    def end(self) -> None:
        """Kill the container through its client, for when it no longer answers on the link."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            keeper.end(self._client, self._name)

    def release(self) -> None:
        self.write(keeper.KEEP)
        self.write(b"")
        try:
            self._process.wait(SHUTDOWN_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class ContainerInterpreter:
    """`pins` are the fingerprints of the protected paths as the host sees them."""

    def __init__(
        self,
        process: ContainerProcess,
        plan: tuple[ConfinementProfile, SandboxPlan],
        pins: dict[str, str],
        policy: SandboxPolicy,
        repositories: Repositories,
    ) -> None:
        self.stdout, self.stderr = OutputBuffer(policy.output), OutputBuffer(policy.output)
        self.audit: Callable[[], tuple[str, ...]] = repositories.audit
        self._process, self._pins, self._link = process, pins, link.ContainerLink(process.write)
        self._activity, self._ended = threading.Event(), threading.Event()
        self._inbox_lock = threading.Lock()
        self._inbox = bytearray()
        self._why: str | int = "vanished"
        self._channel_closed = False
        self._woken = time.monotonic()
        self.proxy = Proxy(policy.hosts, self._activity.set) if policy.hosts else None
        self._link.send(link.PLAN, json.dumps(plan).encode())
        self._reader = start_thread("link", self._read)

    def _read(self) -> None:
        with self._process.stdout as source:
            for kind, number, data in link.frames(source, MAX_MESSAGE):
                self._take(kind, number, data)
        if not self._ended.is_set():
            self.stderr.add(self._process.client_log())
        self._link.close()
        self._ended.set()
        self._activity.set()

    def _take(self, kind: int, number: int, data: bytes) -> None:
        if kind in (link.STDOUT, link.STDERR):
            (self.stdout if kind == link.STDOUT else self.stderr).add(data)
        elif kind == link.REPORT:
            with self._inbox_lock:
                self._inbox += data if len(self._inbox) <= MAX_MESSAGE else b""
            self._channel_closed = not data
            self._activity.set()
        elif kind == link.VERDICT:
            with contextlib.suppress(ValueError):
                self._why = why if isinstance(why := json.loads(data[:256]), str | int) else "garbage"
            self._ended.set()
            self._activity.set()
        elif kind == link.OPEN and self.proxy:
            with forks.postponed():
                near, far = map(forks.close_on_fork, socket.socketpair())
            near.setblocking(True)  # whatever socket.setdefaulttimeout says
            self._link.carry(number, near)
            self.proxy.accept(far)
        else:
            self._link.deliver(kind, number, data)

    def send(self, line: bytes) -> None:
        self._link.send(link.JOB, line)

    def receive(self, timeout: float) -> bytes | None:
        if time.monotonic() > self._woken + WAKE_EVERY:
            self._woken = time.monotonic()
            self._link.send(link.LEASH, WAKE)
        if not (self.proxy and self.proxy.next_waiting()):
            self._activity.wait(timeout)
        self._activity.clear()
        if unpinned(self._pins):
            raise InterpreterEnded("unpinned")
        if self._ended.is_set() or self._channel_closed:
            # Either the worker is dying, which the warden is about to report, or the program closed the channel.
            raise InterpreterEnded(self._why if self._ended.wait(2) else "garbage")
        with self._inbox_lock:
            if len(self._inbox) > MAX_MESSAGE:
                raise InterpreterEnded("garbage")
            if b"\n" not in self._inbox:
                return None
            line, self._inbox = bytes(self._inbox), bytearray()
        return line

    def alive(self) -> bool:
        return not (self._ended.is_set() or self._channel_closed or unpinned(self._pins))

    def freeze(self) -> None:
        self._link.send(link.LEASH, FREEZE)

    def thaw(self) -> None:
        self._link.send(link.LEASH, THAW)

    def interrupt(self) -> None:
        self._link.send(link.LEASH, INTERRUPT)

    def kill(self) -> None:
        if not self._ended.is_set():
            self._link.send(link.LEASH, KILL)
        if threading.current_thread() is not self._reader and not self._ended.wait(SHUTDOWN_SECONDS):
            self._process.end()
            self._ended.set()

    def release(self) -> None:
        if self.proxy:
            self.proxy.close()
        if threading.current_thread() is not self._reader:  # the collector may close a session from any thread
            self._reader.join(
                SHUTDOWN_SECONDS
            )  # until the client has gone, it would swallow what is meant for the keeper
        self._process.release()

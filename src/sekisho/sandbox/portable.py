"""The portable tier, from the host. It uses only pipes and threads, so it works on any system."""

import contextlib
import importlib.util
import io
import json
import os
import queue
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from sekisho import forks
from sekisho.sandbox import environment, forkserver
from sekisho.sandbox.child.plan import EXITS, FREEZE, NAP_SECONDS, THAW, SandboxPlan
from sekisho.sandbox.child.threads import start_thread
from sekisho.sandbox.interpreter import MAX_MESSAGE, InterpreterEnded
from sekisho.sandbox.policy import SandboxPolicy, within
from sekisho.sandbox.records import Obstacle, OutputBuffer, SandboxError

CHUNK = 1 << 16


def obstacle() -> Obstacle | None:
    if importlib.util.find_spec("eryx"):
        return None
    install = "run, in your clone of Sekisho: pip install '.[portable]'"
    if sys.version_info < (3, 12):
        return Obstacle("the portable tier needs Python 3.12 or later", f"Switch to such a Python, then {install}")
    return Obstacle("the portable tier is not installed", f"To get it, {install}")


def plan(policy: SandboxPolicy, scratch: Path, root: Path) -> SandboxPlan:
    return SandboxPlan(
        command=[],
        scratch=str(scratch),
        workspace=str(root),
        read=[str(path) for path in policy.read if not within(path, policy.writable)],
        write=[str(path) for path in (root, scratch / "home", *policy.write)],
        mounts=[],
        pins={},
        env={"HOME": "/tmp", "TMPDIR": "/tmp"} | policy.env,
        memory=policy.memory,
        disk=policy.disk,
        processes=1,
        started=time.time(),
    )


class PortableInterpreter:
    proxy = None

    def __init__(self, plan: SandboxPlan, policy: SandboxPolicy) -> None:
        self.stdout, self.stderr = OutputBuffer(policy.output), OutputBuffer(policy.output)
        self._mark = secrets.token_hex(16).encode()
        # One reader hands a report over when the other has seen its mark, and neither runs ahead of the host.
        self._reports: queue.Queue[bytes | None] = queue.Queue(1)
        self._in_step = threading.Barrier(2)
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._process = process = _start()
        self._threads = [
            start_thread("portable", self._read, process.stdout, lambda data: self.stdout.add(data)),
            start_thread("portable", self._read, process.stderr, lambda data: self.stderr.add(data)),
            start_thread("portable", self._write, process.stdin),
        ]
        self.send(json.dumps([self._mark.decode(), policy.network, plan]).encode() + b"\n")

    def _read(self, stream: io.BufferedReader, keep: Callable[[bytes], None]) -> None:
        held = b""  # a line break, which belongs to the mark if one follows
        with stream:
            while line := stream.readline(CHUNK):
                if not line.startswith(self._mark):
                    keep(held + line.removesuffix(b"\n"))
                    held = b"\n" if line.endswith(b"\n") else b""
                    continue
                held = b""
                if not line.endswith(b"\n"):
                    line += stream.readline(MAX_MESSAGE)
                with contextlib.suppress(threading.BrokenBarrierError, queue.Full):
                    self._in_step.wait()
                    if stream is self._process.stdout:
                        self._reports.put_nowait(line.removeprefix(self._mark))
        keep(held)
        self._in_step.abort()
        with contextlib.suppress(queue.Full):
            self._reports.put_nowait(None)

    def _write(self, stream: IO[bytes]) -> None:
        with contextlib.suppress(OSError), stream:
            while line := self._outbox.get():
                stream.write(line)
                stream.flush()

    def send(self, line: bytes) -> None:
        self._outbox.put(line)

    def receive(self, timeout: float) -> bytes | None:
        with contextlib.suppress(queue.Empty):
            if report := self._reports.get(timeout=timeout):
                return report
        if (code := self._process.poll()) is None:
            return None
        raise InterpreterEnded(next((limit for limit, exit_code in EXITS.items() if exit_code == code), code))

    def alive(self) -> bool:
        return self._process.poll() is None

    def audit(self) -> tuple[str, ...]:
        return ()

    def freeze(self) -> None:
        self.send(FREEZE + b"\n")

    def thaw(self) -> None:
        self.send(THAW + b"\n")
        time.sleep(NAP_SECONDS)  # so that the rest of its nap is not charged to the program

    def interrupt(self) -> None:
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._outbox.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # the collector may close a session from any thread
                thread.join()

    def release(self) -> None:
        pass


def _start() -> "subprocess.Popen[bytes]":
    # eryx unpacks native code into the temporary folder and loads it again later, so that must be the user's own.
    cache = forkserver.cache("eryx")
    needed = {name: os.environ[name] for name in ("SYSTEMROOT", "LD_LIBRARY_PATH") if name in os.environ}
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)
        return forks.popen(
            forkserver.command(environment.own(), "wasm"),
            env=needed | dict.fromkeys(("TMPDIR", "TMP"), str(cache)),
            cwd=cache,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise SandboxError(f"The portable tier did not start: {error}. XDG_CACHE_HOME must be writable.") from error

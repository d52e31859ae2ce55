"""What each local tier supplies: one confined interpreter, and the messages that come from it."""

import signal
import time
from collections.abc import Callable
from typing import Any, Literal, Protocol

import msgspec

from sekisho.sandbox.job import TICK
from sekisho.sandbox.policy import SandboxPolicy
from sekisho.sandbox.proxy import Proxy
from sekisho.sandbox.records import OutputBuffer, Status

MAX_MESSAGE, MAX_CALLS, MAX_CONNECTIONS = 8 << 20, 1000, 10_000
WAKE_EVERY = 0.5  # seconds between reminders to the warden that a program is running
USE_LESS = "Hold less at once, such as a file in chunks or only the columns needed. The user can raise memory_mb."


class Ready(msgspec.Struct, tag="ready"):
    pass


class Done(msgspec.Struct, tag="done"):
    status: Literal["ok", "error", "memory"]
    value: Any = None
    error: str | None = None


class InterpreterEnded(Exception):
    """The interpreter is gone: for the limit that `why` names, or with that exit code."""

    def __init__(self, why: str | int) -> None:
        self.why = why


class Interpreter(Protocol):
    """One confined interpreter. All that comes from it is untrusted."""

    stdout: OutputBuffer
    stderr: OutputBuffer

    @property
    def proxy(self) -> Proxy | None:
        """Where its connections wait, if hosts are listed. `receive` returns early when one arrives."""

    def send(self, line: bytes) -> None:
        """Queue a message, without blocking."""

    def receive(self, timeout: float) -> bytes | None:
        """The next message, if one comes in time, after gathering the output before it. Raises `InterpreterEnded`."""

    def alive(self) -> bool: ...

    def audit(self) -> tuple[str, ...]:
        """Undo what could not be prevented, and say so."""

    def freeze(self) -> None:
        """Keep it from running until `thaw`. It can still be killed, and still ends with the host."""

    def thaw(self) -> None: ...

    def interrupt(self) -> None:
        """Pass on a Ctrl-C. An interpreter that cannot take one ends."""

    def kill(self) -> None:
        """Stop every process, and gather the last of the output."""

    def release(self) -> None:
        """Let go. The scratch folder is left; until now, it would have been removed had the host died."""


def next_message(interpreter: Interpreter, check: Callable[[], None], deadline: float, expected: Any) -> Any:
    """Wait for a message of the expected type, or a connection. `check` raises when the wait is no longer wanted."""
    while (line := interpreter.receive(max(0, min(TICK, deadline - time.monotonic())))) is None:
        check()
        if time.monotonic() >= deadline:
            raise InterpreterEnded("timeout")
        if interpreter.proxy and expected is not Ready and (connection := interpreter.proxy.next_waiting()):
            return connection
    check()
    try:
        return msgspec.json.decode(line, type=expected)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise InterpreterEnded("garbage") from None


def explain(why: str | int, interpreter: Interpreter, policy: SandboxPolicy) -> tuple[Status, str]:
    if isinstance(why, int) and "Fatal JavaScript out of memory" in interpreter.stderr.text():
        why = "memory"
    if why == "timeout":
        return "timeout", f"The program was stopped at its time limit of {policy.timeout:g} s."
    if why == "memory":
        return "memory", f"The program ran into its memory limit of {policy.memory >> 20} MB. {USE_LESS}"
    if why == "crashed near memory":
        limit = f"its memory limit of {policy.memory >> 20} MB"
        return (
            "memory",
            f"The program crashed while it held much memory, so it most likely ran into {limit}. {USE_LESS}",
        )
    if isinstance(why, int):
        how = f"exited with status {why}" if why >= 0 else f"crashed: {signal.strsignal(-why)}"
        return "error", f"The interpreter {how}."
    causes = {
        "disk": f"it wrote more than {policy.disk >> 20} MB, or too many files",
        "processes": f"it started more than {policy.processes} processes, or too many threads",
        "calls": f"it made more than {MAX_CALLS:,} tool calls",
        "connections": f"it opened more than {MAX_CONNECTIONS:,} connections",
        "unpinned": "a read-only or hidden path was changed from outside while it ran. Run it again",
        "garbage": "it broke the sandbox's control channel",
    }
    return "error", f"The program was stopped: {causes.get(why, 'its sandbox was ended from outside')}."

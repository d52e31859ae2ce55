"""A local session: a workspace that lasts, and an interpreter in it that is replaced when it is lost."""

import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Protocol

import msgspec

from sekisho.sandbox import workspace
from sekisho.sandbox.child.scratch import remove
from sekisho.sandbox.job import TICK, Job, ToolCall
from sekisho.sandbox.policy import Policy, within
from sekisho.sandbox.records import Execution, Output, SandboxError, Status

MAX_MESSAGE, MAX_CALLS, START_SECONDS = 8 << 20, 1000, 60
LOST = "The sandbox was reset: its variables are gone, and its files remain."
LOST_EARLIER = "The sandbox was reset before this ran: earlier variables are gone, and files remain."


class Ready(msgspec.Struct, tag="ready"):
    pass


class Done(msgspec.Struct, tag="done"):
    status: Literal["ok", "error", "memory"]
    value: Any = None
    error: str | None = None


class Ended(Exception):
    """The interpreter is gone: for the limit that `why` names, or with that exit code."""

    def __init__(self, why: str | int) -> None:
        self.why = why


class Box(Protocol):
    """One confined interpreter. All that comes from it is untrusted."""

    stdout: Output
    stderr: Output

    def send(self, line: bytes) -> None:
        """Queue a message, without blocking."""

    def receive(self, timeout: float) -> bytes | None:
        """The next message, if one comes in time, after gathering the output before it. Raises `Ended`."""

    def alive(self) -> bool: ...

    def audit(self) -> tuple[str, ...]:
        """Undo what could not be prevented, and say so."""

    def kill(self) -> None:
        """Stop every process, and gather the last of the output."""

    def release(self, keep_scratch: bool) -> None:
        """Let go. Until now, the box would have removed the scratch folder had the host died."""


class LocalRunner:
    def __init__(self, policy: Policy, start: Callable[[Path, Path, Job], Box], returns_files: bool) -> None:
        self._policy, self._start, self._returns_files = policy, start, returns_files
        self._scratch: Path | None = None
        self._box: Box | None = None
        self._loss_told = self._audited = True

    def run(self, job: Job) -> Execution:
        scratch = self._scratch = self._scratch or _new_scratch(self._policy)
        root = self._policy.workspace or scratch / "work"
        for path in self._policy.writable + self._policy.read + self._policy.read_only:
            if not path.exists() or os.path.realpath(path) != str(path):
                raise SandboxError(f"{path} was removed, or replaced by a link, after it was granted. Restore it.")
        workspace.put(root, job.files)
        before = workspace.snapshot(root) if self._returns_files else {}
        notes: tuple[str, ...] = ()
        if not (self._box and self._box.alive()):
            notes = () if self._loss_told else (LOST_EARLIER,)
            self._replace(scratch, root, job)
        box = self._box
        assert box
        self._loss_told = self._audited = False
        status, value, error, lost = self._finish(box, job)
        if lost and not job.last:
            notes, self._loss_told = (*notes, LOST), True
        notes += box.audit()
        self._audited = lost or job.last  # nothing was alive to change anything since
        files, left_out = workspace.changed(root, before) if self._returns_files else ((), ())
        stdout, stderr = box.stdout.text(), box.stderr.text()
        box.stdout, box.stderr = Output(self._policy.output), Output(self._policy.output)
        return Execution(status, stdout, stderr, value, error, files, notes + left_out)

    def _replace(self, scratch: Path, root: Path, job: Job) -> None:
        if old := self._box:
            old.kill()
            old.audit()
        box = self._box = self._start(scratch, root, job)
        if old:
            old.release(keep_scratch=True)
        try:
            _next(box, job, time.monotonic() + START_SECONDS, Ready)
        except BaseException as error:
            box.kill()
            if not isinstance(error, Ended):
                raise
            reason = box.stderr.text().strip() or self._explain(error.why, box)[1]
            raise SandboxError(f"The sandbox could not be set up, so nothing was run. {reason}") from None

    def _finish(self, box: Box, job: Job) -> tuple[Status, Any, str | None, bool]:
        try:
            done = self._converse(box, job)
        except Ended as ended:
            box.kill()
            status, error = self._explain(ended.why, box)
            return status, None, error, True
        except BaseException:
            box.kill()
            box.audit()
            raise
        if job.last:
            box.kill()  # first, so that the files have stopped changing
        if done.status == "memory":
            done.error = f"{done.error or ''}\n{self._explain('memory', box)[1]}".lstrip()
        return done.status, done.value, done.error, False

    def _converse(self, box: Box, job: Job) -> Done:
        box.send(_line({"code": job.code, "inputs": job.inputs, "tools": job.tools}))
        deadline, calls = time.monotonic() + self._policy.timeout, 0
        while not isinstance(message := _next(box, job, deadline, Done | ToolCall), Done):
            if (calls := calls + 1) > MAX_CALLS:
                raise Ended("calls")
            asked = time.monotonic()
            box.send(_line(job.ask(message)))
            deadline += time.monotonic() - asked  # the host's time is not the program's
        return message

    def _explain(self, why: str | int, box: Box) -> tuple[Status, str]:
        policy = self._policy
        if isinstance(why, int) and "Fatal JavaScript out of memory" in box.stderr.text():
            why = "memory"
        if why == "timeout":
            return "timeout", f"The program was stopped at its time limit of {policy.timeout:g} s."
        if why == "memory":
            return "memory", f"The program ran into its memory limit of {policy.memory >> 20} MB."
        if isinstance(why, int):
            how = f"exited with status {why}" if why >= 0 else f"crashed: {signal.strsignal(-why)}"
            return "error", f"The interpreter {how}."
        causes = {
            "disk": f"it wrote more than {policy.disk >> 20} MB, or too many files",
            "processes": f"it started more than {policy.processes} processes, or too many threads",
            "calls": f"it made more than {MAX_CALLS:,} tool calls",
            "unpinned": "a read-only path was changed from outside while it ran. Run it again",
            "garbage": "it broke the sandbox's control channel",
        }
        return "error", f"The program was stopped: {causes.get(why, 'its sandbox was ended from outside')}."

    def close(self) -> None:
        box, scratch, self._box, self._scratch = self._box, self._scratch, None, None
        if box:
            box.kill()
            if not self._audited:
                box.audit()
            box.release(keep_scratch=False)
        if scratch and scratch.exists():
            remove(str(scratch))


def _line(message: dict[str, Any]) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def _next(box: Box, job: Job, deadline: float, expected: Any) -> Any:
    while (line := box.receive(max(0, min(TICK, deadline - time.monotonic())))) is None:
        job.check()
        if time.monotonic() >= deadline:
            raise Ended("timeout")
    job.check()
    try:
        return msgspec.json.decode(line, type=expected)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise Ended("garbage") from None


def _new_scratch(policy: Policy) -> Path:
    # Never where a program can reach it, or one session could rearrange another's.
    parents = (Path(each).resolve() for each in (tempfile.gettempdir(), "/var/tmp", "/tmp") if os.path.isdir(each))
    if not (parent := next((each for each in parents if not within(each, policy.writable + policy.read)), None)):
        raise SandboxError("Every temporary folder is granted to the sandbox. Set TMPDIR to one that is not.")
    scratch = Path(tempfile.mkdtemp(prefix="sekisho-", dir=parent))
    for name in "work", "home":
        (scratch / name).mkdir()
    return scratch

"""A local session: a workspace that lasts, and an interpreter in it that is replaced when it is lost."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from sekisho.sandbox import workspace
from sekisho.sandbox.archive import OutputArchive
from sekisho.sandbox.child.scratch import remove
from sekisho.sandbox.interpreter import Interpreter, InterpreterEnded, Ready, explain, next_message
from sekisho.sandbox.job import BlockedProgram, SandboxJob
from sekisho.sandbox.policy import SandboxPolicy, within
from sekisho.sandbox.program import LocalProgram
from sekisho.sandbox.records import Execution, SandboxError
from sekisho.transcript import File

START_SECONDS = 60
LOST_EARLIER = "The sandbox was reset before this ran: earlier variables are gone, and files remain."


class LocalRunner:
    def __init__(
        self, policy: SandboxPolicy, start: Callable[[Path, Path, SandboxJob], Interpreter], returns_files: bool
    ) -> None:
        self._policy, self._start, self._returns_files = policy, start, returns_files
        self._scratch: Path | None = None
        self._interpreter: Interpreter | None = None
        self._program: LocalProgram | None = None  # the latest
        self._archive: OutputArchive | None = None
        self._checkpoint: workspace.Checkpoint | None = None

    def run(self, job: SandboxJob) -> Execution | BlockedProgram:
        scratch = self._scratch = self._scratch or _new_scratch(self._policy)
        root = self._policy.workspace or scratch / "work"
        _check_paths(self._policy)
        _check_files(job.files, self._policy)
        earlier = self._program
        notes = earlier.interrupt(job) if earlier and earlier.resume() else ()
        workspace.put(root, job.files)
        if not self._policy.workspace:  # a folder of the user's own lasts by itself
            self._checkpoint = self._checkpoint or workspace.Checkpoint(root, self._policy.disk)
            self._checkpoint.note_put(job.files)
        changes = workspace.FileChanges(root if self._returns_files else None, self._policy.disk, self._policy.hidden)
        interpreter = self._interpreter
        if not (interpreter and interpreter.alive()):
            notes = (LOST_EARLIER,) if earlier and not earlier.loss_reported else ()
            interpreter = self._replace(scratch, root, job)
        notes = (earlier.ctrl_c_notes if earlier else ()) + notes
        if job.for_model:
            self._archive = self._archive or OutputArchive(scratch / "home", self._policy)
        self._program = LocalProgram(interpreter, job, self._policy, changes, notes, self._archive)
        return self._program.start(job)

    def _replace(self, scratch: Path, root: Path, job: SandboxJob) -> Interpreter:
        if old := self._interpreter:
            old.kill()
            old.audit()
        new = self._interpreter = self._start(scratch, root, job)
        if old:
            old.release()
        try:
            next_message(new, job.stop.check, time.monotonic() + START_SECONDS, Ready)
        except BaseException as error:
            new.kill()
            if not isinstance(error, InterpreterEnded):
                raise
            reason = new.stderr.text().strip() or explain(error.why, new, self._policy)[1]
            raise SandboxError(f"The sandbox could not be set up, so nothing was run. {reason}") from None
        return new

    def checkpoint(self, returned: Iterable[File]) -> tuple[tuple[File, ...], tuple[str, ...]]:
        return self._checkpoint.advance(returned) if self._checkpoint else ((), ())

    def reset(self) -> None:
        if self._program:
            self._program.kill()

    def suspend(self) -> None:
        if self._program and self._program.blocked:
            self._program.pause()

    def close(self) -> None:
        interpreter, program, scratch = self._interpreter, self._program, self._scratch
        self._interpreter = self._program = self._scratch = self._checkpoint = self._archive = None
        if interpreter:
            interpreter.kill()
            if program and not program.audited:
                interpreter.audit()
            if scratch:
                remove(str(scratch))  # here it is quicker than in a process that was only just forked
            interpreter.release()
        if scratch and scratch.exists():  # as on Windows, while a container's log was open
            remove(str(scratch))


def _check_paths(policy: SandboxPolicy) -> None:
    for path in policy.writable + policy.read + policy.read_only + policy.hidden:
        if not path.exists() or os.path.realpath(path) != str(path):
            raise SandboxError(f"{path} was removed, or replaced by a link, after it was granted. Restore it.")
    for path in policy.hidden:
        if path.is_file() and path.stat().st_nlink > 1:
            raise SandboxError(f"{path} cannot be hidden, since a hard link gives it another name. Make it a copy.")


def _check_files(files: Iterable[File], policy: SandboxPolicy) -> None:
    for file in files:
        if policy.protects(file.name):
            raise SandboxError(
                f"{file.name!r} is protected by hidden=, read_only= or protect_git=, so no file was put in the "
                "workspace and nothing was run. Give it another name."
            )


def _new_scratch(policy: SandboxPolicy) -> Path:
    # Never where a program can reach it, or one session could rearrange another's.
    parents = (Path(each).resolve() for each in (tempfile.gettempdir(), "/var/tmp", "/tmp") if os.path.isdir(each))
    if not (parent := next((each for each in parents if not within(each, policy.writable + policy.read)), None)):
        raise SandboxError("Every temporary folder is granted to the sandbox. Set TMPDIR to one that is not.")
    scratch = Path(tempfile.mkdtemp(prefix="sekisho-", dir=parent))
    for name in "work", "home":
        (scratch / name).mkdir()
    return scratch

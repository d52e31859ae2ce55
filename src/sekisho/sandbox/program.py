"""One program in a local interpreter, from its start to its `Execution`.

It is advanced from one tool call to the next. In between it needs no thread and no event loop, and its clock stands
still, so it can wait for a person as easily as for a tool.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from sekisho.sandbox.archive import OutputArchive, Spool
from sekisho.sandbox.interpreter import (
    MAX_CALLS,
    MAX_CONNECTIONS,
    Done,
    Interpreter,
    InterpreterEnded,
    explain,
    next_message,
)
from sekisho.sandbox.job import CONNECT, CallRequest, SandboxJob
from sekisho.sandbox.policy import SandboxPolicy
from sekisho.sandbox.proxy import Connection
from sekisho.sandbox.records import Execution, OutputBuffer, Status, shorten
from sekisho.sandbox.workspace import FileChanges

UNWIND_SECONDS, CTRL_C_SECONDS, FREEZE_AFTER_SECONDS = 5, 2, 1
LOST = "The sandbox was reset: its variables are gone, and its files remain."
INTERRUPTED = "An earlier program was stopped at its call of {}(), and never went on. Variables are as it left them."
CTRL_C = "The user interrupted the program before this one."


class LocalProgram:
    call: CallRequest

    def __init__(
        self,
        interpreter: Interpreter,
        job: SandboxJob,
        policy: SandboxPolicy,
        changes: FileChanges,
        notes: tuple[str, ...],
        archive: OutputArchive | None,
    ) -> None:
        self._interpreter, self._policy, self._changes, self._notes = interpreter, policy, changes, notes
        self._stop, self._last = job.stop, job.last
        self._relay, self._archive = job.output, archive
        self._spools: dict[str, Spool] = {}
        if archive:
            for name, buffer in ("stdout", interpreter.stdout), ("stderr", interpreter.stderr):
                self._spools[name] = archive.new_spool()
                buffer.copy_to = self._spools[name].add
        self._seconds_left, self._calls_left = policy.timeout, MAX_CALLS
        self._connections_left = MAX_CONNECTIONS
        self._connection: Connection | None = None  # set while `call` stands for a connection and not a tool
        self._freeze_timer: threading.Timer | None = None  # freezes it, if the answer to a connection is slow to come
        self._frozen = self.blocked = False
        self.loss_reported = False
        self.ctrl_c_notes: tuple[str, ...] = ()  # after Ctrl-C, for the next program's notes
        self.audited = False  # after its last process had ended, so no further audit is needed

    def start(self, job: SandboxJob) -> "Execution | LocalProgram":
        self._end_connections()
        return self.answer({"code": job.code, "inputs": job.inputs, "tools": job.tools})

    def answer(self, message: dict[str, Any]) -> "Execution | LocalProgram":
        try:
            report = self._exchange(message, self._tell_and_check)
        except InterpreterEnded as ended:
            self._interpreter.kill()
            status, error = explain(ended.why, self._interpreter, self._policy)
            self._notes += () if self._last else (LOST,)
            self.loss_reported = True
            return self._execution(status, None, error)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or self._stop.by_ctrl_c:
                self._pass_on_ctrl_c(error)
            else:
                self.kill()
            raise
        if isinstance(report, CallRequest):
            self.call, self.blocked = report, True
            return self
        if self._last:
            self._interpreter.kill()  # first, so that the files have stopped changing
        if report.status == "memory":
            report.error = f"{report.error or ''}\n{explain('memory', self._interpreter, self._policy)[1]}".lstrip()
        return self._execution(report.status, report.value, report.error)

    def _tell_and_check(self) -> None:
        self._tell()
        self._stop.check()

    def _tell(self) -> None:
        if self._relay.listener:
            self._relay.tell("stdout", self._interpreter.stdout.unread_text())
            self._relay.tell("stderr", self._interpreter.stderr.unread_text())

    def _pass_on_ctrl_c(self, cause: BaseException) -> None:
        """A program that has not ended soon afterwards is killed, as it is by a second Ctrl-C."""
        try:
            self._interpreter.interrupt()
            deadline = time.monotonic() + CTRL_C_SECONDS
            while isinstance(
                report := next_message(self._interpreter, self._tell, deadline, Done | CallRequest), CallRequest
            ):
                self._deliver({"interrupt": True})
            if not isinstance(report, Done):
                raise InterpreterEnded("interrupted")
        except BaseException as error:
            self.kill()
            if not isinstance(error, InterpreterEnded):
                raise
        self._end_connections()
        printed = self._printed_so_far()
        self.ctrl_c_notes = (CTRL_C, *printed, *self._interpreter.audit())
        for note in self.ctrl_c_notes[1:]:
            cause.add_note(note)

    def _printed_so_far(self) -> tuple[str, ...]:
        printed = "".join(self._take_output()).rstrip()
        return (f"The interrupted program had printed:\n{shorten(printed)}",) if printed else ()

    def pause(self) -> None:
        self._freeze()
        self._notes += self._interpreter.audit()  # the user may well run git while deciding
        self._changes.pause()

    def resume(self) -> bool:
        if not (self.blocked and self._interpreter.alive()):
            return False
        self._changes.resume()
        if not self._connection:
            self._thaw()
        return True

    def _freeze(self) -> None:
        self._frozen = True
        self._interpreter.freeze()

    def _thaw(self) -> None:
        self._frozen = False
        self._interpreter.thaw()

    def kill(self) -> None:
        self.blocked = False
        self._interpreter.kill()
        self._end_connections()
        self._interpreter.audit()

    def interrupt(self, successor: SandboxJob) -> tuple[str, ...]:
        """Answer with an interruption, so that the interpreter is free again. A program that won't end is killed."""
        self._seconds_left = min(self._policy.timeout, UNWIND_SECONDS)
        try:
            while True:
                if self._connection:  # refusing a connection would not stop the program
                    raise InterpreterEnded("interrupted")
                if isinstance(self._exchange({"interrupt": True}, successor.stop.check), Done):
                    break
        except BaseException as error:
            self.kill()
            if not isinstance(error, InterpreterEnded):
                raise
            return ()
        printed = self._printed_so_far()
        return INTERRUPTED.format(self.call.name), *(printed if self._stop.by_ctrl_c else ())

    def _exchange(self, message: dict[str, Any], check: Callable[[], None]) -> Done | CallRequest:
        self.blocked = False
        self._deliver(message)
        deadline = time.monotonic() + self._seconds_left
        report: Done | CallRequest | Connection = next_message(self._interpreter, check, deadline, Done | CallRequest)
        self._seconds_left = deadline - time.monotonic()
        if isinstance(report, Connection):
            self._connection, self._connections_left = report, self._connections_left - 1
            if self._connections_left < 0:
                raise InterpreterEnded("connections")
            self._freeze_timer = threading.Timer(FREEZE_AFTER_SECONDS, self._freeze)
            self._freeze_timer.start()
            return CallRequest(CONNECT, report.wanted._asdict())
        if isinstance(report, CallRequest):
            self._calls_left -= 1
            if self._calls_left < 0:
                raise InterpreterEnded("calls")
        return report

    def _deliver(self, message: dict[str, Any]) -> None:
        proxy, connection, self._connection = self._interpreter.proxy, self._connection, None
        if proxy and message.get("hang_up"):
            proxy.hang_up()
        if not (proxy and connection):
            self._interpreter.send(msgspec.json.encode(message) + b"\n")
            return
        if self._freeze_timer:
            self._freeze_timer.cancel()
            self._freeze_timer.join()
        proxy.answer(connection, message)
        if self._frozen:  # the client's timeout may have run out, so the answer must be there before it wakes
            connection.answered.wait(UNWIND_SECONDS)
            time.sleep(0.2)  # for the answer to cross into a container
            self._thaw()

    def _end_connections(self) -> tuple[str, ...]:
        return self._interpreter.proxy.reset() if self._interpreter.proxy else ()

    def _execution(self, status: Status, value: Any, error: str | None) -> Execution:
        notes = self._notes + self._end_connections() + self._interpreter.audit()
        self.audited = self.loss_reported or self._last
        files, left_out = self._changes.collect()
        execution = Execution(status, *self._take_output(), value, error, files, notes + left_out)
        if not self._archive:
            return execution
        return execution.replace(notes=(*self._archive.keep(execution, self._spools), *execution.notes))

    def _take_output(self) -> tuple[str, str]:
        interpreter, limit = self._interpreter, self._policy.output
        printed = interpreter.stdout.text(), interpreter.stderr.text()
        interpreter.stdout, interpreter.stderr = OutputBuffer(limit), OutputBuffer(limit)
        return printed

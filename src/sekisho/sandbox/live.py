"""A session's sandbox in this process. Threads and event loops take turns at it, and any of them can close it."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from sekisho import forks
from sekisho.concurrency import ctrl_c, in_thread
from sekisho.sandbox.job import (
    CONNECT,
    TICK,
    BlockedProgram,
    LastingRunner,
    SandboxJob,
    SessionRunner,
    Stopped,
    StopSignal,
)
from sekisho.sandbox.records import Execution, SandboxError
from sekisho.transcript import File

T = TypeVar("T")

CLOSED = "The session is closed. Open another with engine.session()."
NO_TOOLS = {"error": "Tools can be called only inside an agent."}


class LiveSandbox:
    """A runner behind a lock. The engine's `files` are put in its workspace before the first program."""

    def __init__(self, runner: SessionRunner, files: tuple[File, ...]) -> None:
        self._runner, self._files = runner, files
        self._lasting = runner if isinstance(runner, LastingRunner) else None
        self._turn = threading.Lock()
        self._stop: StopSignal | None = None
        self._closed = self.used = False
        self._release = weakref.finalize(self, forks.in_this_process(runner.close))

    def execute(self, job: SandboxJob) -> Execution:
        """Run a program that has no tools, and whose connections only the proxy judges."""
        with self._taking_turn(job.stop):
            step = self._start(job)
            while not isinstance(step, Execution):
                step = step.answer({} if step.call.name == CONNECT else NO_TOOLS)
            return step

    async def aexecute(self, job: SandboxJob) -> Execution:
        running = asyncio.ensure_future(in_thread(self.execute, job))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            job.stop.by_ctrl_c = ctrl_c.get()()
            job.stop.set()
            await asyncio.gather(running, return_exceptions=True)  # so that the program is dead by now
            raise

    # The rest is for a caller that has the sandbox to itself from `start` until the program ends or is paused.

    async def start(self, job: SandboxJob) -> Execution | BlockedProgram:
        return await self._in_turn(job.stop, lambda: self._start(job))

    async def answer(
        self, program: BlockedProgram, stop: StopSignal, reply: dict[str, Any]
    ) -> Execution | BlockedProgram:
        return await self._in_turn(stop, lambda: program.answer(reply))

    async def resume(self, program: BlockedProgram, stop: StopSignal) -> bool:
        return await self._in_turn(stop, program.resume)

    async def pause(self, program: BlockedProgram, stop: StopSignal) -> None:
        with contextlib.suppress(SandboxError):  # closing has ended the program
            await self._in_turn(stop, program.pause)

    async def kill(self) -> None:
        """Stop whatever is left of the last program. The variables go with it."""
        with contextlib.suppress(SandboxError):
            await self._in_turn(StopSignal(), self._runner.reset)

    async def checkpoint(self, returned: tuple[File, ...]) -> tuple[tuple[File, ...], tuple[str, ...]]:
        """The files written and the names removed since the last time, where another session could be given them."""
        if lasting := self._lasting:
            with contextlib.suppress(SandboxError):
                return await self._in_turn(StopSignal(), lambda: lasting.checkpoint(returned))
        return (), ()

    async def clear(self) -> None:
        """Drop the files as well as the variables."""
        if self._lasting and self.used:
            self.used = False
            await self._in_turn(StopSignal(), self._runner.close)

    async def suspend(self) -> None:
        """After Ctrl-C. A program that is in a tool call is held there, and is interrupted before the next one."""
        with contextlib.suppress(SandboxError):
            await self._in_turn(StopSignal(), self._runner.suspend)

    def close(self) -> None:
        self._closed = True
        if stop := self._stop:
            stop.set()
        with self._turn:
            self._release()

    def _start(self, job: SandboxJob) -> Execution | BlockedProgram:
        own = () if self.used else (file for file in self._files if Path(file.name).as_posix() not in job.removed)
        job.files = (*own, *job.files)
        step = self._runner.run(job)
        self.used = True
        return step

    async def _in_turn(self, stop: StopSignal, work: Callable[[], T]) -> T:
        def take_turn() -> T:
            with self._taking_turn(stop):
                return work()

        try:
            return await in_thread(take_turn)
        except asyncio.CancelledError:
            stop.by_ctrl_c = ctrl_c.get()()
            stop.set()
            # Both wait for the lock, so the program has stopped by the time they return.
            await (self.suspend() if stop.by_ctrl_c else self.kill())
            raise

    @contextlib.contextmanager
    def _taking_turn(self, stop: StopSignal) -> Iterator[None]:
        while not self._turn.acquire(timeout=TICK):
            stop.check()
        try:
            self._stop = stop
            if self._closed:
                raise Stopped
            stop.check()
            yield
        except Stopped:
            raise SandboxError(CLOSED) from None
        finally:
            self._stop = None
            self._turn.release()

"""The one protocol of all engines. An engine supplies a `Runner`; blocking, async, sessions and tools are here."""

import asyncio
import contextlib
import functools
import queue
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from sekisho import forks
from sekisho.concurrency import events_of, in_thread
from sekisho.sandbox.job import TICK, Files, Job, Runner, Stopped, ToolCall, is_relative, new_job, read_files
from sekisho.sandbox.pool import Pool, default_size
from sekisho.sandbox.records import Execution, Guard, SandboxError
from sekisho.transcript import Effect, File

if TYPE_CHECKING:
    from sekisho.tools import Tool

Answer = Callable[[ToolCall], Awaitable[dict[str, Any]]]

FORKED = "This ran in a new sandbox: earlier variables and temporary files stayed with the process that forked."


class Engine(ABC):
    """Something that runs code. One engine serves any number of threads and event loops."""

    language: str

    # What the engine is like as a tool.
    _summary: str
    _effect: Effect = "workflow"
    _sends = False
    _keeps_variables = True
    _tools: tuple[Any, ...] = ()

    def __init__(self, files: Files = ()) -> None:
        self._files = read_files(files)
        self._pools: list[forks.PerProcess[Pool]] = []

    @abstractmethod
    def _runner(self) -> Runner:
        """A runner that has not started anything yet."""

    @abstractmethod
    def guards(self) -> list[Guard]:
        """Which protections are in force for this engine on this host."""

    def _has_room_for(self, attachment: File) -> bool:
        return is_relative(attachment.name)

    def session(self) -> "Session":
        """A run of executions that share variables and files. Use it in `with` or `async with`."""
        return Session(self)

    def execute(self, code: str, inputs: Mapping[str, Any] | None = None, *, files: Files = ()) -> Execution:
        """Run a program in a fresh sandbox. `inputs` become its variables, and `files` go into its workspace."""
        with self.session() as session:
            return session._run(new_job(code, inputs, files, last=True))

    async def aexecute(self, code: str, inputs: Mapping[str, Any] | None = None, *, files: Files = ()) -> Execution:
        """`execute` for async code. Cancelling it stops the program."""
        async with self.session() as session:
            return await session._arun(new_job(code, inputs, files, last=True))

    def as_tool(
        self,
        *,
        name: str | None = None,
        summary: str | None = None,
        max_sessions: int | None = None,
        idle_seconds: float = 1800,
        **contract: Any,
    ) -> "Tool":
        """This engine as a tool with one session for each thread. `contract` takes the terms of `@tool`.

        `max_sessions` is by default 200, or fewer where the limit on open files is low.
        """
        from sekisho.sandbox.tool import build

        size = default_size() if max_sessions is None else max_sessions
        if size < 1 or idle_seconds <= 0:
            raise ValueError("max_sessions and idle_seconds must be above zero.")
        self._pools.append(pool := forks.PerProcess(lambda: Pool(size, idle_seconds)))
        return build(self, pool, name, summary or self._summary, contract)

    def close(self) -> None:
        """End the sessions that this engine keeps as a tool. It can still be used afterwards."""
        for pool in self._pools:
            pool.get().close()


class _Sandbox:
    """What a session has in one process. `files` go in with the first program."""

    def __init__(self, runner: Runner, files: tuple[File, ...]) -> None:
        self.runner, self.files = runner, files
        self.turn = threading.Lock()
        self.job: Job | None = None
        self.used = False
        self.release = weakref.finalize(self, forks.in_this_process(runner.close))


class Session:
    """Executions that share an interpreter and a workspace. They run one at a time."""

    def __init__(self, engine: Engine) -> None:
        self._sandbox = forks.PerProcess(lambda: _Sandbox(engine._runner(), engine._files))
        self._closed = self._used = False

    def execute(self, code: str, inputs: Mapping[str, Any] | None = None, *, files: Files = ()) -> Execution:
        """Run a program that sees what earlier ones left."""
        return self._run(new_job(code, inputs, files))

    async def aexecute(self, code: str, inputs: Mapping[str, Any] | None = None, *, files: Files = ()) -> Execution:
        """`execute` for async code. Cancelling it stops the program, and the variables are lost."""
        return await self._arun(new_job(code, inputs, files))

    def _run(self, job: Job) -> Execution:
        sandbox = self._sandbox.get()
        while not sandbox.turn.acquire(timeout=TICK):
            job.check()
        try:
            sandbox.job = job
            if self._closed:
                raise Stopped
            inherited = self._used and not sandbox.used
            job.files = (() if sandbox.used else sandbox.files) + job.files
            execution = sandbox.runner.run(job)
            self._used = sandbox.used = True
            return execution.replace(notes=(FORKED, *execution.notes)) if inherited else execution
        except Stopped:
            raise SandboxError("The session is closed. Open another with engine.session().") from None
        finally:
            sandbox.job = None
            sandbox.turn.release()

    async def _arun(self, job: Job, answer: Answer | None = None) -> Execution:
        """Run the job in a thread, while this task serves its tool calls: what they raise is raised here."""
        answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        loop = asyncio.get_running_loop()

        def ask(report: Callable[[ToolCall], None], call: ToolCall) -> dict[str, Any]:
            loop.call_soon_threadsafe(report, call)
            while True:
                with contextlib.suppress(queue.Empty):
                    return answers.get(timeout=TICK)
                job.check()

        async def work(report: Callable[[ToolCall], None]) -> Execution:
            if answer:
                job.ask = functools.partial(ask, report)
            running = asyncio.ensure_future(in_thread(self._run, job))
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                job.stop.set()
                await asyncio.gather(running, return_exceptions=True)  # so that the program is dead by now
                raise

        async with contextlib.aclosing(events_of(work)) as events:  # type: ignore[type-var]
            while isinstance(event := await anext(events), ToolCall):
                assert answer
                answers.put(await answer(event))
            return event

    def close(self) -> None:
        """Stop what runs, and remove the session's processes and temporary files."""
        self._closed = True
        sandbox = self._sandbox.get()
        if job := sandbox.job:
            job.stop.set()
        with sandbox.turn:
            sandbox.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self.close)

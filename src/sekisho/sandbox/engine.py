"""The one protocol of all engines. An engine supplies a `SessionRunner`, and gets sessions and a tool from here."""

import asyncio
import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

from sekisho import forks
from sekisho.concurrency import in_thread
from sekisho.sandbox.job import Files, SandboxJob, SessionRunner, is_relative, new_job, read_files
from sekisho.sandbox.live import CLOSED, LiveSandbox
from sekisho.sandbox.pool import SessionPool, default_size
from sekisho.sandbox.records import Execution, Guard, SandboxError
from sekisho.sandbox.tool import CodeTool
from sekisho.tools import Tool
from sekisho.transcript import Effect, File, Printed

LISTENER_SECONDS = 600  # the wait for `on_output` is bounded, since a stopped event loop would never answer
NOT_AWAITED = "on_output is not awaited, so it cannot be async. Pass a plain function, such as a queue's put_nowait."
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
    _connect: Tool | None = None

    def __init__(self, files: Files = ()) -> None:
        self._files = read_files(files)
        # Held weakly, so that a tool's sessions end with the tool, even if the engine outlives many agents.
        self._pools: set[weakref.ref[forks.PerProcess[SessionPool]]] = set()

    @abstractmethod
    def _runner(self) -> SessionRunner:
        """A runner that has not started anything yet."""

    @abstractmethod
    def guards(self) -> list[Guard]:
        """Which protections are in force for this engine on this host."""

    def _accepts_attachment(self, attachment: File) -> bool:
        return is_relative(attachment.name)

    def _description(self) -> str:
        """What a model should know of this host and these settings."""
        return ""

    def _new_sandbox(self) -> LiveSandbox:
        return LiveSandbox(self._runner(), self._files)

    def session(self) -> "Session":
        """A run of executions that share variables and files. Use it in `with` or `async with`."""
        return Session(self)

    def execute(
        self,
        code: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        files: Files = (),
        on_output: Callable[[Printed], object] | None = None,
    ) -> Execution:
        """Run a program in a fresh sandbox. `inputs` become its variables, and `files` go into its workspace.

        `on_output` is given what it prints, while it runs. If that raises, the program is stopped.
        """
        with self.session() as session:
            return session._run(new_job(code, inputs, files, last=True), on_output)

    async def aexecute(
        self,
        code: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        files: Files = (),
        on_output: Callable[[Printed], object] | None = None,
    ) -> Execution:
        """`execute` for async code. Cancelling it stops the program."""
        async with self.session() as session:
            return await session._arun(new_job(code, inputs, files, last=True), on_output)

    def as_tool(
        self,
        *,
        name: str | None = None,
        summary: str | None = None,
        max_sessions: int | None = None,
        idle_seconds: float = 1800,
        **contract: Any,
    ) -> Tool:
        """This engine as a tool with one session for each thread. `contract` takes the terms of `@tool`.

        `max_sessions` is by default 200, or fewer where the limit on open files is low.
        """
        size = default_size() if max_sessions is None else max_sessions
        if size < 1 or idle_seconds <= 0:
            raise ValueError("max_sessions and idle_seconds must be above zero.")
        pool = forks.PerProcess(lambda: SessionPool(self._new_sandbox, size, idle_seconds))
        self._pools.add(weakref.ref(pool, self._pools.discard))
        summary = summary or self._summary
        if self._files:
            summary += " Files in its folder: " + ", ".join(file.name for file in self._files) + "."
        code = CodeTool(
            name, self.language, self._tools, pool, self._keeps_variables, self._accepts_attachment, self._connect
        )
        defaults = {"effect": self._effect, "sends": self._sends, "untrusted": self._sends}
        return code.contract(summary, defaults | contract | {"_remark": self._description()})

    def close(self) -> None:
        """End the sessions that this engine keeps as a tool. It can still be used afterwards."""
        for reference in self._pools.copy():
            if pool := reference():
                pool.get().close()


def _refuse_async(on_output: Callable[[Printed], object]) -> Callable[[Printed], object]:
    """Refuse an async listener. Nothing would await it, so the output would be lost silently."""
    if inspect.iscoroutinefunction(on_output):
        raise TypeError(NOT_AWAITED)

    def call(printed: Printed) -> None:
        if inspect.iscoroutine(returned := on_output(printed)):  # as from a lambda
            returned.close()
            raise TypeError(NOT_AWAITED)

    return call


def _on_this_loop(on_output: Callable[[Printed], object]) -> Callable[[Printed], object]:
    """Wrap a listener so that the program's thread runs it on this event loop, and gets any error that it raises."""
    loop = asyncio.get_running_loop()

    async def call(printed: Printed) -> None:
        on_output(printed)

    return lambda printed: asyncio.run_coroutine_threadsafe(call(printed), loop).result(LISTENER_SECONDS)


class Session:
    """Executions that share an interpreter and a workspace. They run one at a time."""

    def __init__(self, engine: Engine) -> None:
        self._sandbox = forks.PerProcess(engine._new_sandbox)
        self._closed = self._used = False

    def execute(
        self,
        code: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        files: Files = (),
        on_output: Callable[[Printed], object] | None = None,
    ) -> Execution:
        """Run a program that sees what earlier ones left."""
        return self._run(new_job(code, inputs, files), on_output)

    async def aexecute(
        self,
        code: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        files: Files = (),
        on_output: Callable[[Printed], object] | None = None,
    ) -> Execution:
        """`execute` for async code. Cancelling it stops the program, and the variables are lost."""
        return await self._arun(new_job(code, inputs, files), on_output)

    def _run(self, job: SandboxJob, on_output: Callable[[Printed], object] | None) -> Execution:
        sandbox, notes = self._current_sandbox()
        job.output.listener = on_output and _refuse_async(on_output)
        execution = self._with_notes(sandbox.execute(job), notes)
        job.output.finish(execution)
        return execution

    async def _arun(self, job: SandboxJob, on_output: Callable[[Printed], object] | None) -> Execution:
        sandbox, notes = self._current_sandbox()
        on_output = on_output and _refuse_async(on_output)
        job.output.listener = on_output and _on_this_loop(on_output)
        execution = self._with_notes(await sandbox.aexecute(job), notes)
        job.output.listener = on_output
        job.output.finish(execution)
        return execution

    def _current_sandbox(self) -> tuple[LiveSandbox, tuple[str, ...]]:
        """This process's sandbox, and a note if the earlier programs ran in another's."""
        if self._closed:
            raise SandboxError(CLOSED)
        sandbox = self._sandbox.get()
        return sandbox, (FORKED,) if self._used and not sandbox.used else ()

    def _with_notes(self, execution: Execution, notes: tuple[str, ...]) -> Execution:
        self._used = True
        return execution.replace(notes=notes + execution.notes) if notes else execution

    def close(self) -> None:
        """Stop what runs, and remove the session's processes and temporary files."""
        self._closed = True
        self._sandbox.get().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self.close)

"""An engine as an agent's tool, and the agent's tools as functions inside it.

A pause unwinds the tool's function, but not its program: that stays blocked in its tool call, kept by the lease, and
goes on from there when the same call is entered again.
"""

import asyncio
import dataclasses
import json
import keyword
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from sekisho.concurrency import ctrl_c
from sekisho.errors import DefinitionError, ToolError
from sekisho.forks import PerProcess
from sekisho.sandbox.job import CONNECT, BlockedProgram, CallRequest, SandboxJob, new_job
from sekisho.sandbox.pool import ProgramProgress, SessionLease, SessionPool
from sekisho.sandbox.records import Execution
from sekisho.sandbox.runner import LOST_EARLIER
from sekisho.sandbox.signatures import describe
from sekisho.sandbox.thread_files import thread_files
from sekisho.tools import Context, Tool
from sekisho.tools.contract import to_tool
from sekisho.tools.data import to_data
from sekisho.transcript import Called, File, Labelled, Printed, Verdict, WorkspaceChange, new_id

NEW_SANDBOX = "This ran in a new sandbox: the variables and temporary files of earlier calls are gone."
FILES_ARE_BACK = (
    "This ran in a new sandbox: the variables of earlier calls are gone. The files in the working folder are back, "
    "apart from links, dot folders, caches and permissions."
)
FROM_THE_TOP = "This program was interrupted, and ran again from the top. Its finished tool calls were not made again."


class CodeTool:
    def __init__(
        self,
        name: str | None,
        language: str,
        tools: Sequence[Any],
        pool: PerProcess[SessionPool],
        keeps_variables: bool,
        accepts_attachment: Callable[[File], bool],
        connect: Tool | None,
    ) -> None:
        is_shell = language == "bash"
        self._name = name or ("shell" if is_shell else re.sub(r"\W", "_", language))
        self._parameter = "command" if is_shell else "code"
        self._language, self._inner, self._pool = language, _functions(tools), pool
        self._keeps_variables, self._accepts_attachment = keeps_variables, accepts_attachment
        self._offered = {key: {"parameters": [*tool.schema.get("properties", {})]} for key, tool in self._inner.items()}
        self._inner |= {CONNECT: connect} if connect else {}

    def contract(self, summary: str, terms: dict[str, Any]) -> Tool:
        language, parameter = self._language, self._parameter
        defaults: dict[str, Any] = {
            "language": language,
            "inner": tuple(self._inner.values()),
            "describe_inner": self._describe,
        }
        schema = {"properties": {parameter: {"type": "string"}}, "required": [parameter], "additionalProperties": False}
        tool = Tool.from_schema(name=self._name, summary=summary, schema=schema, handler=self._run, **defaults | terms)
        return dataclasses.replace(tool, _takes_file=self._accepts_attachment)

    def _describe(self, visible: Sequence[Tool]) -> str:
        functions = {_identifier(each): each for each in visible if each is not self._inner.get(CONNECT)}
        return describe(self._language, functions) if functions else ""

    async def _run(self, ctx: Context, **arguments: str) -> Execution:
        job = new_job(arguments[self._parameter], None, ())
        job.for_model = True
        current, previous = _last_two_calls(ctx, self._name, arguments)
        # The time tells apart two threads that have one name, in two journals.
        async with self._pool.get().lease((ctx.conversation, ctx.transcript[0].time)) as lease:
            job.output.listener = _weakly(ctx._printed)
            begun = await _resume(ctx, lease, job) or await self._start(ctx, lease, job, current, previous)
            progress, step = begun
            execution = step if isinstance(step, Execution) else await self._serve(ctx, lease, progress, step)
            progress.output.finish(execution)
            written, removed = await lease.sandbox.checkpoint(execution.files)
            if written or removed:
                lease.changes.add(change_id := new_id(12))
                ctx._keep_workspace(WorkspaceChange(change_id, self._name, _agent_id(ctx), written, removed))
        # The runner's note on lost variables is dropped if there were none, or if another note already says so.
        loss_is_news = previous and {NEW_SANDBOX, FILES_ARE_BACK}.isdisjoint(progress.notes)
        notes = (note for note in execution.notes if note != LOST_EARLIER or loss_is_news)
        return execution.replace(notes=(*progress.notes, *notes))

    async def _start(
        self, ctx: Context, lease: SessionLease, job: SandboxJob, current: str, previous: str
    ) -> tuple[ProgramProgress, Execution | BlockedProgram]:
        # The session was reclaimed, or the host restarted, or another worker served the thread meanwhile.
        missed_a_call = self._keeps_variables and previous and previous not in lease.calls
        kept = thread_files(ctx.transcript, self._name, _agent_id(ctx))
        files_are_behind = not kept.changes <= lease.changes
        notes = (FILES_ARE_BACK,) if files_are_behind else (NEW_SANDBOX,) if missed_a_call else ()
        progress = ProgramProgress(ctx.idempotency_key, current, job.code, job.stop, job.output, notes)
        if current and _has_inner_steps(ctx, current):
            progress.notes += (FROM_THE_TOP,)
        paused, lease.paused = lease.paused, None
        went_on_elsewhere = paused and (missed_a_call or _attempts(ctx, paused[0].call_id) != paused[0].attempts)
        half_done_here = progress.key in lease.keys
        if files_are_behind:
            await lease.sandbox.clear()
        elif went_on_elsewhere or half_done_here:  # either way, the variables no longer match the transcript
            await lease.sandbox.kill()
        lease.calls.add(current)
        lease.keys.add(progress.key)
        files = kept.attached[lease.attached :] if lease.sandbox.used else kept.current.values()
        job.tools, job.files, job.removed = self._offered, tuple(filter(self._accepts_attachment, files)), kept.removed
        step = await lease.sandbox.start(job)
        lease.attached = len(kept.attached)
        lease.changes |= kept.changes
        return progress, step

    async def _serve(
        self, ctx: Context, lease: SessionLease, progress: ProgramProgress, program: BlockedProgram
    ) -> Execution:
        """Answer a program's tool calls until it ends."""
        began = len(ctx.transcript)
        try:
            # The gate tells equal calls apart by counting them, so after a pause the finished ones are asked again.
            # The transcript answers them, and no tool runs.
            for earlier in progress.answered:
                await _call(ctx, self._inner, msgspec.json.decode(earlier, type=CallRequest))
            while True:
                asked = msgspec.json.encode(program.call)
                reply = await _call(ctx, self._inner, program.call)
                may_hold_private_data = program.call.name != CONNECT and "private" in ctx.labels
                if CONNECT in self._inner and may_hold_private_data:
                    reply["hang_up"] = True  # its open connections were allowed before it had this answer
                progress.answered.append(asked)
                if isinstance(step := await lease.sandbox.answer(program, progress.stop, reply), Execution):
                    return step
                program = step
        except BaseException as error:
            if _may_be_resumed(error, ctx, began):
                progress.attempts = _attempts(ctx, progress.call_id)
                lease.paused = progress, program
                await lease.sandbox.pause(program, progress.stop)
            elif isinstance(error, asyncio.CancelledError) and ctrl_c.get()():
                progress.stop.by_ctrl_c = True
                await lease.sandbox.suspend()
            else:
                await lease.sandbox.kill()
            raise


async def _resume(ctx: Context, lease: SessionLease, job: SandboxJob) -> tuple[ProgramProgress, BlockedProgram] | None:
    """This call's program, if it is still where it paused."""
    if not lease.paused:
        return None
    progress, program = lease.paused
    if (progress.key, progress.code) != (ctx.idempotency_key, job.code):
        return None
    if not await lease.sandbox.resume(program, progress.stop):
        return None
    lease.paused, progress.output.listener = None, job.output.listener
    return progress, program


def _weakly(method: Callable[[Printed], None]) -> Callable[[Printed], object]:
    """A session keeps its last program, which must not keep that one's whole run in memory."""
    reference = weakref.WeakMethod(method)
    return lambda printed: (alive := reference()) and alive(printed)


def _may_be_resumed(error: BaseException, ctx: Context, began: int) -> bool:
    """Whether `ctx.call` raised this to unwind for a pause, and not for a fault, a cancellation or `terminate`."""
    if isinstance(error, Exception | asyncio.CancelledError | KeyboardInterrupt | SystemExit):
        return False
    return not any(isinstance(entry, Verdict) and entry.kind == "terminate" for entry in ctx.transcript[began:])


def _has_inner_steps(ctx: Context, call_id: str) -> bool:
    return any(entry.parent == call_id and type(entry) is not Labelled for entry in ctx.transcript)


def _attempts(ctx: Context, call_id: str) -> int:
    return sum(isinstance(entry, Called) and entry.call.id == call_id for entry in ctx.transcript)


def _identifier(tool: Tool) -> str:
    name = re.sub(r"^(?=\d)|-", "_", tool.name)
    return f"{name}_" if keyword.iskeyword(name) or name in ("delete", "new", "export", "switch", "function") else name


def _functions(candidates: Sequence[Any]) -> dict[str, Tool]:
    functions: dict[str, Tool] = {}
    for tool in map(to_tool, candidates):
        if functions.setdefault(_identifier(tool), tool) is not tool:
            raise DefinitionError(f"Two of a sandbox's tools would be the function {_identifier(tool)}. Rename one.")
    return functions


async def _call(ctx: Context, inner: dict[str, Tool], call: CallRequest) -> dict[str, Any]:
    """Only `ToolError` goes back into the program. Whatever else is raised here stops or pauses it."""
    try:
        if call.name not in inner:
            raise ToolError(f"There is no tool {json.dumps(call.name[:100])}.")
        result = await ctx.call(inner[call.name], **call.arguments)
    except ToolError as error:
        return {"error": str(error)}
    return {"result": to_data(result)}


def _agent_id(ctx: Context) -> str:
    """Which agent of the thread is calling. Unlike the conversation's name, this stays the same in a fork."""
    return ctx.conversation.removeprefix(f"{ctx.thread}:")


def _last_two_calls(ctx: Context, name: str, arguments: dict[str, str]) -> tuple[str, str]:
    """The ids of this call and of the one before it in its conversation, or ""."""
    started = (entry for entry in reversed(ctx.transcript) if isinstance(entry, Called) and entry.call.name == name)
    if not (this := next((entry for entry in started if entry.call.args == arguments), None)):
        return "", ""
    earlier = (entry.call.id for entry in started if entry.parent == this.parent and entry.call.id != this.call.id)
    return this.call.id, next(earlier, "")

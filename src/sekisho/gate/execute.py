"""Starting admitted calls, and carrying out what becomes of them."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from sekisho.concurrency import invoke, is_async
from sekisho.errors import DefinitionError
from sekisho.gate import recovery
from sekisho.gate.call import GatedCall
from sekisho.gate.deliver import deliver
from sekisho.gate.judge import unavailable
from sekisho.gate.outcome import (
    Outcome,
    PausedInside,
    Raised,
    Refused,
    Returned,
    TimedOut,
    ToolAttempt,
    Uncertain,
    outcome_of,
    record,
)
from sekisho.gate.rules import reraise_cancellation
from sekisho.gate.steps import Gate, ToolContext
from sekisho.run import arguments
from sekisho.run.questions import INTERRUPTED
from sekisho.run.results import PARENT_ENDED, end_call
from sekisho.run.run import Halted, Interrupt, Paused, log
from sekisho.tools.contract import Tool
from sekisho.transcript import Call, Called


async def execute(calls: Sequence[GatedCall], gate: Gate) -> None:
    """Run one call, or several reads side by side. Each one ends, or is left with a question, or this raises."""
    if len(calls) == 1:
        return await _run(calls[0], gate)
    # No call is cut short by another's pause or halt: each is left in a state that the transcript can tell.
    ended = await asyncio.gather(*(_run(call, gate, in_group=True) for call in calls), return_exceptions=True)
    if errors := [error for error in ended if error is not None]:
        raise min(errors, key=lambda error: (isinstance(error, Paused), isinstance(error, Halted)))
    return None


def _start(call: GatedCall) -> bool:
    """Record that a call starts, unless a parallel call has used up `max_calls` or disabled its tool meanwhile."""
    if refusal := unavailable(call):
        record(call, Uncertain(INTERRUPTED) if call.state.in_doubt else refusal)
    else:
        assert call.validated
        shown = arguments.recorded(call.tool, call.asked, call.validated)
        call.run.add(starting(call.tool, shown, call.guards, seals=call.scope.config.seals), call.caller.parent)
    call.forget_verdict()
    call.was_attempted = True
    return refusal is None


def starting(tool: Tool, call: Call, guards: tuple[str, ...], *, seals: bool) -> Called:
    """The entry carries all of the contract that the ledger needs."""
    labels, handoff = tuple(sorted(tool.labels)), getattr(tool._handoff, "name", tool._handoff) or ""
    flags = tool._quarantined, tool._touches_files
    return Called(call, tool.effect, guards, labels, *flags, handoff, tool._relays, seals)


async def _run(call: GatedCall, gate: Gate, *, in_group: bool = False) -> None:
    call.scope.check()
    is_retry = call.state.in_doubt
    if not _start(call):
        return
    if in_group:
        await asyncio.sleep(0)  # All start before any ends, so that after a crash none is judged on another's result.
    elif call.tool.effect != "read":
        await _make_start_durable(call, is_retry=is_retry)
    try:
        ctx = ToolContext(call, gate)
        while not await _carry_out(call, ctx, await _attempt(call, ctx, is_retry=is_retry)):
            call.scope.check()
            call.take_arguments()  # The first attempt may have used them up.
            ctx = ToolContext(call, gate, afresh=True)
    except asyncio.CancelledError:
        if call.phase == "writing":
            record(call, Uncertain(INTERRUPTED))
        raise
    await call.run.save()
    call.scope.check()


async def _make_start_durable(call: GatedCall, *, is_retry: bool) -> None:
    try:
        await call.run.save()
        call.scope.check()
    except (Halted, asyncio.CancelledError):
        record(call, Uncertain(INTERRUPTED) if is_retry else PausedInside())  # This attempt surely did nothing.
        raise


async def _attempt(call: GatedCall, ctx: ToolContext, *, is_retry: bool) -> Outcome:
    """Call the tool's function once."""
    tool, value, error = call.tool, None, None
    try:
        async with asyncio.timeout(tool.timeout) if tool.timeout else contextlib.nullcontext() as timer:
            if timer:
                call.run.timers[call.id] = timer
            try:
                value = await _call_function(call, ctx)
            except BaseException as raised:
                error = raised
            task = asyncio.current_task(call.run.loop)
            await ctx.join(cancel=bool(task and task.cancelling()))
            if error:
                reraise_cancellation(error)
    except TimeoutError:
        error = TimedOut(f"{tool.name} timed out after {tool.timeout:g} s.")
    if ctx.unawaited > 0 and error is None:
        error = DefinitionError(f"{tool.name} did not make a step. In an async def, write `await ctx.call(...)`.")
    if error and not isinstance(error, Interrupt):
        log.info("%s raised.", tool.name, exc_info=error)
    return outcome_of(
        ToolAttempt(tool.effect, value, error, ctx.ruling, is_retry, ctx.has_unfinished_steps, ctx.undoing)
    )


async def _call_function(call: GatedCall, ctx: ToolContext) -> Any:
    tool, replay = call.tool, call.run.replay
    function = replay.tool_function(tool, call.id, ctx) if replay else tool.handler.function
    if tool.effect == "write" and not is_async(function):
        function = recovery.tracked(function, ctx.idempotency_key)
    return await invoke(function, **tool.handler.keywords(call.args, ctx))


async def _carry_out(call: GatedCall, ctx: ToolContext, outcome: Outcome) -> bool:
    """False if the call is a read that must run again, because a parallel one changed the same part of the state."""
    match outcome:
        case Returned():
            async with call.run.settling:
                if ctx.catch_up() and call.tool.effect == "read":
                    return False
                await deliver(call, outcome, ctx.ruling)
        case Raised(text, cause):
            await _deliver_error(call, ctx, Raised(text + await _undo(call, ctx), cause))
        case Refused(verdict, text, labels, cause) if verdict.kind == "deny":
            record(call, Refused(verdict, text + await _undo(call, ctx), labels, cause))
        case PausedInside():
            record(call, outcome)
            raise Halted if call.scope.must_halt else Paused
        case _:
            record(call, outcome)
    return True


async def _deliver_error(call: GatedCall, ctx: ToolContext, error: Raised) -> None:
    """A write that has failed is not in doubt because a call around it runs out of time while the hooks have it."""
    run, parent = call.run, call.caller.parent
    try:
        async with run.settling:
            await deliver(call, error, ctx.ruling)
    except asyncio.CancelledError:
        timers = (run.timers.get(each) for each in run.ledger.calls.lineage(parent))
        if call.phase == "writing" and any(timer and timer.expired() for timer in timers):
            end_call(run, call.state.call, parent, "error", "abandoned", f"It failed. {PARENT_ENDED}")
        raise


async def _undo(call: GatedCall, ctx: ToolContext) -> str:
    try:
        return await ctx.undo()
    except Interrupt:
        record(call, PausedInside())
        raise

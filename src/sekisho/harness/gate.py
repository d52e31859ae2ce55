"""The gate: the only code that calls a tool's function.

Calls from a model, a workflow, sandboxed code and a sub-agent all enter by `pass_calls`. Guarantee 4 lives here.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from sekisho.concurrency import invoke, is_async
from sekisho.errors import ToolError
from sekisho.harness import recovery
from sekisho.harness.frame import Frame
from sekisho.harness.judge import Case, judge, unavailable
from sekisho.harness.offer import open_step, unmet_term
from sekisho.harness.results import Failure, abandon, close, deliver, hold, refuse
from sekisho.harness.rules import reraise_cancellation
from sekisho.harness.run import Halted, Interrupt, Paused, log
from sekisho.harness.steps import UNDOING, ToolContext
from sekisho.transcript import Called, Decision, Reply, Suspended, Verdict

MAX_CALLS_PER_REPLY = 256


async def pass_reply(frame: Frame, reply: Reply) -> None:
    """Give each call of a reply its result, or raise an `Interrupt`."""
    if frame.step_disabled is None:  # The reply is from before a pause, or the runtime's own.
        await open_step(frame)
    cases = []
    for number, call in enumerate(reply.calls):
        state = frame.ledger.calls[call.id]
        if state.result:
            continue
        if reply.stop != "done":
            close(frame.run, frame.scope, call, "error", "Not run, because the reply did not end cleanly.")
        elif number >= MAX_CALLS_PER_REPLY:
            close(frame.run, frame.scope, call, "error", f"Not run: a reply can make {MAX_CALLS_PER_REPLY} calls.")
        elif call.name in frame.setup.tools:
            cases.append(Case(frame.site, call, frame.setup.tools[call.name], from_model=True))
        elif state.called:
            abandon(frame.run, [state], "The agent no longer has this tool.")
        else:
            close(frame.run, frame.scope, call, "error", unavailable(frame.site, call.name))
    await pass_calls(cases)


async def pass_calls(cases: list[Case]) -> None:
    """Judge all the calls, then run them in order: adjacent reads together, anything else alone."""
    waiting = await _admit(cases)
    while waiting:
        reads = list(itertools.takewhile(lambda case: case.tool.effect == "read", waiting))
        group, waiting = (reads, waiting[len(reads) :]) if reads else (waiting[:1], waiting[1:])
        async with contextlib.nullcontext() if reads else group[0].site.alone:
            try:
                group = await _admit(group)
            except Paused:
                await _admit(waiting)  # So that one pause reports all that is pending.
                raise
            await _run_together(group)
        if any(case.tool.final and case.from_model and _succeeded(case) for case in group):
            states = [case.state for case in waiting if case.state]
            return abandon(group[0].site.frame.run, states, "An earlier call ended the run.")
    return None


def _succeeded(case: Case) -> bool:
    return bool(case.state and case.state.result and case.state.result.status == "ok")


async def _admit(cases: list[Case]) -> list[Case]:
    """The calls that may run, each judged since the last thing that could change its verdict."""
    if not cases:
        return cases
    frame = cases[0].site.frame
    stale = [case for case in cases if case.judged_at != frame.ledger.changes]
    while stale:
        frame.check()
        held = [case for case in stale if await _decide(case)]
        frame.check()
        stale = [case for case in held if await _ask_approver(case)]
    frame.check()
    if any(case.asked.id in frame.run.pending for case in cases):
        raise Paused
    return [case for case in cases if not (case.state and case.state.result)]


async def _decide(case: Case) -> bool:
    """Reach a verdict and record it. True if the call now waits for approval."""
    run = case.site.frame.run
    run.pending.pop(case.asked.id, None)
    verdict = await recovery.recover(case)
    if case.state and case.state.result:
        return False
    if case.state and case.state.answer_to("approval") is False and case.state.held and case.state.held.call:
        case.shown, verdict = case.state.held.call, Verdict("deny", "A person rejected this call.", ("approval",))
    try:
        verdict = verdict or await judge(case) or recovery.repeats(case)
    except ToolError as error:
        if not (case.state and case.state.called):
            close(run, case.site.parent, case.asked, "error", str(error))
            return False
        verdict = Verdict("deny", str(error), ("contract",))
    if verdict and verdict.kind == "deny" and case.state and case.state.in_doubt:
        verdict = recovery.uncertain(f"{recovery.INTERRUPTED} It cannot be repeated: {verdict.reason}")
    if verdict and verdict.kind in ("approval", "uncertain"):
        hold(case, verdict)
    elif verdict and case.state and case.state.in_doubt:
        run.add(verdict.replace(call=case.shown), case.site.parent)  # Its result will say that it is uncertain.
    elif verdict:
        refuse(case, verdict)
    return verdict is not None and verdict.kind == "approval"


async def _ask_approver(case: Case) -> bool:
    """True if the agent's approver has decided. If it fails, the call stays pending."""
    frame = case.site.frame
    if frame.approver is None:
        return False
    await frame.run.save()
    try:
        async with frame.run.asking:
            answer = await invoke(frame.approver, frame.run.pending[case.asked.id])
    except Exception:
        log.exception("The approver failed, so the call stays pending.")
        return False
    if isinstance(answer, bool):
        frame.run.add(Decision(case.asked.id, answer), case.site.parent)
    return isinstance(answer, bool)


async def _run_together(cases: Sequence[Case]) -> None:
    if len(cases) == 1:
        return await _run(cases[0])
    # No call is cut short by another's pause or halt: each is left in a state that the transcript can tell.
    outcomes = await asyncio.gather(*map(_run, cases), return_exceptions=True)
    errors = [outcome for outcome in outcomes if outcome is not None]
    if errors:
        raise min(errors, key=lambda error: (isinstance(error, Paused), isinstance(error, Halted)))
    return None


async def _run(case: Case) -> None:
    frame, run = case.site.frame, case.site.frame.run
    frame.check()
    if not (case.state and case.state.called) and (unmet := unmet_term(frame, case.tool)):
        return refuse(case, Verdict("deny", unmet, ("contract",)))  # A read beside this one took the last turn.
    was_in_doubt = bool(case.state and case.state.in_doubt)
    run.add(Called(case.shown, case.tool.effect, case.guards), case.site.parent)
    if case.tool.effect != "read":
        await run.save()
        if frame.ending():
            if not was_in_doubt:
                run.add(Suspended(case.asked.id), case.site.parent)
            raise Halted
    while not await _attempt(case):
        frame.check()
    await run.save()
    return frame.check()


async def _attempt(case: Case) -> bool:
    """Run the tool once. False if it should run again."""
    frame, run, ctx = case.site.frame, case.site.frame.run, ToolContext(case, pass_calls)
    value, timed_out = await _invoke(case, ctx)
    verdict, state = ctx.ruling.strictest(), frame.ledger.calls[case.asked.id]
    returned = not isinstance(value, Failure | Interrupt)
    if timed_out and case.tool.effect == "write":
        hold(case, recovery.uncertain(f"{value} It may or may not have taken effect."))
        raise Paused
    if verdict and verdict.kind == "terminate" and not returned:
        refuse(case, verdict)
        raise Halted
    if ctx.paused or (isinstance(value, Interrupt) and not verdict) or recovery.hold_strays(run, state):
        run.add(Suspended(case.asked.id), case.site.parent)
        raise Halted if frame.ending() or run.failure else Paused
    if verdict and verdict.kind == "approval" and not returned:
        run.add(Suspended(case.asked.id), case.site.parent)
        hold(case, verdict)
        return await _after_approval(case)
    if verdict and not returned:
        refuse(case, verdict.replace(reason=verdict.reason + await _undo(case, ctx)))
        return True
    if not returned or ctx.undoing:
        value = Failure(f"{UNDOING if returned else value}{await _undo(case, ctx)}")
        ctx.ruling.drafts.clear()
    abandon(run, state.descendants(), "The call that it was part of is over.")
    async with run.settling:
        if _overtaken(ctx) and case.tool.effect == "read":
            return False
        await (run.stand_in.deliver if run.stand_in else deliver)(case, value, ctx.ruling)
    return True


def _overtaken(ctx: ToolContext) -> bool:
    """Whether another call changed a part of the state that this one changed too, from a value now out of date."""
    with contextlib.suppress(ValueError):  # A state that cannot be stored is reported when it is recorded.
        return any([draft.refresh() for draft in ctx.ruling.drafts.values()])  # noqa: C419 - every one is refreshed
    return False


async def _after_approval(case: Case) -> bool:
    """The tool itself asked for approval."""
    if not await _ask_approver(case):
        raise Paused
    case.judged_at = -1
    for admitted in await _admit([case]):
        await _run(admitted)
    return True


async def _undo(case: Case, ctx: ToolContext) -> str:
    try:
        return await ctx.undo()
    except Interrupt:
        case.site.frame.run.add(Suspended(case.asked.id), case.site.parent)
        raise


async def _invoke(case: Case, ctx: ToolContext) -> tuple[Any, bool]:
    """What the function returned, a `Failure`, or the `Interrupt` that unwound it; and whether it timed out."""
    tool, stand_in = case.tool, case.site.frame.run.stand_in
    function = stand_in.function_for(case, ctx) if stand_in else tool.handler.function
    if tool.effect == "write" and not is_async(function):
        function = recovery.tracked(function, ctx.idempotency_key)
    value: Any = None
    failure: BaseException | None = None
    try:
        async with asyncio.timeout(tool.timeout) if tool.timeout else contextlib.nullcontext():
            try:
                value = await invoke(function, **tool.handler.keywords(case.call.args, ctx))
            except BaseException as error:
                failure = error
            task = asyncio.current_task()
            await ctx.join(cancel=bool(task and task.cancelling()))
            if failure:
                reraise_cancellation(failure)
    except TimeoutError:
        return Failure(f"{tool.name} timed out after {tool.timeout:g} s."), True
    if failure is None:
        return value, False
    while isinstance(failure, BaseExceptionGroup):
        failure = (failure.subgroup(Interrupt) or failure).exceptions[0]
    if isinstance(failure, Interrupt):
        return failure, False
    log.info("%s raised.", tool.name, exc_info=failure)
    message = str(failure) if isinstance(failure, ToolError) else f"{type(failure).__name__}: {failure}"
    return Failure(message.removesuffix(": ")), isinstance(failure, TimeoutError)

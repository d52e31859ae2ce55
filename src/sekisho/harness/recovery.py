"""Guarantee 8: a write that may already have happened runs only once it is known to be safe."""

from collections.abc import Callable
from typing import Any

from sekisho.harness.judge import Case
from sekisho.harness.ledger import CallState
from sekisho.harness.results import CONFIRMED, abandon, close, deliver
from sekisho.harness.rules import RuleContext, Ruling, consult
from sekisho.harness.run import Run
from sekisho.transcript import Call, Decision, Pending, Verdict

INTERRUPTED = "It started and did not finish, so it may or may not have taken effect."

# Threads cannot be stopped. These are the idempotency keys of writes whose thread was given up on and still runs.
_running: set[str] = set()


def uncertain(reason: str = INTERRUPTED) -> Verdict:
    return Verdict("uncertain", reason, ("recovery",))


def tracked(function: Callable[..., Any], key: str) -> Callable[..., Any]:
    _running.add(key)

    def call(**keywords: Any) -> Any:
        try:
            return function(**keywords)
        finally:
            _running.discard(key)

    return call


async def recover(case: Case) -> Verdict | None:
    """Deal with an earlier attempt at this call. None if that ended the call, or if it may now be judged afresh."""
    state, run = case.state, case.site.frame.run
    if state is None or not (state.in_doubt or state.answer_to("uncertain") is not None):
        return None
    recorded = state.called.call if state.called else (state.held and state.held.call) or state.call
    try:
        case.take(recorded.args, from_json=True)
    except Exception:  # The tool has changed since. A person can still say what happened.
        case.call = case.shown = recorded
    ctx = RuleContext(case.site, "recover", Ruling(), case.site.frame, case.tool, case.asked.id)
    if state.answer_to("uncertain"):
        abandon(run, state.descendants(), "The call that it was part of is over.")
        run.validated[case.asked.id] = case.call
        close(run, case.site.parent, case.asked, "ok", CONFIRMED)
    elif ctx.idempotency_key in _running:
        return uncertain("It timed out or was cancelled, and is still running in this process.")
    elif state.in_doubt and case.tool.recoveries:
        return await _ask_tool(case, ctx)
    elif state.in_doubt and not case.tool.idempotent:
        return uncertain()
    return None


async def _ask_tool(case: Case, ctx: RuleContext) -> Verdict | None:
    frame, recovery = case.site.frame, case.tool.recoveries[-1]
    value = await consult(ctx, frame.setup.hook_timeout, recovery.function, **recovery.keywords(case.call.args, ctx))
    if verdict := ctx.ruling.strictest():
        return uncertain(f"{INTERRUPTED} {verdict.reason}")
    if value is None:
        frame.run.add(Verdict("uncertain", INTERRUPTED, (recovery.name,), case.shown), case.site.parent)
        frame.run.add(Decision(case.asked.id, False), case.site.parent)
    else:
        abandon(frame.run, case.state.descendants() if case.state else (), "The call that it was part of is over.")
        async with frame.run.settling:
            await deliver(case, value, ctx.ruling)
    return None


def repeats(case: Case) -> Verdict | None:
    """Whether an allowed call may be a second go at a write that has another id."""
    ledger, state, call = case.site.frame.ledger, case.state, case.shown
    if state and (state.called or state.answer_to("uncertain") is False or state.approvals):
        return None
    if any((earlier.name, earlier.args) == (call.name, call.args) for earlier in ledger.unresolved):
        return uncertain("The same call was interrupted earlier in this thread, and may have taken effect then.")
    if not case.from_model and case.site.resumed:
        for step in case.site.resumed.values():
            if step.call.name == call.name and step.called and step.called.effect != "read":
                return uncertain(
                    f"Before it was interrupted, the calling tool made this step with other arguments "
                    f"({step.called.call.args}). This one may repeat it."
                )
    return None


def hold_strays(run: Run, state: CallState) -> bool:
    """Hold the writes inside a call that were cut short and that it did not come back to. True if there are any."""
    strays = [each for each in state.descendants() if each.in_doubt and not each.answer_to("uncertain")]
    for stray in strays:
        hold_interrupted(run, stray)
    return bool(strays)


def hold_interrupted(run: Run, state: CallState) -> None:
    call: Call = state.called.call if state.called else state.call
    if not state.held or state.held.kind != "uncertain" or state.answer is not None:
        run.add(uncertain().replace(call=call), state.parent)
    run.pending.setdefault(call.id, Pending(call, INTERRUPTED, "uncertain"))

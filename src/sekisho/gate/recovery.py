"""Guarantee 8: a write that may already have happened runs only once it is known to be safe."""

from collections.abc import Callable
from typing import Any

from sekisho.errors import ToolError
from sekisho.forks import PerProcess
from sekisho.gate.call import GatedCall
from sekisho.gate.context import RuleContext
from sekisho.gate.deliver import deliver
from sekisho.gate.judge import judge
from sekisho.gate.outcome import Allowed, Held, Invalid, Outcome, Refused, Returned, Uncertain, record
from sekisho.gate.rules import consult
from sekisho.gate.ruling import Ruling
from sekisho.run.calls import CallState
from sekisho.run.questions import INTERRUPTED, ask, uncertain
from sekisho.transcript import Decision

STILL_RUNNING = "It timed out or was cancelled, and is still running in this process."
NEVER_THE_SAME = (
    "{} was not called this time. Its caller gives it other arguments each time that it goes on after a pause, so no "
    "answer can settle it. Use no clock and nothing random in a step's arguments, or get those from an earlier step."
)

# Threads cannot be stopped. These are the idempotency keys of writes whose thread was given up on and still runs.
_running: PerProcess[set[str]] = PerProcess(set)


def tracked(function: Callable[..., Any], key: str) -> Callable[..., Any]:
    _running.get().add(key)

    def call(**keywords: Any) -> Any:
        try:
            return function(**keywords)
        finally:
            _running.get().discard(key)

    return call


def is_still_running(call: GatedCall) -> bool:
    return bool(_running.get()) and _context(call).idempotency_key in _running.get()


async def recover(call: GatedCall) -> None:
    """Deal with a write that started and did not finish. It ends, waits for word, or may be tried again."""
    if is_still_running(call):
        record(call, Uncertain(STILL_RUNNING))
    elif call.tool.recoveries:
        await _ask_tool(call)
    elif call.tool.idempotent:
        await _judge_retry(call)
    else:
        record(call, Uncertain(INTERRUPTED))


async def _ask_tool(call: GatedCall) -> None:
    run, recovery, ctx = call.run, call.tool.recoveries[-1], _context(call)
    try:
        call.take_arguments()
    except ToolError as error:  # The tool has changed since. A person can still say what happened.
        return record(call, Uncertain(f"{INTERRUPTED} {error}"))
    value = await consult(ctx, call.scope.config.hook_timeout, recovery.function, **recovery.keywords(call.args, ctx))
    if ctx.ruling.verdicts:
        record(call, Uncertain(f"{INTERRUPTED} {ctx.ruling.verdicts[0].reason}"))
    elif value is not None:
        async with run.settling:
            await deliver(call, Returned(value), ctx.ruling)
    else:  # The function answers in a person's place: it did not happen.
        if call.phase != "uncertain":
            ask(run, call.state.call, call.caller.parent, [uncertain(by=recovery.name)])
        run.add(Decision(call.id, False, call.state.open_questions[-1].id, recovery.name), call.caller.parent)
    return None


async def _judge_retry(call: GatedCall) -> None:
    """An idempotent write is simply made again. If the rules now object, someone must say what became of it."""
    match judgement := await judge(call):
        case Allowed():
            call.is_allowed = True
        case Refused(verdict) if verdict.kind == "terminate":
            call.run.add(verdict.replace(call=call.state.call), call.caller.parent)  # Its result will say "uncertain".
        case _:
            record(call, Uncertain(f"{INTERRUPTED} It cannot simply be repeated: {_objection(judgement)}"))


def _objection(judgement: Invalid | Refused | Held) -> str:
    return " ".join(each.reason for each in judgement.questions) if isinstance(judgement, Held) else judgement.text


def unless_repeat(call: GatedCall) -> Outcome:
    """Hold an allowed call that may be a second go at a write which has another id."""
    state, shown = call.state, call.shown
    if state.called and is_still_running(call):
        return Uncertain(STILL_RUNNING)
    doubted = [question.call.args for question in state.questions if question.verdict.kind == "uncertain"]
    if call.scope.ledger.unresolved_like(shown) and not state.started_as(shown) and shown.args not in doubted:
        reason = "The same call was interrupted earlier in this thread, and may have taken effect then."
        return Held([uncertain(reason)])
    if state.called or doubted:
        return Allowed()
    for step in _not_come_back_to(call):
        if step.called and step.called.effect != "read":
            reason = (
                f"Before it was interrupted, the calling tool made this step with other arguments ({step.call.args}). "
                "This one may repeat it."
            )
            return Held([uncertain(reason)])
    return Allowed()


def is_never_the_same(call: GatedCall) -> bool:
    """Whether a new step stands in for others that people answered in vain, so that asking again would never end."""
    if not call.caller.earlier_steps or call.state.called or call.state.questions:
        return False
    answered = [step for step in _not_come_back_to(call) if _is_answered(step)]
    # Parallel branches may just be on their way to their steps, unless a whole attempt has passed one by for another.
    return bool(answered) and min(step.answered_in for step in answered) < max(step.made_in for step in answered)


def _not_come_back_to(call: GatedCall) -> list[CallState]:
    """The steps of the same tool that an earlier attempt of the caller asked for, and this one has not."""
    return [step for step in call.caller.earlier_steps.values() if step.call.name == call.tool.name]


def _is_answered(step: CallState) -> bool:
    is_still_asking = any(each.open_questions for each in (step, *step.descendants()))
    return step.answered_in > 0 and not step.result and not is_still_asking


def _context(call: GatedCall) -> RuleContext:
    return RuleContext(call.caller, "recover", Ruling(call.scope.ledger), call.scope, call.tool, call.state.call)

"""Bringing calls to the point where they may start: verdicts, questions, and the approver's answers."""

import contextlib
from collections.abc import Sequence

from sekisho.concurrency import invoke
from sekisho.errors import ToolError
from sekisho.gate import recovery
from sekisho.gate.call import GatedCall
from sekisho.gate.deliver import deliver_confirmed
from sekisho.gate.judge import judge
from sekisho.gate.outcome import Allowed, Held, Invalid, Judgement, LeftWaiting, Outcome, Refused, record
from sekisho.run import questions
from sekisho.run.calls import Question
from sekisho.run.run import Paused, log, pending_of
from sekisho.run.waiting import is_waiting
from sekisho.transcript import Verdict

MAX_APPROVER_QUESTIONS = 100  # About one call. It stops an approver that says yes to a reason that keeps changing.


async def admit(calls: Sequence[GatedCall], later: Sequence[GatedCall] = ()) -> list[GatedCall]:
    """Those of the calls that may start, each judged since the last thing that could change its verdict.

    Raises `Paused` while a question is open about any of them, or about one of the `later` calls of their batch.
    """
    scope = calls[0].scope
    while True:
        for call in calls:
            await _decide(call)
        scope.check()
        if not [call for call in (*calls, *later) if call.waits_for]:
            return [call for call in calls if call.is_allowed]
        if any(call.phase == "held" for call in (*calls, *later)):
            await _look_ahead(later)
        if waiting := [call for call in (*calls, *later) if call.waits_for]:
            answered = [await _ask_approver(call, question) for call in waiting for question in call.waits_for]
            if not any(answered):
                _leave_waiting_or_pause(waiting)


def _leave_waiting_or_pause(calls: Sequence[GatedCall]) -> None:
    if not (left := [call for call in calls if call.can_be_left_waiting]):
        raise Paused
    for call in left:
        record(call, LeftWaiting([question.verdict.reason for question in call.waits_for]))


async def _decide(call: GatedCall) -> None:
    """Take a call as far as it can go without starting. Each phase has one thing to do."""
    if call.judged_at == call.scope.ledger.changes or call.scope.must_halt:
        return
    call.is_allowed = False
    match call.phase:
        case "ready" | "held" | "running" | "suspended":
            record(call, outcome := _unless_repeat(call, await judge(call)))
            call.is_allowed = isinstance(outcome, Allowed)
        case "uncertain" if call.was_attempted:
            pass  # Its request may still be on its way, so not even an idempotent write is tried again at once.
        case "writing" | "interrupted" | "uncertain":
            await recovery.recover(call)
            if call.state.phase == "ready":
                await _decide(call)
        case "rejected":
            _reject(call)
        case "confirmed":
            await deliver_confirmed(call)
        case "duplicate" | "asking" | "ended":
            pass  # Only an answer moves the first two on.


def _unless_repeat(call: GatedCall, judgement: Judgement) -> Outcome:
    """A call that the rules do not refuse may still be a second go at one that waits, or that may have happened."""
    ledger = call.scope.ledger
    is_new = ledger.waiting and call.from_model and not (call.state.called or call.state.questions)
    if is_new and isinstance(judgement, Allowed | Held) and is_waiting(ledger, call.asked, call.shown):
        return LeftWaiting(["The same call was made before."])
    if isinstance(judgement, Allowed | Held) and recovery.is_never_the_same(call):
        return Invalid(recovery.NEVER_THE_SAME.format(call.tool.name))
    return recovery.unless_repeat(call) if isinstance(judgement, Allowed) else judgement


def _reject(call: GatedCall) -> None:
    """A workflow that has made steps is let in once more, but only as far as its question, so that it can undo them."""
    state = call.state
    assert state.rejection
    if state.children and call.tool.effect == "workflow" and not call.tool.language:
        with contextlib.suppress(ToolError):
            call.take_arguments()
            call.is_allowed = True
            return
    reason = questions.rejection_reason(state.rejection)
    record(call, Refused(Verdict("deny", reason, ("approval",), state.call), f"Denied: {reason}"))


async def _look_ahead(later: Sequence[GatedCall]) -> None:
    """Ask now what the rest of the batch will need, so that one pause reports it all. Refusals wait for their turn."""
    for call in later:
        if call.phase in ("ready", "held") and call.judged_at != call.scope.ledger.changes:
            judgement = await judge(call)
            record(call, _unless_repeat(call, judgement) if isinstance(judgement, Held) else Allowed())
            call.forget_verdict()


async def _ask_approver(call: GatedCall, question: Question) -> bool:
    """True if the agent's approver has answered. If it fails, the question stays open."""
    run, approver = call.run, call.scope.approver
    was_asked, is_endless = question.id in call.put_to_approver, len(call.state.questions) > MAX_APPROVER_QUESTIONS
    is_outdated = not question.is_open or call.state.edit is not None  # By the answer just before.
    if approver is None or was_asked or is_endless or is_outdated:
        return False
    call.put_to_approver.add(question.id)
    await run.save()
    try:
        async with run.asking:
            answer = await invoke(approver, pending_of(question).replace(call=run.typed(question.call, call.tool)))
        # An approver that says True to everything means "run it", never "it took effect".
        if answer is None or (isinstance(answer, bool) and question.verdict.kind != "approval"):
            return False
        questions.check_edit(call.tool, question, decision := questions.decision_for(question, answer))
    except Exception:
        log.exception("The approver failed, so the question stays open.")
        return False
    too_late = questions.expiries([question])
    run.add(too_late[0] if too_late else decision, call.caller.parent)
    return True

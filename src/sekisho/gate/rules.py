"""Guarantee 2: asking a rule, so that whatever goes wrong in it counts as a refusal."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from sekisho.concurrency import OverdueError, invoke_by
from sekisho.errors import ToolError
from sekisho.gate.call import GatedCall
from sekisho.gate.context import RuleContext
from sekisho.gate.ruling import Ruling
from sekisho.journal.edits import sharing
from sekisho.run import state
from sekisho.run.labels import Labels
from sekisho.run.run import Interrupt, Run, log
from sekisho.run.scope import Caller, Hook
from sekisho.transcript import Labelled, StateChange, Verdict


def reraise_cancellation(error: BaseException | None = None) -> None:
    """Let a real cancellation through, even one that user code swallowed. All else is that code's own failure."""
    task = asyncio.current_task()
    if task and task.cancelling():
        raise asyncio.CancelledError
    if isinstance(error, KeyboardInterrupt | GeneratorExit):
        raise error


async def consult(ctx: RuleContext, timeout: float, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What a rule returns. Its verdicts are in `ctx.ruling`, with a denial added if it crashed or was late."""
    ruling, clock, value, failure = ctx.ruling, ctx.owner.run.loop.time, None, None
    deadline, said = clock() + timeout, len(ruling.verdicts)
    try:
        value = await invoke_by(deadline, function, *args, **kwargs)
    except BaseException as error:
        failure = error
    reraise_cancellation(failure)
    if isinstance(failure, OverdueError) or clock() >= deadline:  # No timer can stop a rule that blocks the loop.
        ruling.say("deny", f"The check {ctx.name} took over {timeout:g} s.", ctx.name)
    elif isinstance(failure, ToolError):
        ruling.say("deny", str(failure), ctx.name)
    elif failure and not (isinstance(failure, Interrupt) and _refused(ruling.verdicts[said:], ctx)):
        # Only the type goes on: the message may quote the very result that the rule was to filter.
        log.error("%s failed, which counts as a refusal.", ctx.name, exc_info=failure)
        ruling.say("deny", f"The check {ctx.name} failed with {type(failure).__name__}.", ctx.name)
    if failure or not (value is None or value is True) or len(ruling.verdicts) > said:
        ruling.quoted |= ctx.read
    return value


def _refused(new: list[Verdict], ctx: RuleContext) -> bool:
    return any(verdict.kind != "approval" and verdict.by == (ctx.name,) for verdict in new or ctx.ruling.verdicts)


async def pass_through(
    hooks: Iterable[Hook], value: Any, caller: Caller, ruling: Ruling, call: GatedCall | None = None
) -> Any:
    """Hand a value from hook to hook, each of which may replace it. Approval is only for calls, so here it denies."""
    tool, about = (call.tool, call.state.call) if call else (None, None)
    for hook in hooks:
        ctx = RuleContext(caller, hook.name, ruling, hook.owner, tool, about)
        subject = [caller.scope.run.typed(about, tool)] if about else []
        replacement = await consult(ctx, hook.timeout, hook.function, *subject, value, ctx)
        value = value if replacement is None else replacement
        if ctx.read and not isinstance(value, str):  # It may have changed the value in place.
            ruling.quoted |= ctx.read
    if ruling.verdicts:
        ruling.deny_questions()
    return value


async def state_changes(
    caller: Caller, ruling: Ruling, by: str, labels: Labels = frozenset(), *, after_write: bool = False
) -> list[StateChange]:
    """The ruling's changes to state, once `before_state_update` lets them through; else a verdict in the ruling."""
    if not ruling.drafts:
        return []
    ledger = caller.scope.ledger
    accepted, own = [], Ruling(ledger)
    try:
        for draft in list(ruling.drafts.values()):
            if change := draft.change():
                accepted.append(await _vetted(caller, draft, change.replace(by=by, parent=draft.scope), own))
    except state.UnstorableError as error:
        log.error("What %s, or a hook after it, changed in the state is lost: %s", by, error)
        # To go on after a write would leave the rules judging by a state that knows nothing of it.
        own.say("terminate" if after_write else "deny", str(error), "state")
    except state.StateError as error:
        if after_write:  # The model may yet give a value that fits, so the run goes on.
            log.warning("%s ran, and its changes to the state are lost: %s", by, error)
        own.say("deny", str(error), "state")
    ruling.verdicts += own.verdicts
    labels |= ruling.read | own.quoted | ledger.labels.reaching(caller.parent)
    if own.verdicts:
        ruling.quoted |= ruling.read | own.quoted  # The refusal may quote the values.
        return []
    return [change.replace(labels=tuple(sorted(labels))) for change in accepted if change.changes or change.removed]


async def _vetted(caller: Caller, draft: state.Draft, change: StateChange, ruling: Ruling) -> StateChange:
    hooks = [hook for hook in caller.scope.hooks["before_state_update"] if hook.owner.state_id == draft.scope]
    values = await pass_through(hooks, change.changes | dict.fromkeys(change.removed), caller, ruling)
    if not isinstance(values, dict):
        raise state.StateError("before_state_update must return a dict of changes, or None.")
    values = state.dump(values, None)
    removed = tuple(key for key in change.removed if key in values and values[key] is None)
    changes = {key: value for key, value in values.items() if key not in removed}
    if draft.type:
        state.check(caller.scope.ledger.conversations[draft.scope].state, changes, draft.type)
    return change.replace(changes=changes, removed=removed)


def record_changes(run: Run, changes: Iterable[StateChange]) -> None:
    for change in changes:
        run.add(sharing(change, run.ledger.conversations[change.parent].state), change.parent)


def record_labels(run: Run, parent: str, labels: Labels) -> None:
    """Labelled content has reached a call or an agent by way of a rule or the state."""
    if not labels:
        return
    # A call's result is sealed by its own labels, even where its caller has them already.
    known = run.ledger.labels.read_by if run.ledger.seals else run.ledger.labels.accounted_for
    if new := labels - known(parent):
        run.add_from_any_thread(Labelled(tuple(sorted(new))), parent)

"""Guarantee 2: asking a rule, so that whatever goes wrong in it counts as a refusal."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NoReturn

from sekisho.concurrency import invoke, within
from sekisho.errors import DefinitionError, ToolError
from sekisho.harness import state
from sekisho.harness.frame import Frame, Hook, Site
from sekisho.harness.run import Interrupt, log
from sekisho.text import valid_text
from sekisho.tools.content import restore
from sekisho.tools.context import Context
from sekisho.tools.contract import Tool, ToolLike
from sekisho.transcript import Call, Disabled, Entry, Label, StateChange, Usage, Verdict

_STRICTNESS = ("approval", "deny", "terminate")


class Ruling:
    """What the rules asked about one matter have said and changed."""

    __slots__ = ("disabled", "drafts", "verdicts")

    def __init__(self) -> None:
        self.verdicts: list[Verdict] = []
        self.drafts: dict[tuple[str, Any], state.Draft] = {}
        self.disabled: list[str] = []

    def say(self, kind: Literal["approval", "deny", "terminate"], reason: str, by: str) -> None:
        if (verdict := Verdict(kind, valid_text(str(reason)), (by,))) not in self.verdicts:
            self.verdicts.append(verdict)

    def strictest(self) -> Verdict | None:
        """All the verdicts of the strictest kind, as one."""
        if not self.verdicts:
            return None
        kind = max((verdict.kind for verdict in self.verdicts), key=_STRICTNESS.index)
        same = [verdict for verdict in self.verdicts if verdict.kind == kind]
        reason = " ".join(dict.fromkeys(verdict.reason for verdict in same))
        return Verdict(kind, reason, tuple(dict.fromkeys(verdict.by[0] for verdict in same)))


class RuleContext(Context[Any]):
    """The context of a guard, hook or view policy. `owner` is the agent whose state it sees."""

    __slots__ = ("_call_id", "_tool", "name", "owner", "ruling", "site")

    def __init__(
        self, site: Site, name: str, ruling: Ruling, owner: Frame, tool: Tool | None = None, call_id: str = ""
    ) -> None:
        self.site, self.name, self.ruling, self.owner = site, name, ruling, owner
        self._tool, self._call_id = tool, call_id

    @property
    def state(self) -> Any:
        return self.state_as(self.owner.state_type)

    def state_as(self, type_: Any) -> Any:
        key = scope, type_ = self.owner.state_scope, type_
        if key not in self.ruling.drafts:
            self.ruling.drafts[key] = state.Draft(scope, self.owner.ledger.conversations[scope], type_)
        return self.ruling.drafts[key].value

    @property
    def calls(self) -> Sequence[Call]:
        return self.owner.run.completed_calls()

    def result_of(self, call: Call) -> Any:
        result = self.owner.ledger.calls[call.id].result
        return restore(result) if result and result.status == "ok" else None

    @property
    def tool(self) -> Tool:
        if self._tool is None:
            raise DefinitionError(f"{self.name} is not about a call, so it has no ctx.tool.")
        return self._tool

    @property
    def labels(self) -> frozenset[Label]:
        return self.owner.ledger.labels_reaching(self.site.parent) | self.owner.ledger.labels_within(
            self._call_id or self.site.parent
        )

    @property
    def usage(self) -> Usage:
        return self.owner.ledger.usage.get("", Usage())

    @property
    def transcript(self) -> Sequence[Entry]:
        return tuple(self.owner.ledger.entries)

    @property
    def run_id(self) -> str:
        return self.owner.run.id

    @property
    def conversation(self) -> str:
        return f"{self.owner.run.thread}:{self.site.frame.scope}"

    @property
    def idempotency_key(self) -> str:
        import uuid

        # The start time tells apart two runs that were given the same id, in two journals.
        started = self.owner.ledger.conversations[""].started
        return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{self.run_id}:{started and started.time}:{self._call_id}"))

    def disable_tool(self, name: str | Tool) -> None:
        self.ruling.disabled.append(name if isinstance(name, str) else name.name)

    def deny(self, reason: str) -> NoReturn:
        self.ruling.say("deny", reason, self.name)
        raise Interrupt

    def require_approval(self, reason: str) -> None:
        self.ruling.say("approval", reason, self.name)

    def terminate(self, reason: str) -> NoReturn:
        self.ruling.say("terminate", reason, self.name)
        raise Interrupt

    async def call(self, tool: ToolLike | str, /, **args: Any) -> Any:
        raise DefinitionError(f"{self.name} used ctx.call, which is for tools. Rules only look and decide.")

    def compensate(self, tool: ToolLike | str, /, **args: Any) -> None:
        raise DefinitionError(f"{self.name} used ctx.compensate, which is for tools. Rules only look and decide.")


def reraise_cancellation(error: BaseException | None = None) -> None:
    """Let a real cancellation through, even one that user code swallowed. All else is that code's own failure."""
    task = asyncio.current_task()
    if task and task.cancelling():
        raise asyncio.CancelledError
    if isinstance(error, KeyboardInterrupt | GeneratorExit):
        raise error


async def consult(ctx: RuleContext, timeout: float, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What a rule returns. Its verdicts are in `ctx.ruling`, with a denial added if it crashed or was late."""
    began, said, value, failure = time.monotonic(), len(ctx.ruling.verdicts), None, None
    try:
        value = await within(timeout, invoke(function, *args, **kwargs))
    except BaseException as error:
        failure = error
    reraise_cancellation(failure)
    if time.monotonic() - began >= timeout:
        ctx.ruling.say("deny", f"The check {ctx.name} took over {timeout:g} s.", ctx.name)
    elif isinstance(failure, ToolError):
        ctx.ruling.say("deny", str(failure), ctx.name)
    elif failure and not (isinstance(failure, Interrupt) and _refused(ctx.ruling.verdicts[said:], ctx)):
        # Only the type goes on: the message may quote the very result that the rule was to filter.
        log.error("%s failed, which counts as a refusal.", ctx.name, exc_info=failure)
        ctx.ruling.say("deny", f"The check {ctx.name} failed with {type(failure).__name__}.", ctx.name)
    return value


def _refused(new: list[Verdict], ctx: RuleContext) -> bool:
    return any(verdict.kind != "approval" and verdict.by == (ctx.name,) for verdict in new or ctx.ruling.verdicts)


async def pass_through(
    hooks: Iterable[Hook], value: Any, site: Site, ruling: Ruling, call: Call | None = None, tool: Tool | None = None
) -> Any:
    """Hand a value from hook to hook, each of which may replace it. Approval is only for calls, so here it denies."""
    for hook in hooks:
        ctx = RuleContext(site, hook.name, ruling, hook.owner, tool, call.id if call else "")
        replacement = await consult(ctx, hook.timeout, hook.function, *([call] if call else []), value, ctx)
        value = value if replacement is None else replacement
    for verdict in [verdict for verdict in ruling.verdicts if verdict.kind == "approval"]:
        ruling.say("deny", f"{verdict.reason} (Approval can only be asked for before a call.)", verdict.by[0])
    return value


async def state_changes(site: Site, ruling: Ruling, by: str) -> list[StateChange]:
    """The ruling's changes to state, once `before_state_update` lets them through; else a verdict in the ruling."""
    accepted, own = [], Ruling()
    try:
        for draft in list(ruling.drafts.values()):
            if change := draft.change():
                accepted.append(await _vetted(site, draft, change.replace(by=by, parent=draft.scope), own))
    except state.StateError as error:
        own.say("deny", str(error), "state")
    ruling.verdicts += own.verdicts
    return [] if own.verdicts else [change for change in accepted if change.changes or change.removed]


async def _vetted(site: Site, draft: state.Draft, change: StateChange, ruling: Ruling) -> StateChange:
    hooks = [hook for hook in site.frame.hooks["before_state_update"] if hook.owner.state_scope == draft.scope]
    values = await pass_through(hooks, change.changes | dict.fromkeys(change.removed), site, ruling)
    if not isinstance(values, dict):
        raise state.StateError("before_state_update must return a dict of changes, or None.")
    values = state.dump(values, None)
    removed = tuple(key for key in change.removed if key in values and values[key] is None)
    changes = {key: value for key, value in values.items() if key not in removed}
    if draft.type:
        state.load(site.frame.ledger.conversations[draft.scope].state | changes, draft.type)
    return change.replace(changes=changes, removed=removed)


def record_changes(frame: Frame, ruling: Ruling, changes: Iterable[StateChange] = ()) -> None:
    for change in changes:
        frame.run.add(change, change.parent)
    for name in dict.fromkeys(ruling.disabled):
        if name not in frame.conversation.disabled:
            frame.add(Disabled(name))

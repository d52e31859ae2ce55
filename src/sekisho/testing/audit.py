"""Trying rules on calls that have already been made.

The record is folded into a ledger entry by entry, and wherever the gate would have judged a call, the gate's own judge
is asked. What happened stands: a call that is refused here still counts, with its result, for the calls after it.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import pydantic_core

from sekisho import transcript as t
from sekisho.agent import Agent
from sekisho.concurrency import block_on
from sekisho.errors import SekishoError
from sekisho.gate.call import GatedCall
from sekisho.gate.execute import starting
from sekisho.gate.judge import judge
from sekisho.gate.offer import no_such_tool, offered, unmet_term
from sekisho.gate.outcome import Held, Invalid, Refused
from sekisho.gate.rules import pass_through, record_changes, state_changes
from sekisho.gate.ruling import Ruling
from sekisho.loop.prepare import choose_agent, prepare_step
from sekisho.run import state as states
from sekisho.run.calls import ASIDE
from sekisho.run.config import AgentConfig
from sekisho.run.ledger import Ledger
from sekisho.run.lifecycle import ReadOnly
from sekisho.run.output import TEXT
from sekisho.run.run import Halted, Run
from sekisho.run.scope import AgentScope, Caller
from sekisho.testing.reach import reachable
from sekisho.tools.content import MAX_KEPT_CHARS, render, restore
from sekisho.tools.contract import Tool, ToolLike, in_run, to_tool

Recorded = Iterable[t.Entry] | Iterable[str | t.Call | tuple[t.Call, Any]]
Kind = Literal["approval", "deny", "terminate", "invalid"]


class Refusal(t.Record, frozen=True):
    """A call that the rules named in `by` would have held or refused.

    `position` is its index in the record, `ran` says whether it started there, and `parent` is the id of the workflow
    or sub-agent call inside which it was made.
    """

    call: t.Call
    kind: Kind
    reason: str
    by: tuple[str, ...]
    position: int
    ran: bool
    parent: str = ""

    def __str__(self) -> str:
        return f"{self.position}: {self.call.name}: {self.kind} by {', '.join(self.by)}: {self.reason}"


class Audit(t.Record, frozen=True):
    """How many `calls` were judged, and the `refusals` among them, in order.

    `unknown` names the inner tools whose contracts were not found. The harness has judged their calls, but no guard.
    """

    calls: int
    refusals: tuple[Refusal, ...]
    unknown: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [*map(str, self.refusals), f"{len(self.refusals)} of {self.calls} calls would be refused or held."]
        if self.unknown:
            lines.append(f"No contract was found for {', '.join(self.unknown)}, so only the harness judged those.")
        return "\n".join(lines)


def audit(
    agent: Agent, recorded: Recorded, *, state: Any = None, tools: Iterable[ToolLike] = (), deps: Any = None
) -> Audit:
    """Which recorded calls this agent's contracts and harness would refuse or hold. No tool and no model is run.

    Args:
        recorded: A transcript, or a list of `(call, result)` pairs. In a list, an exception is the result of a call
            that failed, and text is a prompt that begins a new run of the thread.
        state: Laid over the state that the record begins with.
        tools: The contracts of steps that cannot be found in their workflow's own code.
        deps: What the rules get as `ctx.deps`.
    """
    return block_on(aaudit(agent, recorded, state=state, tools=tools, deps=deps))


async def aaudit(
    agent: Agent, recorded: Recorded, *, state: Any = None, tools: Iterable[ToolLike] = (), deps: Any = None
) -> Audit:
    record = _read(recorded)
    auditor = _Auditor(agent, [entry for _, entry in record], state, [to_tool(each) for each in tools], deps)
    entered = in_run.set(True)  # So that a rule cannot call a tool directly either.
    try:
        for auditor.position, entry in record:
            await auditor.take(entry)
    finally:
        in_run.reset(entered)
    refusals = sorted(auditor.refusals.values(), key=lambda refusal: refusal.position)
    return Audit(len(auditor.calls), tuple(refusals), tuple(auditor.unknown))


def _read(recorded: Recorded) -> list[tuple[int, t.Entry]]:
    """Either kind of record as entries, each with the index that it came from."""
    if isinstance(recorded, str | Mapping) or not isinstance(recorded, Iterable):
        raise SekishoError("audit takes a transcript, such as result.transcript, or a list of (call, result) pairs.")
    items: list[Any] = list(recorded)
    if not items or not isinstance(items[0], t.Entry):
        return list(_as_transcript(items))
    if type(items[0]) is not t.Started or items[0].parent or not all(isinstance(item, t.Entry) for item in items):
        raise SekishoError("A transcript is audited whole: entries only, from the start of its thread.")
    return list(enumerate(items))


def _as_transcript(items: Sequence[Any]) -> Iterator[tuple[int, t.Entry]]:
    ids = {""}
    for position, item in enumerate(items):
        entries: list[t.Entry] = []
        if isinstance(item, str) or position == 0:
            entries += [t.Started(t.new_id(12), "recorded"), t.User(item if isinstance(item, str) else "")]
        if not isinstance(item, str):
            call, value = _pair(position, item)
            call = call.replace(id=t.new_id()) if call.id in ids else call  # Providers do reuse ids.
            ids.add(call.id)
            result = t.ToolResult(call.id, "", call.name, "error" if isinstance(value, Exception) else "ok")
            result = render(str(value) if isinstance(value, Exception) else value, Any, result, MAX_KEPT_CHARS)
            entries += [t.Requested(""), t.Reply(calls=(call,)), t.Called(call, "write"), result]
        yield from ((position, entry) for entry in entries)


def _pair(position: int, item: Any) -> tuple[t.Call, Any]:
    match item:
        case t.Call():
            return _pair(position, (item, None))
        case (t.Call(args=dict()) as call, value):
            return call.replace(args=pydantic_core.to_jsonable_python(call.args, fallback=str)), value
    raise SekishoError(f"Item {position} is neither a prompt nor a pair such as (call(name, **args), result).")


class _Auditor:
    """One pass over a record."""

    def __init__(self, agent: Agent, entries: Sequence[t.Entry], state: Any, tools: Sequence[Tool], deps: Any) -> None:
        self.position = 0
        self.calls: dict[str, GatedCall] = {}
        self.refusals: dict[str, Refusal] = {}
        self.unknown: dict[str, Tool] = {}
        self._lifecycle, self._state, self._given = agent._lifecycle, state, tools
        self._started = {entry.call.id: entry for entry in entries if type(entry) is t.Called}
        self._own_state = {entry.parent for entry in entries if type(entry) is t.StateChange}
        self._run = Run("", "audit", ReadOnly(), Ledger(), deps=deps)
        self._ledger = self._run.ledger
        self._scopes: dict[str, AgentScope] = {}
        self._steps: dict[Tool, dict[str, Tool]] = {}
        self._asked: dict[str, tuple[int, t.Call]] = {}
        self._waiting: dict[str, list[GatedCall]] = {}  # By agent: the calls of its last reply that have yet to start.
        self._stopped: dict[str, t.Verdict | None] = {}  # By agent: what `before_prompt` said of its last step.
        self._changes: list[t.StateChange] = []  # Those of the call whose result comes next.

    async def take(self, entry: t.Entry) -> None:
        """The old rules' verdicts, and whatever only shaped the old view, are left out of the ledger."""
        match entry:
            case t.Started():
                self._begin(entry)
            case t.Requested() if entry.parent in self._scopes:
                await self._open_step(self._scopes[entry.parent])
            case t.Reply() if ASIDE not in entry.parent:
                await self._take_reply(entry)
            case t.Called():
                await self._take_turn(entry.call, entry.parent, starts=True)
                self._ledger.add(_under_contract(entry, self.calls[entry.call.id].tool))
            case t.Verdict(call=t.Call() as call):
                await self._take_turn(call, entry.parent, starts=False)
            case t.StateChange() if entry.by not in ("before_prompt", "before_finish"):
                self._changes.append(entry)
            case t.ToolResult():
                await self._settle(entry)
            case t.StateChange(by="before_finish") | t.User() | t.Feedback() | t.Reply() | t.Finished():
                self._ledger.add(entry)
            case t.Disabled() | t.Labelled():
                self._ledger.add(entry)

    def _begin(self, started: t.Started) -> None:
        if started.parent:
            gated = self.calls[started.parent]
            above = gated.scope
            shares = not (started.state or started.parent in self._own_state)
            config = gated.tool._subagent or self._unknown_agent(started.parent)
            scope = AgentScope(self._run, _as_recorded(config), TEXT, caller=_inside(gated), shares_state=shares)
            state = {} if shares else self._ledger.conversations[above.state_id].state | started.state
        else:
            given, self._run.id = self._state, started.run_id
            typed = given is not None and not isinstance(given, Mapping)
            state_type = type(given) if typed else self._lifecycle.types_of(started)[1]
            scope = AgentScope(self._run, _as_recorded(self._lifecycle.config), TEXT, state_type=state_type)
            state = started.state
            if given is not None and not self._scopes:
                state = state | states.admit(given, scope.conversation.state | state, state_type)
            states.load(scope.conversation.state | state, state_type)
        self._scopes[started.parent] = scope
        self._ledger.add(started.replace(state=state))

    async def _open_step(self, scope: AgentScope) -> None:
        choose_agent(scope)
        with contextlib.suppress(Halted):
            await prepare_step(scope)
        self._stopped[scope.id], self._ledger.termination = self._ledger.termination, None
        scope.add(t.Requested("", tools=tuple(tool.spec for tool in offered(scope))))

    async def _take_reply(self, reply: t.Reply) -> None:
        scope = self._scopes[reply.parent]
        if scope.conversation.offered is None:  # No model wrote it.
            await self._open_step(scope)
        self._ledger.add(reply.replace(repeats=()))  # Its calls are judged as new ones.
        waiting = self._waiting[reply.parent] = []
        for call in reply.calls if reply.stop == "done" else ():
            tool = scope.config.tools.get(call.name)
            gated = self._add_call(
                GatedCall(scope.as_caller, call, tool or self._stand_in(call), from_model=True), call
            )
            if verdict := self._stopped[reply.parent]:
                self._refuse(gated, "terminate", verdict.reason, verdict.by)
            elif tool is None:
                self._refuse(gated, "invalid", no_such_tool(scope, call.name), ("contract",))
            else:
                waiting.append(gated)
                await self._judge(gated)

    async def _take_turn(self, call: t.Call, parent: str, *, starts: bool) -> None:
        """The gate has come to this call: for the first time if it is a step, else again."""
        if (state := self._ledger.calls.get(call.id)) and state.called:
            return
        if not (gated := self.calls.get(call.id)):
            gated = self._add_step(call, self.calls[parent])
        group = [gated]
        if gated.from_model:
            waiting = [each for each in self._waiting[parent] if each.id in self._ledger.open]
            rest = waiting[waiting.index(gated) :] if gated in waiting else []
            # Adjacent reads are judged together, before any of them starts.
            group = list(itertools.takewhile(lambda each: each.tool.effect == "read", rest)) or rest[:1]
            if starts and rest:
                self._waiting[parent] = rest[len(group) :]
        for each in group:
            if each.judged_at != self._ledger.changes:
                await self._judge(each, args_lost=not (starts or call.args or gated.from_model))
        if unmet := unmet_term(gated.scope, gated.tool):  # A read beside this one may have taken the last turn.
            self._refuse(gated, "deny", unmet, ("contract",))

    def _add_step(self, call: t.Call, caller: GatedCall) -> GatedCall:
        if caller.tool not in self._steps:
            self._steps[caller.tool] = reachable([*self._given, caller.tool])
        tool = self._steps[caller.tool].get(call.name) or caller.scope.config.tools.get(call.name)
        if tool is None:
            tool = self.unknown.setdefault(call.name, self._stand_in(call))
        self._run.tools[tool.name] = tool
        return self._add_call(GatedCall(_inside(caller), self._run.typed(call, tool), tool, from_model=False), call)

    def _add_call(self, gated: GatedCall, recorded: t.Call) -> GatedCall:
        self.calls[recorded.id], self._asked[recorded.id] = gated, (self.position, recorded)
        return gated

    async def _judge(self, gated: GatedCall, *, args_lost: bool = False) -> None:
        """A step that was hidden when it was made is recorded without its arguments, which makes it no less valid."""
        match await judge(gated):
            case Refused(verdict):
                self._refuse(gated, "terminate" if verdict.kind == "terminate" else "deny", verdict.reason, verdict.by)
            case Held(questions):
                rules = tuple(dict.fromkeys(name for each in questions for name in each.by))
                self._refuse(gated, "approval", " ".join(each.reason for each in questions), rules)
            case Invalid(text) if not args_lost:
                self._refuse(gated, "invalid", text, ("contract",))

    def _refuse(self, gated: GatedCall, kind: Kind, reason: str, by: tuple[str, ...]) -> None:
        """As at the gate, a refusal is final, and a call that is held can still be refused."""
        position, call = self._asked[gated.id]
        if call.id not in self.refusals or self.refusals[call.id].kind == "approval":
            ran = call.id in self._started
            self.refusals[call.id] = Refusal(call, kind, reason, by, position, ran, gated.caller.parent)

    async def _settle(self, result: t.ToolResult) -> None:
        """Take in a result as it was, under the labels of today's contract."""
        gated, state = self.calls.get(result.call_id), self._ledger.calls.get(result.call_id)
        if gated and state and state.called and result.status in ("ok", "error"):
            await _after_call(gated, result)
        is_unknown = gated is not None and gated.tool.handler.function is _never
        labels = tuple(sorted(self._ledger.labels.of_result(state))) if state and not is_unknown else result.labels
        # The recorded changes come last. They include those of the old hooks, which must not count twice.
        while self._changes:
            self._ledger.add(self._changes.pop(0))
        self._ledger.add(result.replace(labels=labels))

    def _stand_in(self, call: t.Call) -> Tool:
        """All that the record tells of a tool is its name and effect. A model may have made the name up."""
        effect = self._started[call.id].effect if call.id in self._started else "write"
        tool = Tool.from_schema(name="unknown", summary="Unknown.", schema={}, handler=_never, effect=effect)
        with contextlib.suppress(SekishoError):
            return tool.replace(name=call.name)
        return tool

    def _unknown_agent(self, parent: str) -> AgentConfig:
        calls = (entry.call for entry in self._started.values() if entry.parent == parent)
        tools = {call.name: self.unknown.setdefault(call.name, self._stand_in(call)) for call in calls}
        return replace(self._lifecycle.config, tools=tools, harness=(), first_tool=None, state_type=None)


async def _after_call(gated: GatedCall, result: t.ToolResult) -> None:
    """Let the hooks keep their own accounts, such as a running total, on which later verdicts may rest."""
    if hooks := gated.scope.hooks["after_tool" if result.status == "ok" else "after_error"]:
        ruling = Ruling(gated.scope.ledger)
        value = restore(result, gated.tool.returns) if result.status == "ok" else result.text
        await pass_through(hooks, value, gated.caller, ruling, gated)
        record_changes(gated.run, await state_changes(gated.caller, ruling, gated.tool.name))


def _under_contract(called: t.Called, tool: Tool) -> t.Called:
    is_known = tool.handler.function is not _never
    return starting(tool, called.call, called.guards, seals=called.seals) if is_known else called


def _as_recorded(config: AgentConfig) -> AgentConfig:
    """A first tool that needs no arguments is called by the runtime, so no model is to blame where it is missing."""
    first = config.first_tool
    return replace(config, first_tool=None) if first and not first.schema.get("required") else config


def _inside(caller: GatedCall) -> Caller:
    return Caller(caller.scope, caller.id, asyncio.Lock(), {})


def _never(**args: Any) -> None:
    raise AssertionError("An audit runs no tool.")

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
from sekisho.errors import SekishoError, ToolError
from sekisho.harness import state as states
from sekisho.harness.frame import Frame, Setup, Site
from sekisho.harness.judge import Case, judge, unavailable
from sekisho.harness.ledger import ASIDE
from sekisho.harness.offer import offered, open_step, unmet_term
from sekisho.harness.output import TEXT
from sekisho.harness.results import labels_of
from sekisho.harness.rules import Ruling, pass_through, record_changes, state_changes
from sekisho.harness.run import Halted, Run
from sekisho.journal.base import Writer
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


def audit(agent: Agent, recorded: Recorded, *, state: Any = None, tools: Iterable[ToolLike] = ()) -> Audit:
    """Which recorded calls this agent's contracts and harness would refuse or hold. No tool and no model is run.

    Args:
        recorded: A transcript, or a list of `(call, result)` pairs. In a list, an exception is the result of a call
            that failed, and text is a prompt that begins a new run of the thread.
        state: Laid over the state that the record begins with.
        tools: The contracts of steps that cannot be found in their workflow's own code.
    """
    return block_on(aaudit(agent, recorded, state=state, tools=tools))


async def aaudit(agent: Agent, recorded: Recorded, *, state: Any = None, tools: Iterable[ToolLike] = ()) -> Audit:
    record = _read(recorded)
    hearing = _Hearing(agent, [entry for _, entry in record], state, [to_tool(each) for each in tools])
    entered = in_run.set(True)  # So that a rule cannot call a tool directly either.
    try:
        for hearing.position, entry in record:
            await hearing.take(entry)
    finally:
        in_run.reset(entered)
    refusals = sorted(hearing.refusals.values(), key=lambda refusal: refusal.position)
    return Audit(len(hearing.cases), tuple(refusals), tuple(hearing.unknown))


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


class _Nowhere(Writer):
    entries = ()

    async def append(self, run_id: str, entries: Sequence[t.Entry]) -> None:
        pass


class _Hearing:
    """One pass over a record."""

    def __init__(self, agent: Agent, entries: Sequence[t.Entry], state: Any, tools: Sequence[Tool]) -> None:
        self.position = 0
        self.cases: dict[str, Case] = {}
        self.refusals: dict[str, Refusal] = {}
        self.unknown: dict[str, Tool] = {}
        self._runner, self._state, self._given = agent._runner, state, tools
        self._started = {entry.call.id: entry for entry in entries if type(entry) is t.Called}
        self._own_state = {entry.parent for entry in entries if type(entry) is t.StateChange}
        self._run = Run("", "audit", _Nowhere())
        self._ledger = self._run.ledger
        self._frames: dict[str, Frame] = {}
        self._steps: dict[Tool, dict[str, Tool]] = {}
        self._asked: dict[str, tuple[int, t.Call]] = {}
        self._waiting: dict[str, list[Case]] = {}  # By agent: the calls of its last reply that have yet to start.
        self._stopped: dict[str, t.Verdict | None] = {}  # By agent: what `before_prompt` said of its last step.
        self._changes: list[t.StateChange] = []  # Those of the call whose result comes next.

    async def take(self, entry: t.Entry) -> None:
        """The old rules' verdicts, and whatever only shaped the old view, are left out of the ledger."""
        match entry:
            case t.Started():
                self._begin(entry)
            case t.Requested() if entry.parent in self._frames:
                await self._open_step(self._frames[entry.parent])
            case t.Reply() if ASIDE not in entry.parent:
                await self._hear_reply(entry)
            case t.Called():
                await self._hear_turn(entry.call, entry.parent, starts=True)
                self._ledger.add(entry)
            case t.Verdict(call=t.Call() as call):
                await self._hear_turn(call, entry.parent, starts=False)
            case t.StateChange() if entry.by not in ("before_prompt", "before_finish"):
                self._changes.append(entry)
            case t.ToolResult():
                await self._settle(entry)
            case t.StateChange(by="before_finish") | t.User() | t.Feedback() | t.Reply() | t.Disabled() | t.Finished():
                self._ledger.add(entry)

    def _begin(self, started: t.Started) -> None:
        if started.parent:
            case = self.cases[started.parent]
            above = case.site.frame
            shares = not (started.state or started.parent in self._own_state)
            setup = case.tool._subagent or self._unknown_agent(started.parent)
            frame = Frame(self._run, _as_recorded(setup), TEXT, caller=_site(case), shares_state=shares)
            state = {} if shares else self._ledger.conversations[above.state_scope].state | started.state
        else:
            given, self._run.id = self._state, started.run_id
            typed = given is not None and not isinstance(given, Mapping)
            state_type = type(given) if typed else self._runner.types_of(started)[1]
            frame = Frame(self._run, _as_recorded(self._runner.setup), TEXT, state_type=state_type)
            state = started.state
            if given is not None and not self._frames:
                state = state | states.dump(given, state_type if typed else None)
            states.load(frame.conversation.state | state, state_type)
        self._frames[started.parent] = frame
        self._ledger.add(started.replace(state=state))

    async def _open_step(self, frame: Frame) -> None:
        with contextlib.suppress(Halted):
            await open_step(frame)
        self._stopped[frame.scope], self._ledger.termination = self._ledger.termination, None
        frame.add(t.Requested("", tools=tuple(tool.spec for tool in offered(frame))))

    async def _hear_reply(self, reply: t.Reply) -> None:
        frame = self._frames[reply.parent]
        if frame.conversation.offered is None:  # No model wrote it.
            await self._open_step(frame)
        self._ledger.add(reply)
        waiting = self._waiting[reply.parent] = []
        for call in reply.calls if reply.stop == "done" else ():
            tool = frame.setup.tools.get(call.name)
            case = self._open_case(Case(frame.site, call, tool or self._stand_in(call), from_model=True), call)
            if verdict := self._stopped[reply.parent]:
                self._refuse(case, "terminate", verdict.reason, verdict.by)
            elif tool is None:
                self._refuse(case, "invalid", unavailable(frame.site, call.name), ("contract",))
            else:
                waiting.append(case)
                await self._judge(case)

    async def _hear_turn(self, call: t.Call, parent: str, *, starts: bool) -> None:
        """The gate has come to this call: for the first time if it is a step, else again."""
        if (state := self._ledger.calls.get(call.id)) and state.called:
            return
        if not (case := self.cases.get(call.id)):
            case = self._open_step_case(call, self.cases[parent])
        group = [case]
        if case.from_model:
            waiting = [each for each in self._waiting[parent] if each.asked.id in self._ledger.open]
            rest = waiting[waiting.index(case) :] if case in waiting else []
            # Adjacent reads are judged together, before any of them starts.
            group = list(itertools.takewhile(lambda each: each.tool.effect == "read", rest)) or rest[:1]
            if starts and rest:
                self._waiting[parent] = rest[len(group) :]
        for each in group:
            if each.judged_at != self._ledger.changes:
                await self._judge(each, args_lost=not (starts or call.args or case.from_model))
        if unmet := unmet_term(case.site.frame, case.tool):  # A read beside this one may have taken the last turn.
            self._refuse(case, "deny", unmet, ("contract",))

    def _open_step_case(self, call: t.Call, caller: Case) -> Case:
        if caller.tool not in self._steps:
            self._steps[caller.tool] = reachable([*self._given, caller.tool])
        tool = self._steps[caller.tool].get(call.name) or caller.site.frame.setup.tools.get(call.name)
        if tool is None:
            tool = self.unknown.setdefault(call.name, self._stand_in(call))
        self._run.tools[tool.name] = tool
        return self._open_case(Case(_site(caller), _typed(tool, call) or call, tool, from_model=False), call)

    def _open_case(self, case: Case, recorded: t.Call) -> Case:
        self.cases[recorded.id], self._asked[recorded.id] = case, (self.position, recorded)
        return case

    async def _judge(self, case: Case, *, args_lost: bool = False) -> None:
        """A step that was hidden when it was made is recorded without its arguments, which makes it no less valid."""
        try:
            if (verdict := await judge(case)) and verdict.kind != "uncertain":
                self._refuse(case, verdict.kind, verdict.reason, verdict.by)
        except ToolError as error:
            if not args_lost:
                self._refuse(case, "invalid", str(error), ("contract",))

    def _refuse(self, case: Case, kind: Kind, reason: str, by: tuple[str, ...]) -> None:
        """As at the gate, a refusal is final, and a call that is held can still be refused."""
        position, call = self._asked[case.asked.id]
        if call.id not in self.refusals or self.refusals[call.id].kind == "approval":
            ran = call.id in self._started
            self.refusals[call.id] = Refusal(call, kind, reason, by, position, ran, case.site.parent)

    async def _settle(self, result: t.ToolResult) -> None:
        """Take in a result as it was, under the labels of today's contract."""
        case, state = self.cases.get(result.call_id), self._ledger.calls.get(result.call_id)
        labels = () if case and case.tool._quarantined else tuple(sorted(self._ledger.labels_within(result.call_id)))
        if case and state and state.called and result.status in ("ok", "error", "withheld"):
            labels = result.labels if case.tool.handler.function is _never else labels_of(case)
            if result.status != "withheld" and (call := _typed(case.tool, state.called.call)):
                await _after_call(case, call, result)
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

    def _unknown_agent(self, scope: str) -> Setup:
        calls = (entry.call for entry in self._started.values() if entry.parent == scope)
        tools = {call.name: self.unknown.setdefault(call.name, self._stand_in(call)) for call in calls}
        return replace(self._runner.setup, tools=tools, harness=(), first_tool=None, state_type=None)


async def _after_call(case: Case, call: t.Call, result: t.ToolResult) -> None:
    """Let the hooks keep their own accounts, such as a running total, on which later verdicts may rest."""
    frame, ruling = case.site.frame, Ruling()
    if hooks := frame.hooks["after_tool" if result.status == "ok" else "after_error"]:
        value = restore(result, case.tool.returns) if result.status == "ok" else result.text
        await pass_through(hooks, value, case.site, ruling, call, case.tool)
        record_changes(frame, ruling, await state_changes(case.site, ruling, call.name))


def _as_recorded(setup: Setup) -> Setup:
    """A first tool that needs no arguments is called by the runtime, so no model is to blame where it is missing."""
    first = setup.first_tool
    return replace(setup, first_tool=None) if first and not first.schema.get("required") else setup


def _site(caller: Case) -> Site:
    return Site(caller.site.frame, caller.asked.id, asyncio.Lock(), {})


def _typed(tool: Tool, call: t.Call) -> t.Call | None:
    try:
        return call.replace(args=tool.arguments.validate(call.args, from_json=True))
    except Exception:  # The judge puts it into words.
        return None


def _never(**args: Any) -> None:
    raise AssertionError("An audit runs no tool.")

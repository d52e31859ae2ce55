"""A run's flat entries, folded into the tree that a reader has in mind."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sekisho import Call, SekishoError, Usage
from sekisho import transcript as t
from sekisho.cli.thread import run_starts
from sekisho.context import steps


@dataclass(kw_only=True)
class Node:
    """One row of the timeline. Its times are seconds of the run's own clock, which stands still during a pause."""

    anchor: str
    start: float
    end: float


@dataclass(kw_only=True)
class AgentNode:
    """`usage` includes that of its sub-agents."""

    name: str
    anchor: str
    above: "AgentNode | None" = None
    below: list["AgentNode"] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    finished: t.Finished | None = None
    task: str = ""
    last_step: int = 0

    @property
    def status(self) -> str:
        return self.finished.status if self.finished else "unfinished"


@dataclass(kw_only=True)
class EventNode(Node):
    entry: t.Entry
    answers: t.Verdict | None = None  # What a decision is about.


@dataclass(kw_only=True)
class StepNode(Node):
    number: int
    agent: AgentNode
    purpose: str  # "" for the conversation itself.
    requested: t.Requested
    tokens: dict[str, int]
    outcome: t.Reply | t.Failed | None = None


@dataclass(kw_only=True)
class CallNode(Node):
    call: Call
    agent: AgentNode  # Who acts inside it: its caller, unless it is a sub-agent.
    step: int  # The one that asked for it, or 0 before any.
    is_agent: bool = False
    called: t.Called | None = None
    held: t.Verdict | None = None
    result: t.ToolResult | None = None
    children: list[Node] = field(default_factory=list)

    @property
    def status(self) -> str:
        return self.result.status if self.result else "pending" if self.held else "unfinished"


class Outline:
    def __init__(self, thread: Sequence[t.Entry]) -> None:
        starts = run_starts(thread)
        if not starts:
            raise SekishoError("This transcript holds no run. Pass result.transcript, or journal.transcript(run_id).")
        first, self.started = starts[-1]
        self.turn = len(starts)
        self.prompt = next((entry.text for entry in thread[first:] if isinstance(entry, t.User)), "")
        self.agent = AgentNode(name=self.started.agent, anchor="timeline")
        self.rows: list[Node] = []
        self.steps: list[StepNode] = []
        self.calls: dict[str, CallNode] = {}
        self.verdicts: list[tuple[str, int, t.Verdict]] = []  # Each after its anchor and step.
        self.seconds = 0.0
        specs = (spec for entry in thread if isinstance(entry, t.Requested) for spec in entry.tools or ())
        self.languages = {spec.name: spec.language for spec in specs if isinstance(spec, t.ToolSpec)}
        self._tokens = {step.position: step.tokens for step in steps(thread) if step.position > first}
        self._asking: dict[str, StepNode] = {}
        for position in range(first + 1, len(thread)):
            if not isinstance(entry := thread[position], t.Resumed):
                self.seconds += max(entry.time - thread[position - 1].time, 0)
            self._add(position, entry)

    def _add(self, position: int, entry: t.Entry) -> None:
        scope, _, purpose = entry.parent.partition("#")
        within = self.calls.get(scope)
        rows, agent = (within.children, within.agent) if within else (self.rows, self.agent)
        event = EventNode(anchor=f"e{position}", start=self.seconds, end=self.seconds, entry=entry)
        if within:
            within.end = self.seconds
        match entry:
            case t.Started() if within:
                within.agent, within.is_agent = AgentNode(name=entry.agent, anchor=within.anchor, above=agent), True
                agent.below.append(within.agent)
            case t.User():
                agent.task = entry.text
                rows.append(event)
            case t.Requested():
                rows.append(self._step(position, entry, agent, purpose))
            case t.Reply() | t.Failed():
                self._answer(entry, rows, agent)
            case t.Called():
                node = self._call(entry.call, rows, agent)
                node.start = node.start if node.called else self.seconds
                node.call, node.called, node.held = entry.call, entry, None
            case t.ToolResult():
                self._call(Call(entry.call_id, entry.name), rows, agent).result = entry
            case t.Verdict():
                self._verdict(event, entry, rows, agent)
            case t.Decision() if entry.call_id in self.calls:
                event.answers = self.calls[entry.call_id].held
                self.calls[entry.call_id].children.append(event)
            case t.Finished() | t.Resumed():
                agent.finished = entry if isinstance(entry, t.Finished) else None
                rows.append(event)
            case t.Suspended() | t.Prepared():
                pass
            case _:
                rows.append(event)

    def _step(self, position: int, entry: t.Requested, agent: AgentNode, purpose: str) -> StepNode:
        agent.last_step = number = len(self.steps) + 1
        self._asking[entry.parent] = step = StepNode(
            anchor=f"step{number}",
            start=self.seconds,
            end=self.seconds,
            number=number,
            agent=agent,
            purpose=purpose,
            requested=entry,
            tokens=self._tokens[position],
        )
        self.steps.append(step)
        return step

    def _answer(self, entry: t.Reply | t.Failed, rows: list[Node], agent: AgentNode) -> None:
        if step := self._asking.pop(entry.parent, None):
            step.outcome, step.end = entry, self.seconds
        if isinstance(entry, t.Reply):
            for call in entry.calls:
                self._call(call, rows, agent)
            payer: AgentNode | None = agent
            while payer:
                payer.usage += entry.usage
                payer = payer.above

    def _verdict(self, event: EventNode, verdict: t.Verdict, rows: list[Node], agent: AgentNode) -> None:
        if verdict.call:
            node = self._call(verdict.call, rows, agent)
            node.held = verdict if verdict.kind in ("approval", "uncertain") else None
            if verdict.call.args:  # What was judged, which a hook may have rewritten.
                node.call = verdict.call
            rows = node.children
        rows.append(event)
        self.verdicts.append((event.anchor, agent.last_step, verdict))

    def _call(self, call: Call, rows: list[Node], agent: AgentNode) -> CallNode:
        """A call's row, which is made where the call is first heard of."""
        if call.id not in self.calls:
            anchor = f"call{len(self.calls) + 1}"
            self.calls[call.id] = CallNode(
                anchor=anchor, start=self.seconds, end=self.seconds, call=call, agent=agent, step=agent.last_step
            )
            rows.append(self.calls[call.id])
        self.calls[call.id].end = self.seconds
        return self.calls[call.id]

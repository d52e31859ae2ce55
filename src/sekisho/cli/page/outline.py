"""A run's flat entries, folded into the tree that a reader has in mind."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sekisho import Call, SekishoError, Usage
from sekisho import transcript as t
from sekisho.cli.page.growth import Jump, jumps
from sekisho.cli.questions import Question, Questions
from sekisho.cli.thread import run_starts
from sekisho.context import steps


@dataclass(kw_only=True, eq=False)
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
    handed_to: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        return self.finished.status if self.finished else "unfinished"


@dataclass(kw_only=True, eq=False)
class EventNode(Node):
    entry: t.Entry
    question: Question | None = None  # That it asks, answers or withdraws.
    stands_apart: bool = False  # It answers a question that was left open, so it is in no call's row.


@dataclass(kw_only=True, eq=False)
class StepNode(Node):
    number: int
    agent: AgentNode
    agent_name: str  # Of the one that had the conversation then.
    purpose: str  # "" for the conversation itself.
    requested: t.Requested
    tokens: dict[str, int]
    jump: Jump | None
    outcome: t.Reply | t.Failed | None = None


@dataclass(kw_only=True, eq=False)
class CallNode(Node):
    """A call that goes on after its run was resumed gets another row there, so that rows stay in the order of time."""

    call: Call
    parent: str
    agent: AgentNode  # Who acts inside it: its caller, unless it is a sub-agent.
    step: int  # The one that asked for it, or 0 before any.
    is_agent: bool = False
    called: t.Called | None = None
    result: t.ToolResult | None = None
    children: list[Node] = field(default_factory=list)
    earlier: tuple["CallNode", ...] = ()  # The rows of this call before this one.
    stopped_as: str = ""  # Where it goes on in a later row.

    @property
    def questions(self) -> list[Question]:
        return [each.question for each in self.children if isinstance(each, EventNode) and each.question]

    @property
    def status(self) -> str:
        if self.result or self.stopped_as:
            return self.result.status if self.result else self.stopped_as
        is_held = any(each.is_open for row in (*self.earlier, self) for each in row.questions)
        return "pending" if is_held else "unfinished"


@dataclass(kw_only=True)
class VerdictNode:
    """All that was ruled and answered about one call, or one ruling about the run. `anchor` is that of the first."""

    anchor: str
    step: int
    call: Call | None
    questions: Sequence[Question] = ()
    refusal: t.Verdict | None = None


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
        self.calls: dict[str, CallNode] = {}  # The latest row of each.
        self.verdicts: dict[str, VerdictNode] = {}
        self.seconds = 0.0
        specs = (spec for entry in thread if isinstance(entry, t.Requested) for spec in entry.tools or ())
        self.languages = {spec.name: spec.language for spec in specs if isinstance(spec, t.ToolSpec)}
        own_steps = (step for step in steps(thread) if step.position > first)
        self._contexts = {position: (tokens, jump) for position, tokens, jump in jumps(own_steps)}
        self._told: set[tuple[Question, type]] = set()  # Each question's entries that have a row.
        self._asking: dict[str, StepNode] = {}
        self.questions = Questions(thread[: first + 1])
        self._stopped: dict[str, tuple[str, list[Node]]] = {}  # Calls not heard of since a resume: why, and where.
        for position in range(first + 1, len(thread)):
            entry = thread[position]
            if isinstance(entry, t.Resumed) and not entry.parent:
                self._stop_calls()
            elif not self.agent.finished:
                self.seconds += max(entry.time - thread[position - 1].time, 0)
            self._add(position, entry)

    def _add(self, position: int, entry: t.Entry) -> None:
        scope, _, purpose = entry.parent.partition("#")
        within = self._current_row(scope)
        rows, agent = (within.children, within.agent) if within else (self.rows, self.agent)
        question = self.questions.add(entry)
        event = EventNode(anchor=f"e{position}", start=self.seconds, end=self.seconds, entry=entry, question=question)
        if question:
            self._told.add((question, type(entry)))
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
                self._answer(entry, agent)
            case t.Called():
                node = self._call(entry.call, scope, agent)
                node.start = node.start if node.called else self.seconds
                node.call, node.called = entry.call, entry
            case t.ToolResult():
                self._result(entry, agent)
            case t.Verdict():
                self._verdict(event, entry, rows, agent)
            case t.Decision() | t.Withdrawn() if question:
                self._verdicts_on(question.call, event, agent)
                answered = None if question.is_deferred else self._current_row(entry.call_id)
                event.stands_apart = answered is None
                (answered.children if answered else rows).append(event)
            case t.Finished() | t.Resumed():
                agent.finished = entry if isinstance(entry, t.Finished) else None
                rows.append(event)
            case t.Suspended() | t.Prepared():
                pass
            case _:
                rows.append(event)

    def _step(self, position: int, entry: t.Requested, agent: AgentNode, purpose: str) -> StepNode:
        agent.last_step = number = len(self.steps) + 1
        tokens, jump = self._contexts[position]
        self._asking[entry.parent] = step = StepNode(
            anchor=f"step{number}",
            start=self.seconds,
            end=self.seconds,
            number=number,
            agent=agent,
            agent_name=agent.handed_to[-1] if agent.handed_to else agent.name,
            purpose=purpose,
            requested=entry,
            tokens=tokens,
            jump=jump,
        )
        self.steps.append(step)
        return step

    def _answer(self, entry: t.Reply | t.Failed, agent: AgentNode) -> None:
        if step := self._asking.pop(entry.parent, None):
            step.outcome, step.end = entry, self.seconds
        if isinstance(entry, t.Reply):
            for call in entry.calls:
                node = self._call(call, entry.parent, agent)
                if entry.repeats:
                    self._bring_answers(node)
            payer: AgentNode | None = agent
            while payer:
                payer.usage += entry.usage
                payer = payer.above

    def _bring_answers(self, node: CallNode) -> None:
        """A call that is made again shows what was asked and answered about it in earlier runs."""
        now = self.seconds
        for question in self.questions.by_call[node.call.id]:
            for suffix, entry in (("", question.verdict), ("-answer", question.decision)):
                if entry and (question, type(entry)) not in self._told:
                    anchor = f"e{question.position}{suffix}"
                    node.children.append(
                        event := EventNode(anchor=anchor, start=now, end=now, entry=entry, question=question)
                    )
                    self._verdicts_on(question.call, event, node.agent)

    def _result(self, result: t.ToolResult, agent: AgentNode) -> None:
        node = self._call(Call(result.call_id, result.name), result.parent, agent)
        node.result = result
        if result.status == "ok" and node.called and node.called.handoff:
            agent.handed_to.append(node.called.handoff)

    def _verdict(self, event: EventNode, verdict: t.Verdict, rows: list[Node], agent: AgentNode) -> None:
        if verdict.call:
            node = self._call(verdict.call, verdict.parent, agent)
            if verdict.call.args:  # What was judged, which a hook may have rewritten.
                node.call = verdict.call
            rows = node.children
        ruled = self._verdicts_on(verdict.call, event, agent)
        if not event.question:
            if any(each.is_refused for each in ruled.questions):
                return  # The refusal only repeats the person's answer.
            ruled.refusal = verdict
        rows.append(event)

    def _verdicts_on(self, call: Call | None, event: EventNode, agent: AgentNode) -> VerdictNode:
        questions = self.questions.by_call[call.id] if call else ()
        first = VerdictNode(anchor=event.anchor, step=agent.last_step, call=call, questions=questions)
        return self.verdicts.setdefault(self.questions.first_id(call.id) if call else event.anchor, first)

    def _call(self, call: Call, parent: str, agent: AgentNode) -> CallNode:
        """A call's row, which is made where the call is first heard of."""
        if not (node := self._current_row(call.id)):
            anchor, now = f"call{len(self.calls) + 1}", self.seconds
            node = CallNode(
                anchor=anchor, start=now, end=now, call=call, parent=parent, agent=agent, step=agent.last_step
            )
            self.calls[call.id] = node
            self._rows_under(parent).append(node)
        return node

    def _stop_calls(self) -> None:
        ending = "paused" if self.agent.status == "paused" else "interrupted"
        for call_id, node in self.calls.items():
            if not (node.result or call_id in self._stopped):
                siblings = self.calls[node.parent].children if node.parent in self.calls else self.rows
                self._stopped[call_id] = "held" if node.status == "pending" else ending, siblings

    def _current_row(self, call_id: str) -> CallNode | None:
        """The row for what happens to a call now."""
        if not (node := self.calls.get(call_id)):
            return None
        if call_id in self._stopped:
            stopped_as, siblings = self._stopped.pop(call_id)
            if node.called or node.children:
                earlier = (*node.earlier, node)
                later = replace(node, anchor=f"{earlier[0].anchor}-{len(earlier) + 1}", children=[], earlier=earlier)
                node.stopped_as, node = stopped_as, later
            else:  # It was only waiting for its turn.
                siblings.remove(node)
            node.start, self.calls[call_id] = self.seconds, node
            self._rows_under(node.parent).append(node)
        node.end = self.seconds
        return node

    def _rows_under(self, parent: str) -> list[Node]:
        return within.children if (within := self._current_row(parent)) else self.rows

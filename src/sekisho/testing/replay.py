"""Running a recorded run again through today's contracts, rules and view, with no model and no side effects."""

import contextlib
import difflib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from sekisho import loop
from sekisho.agent import Agent
from sekisho.concurrency import block_on
from sekisho.errors import SekishoError, ToolError
from sekisho.harness import results
from sekisho.harness.frame import Frame
from sekisho.harness.judge import Case
from sekisho.harness.ledger import ASIDE, CallState, Ledger
from sekisho.harness.rules import Ruling
from sekisho.harness.run import Halted, Run
from sekisho.harness.steps import ToolContext
from sekisho.journal import open_journal
from sekisho.models import ContextLengthError, ModelError, Request
from sekisho.runner import MOVED_ON
from sekisho.tools.content import clip, render, restore
from sekisho.tools.contract import Tool
from sekisho.transcript import (
    Called,
    Decision,
    Disabled,
    Entry,
    Failed,
    Finished,
    Pending,
    Reply,
    Requested,
    Started,
    StateChange,
    ToolResult,
    Verdict,
)


@dataclass(frozen=True)
class Difference:
    """Where a replay first left the record. `step` counts the agent's own requests, from 1."""

    step: int
    where: str
    recorded: str
    replayed: str

    def __str__(self) -> str:
        lines = difflib.unified_diff(self.recorded.splitlines(), self.replayed.splitlines(), n=1, lineterm="")
        shown = [clip(line, 500) for line in list(lines)[2:] if not line.startswith("@@")]
        return "\n".join([f"Step {self.step}: {self.where} differs (- recorded, + replayed).", *shown[:40]])


def replay(agent: Agent, transcript: Sequence[Entry], *, output: Any = None) -> Difference | None:
    """Replay the last run of a transcript, and report the first difference, or None.

    Replies, results and decisions come from the record. Guards, hooks, view policies and workflows really run.
    """
    return block_on(areplay(agent, transcript, output=output))


async def areplay(agent: Agent, transcript: Sequence[Entry], *, output: Any = None) -> Difference | None:
    starts = [n for n, entry in enumerate(transcript) if type(entry) is Started and not entry.parent]
    if not starts:
        raise SekishoError("This transcript holds no run. Pass result.transcript, or one read from a journal.")
    recording = _Recording(transcript, starts[-1])
    side = recording.ledger.conversations[""]
    assert side.started and side.prompt
    setup = agent._runner.setup
    setup = replace(setup, approver=recording.decide, observers=(), budget=replace(setup.budget, seconds=None))
    answer, state_type = agent._runner.types_of(side.started, output)
    async with open_journal(None).writer("replay") as writer:
        run = Run(side.started.run_id, "replay", writer, (), recording.compare, transcript[: starts[-1]])
        run.stand_in = recording
        recording.frame = Frame(run, setup, answer, state_type=state_type)
        loop.begin(recording.frame, side.prompt.text, side.prompt.files, side.started.state)
        await loop.drive(recording.frame)
    return recording.difference


class _Recording:
    """Stands in for models, people and tools, and compares what the runtime does with what it did."""

    frame: Frame

    def __init__(self, transcript: Sequence[Entry], start: int) -> None:
        self.ledger = Ledger(transcript[:start])
        self.difference: Difference | None = None
        self._step, self._stopped = 0, False
        self._exchanges: defaultdict[str, deque[tuple[Request, Reply | Failed]]] = defaultdict(deque)
        self._effects: dict[str, list[Entry]] = {}  # By call: what was recorded together with its result.
        self._held: set[str] = set()
        self._answers: defaultdict[str, deque[bool]] = defaultdict(deque)
        effects: list[Entry] = []
        for entry in transcript[start:]:
            self._note(entry, effects)
            self.ledger.add(entry)
            together = isinstance(entry, StateChange | Disabled) or (type(entry) is Verdict and entry.call is not None)
            effects = [*effects, entry] if together else []

    def _note(self, entry: Entry, effects: list[Entry]) -> None:
        match entry:
            case Reply() if entry.usage.requests:
                self._exchanges[entry.parent].append((self.ledger.request(entry.parent), entry))
            case Failed() if entry.too_long or ASIDE in entry.parent:  # The errors that a run goes on from.
                self._exchanges[entry.parent].append((self.ledger.request(entry.parent), entry))
            case ToolResult():
                others = [
                    each for each in effects if type(each) is Verdict and each.call and each.call.id != entry.call_id
                ]
                self._effects[entry.call_id] = [each for each in effects if each not in others]
            case Verdict(kind="approval", call=call) if call and not self._asked_from_inside(call.id):
                self._held.add(call.id)
            case Decision() if (held := self.ledger.calls[entry.call_id].held) and held.kind == "approval":
                self._answers[entry.call_id].append(entry.answer)

    def _asked_from_inside(self, call_id: str) -> bool:
        return call_id in self.ledger.calls and self.ledger.calls[call_id].called is not None

    async def decide(self, pending: Pending) -> bool | None:
        answers = self._answers[pending.call.id]
        return answers.popleft() if answers else None

    async def respond(self, scope: str) -> Reply:
        if not self._exchanges[scope]:
            finished = self.ledger.conversations[scope].finished
            if scope and finished and finished.status == "failed":
                raise ModelError(finished.reason)
            self._run_out("the run asks the model again")
        request, outcome = self._exchanges[scope].popleft()
        self._check("the request", _request_text(request), _request_text(self.frame.ledger.request(scope)))
        if isinstance(outcome, Failed):
            raise (ContextLengthError if outcome.too_long else ModelError)(outcome.error)
        return outcome

    def function_for(self, case: Case, ctx: ToolContext) -> Callable[..., Any]:
        if _runs_again(case.tool):
            return case.tool.handler.function

        async def recorded(**_: Any) -> None:
            state = self.ledger.calls.get(case.asked.id)
            for step in state.children if state else ():
                await self._repeat(step, ctx)
            if not (state and state.result and state.result.status not in ("cancelled", "uncertain")):
                self._run_out(f"{case.tool.name} runs to its end")

        return recorded

    async def _repeat(self, step: CallState, ctx: ToolContext) -> None:
        """The code that made this step is not run, so the step is put to the gate on its behalf."""
        run = self.frame.run
        if (tool := run.tools.get(step.call.name)) and (step.called or step.call.args):
            with contextlib.suppress(ToolError):
                await ctx.make(Case(ctx.site, step.call, tool, from_model=False))
        elif step.result:  # The agent does not list its tool, so there is no contract to judge it by.
            self._held.discard(step.call.id)
            for entry in (*filter(None, [step.called]), *self._effects[step.call.id], step.result):
                run.add(entry, entry.parent)

    async def deliver(self, case: Case, value: Any, ruling: Ruling) -> None:
        if _runs_again(case.tool):
            return await results.deliver(case, value, ruling)
        run, tool, result = self.frame.run, case.tool, self.ledger.calls[case.asked.id].result
        assert result
        value = restore(result, tool.returns)
        # What a hook was once shown is not stored, so hooks run only on a result that is still what the tool returned.
        intact = result.status == "ok" and not (result.filtered or result.files or hasattr(tool.returns, "to_content"))
        if intact and render(value, tool.returns, result, tool.max_result_chars).text == result.text:
            await results.deliver(case, value, ruling)
        else:
            run.add(result.replace(labels=results.labels_of(case)), result.parent)
        for entry in self._effects[case.asked.id]:
            run.add(entry, entry.parent)
        return None

    def compare(self, entry: Any) -> None:
        match entry:
            case Requested(parent=""):
                self._step += 1
            case Verdict(kind="approval", call=call) if (
                call and not self._answers[call.id] and call.id not in self._held
            ):
                if not (call.id in self.frame.ledger.calls and self.frame.ledger.calls[call.id].called):
                    self._check(f"the call of {call.name}", self._fate(call.id), f"needs approval: {entry.reason}")
            case Called(call=call):
                asked = self.frame.ledger.calls[call.id].approvals
                replayed = _runs(call.args, approved=bool(asked) and call.id in self._held)
                self._check(f"the call of {call.name}", self._fate(call.id), replayed)
            case ToolResult():
                result = self.ledger.calls[entry.call_id].result if entry.call_id in self.ledger.calls else None
                recorded = f"{result.status}: {result.text}" if result else self._fate(entry.call_id)
                self._check(f"the result of {entry.name}", recorded, f"{entry.status}: {entry.text}")
            case Finished(parent="") if self._ending():
                self._check("the ending", self._ending(), _ending_text(entry))

    def _fate(self, call_id: str) -> str:
        state = self.ledger.calls.get(call_id)
        if state and state.called:
            return _runs(state.called.call.args, approved=call_id in self._held)
        if state and state.result:
            return f"{state.result.status}: {state.result.text}"
        return "waits for approval" if call_id in self._held else "not made"

    def _ending(self) -> str:
        """How the recorded run ended; nothing if it was cut short from outside."""
        finished = self.ledger.conversations[""].finished
        if not finished or finished.status in ("cancelled", "failed") or finished.reason == MOVED_ON:
            return ""
        timed_out = finished.status == "exhausted" and finished.reason.endswith(loop.OUT_OF_TIME)
        return "" if timed_out else _ending_text(finished)

    def _run_out(self, replayed: str) -> None:
        if (ending := self._ending()) and not ending.startswith("paused"):
            self._check("the ending", ending, replayed)
        self._stop()
        raise Halted

    def _check(self, where: str, recorded: str, replayed: str) -> None:
        if recorded != replayed and not self._stopped:
            self.difference = Difference(self._step, where, recorded, replayed)
            self._stop()

    def _stop(self) -> None:
        self._stopped, self.frame.exhausted = True, "The replay is over."


def _runs_again(tool: Tool) -> bool:
    """Workflows and sub-agents act only through the gate. A sandbox does too, but its variables are long gone."""
    return tool._subagent is not None or (tool.effect == "workflow" and not tool.language)


def _json(value: Any) -> str:
    return msgspec.json.encode(value, order="sorted").decode()


def _runs(args: dict[str, Any], *, approved: bool) -> str:
    return f"runs {'once approved ' if approved else ''}with {_json(args)}"


def _ending_text(finished: Finished) -> str:
    return f"{finished.status}: {_json(finished.output) if finished.status == 'done' else finished.reason}"


def _request_text(request: Request) -> str:
    def lines() -> Iterator[str]:
        yield f"instructions: {request.instructions}"
        yield from (f"tool {spec.name}: {spec.description}\n{_json(spec.schema)}" for spec in request.tools)
        for message in request.messages:
            yield f"{type(message).__name__}: {message.text}"
            yield from (f"call {call.name}" for call in getattr(message, "calls", ()))
        yield from (f"note: {note}" for note in request.notes)
        yield f"output: {_json(request.output)}, tool choice: {request.tool_choice}"

    return "\n".join(lines())

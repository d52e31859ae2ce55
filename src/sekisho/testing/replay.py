"""Running a recorded run again through today's contracts, rules and view, with no model and no side effects."""

import bisect
import contextlib
import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NoReturn

from sekisho import loop
from sekisho.agent import Agent
from sekisho.concurrency import block_on
from sekisho.errors import SekishoError, ToolError
from sekisho.harness import results
from sekisho.harness.frame import Frame, Hook
from sekisho.harness.judge import Case
from sekisho.harness.ledger import CallState, Ledger
from sekisho.harness.rules import RuleContext, Ruling
from sekisho.harness.run import Halted, Run
from sekisho.harness.steps import UNDOING, ToolContext
from sekisho.harness.verify import VerifyCommand
from sekisho.journal import open_journal
from sekisho.models import ContentFilterError, ContextLengthError
from sekisho.testing.recording import Recording, ending_text, request_text, result_text, runs_text
from sekisho.text import clip
from sekisho.tools.content import render, restore
from sekisho.transcript import (
    Called,
    Decision,
    Delta,
    Entry,
    Finished,
    Message,
    Pending,
    Reply,
    Requested,
    Resumed,
    ToolResult,
    Verdict,
    run_starts,
)

MAX_SHOWN_LINES = 40


@dataclass(frozen=True)
class Difference:
    """Where a replay first left the record. `step` counts the agent's own requests from 1, as `Agent.fork` does."""

    step: int
    where: str
    recorded: str
    replayed: str

    def __str__(self) -> str:
        lines = difflib.unified_diff(self.recorded.splitlines(), self.replayed.splitlines(), n=1, lineterm="")
        shown = [clip(line, 500) for line in list(lines)[2:] if not line.startswith("@@")][:MAX_SHOWN_LINES]
        return "\n".join([f"Step {self.step}: {self.where} differs (- recorded, + replayed).", *shown])


def replay(agent: Agent, transcript: Sequence[Entry], *, output: Any = None) -> Difference | None:
    """Replay the last run of a transcript, and report the first difference, or None.

    Replies, results and decisions come from the record. Guards, hooks, view policies and workflows really run.
    """
    return block_on(areplay(agent, transcript, output=output))


async def areplay(agent: Agent, transcript: Sequence[Entry], *, output: Any = None) -> Difference | None:
    if not (starts := list(run_starts(transcript if isinstance(transcript, Sequence) else ()))):
        raise SekishoError("There is no run to replay. Pass result.transcript, or what read_export(path) gives.")
    stand_in = _StandIn(record := Recording(transcript, starts[-1]), transcript[: starts[-1]])
    side, setup = record.ledger.conversations[""], agent._runner.setup
    if not (side.started and side.prompt and side.prompt.time >= side.started.time):
        raise SekishoError("This transcript ends before its run's prompt. Pass the whole of it.")
    setup = replace(setup, approver=stand_in.decide, budget=replace(setup.budget, seconds=None))
    answer, state_type = agent._runner.types_of(side.started, output)
    async with open_journal(None).writer("replay") as writer:
        run = Run(side.started.run_id, "replay", writer, (), stand_in.compare, transcript[: starts[-1]])
        run.stand_in = stand_in
        stand_in.frame = frame = Frame(run, setup, answer, state_type=state_type)
        loop.begin(frame, side.prompt.text, side.prompt.files, side.started.state)
        if started := frame.conversation.started:  # Idempotency keys are made from this time.
            frame.conversation.started = started.replace(time=side.started.time)
        while True:
            with contextlib.suppress(ContentFilterError, ContextLengthError):  # As recorded; it may have been resumed.
                if (await loop.drive(frame)).status != "paused" or not stand_in.settle():
                    return stand_in.difference
            frame.add(Resumed())


class _StandIn:
    """Answers for models, people and tools, and compares what the runtime does with what it did."""

    frame: Frame

    def __init__(self, record: Recording, earlier: Sequence[Entry]) -> None:
        self.difference: Difference | None = None
        self._record, self._step, self._stopped = record, 0, False
        self._sent: dict[str, list[Message]] = {key: side.sent for key, side in Ledger(earlier).conversations.items()}
        self._refusals: dict[str, Verdict | None] = {}
        self._applied: list[tuple[int, Entry]] = []

    async def decide(self, pending: Pending) -> bool | None:
        answers = self._record.answers[pending.call.id, "approval"]
        return answers.popleft() if answers else None

    def settle(self) -> bool:
        """Say again what was said of calls that might repeat an interrupted write. True if anything was."""
        run = self.frame.run
        answers = {each: self._record.answers[each, pending.kind] for each, pending in run.pending.items()}
        decisions = [Decision(call_id, left.popleft()) for call_id, left in answers.items() if left]
        for decision in decisions:
            run.add(decision, run.ledger.calls[decision.call_id].parent)
        return bool(decisions)

    async def respond(self, scope: str) -> Reply:
        if not self._record.exchanges[scope]:
            finished = self._record.ledger.conversations[scope].finished
            if scope and finished and finished.status == "failed":
                raise ToolError(finished.reason)
            self._run_out("the run asks the model again")
        exchange, asked = self._record.exchanges[scope].popleft(), self.frame.ledger.conversations[scope].requested
        self._step, self._refusals[scope] = max(self._step, exchange.step), exchange.refusal
        sent = self._sent.setdefault(scope, [])
        sent[exchange.keep :] = exchange.request.messages
        compared = min(exchange.keep, asked.keep if asked else 0)  # What both sides kept was the same last time.
        recorded, replayed = exchange.request, self.frame.ledger.request(scope)
        self._check(
            "the request",
            request_text(recorded.replace(messages=sent[compared:])),
            request_text(replayed.replace(messages=replayed.messages[compared:])),
        )
        if not isinstance(exchange.outcome, Reply):
            raise exchange.outcome
        return exchange.outcome

    def verifiers(self, hooks: Sequence[Hook]) -> list[Hook]:
        """A verifier's command could change things, so its recorded verdict stands for it."""
        commands = [hook for hook in hooks if isinstance(getattr(hook.function, "__self__", None), VerifyCommand)]

        async def as_recorded(_: Any, ctx: RuleContext) -> None:
            refusal, ruling = self._refusals.get(ctx.site.frame.scope), ctx.ruling
            if refusal and ctx.name in refusal.by:  # Its reason includes those of the verifiers that agreed.
                ruling.verdicts[:] = [each for each in ruling.verdicts if each.reason not in refusal.reason]
                ctx.deny(refusal.reason)

        others = [hook for hook in hooks if hook not in commands]
        return [*others, *(hook._replace(function=as_recorded) for hook in commands)]

    def function_for(self, case: Case, ctx: ToolContext) -> Callable[..., Any]:
        if self._runs_again(case):
            return case.tool.handler.function

        async def recorded(**_: Any) -> None:
            state, result = self._record.ledger.calls.get(case.asked.id), self._record.result(case.asked.id)
            for step in state.children if state else ():
                if self._record.result(step.call.id) or not result:
                    await self._repeat(step, ctx)
            if not result:
                self._stop()
                raise Halted

        return recorded

    def _runs_again(self, case: Case) -> bool:
        """Workflows and sub-agents act only through the gate. A sandbox does too, but its variables are long gone."""
        tool, result = case.tool, self._record.result(case.asked.id)
        if result and result.status != "ok" and result.text.startswith((UNDOING, f"{tool.name} timed out")):
            return False  # The clock or a crash decided how it ended.
        return tool._subagent is not None or (tool.effect == "workflow" and not tool.language)

    async def _repeat(self, step: CallState, ctx: ToolContext) -> None:
        """The code that made this step is not run, so the step is put to the gate on its behalf."""
        run = self.frame.run
        if (tool := run.tools.get(step.call.name)) and (step.called or step.call.args):
            with contextlib.suppress(ToolError):
                await ctx.make(Case(ctx.site, step.call, tool, from_model=False))
        elif step.result:  # The agent does not list its tool, so there is no contract to judge it by.
            self._record.held.discard(step.call.id)
            for entry in filter(None, [step.called, step.result]):
                run.add(entry, entry.parent)
            self._apply_effects(step.call.id)

    async def deliver(self, case: Case, value: Any, ruling: Ruling) -> None:
        if self._runs_again(case):
            return await results.deliver(case, value, ruling)
        run, tool, result = self.frame.run, case.tool, self._record.result(case.asked.id)
        assert result
        value = restore(result, tool.returns)
        # What a hook was once shown is not stored, so hooks run only on a result that is still what the tool returned.
        intact = result.status == "ok" and not (result.filtered or result.files or hasattr(tool.returns, "to_content"))
        if intact and result.text != results.CONFIRMED and _renders_alike(value, case, result):
            await results.deliver(case, value, ruling)
        else:
            run.add(result.replace(labels=results.labels_of(case)), result.parent)
        return self._apply_effects(case.asked.id)

    def _apply_effects(self, call_id: str) -> None:
        """Calls side by side may end in another order now. The change that was recorded last must still win."""
        if effects := self._record.effects[call_id]:
            index = bisect.bisect(self._applied, effects[0][0], key=itemgetter(0))
            self._applied[index:index] = effects
            for _, entry in self._applied[index:]:
                self.frame.run.add(entry, entry.parent)

    def compare(self, entry: Entry | Delta) -> None:
        record, calls = self._record, self.frame.ledger.calls
        match entry:
            case Requested(parent=""):
                self._step += 1
            case Verdict(kind="approval", call=call) if call and not calls[call.id].called:
                if call.id not in record.held:
                    self._check(f"the call of {call.name}", record.fate(call.id), f"needs approval: {entry.reason}")
            case Called(call=call):
                approved = bool(calls[call.id].approvals) and call.id in record.held
                self._check(f"the call of {call.name}", record.fate(call.id), runs_text(call.args, approved=approved))
            case ToolResult():
                state = record.ledger.calls.get(entry.call_id)
                result = state.result if state and record.ending else record.result(entry.call_id)
                if result or not calls[entry.call_id].called:
                    recorded = result_text(result) if result else record.fate(entry.call_id)
                    self._check(f"the result of {entry.name}", recorded, result_text(entry))
            case Finished(parent="", status=status) if status != "failed" and record.ending:
                if not any(self._record.answers[each.call.id, each.kind] for each in entry.pending):
                    self._check("the ending", record.ending, ending_text(entry))

    def _run_out(self, replayed: str) -> NoReturn:
        self._check("the ending", self._record.ending, replayed)
        raise Halted

    def _check(self, where: str, recorded: str, replayed: str) -> None:
        """Where nothing is recorded, the record was cut short, and the replay has gone as far as it can."""
        if recorded != replayed and not self._stopped:
            self.difference = Difference(self._step, where, recorded, replayed) if recorded else None
            self._stop()

    def _stop(self) -> None:
        self._stopped, self.frame.exhausted = True, "The replay is over."


def _renders_alike(value: Any, case: Case, result: ToolResult) -> bool:
    again = render(value, case.tool.returns, result, case.tool.max_result_chars)
    return (again.whole or again.text) == (result.whole or result.text)

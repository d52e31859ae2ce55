"""Running a recorded run again through today's contracts, rules and view, with no model and no side effects."""

import bisect
import contextlib
import difflib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NoReturn

from sekisho.agent import Agent
from sekisho.concurrency import block_on
from sekisho.errors import RestoreError, SekishoError, ToolError
from sekisho.gate.call import GatedCall
from sekisho.gate.context import RuleContext
from sekisho.gate.outcome import Replayed
from sekisho.gate.steps import ToolContext
from sekisho.harness.verify import VerifyCommand
from sekisho.journal import open_journal
from sekisho.loop.loop import drive
from sekisho.models import ContentFilterError, ContextLengthError, Model, ModelError, Request
from sekisho.models.billing import after_failure
from sekisho.models.errors import billed
from sekisho.run import format1
from sekisho.run.calls import CallState
from sekisho.run.ledger import Ledger
from sekisho.run.run import E, Halted, Run
from sekisho.run.scope import AgentScope
from sekisho.run.start import begin
from sekisho.testing.recording import Exchange, Recording, ending_text, request_text, result_text, runs_text
from sekisho.testing.wording import Wording
from sekisho.text import clip
from sekisho.tools.content import render, restore
from sekisho.tools.context import Context
from sekisho.tools.contract import Tool
from sekisho.transcript import (
    Called,
    Delta,
    Entry,
    File,
    Finished,
    Imported,
    Message,
    Pending,
    Printed,
    Reply,
    Requested,
    Resumed,
    ToolResult,
    User,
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


def replay(agent: Agent, transcript: Sequence[Entry], *, output: Any = None, deps: Any = None) -> Difference | None:
    """Replay the last run of a transcript, and report the first difference, or None.

    Replies, results and decisions come from the record. Guards, hooks, view policies and workflows really run.
    """
    return block_on(areplay(agent, transcript, output=output, deps=deps))


async def areplay(
    agent: Agent, transcript: Sequence[Entry], *, output: Any = None, deps: Any = None
) -> Difference | None:
    if not (starts := list(run_starts(transcript if isinstance(transcript, Sequence) else ()))):
        raise SekishoError("There is no run to replay. Pass result.transcript, or what read_export(path) gives.")
    earlier = transcript[: starts[-1]]
    record = Recording([*earlier, *format1.with_fields(transcript[starts[-1] :])], starts[-1])
    side, config, replayer = record.ledger.conversations[""], agent._lifecycle.config, _Replayer(record, earlier)
    if not (side.started and side.prompt and side.prompt.time >= side.started.time):
        raise SekishoError("This transcript ends before its run's prompt. Pass the whole of it.")
    config = replace(config, approver=replayer.answer, budget=replace(config.budget, seconds=None))
    answer, state_type = agent._lifecycle.types_of(side.started, output)
    async with open_journal(None).writer("replay") as writer:
        run = Run(
            side.started.run_id, side.started.thread or "replay", writer, Ledger(earlier), (), replayer.compare, deps
        )
        run.replay = replayer
        replayer.scope = scope = AgentScope(run, config, answer, state_type=state_type)
        scope.hand_to(scope.conversation.next_agent)
        history = [entry for entry in transcript[starts[-1] :] if isinstance(entry, Imported)]
        begin(scope, side.prompt, side.started.state, side.started.metadata, history)
        if started := scope.conversation.started:  # Idempotency keys are made from this time.
            scope.conversation.started = started.replace(time=side.started.time)
        while True:
            with contextlib.suppress(ContentFilterError, ContextLengthError):  # As recorded; it may have been resumed.
                await drive(scope)
                return replayer.difference
            scope.add(Resumed())


class _Replayer:
    """Answers for models, people and tools, and compares what the runtime does with what it did."""

    scope: AgentScope

    def __init__(self, record: Recording, earlier: Sequence[Entry]) -> None:
        self.difference: Difference | None = None
        self._record, self._step, self._stopped = record, 0, False
        self._sent: dict[str, list[Message]] = {key: side.sent for key, side in Ledger(earlier).conversations.items()}
        self._exchanges: dict[str, Exchange] = {}  # By parent: the latest that was replayed.
        self._wording = Wording(record, self._exchanges)
        self._not_run: set[str] = set()  # Calls whose changes to state come from the record.
        self._applied: list[tuple[int, Entry]] = []

    async def answer(self, pending: Pending) -> Any:
        return self._record.take_answer(pending)

    def file_tokens(self, model: Model) -> Callable[[File], int | None]:
        """Under format 1, no PDF was sent, and a budget reserved the same for an image on every model."""
        started = self._record.ledger.conversations[""].started
        return functools.partial(Model.file_tokens, model) if started and started.format == 1 else model.file_tokens

    async def _pay_for_lost_attempts(self, parent: str) -> None:
        if exchanges := self._record.exchanges[parent]:
            lost = exchanges[0].lost
        else:  # They matter only if they used the budget up.
            endings = (side.finished for side in self._record.ledger.conversations.values())
            lost = self._record.lost.pop(parent, 0) * any(each and each.cause == "budget" for each in endings)
        for _ in range(lost):
            await after_failure(Request(()), billed(ModelError("The attempt was lost.")))

    async def reply(self, parent: str) -> Reply:
        await self._pay_for_lost_attempts(parent)
        if not self._record.exchanges[parent]:
            finished = self._record.ledger.conversations[parent].finished
            if finished and finished.status == "failed" and self._record.result(parent):
                raise ToolError(finished.reason)
            self._run_out("the run asks the model again")
        exchange = self._exchanges[parent] = self._record.exchanges[parent].popleft()
        self._step, asked = max(self._step, exchange.step), self.scope.ledger.conversations[parent].requested
        sent = self._sent.setdefault(parent, [])
        sent[exchange.keep :] = exchange.request.messages
        compared = min(exchange.keep, asked.keep if asked else 0)  # What both sides kept was the same last time.
        recorded, replayed = exchange.request, self.scope.ledger.request(parent)
        tools = self._wording.tools_as_recorded(replayed, recorded, self.scope.run.tools)
        self._check(
            "the request",
            request_text(recorded.replace(messages=sent[compared:])),
            request_text(replayed.replace(messages=replayed.messages[compared:], tools=tools)),
        )
        if not isinstance(exchange.outcome, Reply):
            raise exchange.outcome
        return exchange.outcome

    def reworded(self, entry: E) -> E:
        return self._wording.as_recorded(entry, self.scope.ledger)

    def verifier(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A verifier's command could change things, so its recorded verdict stands for it."""

        async def as_recorded(_: Any, ctx: RuleContext) -> None:
            exchange = self._exchanges.get(ctx.scope.id)
            if exchange and exchange.refusal and ctx.name in exchange.refusal.by:
                ctx.deny(exchange.refusal.reason)

        return as_recorded if isinstance(getattr(function, "__self__", None), VerifyCommand) else function

    def tool_function(self, tool: Tool, call_id: str, ctx: Context) -> Callable[..., Any]:
        if self._runs_again(tool, call_id):
            return tool.handler.function

        async def recorded(**_: Any) -> Any:
            assert isinstance(ctx, ToolContext)
            state, result = self._record.ledger.calls.get(call_id), self._record.result(call_id)
            if state and state.was_edited:
                _ask_as_recorded(state, ctx)
            for step in state.children if state else ():
                if self._record.result(step.call.id) or not result:
                    await self._repeat(step, ctx)
            if not result:
                self._stop()
                raise Halted
            for entry in self._record.marks[call_id]:
                self.scope.run.add(entry, entry.parent)
            self._not_run.add(call_id)
            return _as_returned(tool, result)

        return recorded

    def _runs_again(self, tool: Tool, call_id: str) -> bool:
        """Workflows and sub-agents act only through the gate. A sandbox does too, but its variables are long gone."""
        if (result := self._record.result(call_id)) and result.cause in ("timeout", "undone"):
            return False  # The clock or a crash decided how it ended.
        return tool._subagent is not None or (tool.effect == "workflow" and not tool.language)

    async def _repeat(self, step: CallState, ctx: ToolContext) -> None:
        """The code that made this step is not run, so the step is put to the gate on its behalf."""
        run = self.scope.run
        if (tool := run.tools.get(step.call.name)) and (step.called or step.call.args):
            asked = step.questions[0].call if step.was_edited else step.call
            with contextlib.suppress(ToolError):
                await ctx.make(GatedCall(ctx.caller, run.typed(asked), tool, from_model=False))
        elif step.result:  # The agent does not list its tool, so there is no contract to judge it by.
            self._record.held.discard(step.call.id)
            self._not_run.add(step.call.id)
            for entry in filter(None, [step.called, *self._record.marks[step.call.id], step.result]):
                run.add(entry, entry.parent)

    def _apply_effects(self, call_id: str) -> None:
        """Calls side by side may end in another order now. The change that was recorded last must still win."""
        if effects := self._record.effects.get(call_id):
            index = bisect.bisect(self._applied, effects[0][0], key=itemgetter(0))
            self._applied[index:index] = effects
            for _, entry in self._applied[index:]:
                self.scope.run.add(entry, entry.parent)

    def compare(self, entry: Entry | Delta | Printed) -> None:
        record, calls = self._record, self.scope.ledger.calls
        if record.late_answers and isinstance(entry, User | ToolResult):
            self._answer_waiting_calls()
        match entry:
            case Requested(parent=""):
                self._step += 1
            case Verdict(kind="approval", call=call) if call and not calls[call.id].called:
                if call.id not in record.held:
                    self._check(f"the call of {call.name}", record.fate(call.id), f"needs approval: {entry.reason}")
            case Called(call=call):
                approved = any(each.is_granted and each.verdict.kind == "approval" for each in calls[call.id].questions)
                approved = approved and call.id in record.held
                replayed = runs_text(call.args, approved=approved)
                self._check(f"the call of {call.name}", record.fate(call.id, call), replayed)
            case ToolResult():
                state = record.ledger.calls.get(entry.call_id)
                result = state.result if state and record.ending else record.result(entry.call_id)
                if result or not calls[entry.call_id].called:
                    recorded = result_text(result) if result else record.fate(entry.call_id)
                    self._check(f"the result of {entry.name}", recorded, result_text(entry))
                if entry.call_id in self._not_run:
                    self._apply_effects(entry.call_id)
            case Finished(parent="", status=status) if status != "failed" and record.ending:
                if not any(self._record.answers[each.call.id, each.kind, each.role] for each in entry.pending):
                    self._check("the ending", record.ending, ending_text(entry))

    def _answer_waiting_calls(self) -> None:
        """Answers to questions that were left open come after as many replies as they did."""
        record, ledger = self._record, self.scope.ledger
        for late in list(record.late_answers):
            replies, role, decision = late
            if decision.call_id in ledger.waiting and replies <= record.replies - len(record.exchanges[""]):
                record.late_answers.remove(late)
                for question in ledger.asker(decision.call_id).open_questions:
                    if question.is_open and question.verdict.role == role:
                        self.scope.add(decision.replace(question=question.id))

    def _run_out(self, replayed: str) -> NoReturn:
        self._check("the ending", self._record.ending, replayed)
        raise Halted

    def _check(self, where: str, recorded: str, replayed: str) -> None:
        """Where nothing is recorded, the record was cut short, and the replay has gone as far as it can."""
        if recorded != replayed and not self._stopped:
            self.difference = Difference(self._step, where, recorded, replayed) if recorded else None
            self._stop()

    def _stop(self) -> None:
        self._stopped, self.scope.conversation.exhausted = True, "The replay is over."


def _ask_as_recorded(state: CallState, ctx: ToolContext) -> None:
    """A tool that is not run asks for its approvals all the same, since one of them changed its arguments."""
    for question in state.questions:
        asked = question.verdict
        if question.is_granted and (asked.kind, asked.by) == ("approval", (ctx.name,)):
            ctx.require_approval(asked.reason, role=asked.role)


def _as_returned(tool: Tool, result: ToolResult) -> Any:
    """What a hook was once shown is not stored, so hooks run only on a result that is still what the tool returned."""
    try:
        value = restore(result, tool.returns)
    except RestoreError:
        return Replayed(result.replace(labels=()))
    is_plain = not (result.cause or result.filtered or result.files or hasattr(tool.returns, "to_content"))
    if result.status == "ok" and is_plain:
        again = render(value, tool.returns, result, tool.max_result_chars)
        if (again.whole or again.text) == (result.whole or result.text):
            return value
    return Replayed(result.replace(labels=()))  # It gets those of today's contract.

"""A run's life: start, answer, resume, cancel, fork and follow.

`Agent`, the command line and Temporal all go through here. This only records: `start` and `hold` take the thread and
give the run's scope, and the caller then drives it through the loop, or leaves that to a worker.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from sekisho.answers import Answers
from sekisho.errors import DefinitionError, JournalError, SekishoError
from sekisho.journal.base import Journal, Writer, busy
from sekisho.journal.cache import KnownThread
from sekisho.journal.questions import ThreadQuestions
from sekisho.result import Result
from sekisho.run import folds, format1, questions
from sekisho.run import state as states
from sekisho.run.account import Account
from sekisho.run.answer import answer_of
from sekisho.run.config import AgentConfig
from sekisho.run.history import imported
from sekisho.run.ledger import Ledger
from sekisho.run.output import TEXT, Output, Stored, output_for
from sekisho.run.results import abandon
from sekisho.run.run import Halted, Listener, Run, pending_of
from sekisho.run.scope import AgentScope
from sekisho.run.start import NewRun, begin, check_deps
from sekisho.run.waiting import ANSWERED, run_to_answer_in, were_left_open
from sekisho.text import valid_text
from sekisho.transcript import (
    Decision,
    Entry,
    Finished,
    Requested,
    Resumed,
    Started,
    User,
    Withdrawn,
    new_id,
    run_starts,
)

OVER = ("done", "terminated", "exhausted")
CANCELLED_BY_CLIENT = Finished("cancelled", "A client cancelled it.", cause="client")
POLL_SECONDS = 0.25


@dataclass
class Lifecycle:
    config: AgentConfig
    journal: Journal
    output: Any
    # Types are not stored. These are the ones given to runs of this process, for when those are resumed.
    _outputs: dict[bytes, Output] = field(default_factory=dict)
    _state_types: dict[str, Any] = field(default_factory=dict)

    @contextlib.asynccontextmanager
    async def start(
        self, new: NewRun, listener: Listener | None = None, account: Account | None = None, *, queued: bool = False
    ) -> AsyncIterator[AgentScope]:
        """Record a run's start, or resume the run that has its id.

        A thread whose last run is unfinished was left by a crash, unless runs are `queued` for workers.
        """
        new.check(self.config)
        output, state_type = self._remember(new)
        known = new.run_id and await self.journal.thread_of(new.run_id)
        run_id = new.run_id or new_id(12)
        thread = known or new.thread or run_id
        async with self.journal.writer(thread) as writer:
            ledger = await folds.ledger_of(writer)
            if run_id in ledger.runs:
                ledger = folds.through(ledger, run_id)
                run = Run(run_id, thread, writer, ledger, self.config.observers, listener, new.deps)
                scope = self._scope(run, new.output)
                new.check_is(thread, scope.ledger)
                if not (queued or is_over(scope)):
                    resume(scope)
            else:
                run = Run(run_id, thread, writer, ledger, self.config.observers, listener, new.deps)
                if queued and writer.entries and not run.ledger.conversations[""].finished:
                    raise busy(thread)
                scope = AgentScope(run, self.config, output, state_type=state_type, account=account)
                await _begin_run(scope, writer, new)
            try:
                yield scope
                await save(scope.run)
            finally:
                scope.close()
                self.journal.release(thread, waits=_has_calls_left(ledger), is_named=bool(new.thread or new.run_id))

    @contextlib.asynccontextmanager
    async def hold(
        self,
        run_id: str,
        listener: Listener | None = None,
        *,
        answers: Answers | None = None,
        output: Any = None,
        deps: Any = None,
    ) -> AsyncIterator[AgentScope]:
        """Take the thread of a run that exists. What is added to the run is saved when the block ends.

        Where `answers` are to questions that were left open, the scope is that of the run in which they belong.
        """
        if not isinstance(run_id, str):
            raise JournalError(f"A run is named by its id, such as result.run_id, not by a {type(run_id).__name__}.")
        if (thread := await self.journal.thread_of(run_id)) is None:
            raise JournalError(f"There is no run {run_id} in this journal. To outlive a process, runs need journal=.")
        async with self.journal.writer(thread) as writer:
            latest = await folds.ledger_of(writer)
            if answers and isinstance(answers, Mapping):
                run_id = run_to_answer_in(latest, answers) or run_id
            run = Run(run_id, thread, writer, folds.through(latest, run_id), self.config.observers, listener, deps)
            scope = self._scope(run, output)
            try:
                yield scope
                await save(run)
            finally:
                scope.close()
                self.journal.release(thread, waits=_has_calls_left(latest))

    @contextlib.asynccontextmanager
    async def resume(
        self, run_id: str, answers: Answers | None, output: Any, deps: Any, listener: Listener | None = None
    ) -> AsyncIterator[AgentScope]:
        async with self.hold(run_id, listener, answers=answers, output=output, deps=deps) as scope:
            yield resume(scope, answers)

    async def look(self, run_id: str) -> AgentScope:
        """A run as it stands, without taking its thread. Nothing can be added to it."""
        thread, entries = (await self.journal.ainfo(run_id)).thread, await self.journal.atranscript(run_id)
        return self._scope(Run(run_id, thread, ReadOnly(), Ledger(entries)), None)

    async def follow(self, run_id: str, until: asyncio.Future[Any]) -> AsyncIterator[Entry]:
        """A run's entries from its start, as they are saved by any process."""
        seen, over = 0, False
        while not over:
            over = bool((await asyncio.wait([until], timeout=POLL_SECONDS if seen else 0))[0])
            for entry in await self.journal.tail(run_id, seen):
                seen += 1
                yield entry

    async def fork(self, run_id: str, step: int) -> str:
        entries = await self.journal.atranscript(run_id)
        starts = list(run_starts(entries))
        asked = [
            n for n, entry in enumerate(entries) if type(entry) is Requested and not entry.parent and n > starts[-1]
        ]
        if not 1 <= step <= len(asked):
            raise SekishoError(f"Run {run_id} has steps 1 to {len(asked)}, so it cannot be forked at step {step}.")
        fork = new_id(12)
        kept = list(entries[: Ledger(entries[: asked[step - 1] + 1]).conversations[""].prepared_at])
        # An open question stays the original's alone, or one approval could be given twice and pay twice.
        still_open = [each for each in Ledger(kept).questions.values() if each.is_open]
        ending: list[Entry] = [Withdrawn(each.call.id, each.id) for each in still_open]
        ending.append(Finished("cancelled", f"Forked from {run_id} before step {step}.", cause="fork"))
        copies: list[Entry] = []
        for number, (start, end) in enumerate(itertools.pairwise([*starts, len(kept)]), 1):
            copy = fork if number == len(starts) else f"{fork}-{number}"
            first, *rest = (each.replace(run_id=copy) if type(each) is Started else each for each in kept[start:end])
            copies += [first.replace(copied=end - start), *rest]
        async with self.journal.writer(fork) as writer:
            await writer.append(fork, [*copies, *(each.replace(time=kept[-1].time) for each in ending)])
        return fork

    def types_of(self, started: Started, output: Any = None) -> tuple[Output, Any]:
        """The output and state types of a recorded run, as far as this process can know them."""
        state_type = self._state_types.get(started.state_type) or self.config.state_type
        if started.state_type and not state_type:
            raise DefinitionError(f"This run's state is a {started.state_type}. Pass that class as Agent(state=...).")
        if output is not None or started.output is None:
            return (TEXT if output is None else output_for(output)), state_type
        candidates = (self._outputs.get(msgspec.json.encode(started.output)), output_for(self.output))
        known = next((each for each in candidates if each and each.spec == started.output), None)
        return known or Stored(started.output), state_type

    def _remember(self, new: NewRun) -> tuple[Output, Any]:
        output = output_for(self.output if new.output is None else new.output)
        is_typed = new.state is not None and not isinstance(new.state, Mapping)
        state_type = type(new.state) if is_typed else self.config.state_type
        if output.spec:
            self._outputs[msgspec.json.encode(output.spec)] = output
        if state_type:
            self._state_types[state_type.__qualname__] = state_type
        return output, state_type

    def _scope(self, run: Run, output: Any) -> AgentScope:
        side = run.ledger.conversations[""]
        if not (side.started and side.prompt):
            raise JournalError(f"Run {run.id} has been deleted.")
        answer_type, state_type = self.types_of(side.started, output)
        return AgentScope(run, self.config, answer_type, state_type=state_type)


class ReadOnly(Writer):
    def __init__(self) -> None:
        self.known = KnownThread(ThreadQuestions(""))

    async def append(self, run_id: str, entries: Sequence[Entry]) -> None:
        raise JournalError(f"Run {run_id} was opened only to be read.")


def _has_calls_left(ledger: Ledger) -> bool:
    return bool(ledger.open or ledger.waiting)


async def _begin_run(scope: AgentScope, writer: Writer, new: NewRun) -> None:
    """All is checked first, so that a mistake leaves the thread as it was."""
    side, history = scope.conversation, imported(new.history or ())
    if history and side.started:
        raise SekishoError(f"Thread {scope.run.thread} has its own history. Give history= only to a new thread.")
    scope.hand_to(side.next_agent)
    state = states.admit(new.state, side.state, scope.first_state_type)
    scope.account.check_prices(scope.first_config.models())
    metadata = new.metadata_over(side.started)
    if side.started:
        last = Run(side.started.run_id, scope.run.thread, writer, scope.ledger)
        if not is_over(scope):  # A new prompt ends a run left paused or cut short, so that each call has a result.
            abandon(last, last.ledger.open.values(), reason := "The thread went on with a new prompt.")
            last.add(Finished("terminated", reason, cause="new_prompt"))
        for expiry in questions.expiries(last.ledger.open_questions()):
            last.add(expiry)
        await save(last)
    begin(scope, User(valid_text(new.prompt), tuple(new.files)), state, metadata, history)


def resume(scope: AgentScope, answers: Answers | None = None, *, queued: bool = False) -> AgentScope:
    """Record the answers that are new, and that the run goes on. Answers that are all repeats change nothing.

    A run that is over stays so. If a call that it left waiting now has its answers, this begins the run that makes it.
    """
    ledger, finished, was_over = scope.ledger, scope.conversation.finished, is_over(scope)
    if was_over and isinstance(answers, Mapping):
        answers = {key: each for key, each in answers.items() if key in ledger.questions or type(each) is not bool}
    decisions = questions.new_decisions(ledger, answers) if answers else []
    only_repeats = bool(answers) and not decisions
    if not scope.run.is_latest or (only_repeats and finished and finished.status == "paused"):
        return scope
    answered = {decision.question for decision in decisions}
    decisions += questions.expiries(each for each in ledger.open_questions() if each.id not in answered)
    _check_tools(scope, decisions)
    if not queued and (decisions or not was_over or ledger.answered_calls()):  # A worker brings its own.
        check_deps(scope)
    if were_left_open(ledger, answered) and is_cancelled_by_client(scope):  # They are no reason to revive this run.
        abandon(scope.run, ledger.open.values(), reason := "A client cancelled it, and the thread went on.")
        scope.add(Finished("terminated", reason, cause="new_prompt"))
        was_over = True
    if not was_over:
        scope.account.check_prices(scope.first_config.models())
        scope.add(Resumed())
    for decision in decisions:
        scope.run.add(decision, ledger.calls[decision.call_id].parent)
    return _follow_up(scope) if was_over and ledger.answered_calls() else scope


def _follow_up(last: AgentScope) -> AgentScope:
    assert last.conversation.started
    metadata, last.run.id = last.conversation.started.metadata, new_id(12)
    scope = AgentScope(last.run, last.first_config, last.output, state_type=last.first_state_type)
    scope.hand_to(scope.conversation.next_agent)
    begin(scope, User(ANSWERED, from_runtime=True), {}, metadata)
    return scope


def _check_tools(scope: AgentScope, decisions: Sequence[Decision]) -> None:
    """An agent that lacks a waiting call's tool would end the call unmade, and use up its approval."""
    ledger = scope.ledger
    calls = [(state, scope.config) for state in ledger.open.values()]
    calls += [(each.state, scope.team.get(each.agent, scope.first_config)) for each in ledger.waiting.values()]
    for state, config in calls:
        own = [decision for decision in decisions if decision.call_id == state.call.id]
        is_at_stake = bool(own) if state.call.id in ledger.waiting else bool(state.questions or state.called)
        if (tools := config.tools_beside(state, ledger.calls)) is None:
            continue
        if tool := tools.get(state.call.name):
            for decision in own:
                questions.check_edit(tool, ledger.questions[decision.question], decision)
        elif is_at_stake and not any(_ends_call(ledger, decision) for decision in own):
            assert scope.conversation.started
            raise SekishoError(
                f"Run {scope.run.id} is in the middle of a call of {state.call.name}, and this agent has no such tool. "
                f"Resume it with the agent that began it ({scope.conversation.started.agent}), reject the call, or "
                "give the thread a new prompt."
            )


def _ends_call(ledger: Ledger, decision: Decision) -> bool:
    is_about_a_write = ledger.questions[decision.question].verdict.kind == "uncertain"
    took_effect, is_rejection = is_about_a_write and decision.answer, not (is_about_a_write or decision.answer)
    return took_effect or is_rejection


def cancel(scope: AgentScope) -> None:
    """Record that a run which nobody is driving is not to go on until it is resumed."""
    if not (is_over(scope) or is_cancelled_by_client(scope)):
        scope.add(CANCELLED_BY_CLIENT)


def is_over(scope: AgentScope) -> bool:
    finished = scope.conversation.finished
    return finished is not None and finished.status in OVER


def is_cancelled_by_client(scope: AgentScope) -> bool:
    """A worker that stops leaves its runs cancelled too, and the next worker goes on with those."""
    side = scope.conversation
    if side.started is None or side.finished is None:
        return False
    *_, finished = format1.with_fields([side.started, side.finished])
    return isinstance(finished, Finished) and finished.cause == "client"


def waits_for_client(scope: AgentScope) -> bool:
    finished = scope.conversation.finished
    return is_cancelled_by_client(scope) or (finished is not None and finished.status == "paused")


def result_of(scope: AgentScope) -> Result[Any]:
    """How a run ended or paused. One that did neither raises `SekishoError`."""
    run, finished = scope.run, scope.conversation.finished
    if finished is None:
        raise SekishoError(f"Run {run.id} is unfinished, and nothing is running it. It can be resumed.")
    if finished.status == "cancelled" or finished.status == "failed":
        raise SekishoError(f"Run {run.id} ended as {finished.status}. It can be resumed. {finished.reason}".strip())
    answer = answer_of(scope, finished) if finished.status == "done" else None
    is_waiting = finished.status == "paused" or bool(run.ledger.waiting)
    still_open = run.ledger.open_questions() if is_waiting else []
    pending = tuple(pending_of(each).replace(call=run.typed(each.call)) for each in still_open)
    state, entries = states.load(scope.conversation.state, scope.first_state_type), tuple(run.ledger.entries)
    usage = run.ledger.usage[""]
    return Result(finished.status, finished.reason, run.id, run.thread, usage, state, entries, pending, answer)


async def save(run: Run) -> None:
    """Outside the loop there is nothing to halt, so a failure is raised as it is."""
    try:
        await run.save()
    except Halted:
        assert run.failure
        raise run.failure from None

"""Starting and steering runs that workers carry out."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from temporalio import client
from temporalio.exceptions import CancelledError, TerminatedError
from temporalio.service import RPCError, RPCStatusCode

from sekisho.agent import Agent
from sekisho.answers import Answers
from sekisho.distributed.link import TemporalLink, explained
from sekisho.distributed.workflow import RunWorkflow
from sekisho.errors import BusyError, DefinitionError, SekishoError
from sekisho.result import Result
from sekisho.run import lifecycle
from sekisho.run.lifecycle import OVER
from sekisho.run.scope import AgentScope
from sekisho.run.start import NewRun
from sekisho.run.waiting import were_left_open
from sekisho.transcript import Entry, File, Message

T = TypeVar("T")

POLL_SECONDS = 0.25
BUSY_RETRY_SECONDS = 5  # For a worker that has recorded a pause and is about to let go of the thread.
_WAITING_FOR = {
    "approval": "approval: use approve or reject",
    "uncertain": "someone to say whether it took effect: use settle",
    "input": "a value: use resume, with an Answer",
}


class Client:
    """Hands an agent's runs to its workers. It calls no model and no tool itself.

    Args:
        agent: The agent that the workers have, with the same journal.
        temporal: HOST:PORT, or a connected `temporalio` client. Left out, Temporal's own settings are read, such as
            TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE and TEMPORAL_API_KEY.
        queue: The task queue. By default it is named after the agent.
        takeover: Seconds for which a worker can be silent before its run goes to another.
    """

    def __init__(
        self,
        agent: Agent,
        temporal: str | client.Client | None = None,
        *,
        queue: str | None = None,
        takeover: float = 30.0,
    ) -> None:
        if not 2 <= takeover <= 86_400:
            raise DefinitionError(f"takeover must be from 2 to 86,400 seconds, not {takeover}.")
        self._link, self._takeover, self._journal = TemporalLink(agent, temporal, queue), float(takeover), agent.journal
        self._lifecycle = agent._lifecycle

    async def start(
        self,
        prompt: str,
        *,
        state: Any = None,
        thread: str | None = None,
        run_id: str | None = None,
        output: Any = None,
        files: Sequence[File] = (),
        metadata: Mapping[str, str] | None = None,
        history: Sequence[Message] | None = None,
    ) -> str:
        """Queue a run, and give its id. The arguments are those of `Agent.run`; `run_id` makes this safe to repeat."""
        await self._link.connect()
        new = NewRun(prompt, state, thread, run_id, output, files, None, metadata, history)
        new.check(self._lifecycle.config)
        if not isinstance(state, Mapping | None) and type(state) is not self._lifecycle.config.state_type:
            raise SekishoError(f"Workers must know the state's class. Pass {type(state).__name__} as Agent(state=...).")
        if run_id and await self._journal.thread_of(run_id):  # A worker may have its thread by now.
            known = await self._lifecycle.look(run_id)
            new.check_is(known.run.thread, known.ledger)
        else:
            async with self._lifecycle.start(new, queued=True) as scope:
                run_id = scope.run.id
        await self._wake(run_id)
        return run_id

    async def result(self, run_id: str) -> Result[Any]:
        """Wait until the run ends or pauses. Raises `SekishoError` if it failed or was cancelled."""
        await self._journal.ainfo(run_id)  # Raises for a run that does not exist.
        failure = await self._ended(run_id)
        if (await self._journal.ainfo(run_id)).status == "unfinished" and not failure:
            await asyncio.sleep(1)  # Another client may be between recording a decision and telling Temporal.
            failure = await self._ended(run_id)
        if failure and (await self._journal.ainfo(run_id)).status == "unfinished":
            raise SekishoError(f"The workers gave up on run {run_id}. It can be resumed. {failure}")
        scope = await self._lifecycle.look(run_id)
        scope.run.tools.clear()  # Types do not travel, so a client sees arguments as JSON data.
        return lifecycle.result_of(scope)

    async def watch(self, run_id: str) -> AsyncIterator[Entry | Result[Any]]:
        """Yield the run's entries from its start, as they are saved, and last what `result` gives."""
        ending = asyncio.ensure_future(self.result(run_id))
        try:
            async for entry in self._lifecycle.follow(run_id, until=ending):
                yield entry
            yield ending.result()
        finally:
            ending.cancel()
            await asyncio.gather(ending, return_exceptions=True)

    async def resume(self, run_id: str, answers: Answers | None = None) -> str:
        """Answer a run's questions as `Agent.resume` does, or resume one that failed or was cancelled.

        It also resumes a run that was begun without Temporal. It returns the id of the run to follow, which is a new
        run after an answer to a question that was left open.
        """
        if answers:
            return await self._answer(run_id, lambda scope: answers, answers)
        if (await self._journal.ainfo(run_id)).status != "unfinished":
            return await self._record_and_wake(run_id, functools.partial(lifecycle.resume, queued=True))
        await self._wake(run_id)
        return run_id

    async def approve(self, run_id: str, *call_ids: str) -> None:
        """Let calls that wait for approval run. It cannot answer for a role; `resume` can."""
        await self._answer(run_id, lambda scope: _by_call(scope, call_ids, "approval", True))

    async def reject(self, run_id: str, *call_ids: str) -> None:
        """Refuse calls that wait for approval. The model is told, and goes on."""
        await self._answer(run_id, lambda scope: _by_call(scope, call_ids, "approval", False))

    async def settle(self, run_id: str, call_id: str, *, took_effect: bool) -> None:
        """Say what became of an uncertain write. If it did not take effect, it runs again."""
        await self._answer(run_id, lambda scope: _by_call(scope, [call_id], "uncertain", took_effect))

    async def cancel(self, run_id: str) -> None:
        """Stop a run that is queued, running or paused, and wait until it has. A write under way may finish first."""
        if (await self._journal.ainfo(run_id)).status in OVER:
            return
        handle = await self._handle(run_id)

        async def record() -> None:
            async with self._lifecycle.hold(run_id) as scope:  # Nobody can resume it until the workflow has ended.
                lifecycle.cancel(scope)
                await lifecycle.save(scope.run)
                with explained("Cancel the run again."), _unless_missing():
                    await handle.terminate()  # Without a worker, the workflow would never act on the request.

        with explained("Cancel the run again."), _unless_missing():
            await handle.cancel()
            while (await handle.describe()).status == client.WorkflowExecutionStatus.RUNNING:
                with contextlib.suppress(BusyError):
                    await record()
                    return
                await asyncio.sleep(POLL_SECONDS)
        await _retry_while_busy(record)

    async def _answer(self, run_id: str, choose: Callable[[AgentScope], Answers], given: Answers | None = None) -> str:
        def record(scope: AgentScope) -> AgentScope:
            if lifecycle.is_cancelled_by_client(scope) and not were_left_open(scope.ledger, given or ()):
                raise SekishoError(f"Run {scope.run.id} was cancelled. Resume it first, if it is to go on.")
            return lifecycle.resume(scope, choose(scope), queued=True)

        return await self._record_and_wake(run_id, record, given)

    async def _record_and_wake(
        self, run_id: str, record: Callable[[AgentScope], AgentScope], given: Answers | None = None
    ) -> str:
        async def with_thread() -> str:
            async with self._lifecycle.hold(run_id, answers=given) as scope:
                return record(scope).run.id

        await self._link.connect()
        await self._wake(resumed_id := await _retry_while_busy(with_thread))
        return resumed_id

    async def _wake(self, run_id: str) -> None:
        temporal = await self._link.connect()
        with explained(f"Run {run_id} is in the journal, and can be resumed."):
            await temporal.start_workflow(
                RunWorkflow.run,
                args=[run_id, self._takeover],
                id=self._workflow_id(run_id),
                task_queue=self._link.queue,
                start_signal="wake",
            )

    async def _ended(self, run_id: str) -> str:
        """Wait until Temporal is done with the run. If it gave up, say why."""
        try:
            with explained("The run goes on regardless."), _unless_missing():
                await (await self._handle(run_id)).result()
        except client.WorkflowFailureError as error:
            cause = getattr(error.cause, "cause", None) or error.cause
            return "" if isinstance(cause, CancelledError | TerminatedError) else str(cause)
        return ""

    async def _handle(self, run_id: str) -> client.WorkflowHandle[Any, Any]:
        return (await self._link.connect()).get_workflow_handle(self._workflow_id(run_id))

    def _workflow_id(self, run_id: str) -> str:
        return f"{self._link.queue}/{run_id}"


def _by_call(scope: AgentScope, call_ids: Sequence[str], kind: str, answer: bool) -> Answers:
    """Booleans for the questions of this kind, and no other that the same calls may have raised since."""
    if not call_ids or not isinstance(answer, bool):
        raise SekishoError("A decision needs the id of a pending call, and to be True or False.")
    answers = {}
    for call_id in call_ids:
        asked = state.questions if (state := scope.ledger.calls.get(call_id)) else ()
        if other := next((each for each in asked if each.is_open and each.verdict.kind != kind), None):
            raise SekishoError(f"Call {call_id} is waiting for {_WAITING_FOR[other.verdict.kind]}.")
        same_kind = [each.id for each in asked if each.verdict.kind == kind]
        # A question's own id makes the answer safe to repeat. Among several, only the call's id finds the open one.
        answers[same_kind[0] if len(same_kind) == 1 else call_id] = answer
    return answers


async def _retry_while_busy(work: Callable[[], Awaitable[T]]) -> T:
    for _ in range(int(BUSY_RETRY_SECONDS / POLL_SECONDS)):
        with contextlib.suppress(BusyError):
            return await work()
        await asyncio.sleep(POLL_SECONDS)
    return await work()


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    """Temporal forgets old workflows, and never had one for a run that was made without it."""
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise

"""Starting and steering runs that workers carry out."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from temporalio import client
from temporalio.exceptions import CancelledError, TerminatedError
from temporalio.service import RPCError, RPCStatusCode

from sekisho.agent import Agent
from sekisho.distributed.desk import Desk
from sekisho.distributed.link import Link, explained
from sekisho.distributed.workflow import RunWorkflow
from sekisho.errors import BusyError, DefinitionError, SekishoError
from sekisho.result import Result
from sekisho.runner import OVER
from sekisho.transcript import Entry, File

T = TypeVar("T")

POLL_SECONDS = 0.25
PATIENCE_SECONDS = 5  # For a worker that has recorded a pause and is about to let go of the thread.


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
        self._link, self._takeover, self._journal = Link(agent, temporal, queue), float(takeover), agent.journal
        self._desk = Desk.of(agent)

    async def start(
        self,
        prompt: str,
        *,
        state: Any = None,
        thread: str | None = None,
        run_id: str | None = None,
        output: Any = None,
        files: Sequence[File] = (),
    ) -> str:
        """Queue a run, and give its id. The arguments are those of `Agent.run`; `run_id` makes this safe to repeat."""
        await self._link.connect()
        run_id = await self._desk.enter(prompt, state, thread, run_id, output, files)
        await self._wake(run_id)
        return run_id

    async def result(self, run_id: str) -> Result[Any]:
        """Wait until the run ends or pauses. Raises `SekishoError` if it failed or was cancelled."""
        thread = (await self._journal.ainfo(run_id)).thread
        failure = await self._ended(run_id)
        if (await self._journal.ainfo(run_id)).status == "unfinished" and not failure:
            await asyncio.sleep(1)  # Another client may be between recording a decision and telling Temporal.
            failure = await self._ended(run_id)
        if failure and (await self._journal.ainfo(run_id)).status == "unfinished":
            raise SekishoError(f"The workers gave up on run {run_id}. It can be resumed. {failure}")
        return self._desk.result(run_id, thread, await self._journal.atranscript(run_id))

    async def watch(self, run_id: str) -> AsyncIterator[Entry | Result[Any]]:
        """Yield the run's entries from its start, as they are saved, and last what `result` gives."""
        ending, seen = asyncio.ensure_future(self.result(run_id)), 0
        try:
            while True:
                over, _ = await asyncio.wait([ending], timeout=POLL_SECONDS if seen else 0)
                for entry in await self._journal.tail(run_id, seen):
                    seen += 1
                    yield entry
                if over:
                    break
            yield ending.result()
        finally:
            ending.cancel()
            await asyncio.gather(ending, return_exceptions=True)

    async def approve(self, run_id: str, *call_ids: str) -> None:
        """Let calls that wait for approval run."""
        await self._go_on(run_id, lambda: self._desk.decide(run_id, call_ids, "approval", True))

    async def reject(self, run_id: str, *call_ids: str) -> None:
        """Refuse calls that wait for approval. The model is told, and goes on."""
        await self._go_on(run_id, lambda: self._desk.decide(run_id, call_ids, "approval", False))

    async def settle(self, run_id: str, call_id: str, *, took_effect: bool) -> None:
        """Say what became of an uncertain write. If it did not take effect, it runs again."""
        await self._go_on(run_id, lambda: self._desk.decide(run_id, [call_id], "uncertain", took_effect))

    async def resume(self, run_id: str) -> None:
        """Go on with a run that failed, was cancelled, or was begun without Temporal."""
        if (await self._journal.ainfo(run_id)).status == "unfinished":
            await self._wake(run_id)
        else:
            await self._go_on(run_id, lambda: self._desk.reopen(run_id))

    async def cancel(self, run_id: str) -> None:
        """Stop a run that is queued, running or paused, and wait until it has. A write under way may finish first."""
        if (await self._journal.ainfo(run_id)).status in OVER:
            return
        handle = await self._handle(run_id)

        async def record() -> None:
            async with self._desk.cancelled(run_id):
                with explained("Cancel the run again."), _unless_missing():
                    await handle.terminate()  # Without a worker, the workflow would never act on the request.

        with explained("Cancel the run again."), _unless_missing():
            await handle.cancel()
            while (await handle.describe()).status == client.WorkflowExecutionStatus.RUNNING:
                with contextlib.suppress(BusyError):
                    await record()
                    return
                await asyncio.sleep(POLL_SECONDS)
        await _patiently(record)

    async def _go_on(self, run_id: str, record: Callable[[], Awaitable[None]]) -> None:
        await self._link.connect()
        await _patiently(record)
        await self._wake(run_id)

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


async def _patiently(work: Callable[[], Awaitable[T]]) -> T:
    for _ in range(int(PATIENCE_SECONDS / POLL_SECONDS)):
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

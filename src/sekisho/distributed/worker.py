"""Carrying out queued runs, each by resuming it from the journal."""

import asyncio
import contextlib
import time
from datetime import timedelta

from temporalio import activity, client, worker
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.exceptions import ApplicationError

from sekisho.agent import Agent
from sekisho.distributed.link import Link, explained
from sekisho.distributed.workflow import ACTIVITY, RunWorkflow
from sekisho.errors import BusyError, DefinitionError, JournalError
from sekisho.loop.loop import run_to_result
from sekisho.models.errors import OUTAGES
from sekisho.run import lifecycle
from sekisho.transcript import Called, Delta, Entry, Suspended, ToolResult

BEAT = timedelta(seconds=0.5)  # The shortest time between heartbeats.
BEATS_PER_TAKEOVER = 6
MAX_ERROR_CHARS = 1000
PASSING = (JournalError, *OUTAGES)  # Trying again later may help.


class Worker:
    """Runs an agent for its clients. Any number of workers, on any machines, can share a queue.

    Args:
        agent, temporal, queue: As for `Client`.
        concurrency: How many runs it takes at once.
        grace: When a run is cancelled or the worker stops, seconds for which a write under way may go on.
    """

    def __init__(
        self,
        agent: Agent,
        temporal: str | client.Client | None = None,
        *,
        queue: str | None = None,
        concurrency: int = 100,
        grace: float = 20.0,
    ) -> None:
        if concurrency < 1 or not grace >= 0:
            raise DefinitionError("A worker needs a concurrency of 1 or more, and a grace of 0 seconds or more.")
        self._agent, self._link = agent, Link(agent, temporal, queue)
        self._concurrency, self._grace = concurrency, grace

    @property
    def queue(self) -> str:
        return self._link.queue

    async def run(self) -> None:
        """Work until cancelled. Runs under way are then stopped between writes, and go to other workers."""
        await self._agent.journal.aruns(limit=1)  # A worker that cannot reach the journal must not take runs.
        temporal = await self._link.connect()
        with explained("Check the namespace and the credentials."):
            await temporal.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=temporal.namespace))
        polling = worker.Worker(
            temporal,
            task_queue=self.queue,
            workflows=[RunWorkflow],
            activities=[self._advance],
            max_concurrent_activities=self._concurrency,
            max_concurrent_workflow_tasks=4,  # On a busy machine, more would time out in our hands and be redone.
            max_heartbeat_throttle_interval=BEAT,  # A cancellation arrives as the answer to a heartbeat.
            max_cached_workflows=0,  # A cached workflow is tied to its worker, which would delay a takeover.
        )
        async with polling:
            await asyncio.Event().wait()

    @activity.defn(name=ACTIVITY)
    async def _advance(self, run_id: str) -> None:
        attempt = _Attempt(self._agent, run_id)
        try:
            await attempt.wait()
        except asyncio.CancelledError:
            await attempt.stop(self._grace)
            raise
        if error := attempt.task.exception():
            kind, passing = type(error).__name__, isinstance(error, PASSING)
            raise ApplicationError(str(error)[:MAX_ERROR_CHARS], type=kind, non_retryable=not passing)


class _Attempt:
    """One worker's go at a run. It follows the writes under way, since cutting one short would leave it uncertain."""

    def __init__(self, agent: Agent, run_id: str) -> None:
        self._writing: set[str] = set()
        self._stopping = False
        self._began = time.monotonic()
        self.task = asyncio.create_task(self._resume(agent, run_id))

    async def wait(self) -> None:
        """Temporal Cloud bills each heartbeat, and limits their rate. So they slow down as the run gets older."""
        longest = (activity.info().heartbeat_timeout or BEAT).total_seconds() / BEATS_PER_TAKEOVER
        while not self.task.done():
            activity.heartbeat()
            pause = min((time.monotonic() - self._began) / 2, longest)
            await asyncio.wait([self.task], timeout=max(pause, BEAT.total_seconds()))

    async def stop(self, grace: float) -> None:
        self._stopping = True
        self._cancel_if_safe()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.wait(), grace)
        if not self.task.cancelling():
            self.task.cancel()
        await self.wait()

    async def _resume(self, agent: Agent, run_id: str) -> None:
        if (run := await agent.journal.ainfo(run_id)).agent != agent.name:
            raise DefinitionError(f"The run is for {run.agent}, and its worker has {agent.name}. Use two queues.")
        while True:
            try:
                async with agent._lifecycle.hold(run_id, listener=self._follow) as scope:
                    if not lifecycle.waits_for_client(scope):  # Decided with the thread in hand.
                        lifecycle.resume(scope)
                        await run_to_result(scope)
                return
            except BusyError:  # The last worker is alive after all, or the database has yet to notice that it is not.
                await asyncio.sleep(BEAT.total_seconds())

    def _follow(self, event: Entry | Delta) -> None:
        if type(event) is Called and event.effect == "write":
            self._writing.add(event.call.id)
        elif isinstance(event, ToolResult | Suspended):
            self._writing.discard(event.call_id)
            self._cancel_if_safe()

    def _cancel_if_safe(self) -> None:
        if self._stopping and not self._writing and not self.task.cancelling():
            self.task.cancel()

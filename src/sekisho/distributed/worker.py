"""Carrying out queued runs, each by resuming it from the journal."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable
from datetime import timedelta
from typing import Any

from temporalio import activity, client, worker
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.exceptions import ApplicationError

from sekisho.agent import Agent
from sekisho.background import BackgroundRun
from sekisho.concurrency import invoke
from sekisho.distributed.link import TemporalLink, explained
from sekisho.distributed.workflow import ACTIVITY, RunWorkflow
from sekisho.errors import BusyError, DefinitionError, JournalError
from sekisho.journal import RunInfo
from sekisho.models.errors import OUTAGES
from sekisho.run import lifecycle
from sekisho.run.run import Listener
from sekisho.run.scope import AgentScope

MIN_HEARTBEAT = timedelta(seconds=0.5)  # The shortest time between heartbeats.
HEARTBEATS_PER_TAKEOVER = 6
MAX_ERROR_CHARS = 1000
TRANSIENT_ERRORS = (JournalError, *OUTAGES)  # Trying again later may help.


class Worker:
    """Runs an agent for its clients. Any number of workers, on any machines, can share a queue.

    Args:
        agent, temporal, queue: As for `Client`.
        concurrency: How many runs it takes at once.
        grace: When a run is cancelled or the worker stops, seconds for which a write under way may go on.
        deps: A function, sync or async, from a run's `RunInfo` to its `ctx.deps`.
    """

    def __init__(
        self,
        agent: Agent,
        temporal: str | client.Client | None = None,
        *,
        queue: str | None = None,
        concurrency: int = 100,
        grace: float = 20.0,
        deps: Callable[[RunInfo], Any] | None = None,
    ) -> None:
        if concurrency < 1 or not grace >= 0:
            raise DefinitionError("A worker needs a concurrency of 1 or more, and a grace of 0 seconds or more.")
        if not (deps is None or callable(deps)):
            raise DefinitionError("Worker(deps=...) takes a function from a RunInfo to the deps: lambda run: db.")
        self._agent, self._link = agent, TemporalLink(agent, temporal, queue)
        self._concurrency, self._grace, self._deps = concurrency, grace, deps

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
            max_heartbeat_throttle_interval=MIN_HEARTBEAT,  # A cancellation arrives as the answer to a heartbeat.
            max_cached_workflows=0,  # A cached workflow is tied to its worker, which would delay a takeover.
        )
        async with polling:
            await asyncio.Event().wait()

    @activity.defn(name=ACTIVITY)
    async def _advance(self, run_id: str) -> None:
        attempt = BackgroundRun(self._agent.journal, functools.partial(self._take_up, run_id))
        try:
            await _with_heartbeats(attempt.task)
        except asyncio.CancelledError:
            await _with_heartbeats(asyncio.create_task(attempt.stop(self._grace)))
            raise
        if (error := attempt.task.exception()) and not isinstance(error, _NothingToDo):
            kind, is_transient = type(error).__name__, isinstance(error, TRANSIENT_ERRORS)
            raise ApplicationError(str(error)[:MAX_ERROR_CHARS], type=kind, non_retryable=not is_transient)

    @contextlib.asynccontextmanager
    async def _take_up(self, run_id: str, listener: Listener) -> AsyncIterator[AgentScope]:
        agent, info = self._agent, await self._agent.journal.ainfo(run_id)
        if info.agent != agent.name:
            raise DefinitionError(f"The run is for {info.agent}, and its worker has {agent.name}. Use two queues.")
        deps = await invoke(self._deps, info) if self._deps else None
        async with contextlib.AsyncExitStack() as stack:
            while True:
                with contextlib.suppress(BusyError):  # The last worker is alive, or the database thinks so.
                    scope = await stack.enter_async_context(agent._lifecycle.hold(run_id, listener, deps=deps))
                    break
                await asyncio.sleep(MIN_HEARTBEAT.total_seconds())
            if lifecycle.is_over(scope) or lifecycle.waits_for_client(scope):  # Decided with the thread in hand.
                raise _NothingToDo
            yield lifecycle.resume(scope)


class _NothingToDo(Exception):
    """The run is over, or waits for a client."""


async def _with_heartbeats(task: asyncio.Task[Any]) -> None:
    """Temporal Cloud bills each heartbeat, and limits their rate. So they slow down as the run gets older."""
    began, longest = (
        time.monotonic(),
        (activity.info().heartbeat_timeout or MIN_HEARTBEAT).total_seconds() / HEARTBEATS_PER_TAKEOVER,
    )
    while not task.done():
        activity.heartbeat()
        pause = min((time.monotonic() - began) / 2, longest)
        await asyncio.wait([task], timeout=max(pause, MIN_HEARTBEAT.total_seconds()))

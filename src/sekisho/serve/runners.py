"""Where runs are carried out: in this process, or by Temporal's workers."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from sekisho.agent import Agent
from sekisho.answers import Answers
from sekisho.concurrency import invoke
from sekisho.errors import BusyError, DefinitionError, SekishoError
from sekisho.journal import Journal, RunInfo
from sekisho.serve.identity import Identity, is_served
from sekisho.transcript import Finished

if TYPE_CHECKING:
    from sekisho.distributed import Client

SWEEP_SECONDS = 10
PAGE = 500
HAD_DEPS = "had_deps"  # In a run's metadata: its owner's request brought deps, which only `deps=` can replace.

log = logging.getLogger("sekisho")


class Runner:
    """Runs in this process. `owner` is the run's owner if this request is theirs, and else None."""

    def __init__(self, agent: Agent, deps: Callable[[Identity], Any] | None, grace: float) -> None:
        self._agent, self._journal, self._make_deps, self._grace = agent, agent.journal, deps, grace
        self._settled: dict[str, float] = {}  # Cancelled runs that are to stay so, with when they last changed.
        self.is_stopping = False

    async def start(self, owner: Identity, prompt: str, metadata: dict[str, str], **options: Any) -> str:
        if owner.deps is not None:
            metadata = {**metadata, HAD_DEPS: "yes"}
        return await self._agent.start(prompt, metadata=metadata, deps=await self._deps(owner), **options)

    async def resume(self, run: RunInfo, answers: Answers | None, owner: Identity | None) -> str:
        if not (owner or self._make_deps) and HAD_DEPS in run.metadata:
            raise DefinitionError(
                f"Run {run.run_id} needs its owner's deps, and this is no request of theirs. "
                "Give create_app a function that makes them, as deps=."
            )
        deps = await self._deps(owner or Identity(run.metadata["user"], tenant=run.metadata["tenant"]))
        return await self._agent.start_resume(run.run_id, answers, deps=deps)

    async def cancel(self, run_id: str) -> None:
        await self._agent.cancel(run_id)

    async def take_up(self, run: RunInfo, owner: Identity | None = None) -> None:
        """Go on with a run if its process died or shut down. The journal's lock lets only one process do so."""
        with contextlib.suppress(BusyError):
            if await self._is_orphaned(run) and not self.is_stopping:
                await self.resume(run, None, owner)

    async def look_after(self) -> None:
        """Take up orphans now, and then those of any process that stops while this one lives."""
        while True:
            await self._sweep("unfinished", "cancelled")
            await asyncio.sleep(SWEEP_SECONDS)

    async def stop(self) -> None:
        self.is_stopping = True
        await self._agent.stop(grace=self._grace)

    async def _deps(self, owner: Identity) -> Any:
        return await invoke(self._make_deps, owner) if owner.deps is None and self._make_deps else owner.deps

    async def _is_orphaned(self, run: RunInfo) -> bool:
        if run.status == "cancelled" and self._settled.get(run.run_id) != run.updated:
            if await was_stopped(self._journal, run):
                return True
            self._settled[run.run_id] = run.updated
        if run.status != "unfinished":
            return False
        async with self._journal.writer(run.thread):  # While its process lives, this raises BusyError.
            return (await self._journal.ainfo(run.run_id)).status == "unfinished"

    async def _sweep(self, *statuses: Any) -> None:
        wanted = {"service": self._agent.name}
        for status in statuses:
            with _logged("The journal could not be searched for runs to take up."):
                before = None
                while runs := await self._journal.aruns(status=status, metadata=wanted, before=before, limit=PAGE):
                    before = runs[-1].run_id
                    for run in runs:
                        with _logged(f"Run {run.run_id} could not be taken up."):
                            if is_served(run.thread, run.metadata):
                                await self.take_up(run)


class TemporalRunner(Runner):
    """Hands runs to workers. Temporal notices when one dies, and their `deps` are their own."""

    def __init__(self, agent: Agent, client: "Client") -> None:
        super().__init__(agent, None, 0)
        self._client = client

    async def start(self, owner: Identity, prompt: str, metadata: dict[str, str], **options: Any) -> str:
        with _outages():
            return await self._client.start(prompt, metadata=metadata, **options)

    async def resume(self, run: RunInfo, answers: Answers | None, owner: Identity | None) -> str:
        with _outages():
            return await self._client.resume(run.run_id, answers)

    async def cancel(self, run_id: str) -> None:
        with _outages():
            await self._client.cancel(run_id)

    async def look_after(self) -> None:
        await self._sweep("unfinished")

    async def _is_orphaned(self, run: RunInfo) -> bool:
        """A server may have died between recording a run and telling Temporal. Telling it twice does no harm."""
        return run.status == "unfinished"

    async def stop(self) -> None:
        self.is_stopping = True


async def was_stopped(journal: Journal, run: RunInfo) -> bool:
    """Whether a run was cancelled by its process shutting down, as against by a person."""
    if run.status != "cancelled":
        return False
    last = (await journal.tail(run.run_id, 0))[-1]
    return isinstance(last, Finished) and last.status == "cancelled" and not last.cause


@contextlib.contextmanager
def _logged(message: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception(message)


@contextlib.contextmanager
def _outages() -> Iterator[None]:
    """An error that Temporal caused names its address, and must not pass for a mistake in the request."""
    try:
        yield
    except SekishoError as error:
        if type(error) is SekishoError and error.__cause__:
            raise ConnectionError(str(error)) from error
        raise

"""Where runs are carried out: in this process, or by Temporal's workers."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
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


class Runner(ABC):
    """`owner` is the run's owner if this request is theirs, and else None."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._journal = agent, agent.journal
        self.is_stopping = False

    @abstractmethod
    async def start(self, owner: Identity, prompt: str, metadata: dict[str, str], **options: Any) -> str: ...

    @abstractmethod
    async def resume(self, run: RunInfo, answers: Answers | None, owner: Identity | None) -> str: ...

    @abstractmethod
    async def cancel(self, run_id: str) -> None: ...

    @abstractmethod
    async def recover_orphans(self) -> None:
        """Look through the journal for runs whose process died or shut down, and resume them."""

    @abstractmethod
    async def _is_orphaned(self, run: RunInfo) -> bool: ...

    async def stop(self) -> None:
        self.is_stopping = True

    async def resume_if_orphaned(self, run: RunInfo, owner: Identity | None = None) -> None:
        """The journal's lock lets only one process do so."""
        with contextlib.suppress(BusyError):
            if await self._is_orphaned(run) and not self.is_stopping:
                await self.resume(run, None, owner)

    async def _sweep(self, *statuses: Any) -> None:
        wanted = {"service": self._agent.name}
        for status in statuses:
            with _logged("The journal could not be searched for runs to resume."):
                before = None
                while runs := await self._journal.aruns(status=status, metadata=wanted, before=before, limit=PAGE):
                    before = runs[-1].run_id
                    for run in runs:
                        with _logged(f"Run {run.run_id} could not be resumed."):
                            if is_served(run.thread, run.metadata):
                                await self.resume_if_orphaned(run)


class LocalRunner(Runner):
    """Carries runs out in this process."""

    def __init__(self, agent: Agent, deps: Callable[[Identity], Any] | None, grace: float) -> None:
        super().__init__(agent)
        self._make_deps, self._grace = deps, grace
        # When each such run last changed, so that its transcript is not read again at every sweep.
        self._cancelled_by_people: dict[str, float] = {}

    async def start(self, owner: Identity, prompt: str, metadata: dict[str, str], **options: Any) -> str:
        if owner.deps is not None:
            metadata = {**metadata, HAD_DEPS: "yes"}
        return await self._agent.start(prompt, metadata=metadata, deps=await self._deps(owner), **options)

    async def resume(self, run: RunInfo, answers: Answers | None, owner: Identity | None) -> str:
        if not (owner or self._make_deps) and HAD_DEPS in run.metadata:
            raise DefinitionError(
                f"Run {run.run_id} needs its owner's deps, and the request to resume it is not the owner's. "
                "Give create_app a function that makes them, as deps=."
            )
        deps = await self._deps(owner or Identity(run.metadata["user"], tenant=run.metadata["tenant"]))
        return await self._agent.start_resume(run.run_id, answers, deps=deps)

    async def cancel(self, run_id: str) -> None:
        await self._agent.cancel(run_id)

    async def recover_orphans(self) -> None:
        """Another process can stop at any time, so this goes on until it is cancelled."""
        while True:
            await self._sweep("unfinished", "cancelled")
            await asyncio.sleep(SWEEP_SECONDS)

    async def stop(self) -> None:
        await super().stop()
        await self._agent.stop(grace=self._grace)

    async def _deps(self, owner: Identity) -> Any:
        return await invoke(self._make_deps, owner) if owner.deps is None and self._make_deps else owner.deps

    async def _is_orphaned(self, run: RunInfo) -> bool:
        if run.status == "cancelled" and self._cancelled_by_people.get(run.run_id) != run.updated:
            if await was_stopped_by_shutdown(self._journal, run):
                return True
            self._cancelled_by_people[run.run_id] = run.updated
        if run.status != "unfinished":
            return False
        async with self._journal.writer(run.thread):  # While its process lives, this raises BusyError.
            return (await self._journal.ainfo(run.run_id)).status == "unfinished"


class TemporalRunner(Runner):
    """Hands runs to workers. Temporal notices when one dies, and their `deps` are their own."""

    def __init__(self, agent: Agent, client: "Client") -> None:
        super().__init__(agent)
        self._client = client

    async def start(self, owner: Identity, prompt: str, metadata: dict[str, str], **options: Any) -> str:
        with _as_connection_error():
            return await self._client.start(prompt, metadata=metadata, **options)

    async def resume(self, run: RunInfo, answers: Answers | None, owner: Identity | None) -> str:
        with _as_connection_error():
            return await self._client.resume(run.run_id, answers)

    async def cancel(self, run_id: str) -> None:
        with _as_connection_error():
            await self._client.cancel(run_id)

    async def recover_orphans(self) -> None:
        await self._sweep("unfinished")

    async def _is_orphaned(self, run: RunInfo) -> bool:
        """A server may have died between recording a run and telling Temporal. Telling it twice does no harm."""
        return run.status == "unfinished"


async def was_stopped_by_shutdown(journal: Journal, run: RunInfo) -> bool:
    """Whether a run was cancelled by its process shutting down, rather than by a person."""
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
def _as_connection_error() -> Iterator[None]:
    """An error that Temporal caused names its address, and must not pass for a mistake in the request."""
    try:
        yield
    except SekishoError as error:
        if type(error) is SekishoError and error.__cause__:
            raise ConnectionError(str(error)) from error
        raise

"""Runs that go on whether or not anyone listens, and readers that can leave and rejoin."""

import asyncio
import bisect
import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from operator import itemgetter
from typing import Any

from sekisho.errors import SekishoError
from sekisho.forks import PerProcess
from sekisho.journal import Journal
from sekisho.loop.loop import run_to_result
from sekisho.result import Result
from sekisho.run import lifecycle
from sekisho.run.lifecycle import POLL_SECONDS, Lifecycle
from sekisho.run.run import Halted, Listener, Run, log
from sekisho.run.scope import AgentScope
from sekisho.transcript import Delta, Entry, Printed

Opener = Callable[[Listener], AbstractAsyncContextManager[AgentScope]]

_under_way: PerProcess[dict[tuple[Journal, str], "BackgroundRun"]] = PerProcess(dict)
_starting: PerProcess[dict["BackgroundRun", Journal]] = PerProcess(dict)  # Their starts are not yet saved.
_tasks: set[asyncio.Task[Any]] = set()  # An event loop does not keep its tasks alive.


class BackgroundRun:
    """A run in a task of its own. Followers see an entry only once it is saved, so a crash cannot take one back."""

    def __init__(self, journal: Journal, opener: Opener) -> None:
        self.loop = asyncio.get_running_loop()
        self.began: asyncio.Future[str] = self.loop.create_future()  # The run's id, once its start is durable.
        self.scope: AgentScope | None = None
        self._first = 0  # Where the run begins in its thread.
        self._deltas: list[tuple[int, Delta]] = []
        self._sleepers: list[asyncio.Future[None]] = []
        self._saving: asyncio.Task[None] | None = None
        self.task = asyncio.create_task(self._drive(journal, opener))
        _tasks.add(self.task)
        self.task.add_done_callback(self._ended)

    async def _drive(self, journal: Journal, opener: Opener) -> Result[Any]:
        with contextlib.ExitStack() as afterwards:
            async with opener(self._hear) as scope:
                await lifecycle.save(scope.run)
                self.scope, self._first = scope, scope.ledger.runs[scope.run.id]
                _under_way.get()[journal, scope.run.id] = self
                afterwards.callback(self._leave, (journal, scope.run.id))
                _starting.get().pop(self, None)
                self.began.set_result(scope.run.id)
                return await run_to_result(scope)

    def _leave(self, key: tuple[Journal, str]) -> None:
        if _under_way.get().get(key) is self:
            del _under_way.get()[key]

    def _ended(self, task: asyncio.Task[Any]) -> None:
        _tasks.discard(task)
        _starting.get().pop(self, None)
        error = None if task.cancelled() else task.exception()
        if error and self.scope:
            log.error("Run %s failed. It can be resumed.", self.scope.run.id, exc_info=error)
        self._wake()

    def _hear(self, event: Entry | Delta | Printed) -> None:
        if self.scope is None or isinstance(event, Printed):  # A follower may be a client, and no hook has seen it.
            return
        if isinstance(event, Delta):
            self._deltas.append((len(self.scope.ledger.entries) - self._first, event))
            self._wake()
        elif self._saving is None:  # The loop saves only where it must. Followers should not wait for that.
            self._saving = asyncio.create_task(self._save(self.scope.run))

    async def _save(self, run: Run) -> None:
        with contextlib.suppress(Halted):
            await run.save()
        self._saving = None
        self._wake()

    def _wake(self) -> None:
        while self._sleepers:
            sleeper = self._sleepers.pop()
            if sleeper.get_loop() is self.loop:
                _set(sleeper)
            elif not sleeper.done():
                sleeper.get_loop().call_soon_threadsafe(_set, sleeper)

    def _news(self) -> asyncio.Future[None]:
        self._sleepers.append(sleeper := asyncio.get_running_loop().create_future())
        return sleeper

    async def wait_for_start(self) -> None:
        """Wait until the run is under way, or has failed to start."""
        if not self.began.done():
            started_or_ended: list[asyncio.Future[Any]] = [self.began, self.task]
            await asyncio.wait(started_or_ended, return_when=asyncio.FIRST_COMPLETED)

    async def events(self, after: int) -> AsyncIterator[tuple[int, Entry | Delta]]:
        """The saved entries past a position, each followed by the deltas that came after it, until the task ends."""
        assert self.scope
        run, deltas = self.scope.run, self._deltas
        index = bisect.bisect_left(deltas, after, key=itemgetter(0))
        while True:
            news, is_over = self._news(), self.task.done()
            while True:
                if index < len(deltas) and deltas[index][0] <= after:
                    yield after, deltas[index][1]
                    index += 1
                elif self._first + after < run.saved:
                    after += 1
                    yield after, run.ledger.entries[self._first + after - 1]
                else:
                    break
            if is_over:
                return
            await news

    def check_saved(self) -> None:
        """The journal shows a run whose end was not saved as unfinished, so a follower would wait there for ever."""
        if (scope := self.scope) and scope.run.saved < len(scope.ledger.entries):
            status = finished.status if (finished := scope.conversation.finished) else "cancelled"
            raise SekishoError(f"Run {scope.run.id} ended as {status}, and that was not saved. It can be resumed.")

    async def stop(self, grace: float, *, by_client: bool = False) -> None:
        """Cancel the run between writes. One that is under way gets `grace` seconds, since else it is uncertain."""
        if scope := self.scope:
            if by_client:  # Said at once, or a server would take the run up again as one that a shutdown stopped.
                scope.run.cancellation = lifecycle.CANCELLED_BY_CLIENT
            scope.run.failure = scope.run.failure or asyncio.CancelledError()  # Nothing more starts.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    while not self.task.done() and any(each.phase == "writing" for each in scope.ledger.open.values()):
                        await self._news()
        if not (self.task.cancelling() or (scope and scope.conversation.finished)):
            self.task.cancel()
        await asyncio.wait([self.task])


def _set(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)


async def begin(journal: Journal, opener: Opener) -> str:
    """Give the run's id once it is under way, or raise what kept it from starting."""
    background = BackgroundRun(journal, opener)
    _starting.get()[background] = journal
    await background.wait_for_start()
    return background.began.result() if background.began.done() else background.task.result().run_id


def under_way(journal: Journal, run_id: str | None) -> BackgroundRun | None:
    return _under_way.get().get((journal, run_id or ""))


async def follow(runs: Lifecycle, run_id: str, after: int) -> AsyncIterator[tuple[int, Entry | Delta | Result[Any]]]:
    if not isinstance(after, int) or after < 0:
        raise SekishoError(f"after= takes a position that follow gave, or 0 for the start, not {after!r}.")
    while True:
        if background := under_way(runs.journal, run_id):
            async for after, event in background.events(after):  # noqa: B020 - the position goes on from there
                yield after, event
            error = None if background.task.cancelled() else background.task.exception()
            if isinstance(error, SekishoError):
                raise error
            if not (error or background.task.cancelled()):
                yield after, background.task.result()
                return
            background.check_saved()
        has_stopped = (await runs.journal.ainfo(run_id)).status != "unfinished"
        scope = await runs.look(run_id) if has_stopped else None
        own = scope.ledger.entries[scope.ledger.runs[run_id] :] if scope else None
        for entry in await runs.journal.tail(run_id, after) if own is None else own[after:]:
            after += 1
            yield after, entry
        if scope and scope.conversation.finished:
            yield after, lifecycle.result_of(scope)
            return
        await asyncio.sleep(POLL_SECONDS)


async def stop(runs: Lifecycle, grace: float, run_id: str | None = None) -> None:
    """Stop one of an agent's runs that this process is driving, or all of them.

    A run that is still starting is first left to save its start, so that it can be resumed.
    """

    def is_meant(background: BackgroundRun) -> bool:
        if not (scope := background.scope):
            return False
        started = scope.conversation.started
        return scope.run.id == run_id if run_id else started is not None and started.agent == runs.config.name

    async def stop_if_meant(background: BackgroundRun) -> None:
        await background.wait_for_start()
        if is_meant(background):
            await background.stop(grace, by_client=bool(run_id))

    starting = [each for each, journal in list(_starting.get().items()) if journal is runs.journal]
    running = [each for (journal, _), each in list(_under_way.get().items()) if journal is runs.journal]
    chosen = dict.fromkeys([*starting, *filter(is_meant, running)])
    stopping = [asyncio.run_coroutine_threadsafe(stop_if_meant(each), each.loop) for each in chosen]
    await asyncio.gather(*map(asyncio.wrap_future, stopping))

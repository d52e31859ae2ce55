"""The background thread that makes all calls to one database, for every run and event loop of the process."""

import asyncio
import contextlib
import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from sekisho.errors import JournalError, SekishoError
from sekisho.journal.base import busy
from sekisho.journal.store import Store

T = TypeVar("T")


class _Job(NamedTuple):
    work: Callable[[], Any]
    writes: bool
    report: Callable[[Any], None]  # Given the result, or the exception.


class DatabaseThread:
    """Runs jobs in order. Writes that arrive together share one commit, and so one wait for the disk.

    A holder is a writer that has locked one of the journal's threads. The background thread and its connection last
    only while there are jobs or holders. Other threads may call `run`, `write`, `read` and `read_blocking`. The
    rest is for jobs.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._reset()
        _instances.add(self)

    def _reset(self) -> None:
        self._holders: dict[str, object] = {}
        self._connected = self._serving = False
        self._connect_error: Exception | None = None
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._starting, self._working = threading.Lock(), threading.Lock()

    async def run(self, work: Callable[[], T]) -> T:
        """Run a job and return its result. If the caller is cancelled, the job still runs."""
        return await self._wait_for(work, writes=False)

    async def write(self, work: Callable[[], None]) -> None:
        """Run a holder's job in a transaction. The job may be rolled back and run again."""
        await self._wait_for(work, writes=True)

    async def read(self, query: Callable[[], T], if_absent: T) -> T:
        """Run a job that reads one snapshot, and creates no journal where there is none."""
        return await self.run(lambda: self._look(query, if_absent))

    def read_blocking(self, query: Callable[[], T], if_absent: T) -> T:
        done: Future[T] = Future()
        self._submit(_Job(lambda: self._look(query, if_absent), False, functools.partial(_settle, done)))
        return done.result()

    def _look(self, query: Callable[[], T], if_absent: T) -> T:
        if not self.store.exists():
            return if_absent
        self.connect()
        with self.store.reading():
            return query()

    def connect(self) -> None:
        if self._connected and not self.store.is_intact():
            self._disconnect()
        if not (self._connected or self._connect_error):
            self._connect_error = self._attempt(self.store.open)
            self._connected = not self._connect_error
        if self._connect_error:  # Jobs of one batch share the error, so that each does not wait for a timeout.
            self.store.close()
            raise type(self._connect_error)(*self._connect_error.args)

    def acquire(self, thread: str, holder: object) -> None:
        self.connect()
        if thread in self._holders or not self.store.lock(thread):
            raise busy(thread)
        self._holders[thread] = holder

    def holds(self, thread: str, holder: object) -> bool:
        return self._holders.get(thread) is holder

    def release(self, thread: str, holder: object) -> None:
        if self.holds(thread, holder):
            del self._holders[thread]
            try:
                self.store.unlock(thread)
            except Exception:
                self._disconnect()

    def lost_error(self) -> JournalError:
        return JournalError(
            f"The journal {self.store.name} was lost during the run: its connection broke, or its file was moved or "
            "deleted. Resume the run once it is back."
        )

    def _disconnect(self) -> None:
        self._holders.clear()
        self._connected = False
        self.store.close()

    def _wait_for(self, work: Callable[[], T], *, writes: bool) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[T] = loop.create_future()

        def report(outcome: Any) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(_settle, done, outcome)

        self._submit(_Job(work, writes, report))
        return done

    def _submit(self, job: _Job) -> None:
        with self._starting:
            if not self._serving:
                threading.Thread(target=self._serve, name="sekisho-journal", daemon=True).start()
                self._serving = True
            self._jobs.put(job)

    def _serve(self) -> None:
        while jobs := self._next_jobs():
            with self._working:
                self._connect_error = None
                # Writes go first. That keeps each holder's jobs in order, since a holder never writes after a release.
                writes, others = [job for job in jobs if job.writes], [job for job in jobs if not job.writes]
                outcomes = [*self._commit(writes), *(self._attempt(job.work) for job in others)]
                if not (self._holders or self.store.idle_seconds) and self._jobs.empty():
                    self._disconnect()
            for job, outcome in zip([*writes, *others], outcomes, strict=True):
                job.report(outcome)

    def _next_jobs(self) -> list[_Job]:
        """All the jobs that are waiting, or an empty list once the thread has been idle long enough to end."""
        while True:
            with contextlib.suppress(queue.Empty):
                first = self._jobs.get(timeout=None if self._holders else self.store.idle_seconds or 0.1)
                return [first, *(self._jobs.get() for _ in range(self._jobs.qsize()))]
            with self._working, self._starting:
                if self._jobs.empty():
                    self._disconnect()
                    self._serving = False
                    return []

    def _commit(self, writes: Sequence[_Job]) -> list[Exception | None]:
        if not writes:
            return []
        if not self._connected:
            return [self.lost_error() for _ in writes]
        try:
            with self.store.writing():
                for job in writes:
                    job.work()
        except JournalError as refusal:  # One job was refused, so each is tried again in its own transaction.
            return [refusal] if len(writes) == 1 else [each for job in writes for each in self._commit([job])]
        except Exception as error:
            return [self.store.explain(error) for _ in writes]
        return [None if self.store.commit_is_reachable() else self.lost_error() for _ in writes]

    def _attempt(self, work: Callable[[], T]) -> T | Exception:
        try:
            return work()
        except SekishoError as error:
            return error
        except Exception as error:
            return self.store.explain(error)


def _settle(done: Future[Any] | asyncio.Future[Any], outcome: Any) -> None:
    if not done.cancelled():
        (done.set_exception if isinstance(outcome, Exception) else done.set_result)(outcome)


_instances: weakref.WeakSet[DatabaseThread] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.paused = sorted(_instances, key=id)
    for database in _forking.paused:
        database._working.acquire()
        database.store.before_fork()


def _after_fork_in_parent() -> None:
    while _forking.paused:
        _forking.paused.pop()._working.release()


def _after_fork_in_child() -> None:
    for database in _forking.paused:
        database.store.after_fork()
        database._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)

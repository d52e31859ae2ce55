"""The one thread that talks to a database, for every run and event loop of the process."""

import asyncio
import contextlib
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
    done: Future[Any]


class Clerk:
    """Does jobs in order. Writes that arrive together share one commit, and so one wait for the disk.

    The thread and its connection last only while there are jobs or holders. All but `do` and `write` is for jobs.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._reset()
        _clerks.add(self)

    def _reset(self) -> None:
        self._holders: dict[str, object] = {}
        self._connected = self._serving = False
        self._unreachable: Exception | None = None
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._starting, self._working = threading.Lock(), threading.Lock()

    async def do(self, work: Callable[[], T]) -> T:
        """Cancelling stops the wait, not the work."""
        return await self._submit(work, writes=False)

    async def write(self, work: Callable[[], None]) -> None:
        """Do a holder's work in a transaction. It may be rolled back and done again."""
        await self._submit(work, writes=True)

    def connect(self) -> None:
        if self._connected and not self.store.intact():
            self._disconnect()
        if not (self._connected or self._unreachable):
            self._unreachable = self._attempt(self.store.open)
            self._connected = not self._unreachable
        if self._unreachable:  # Jobs that came together share the answer, rather than each waiting for it in turn.
            self.store.close()
            raise type(self._unreachable)(*self._unreachable.args)

    def take(self, thread: str, holder: object) -> None:
        self.connect()
        if thread in self._holders or not self.store.lock(thread):
            raise busy(thread)
        self._holders[thread] = holder

    def holds(self, thread: str, holder: object) -> bool:
        return self._holders.get(thread) is holder

    def give_back(self, thread: str, holder: object) -> None:
        if self.holds(thread, holder):
            del self._holders[thread]
            try:
                self.store.unlock(thread)
            except Exception:
                self._disconnect()

    def lost(self) -> JournalError:
        return JournalError(
            f"The journal {self.store.name} was lost during the run: its connection broke, or its file was moved or "
            "deleted. Resume the run once it is back."
        )

    def _disconnect(self) -> None:
        self._holders.clear()
        self._connected = False
        self.store.close()

    async def _submit(self, work: Callable[[], T], *, writes: bool) -> T:
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()
        with self._starting:
            if not self._serving:
                threading.Thread(target=self._serve, name="sekisho-journal", daemon=True).start()
                self._serving = True
            self._jobs.put(_Job(work, writes, done))
        return await asyncio.wrap_future(done)

    def _serve(self) -> None:
        while jobs := self._next_jobs():
            with self._working:
                self._unreachable = None
                # Writes go first, which keeps each holder's jobs in order: none comes after giving its thread back.
                writes, others = [job for job in jobs if job.writes], [job for job in jobs if not job.writes]
                outcomes = [*self._commit(writes), *(self._attempt(job.work) for job in others)]
                if not (self._holders or self.store.linger) and self._jobs.empty():
                    self._disconnect()
            for job, outcome in zip([*writes, *others], outcomes, strict=True):
                (job.done.set_exception if isinstance(outcome, Exception) else job.done.set_result)(outcome)

    def _next_jobs(self) -> list[_Job]:
        """All that are waiting. None if the thread has been idle long enough to end."""
        while True:
            with contextlib.suppress(queue.Empty):
                first = self._jobs.get(timeout=None if self._holders else self.store.linger or 0.1)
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
            return [self.lost() for _ in writes]
        try:
            with self.store.transaction(write=True):
                for job in writes:
                    job.work()
        except JournalError as refusal:  # That was about one of them, so the others get a turn of their own.
            return [refusal] if len(writes) == 1 else [each for job in writes for each in self._commit([job])]
        except Exception as error:
            return [self.store.explain(error) for _ in writes]
        return [None if self.store.landed() else self.lost() for _ in writes]

    def _attempt(self, work: Callable[[], T]) -> T | Exception:
        try:
            return work()
        except SekishoError as error:
            return error
        except Exception as error:
            return self.store.explain(error)


_clerks: weakref.WeakSet[Clerk] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.clerks = sorted(_clerks, key=id)
    for clerk in _forking.clerks:
        clerk._working.acquire()
        clerk.store.before_fork()


def _after_fork_in_parent() -> None:
    while _forking.clerks:
        _forking.clerks.pop()._working.release()


def _after_fork_in_child() -> None:
    for clerk in _forking.clerks:
        clerk.store.after_fork()
        clerk._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)

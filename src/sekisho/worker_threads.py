"""The threads on which blocking functions run."""

import asyncio
import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from sekisho import forks

T = TypeVar("T")

IDLE_SECONDS = 30
PATIENCE_SECONDS = 0.0005

_slow_code: set[int] = set()  # Only a hint, so it does no harm that an id can be used again.


class ThreadCall(Generic[T]):
    """A call of a blocking function, which starts at once on another thread.

    Most guards return in microseconds, and being woken through the event loop would cost more than they do. So the loop
    stands still for a moment to see if the function returns, unless its last call took longer than that.
    """

    __slots__ = ("_args", "_context", "_error", "_function", "_kwargs", "_returned", "_running", "_value", "_woken")

    def __init__(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self._args, self._kwargs, self._context = function, args, kwargs, contextvars.copy_context()
        self._error: BaseException | None = None
        self._woken: asyncio.Future[None] | None = None
        self._running = threading.Lock()
        self._running.acquire()
        patience = 0 if _code_id(function) in _slow_code else PATIENCE_SECONDS
        _pool.get().submit(self)
        self._returned = self._running.acquire(timeout=patience)

    @property
    def is_settled(self) -> bool:
        """It has returned, and has left the loop nothing to do first. Only asyncio's own loop can be asked that."""
        return self._returned and not getattr(asyncio.get_running_loop(), "_ready", True)

    def outcome(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value

    async def result(self) -> T:
        """Whatever the function scheduled on the loop runs before it is seen to return."""
        if not self._returned:
            self._woken = asyncio.get_running_loop().create_future()
        # The lock is looked at second, so that `_report` cannot come between and miss the future.
        await (self._woken if self._woken and self._running.locked() else asyncio.sleep(0))
        return self.outcome()

    def _run(self) -> None:
        began = time.perf_counter()
        try:
            self._value = self._context.run(self._function, *self._args, **self._kwargs)
        except BaseException as error:
            self._error = error
        if time.perf_counter() - began > PATIENCE_SECONDS:
            _slow_code.add(_code_id(self._function))
        elif _slow_code:
            _slow_code.discard(_code_id(self._function))

    def _report(self) -> None:
        self._running.release()
        if woken := self._woken:
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                woken.get_loop().call_soon_threadsafe(lambda: None if woken.done() else woken.set_result(None))


def _code_id(function: Callable[..., Any]) -> int:
    return id(getattr(function, "__code__", None))


class _Pool:
    """Daemon threads, started as they are needed.

    The standard pool is small, and is joined at exit: a few hung tools would starve every run and keep the process
    alive.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[ThreadCall[Any]] = queue.SimpleQueue()
        self._idle: queue.SimpleQueue[None] = queue.SimpleQueue()  # A token for each. A semaphore costs far more.

    def submit(self, job: ThreadCall[Any]) -> None:
        if not self._claim_idle_thread():
            threading.Thread(target=self._work, name="sekisho-worker", daemon=True).start()
        self._jobs.put(job)

    def _claim_idle_thread(self) -> bool:
        try:
            self._idle.get_nowait()
        except queue.Empty:
            return False
        return True

    def _work(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                if self._claim_idle_thread():
                    return
            else:
                job._run()
                self._idle.put(None)  # First, so that the caller's next job finds this thread instead of starting one.
                job._report()
                del job


_pool = forks.PerProcess(_Pool)

"""Crossing between blocking and async code, so that everything else is written once, as async."""

import asyncio
import atexit
import contextlib
import contextvars
import dis
import functools
import inspect
import queue
import threading
import time
import types
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from sekisho import forks

T = TypeVar("T")
E = TypeVar("E")

IDLE_SECONDS = 30
PATIENCE_SECONDS = 0.0005

# Whoever turns Ctrl-C into a cancellation sets this, so that the cancelled code can tell the two apart.
ctrl_c: contextvars.ContextVar[Callable[[], bool]] = contextvars.ContextVar("ctrl_c", default=lambda: False)


class _Threads:
    """Daemon threads, started as they are needed.

    The standard pool is small, and is joined at exit: a few hung tools would starve every run and keep the process
    alive.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._idle: queue.SimpleQueue[None] = queue.SimpleQueue()  # A token for each. A semaphore costs far more.

    def submit(self, job: "_Job") -> None:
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
                job.run()
                self._idle.put(None)  # First, so that the caller's next job finds this thread instead of starting one.
                job.report()
                del job


class _Job:
    """One call of a blocking function."""

    __slots__ = ("_call", "_running", "_woken", "error", "seconds", "value")

    def __init__(self, call: Callable[[], Any]) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self.seconds = 0.0
        self._call = call
        self._woken: asyncio.Future[None] | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        began = time.perf_counter()
        try:
            self.value = self._call()
        except BaseException as error:
            self.error = error
        self.seconds = time.perf_counter() - began

    def report(self) -> None:
        self._running.release()
        if woken := self._woken:
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                woken.get_loop().call_soon_threadsafe(lambda: None if woken.done() else woken.set_result(None))

    def finish(self, patience: float) -> Awaitable[None]:
        """Block for up to `patience` seconds, and leave the rest of the wait to the event loop."""
        if not self._running.acquire(timeout=patience):
            self._woken = asyncio.get_running_loop().create_future()
            if self._running.locked():  # Looked at second, so that `report` cannot come between and miss the future.
                return self._woken
        return asyncio.sleep(0)  # What the function scheduled on the loop runs before it is seen to return.


class _Background:
    """The event loop behind every blocking call. It lives on, so that connections are reused."""

    def __init__(self) -> None:
        self.loop = new_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, name="sekisho-loop", daemon=True)
        self.thread.start()
        atexit.register(forks.in_this_process(self._close))

    def _close(self) -> None:
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(self.loop.shutdown_asyncgens(), self.loop).result(2)


_threads, _background = forks.PerProcess(_Threads), forks.PerProcess(_Background)
_slow_code: set[int] = set()  # Only a hint, so it does no harm that an id can be used again.


def new_loop() -> asyncio.AbstractEventLoop:
    """A loop that a forked child cannot disturb.

    Both would share one epoll, so a connection that the child closed would be taken off the parent's watch too.
    """
    loop = asyncio.new_event_loop()
    if hasattr(selector := _selector(loop), "fileno"):
        forks.close_on_fork(selector)
    return loop


def disconnect_all(loop: asyncio.AbstractEventLoop) -> None:
    """In a forked child, let go of all that an inherited loop watches."""
    if selector := _selector(loop):
        for descriptor in selector.get_map() or ():
            forks.disconnect(descriptor)


def _selector(loop: asyncio.AbstractEventLoop) -> Any:
    """asyncio has no public way to it. Other loops, such as uvloop, have none."""
    return getattr(loop, "_selector", None)


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a blocking function off the event loop. Cancelling stops the wait, not the function.

    Most guards return in microseconds, and being woken through the loop would cost more than they do. So the loop
    stands still for a moment, unless this function's last call outlasted that.
    """
    job = _Job(functools.partial(contextvars.copy_context().run, function, *args, **kwargs))
    code = id(getattr(function, "__code__", None))
    _threads.get().submit(job)
    await job.finish(0 if code in _slow_code else PATIENCE_SECONDS)
    (_slow_code.add if job.seconds > PATIENCE_SECONDS else _slow_code.discard)(code)
    if job.error is not None:
        raise job.error
    return job.value  # type: ignore[no-any-return]


def never_waits(function: Callable[..., Any]) -> bool:
    """Whether it is an `async def` with no `await` in it, which no timer could interrupt."""
    code = getattr(function, "__code__", None)
    return type(code) is types.CodeType and _is_straight_coroutine(code)


@functools.lru_cache(maxsize=1024)
def _is_straight_coroutine(code: types.CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_COROUTINE) and dis.opmap["YIELD_VALUE"] not in code.co_code[::2]


def is_async(function: Callable[..., Any]) -> bool:
    if type(function) is types.MethodType:
        function = function.__func__
    if type(function) is types.FunctionType and not function.__dict__:  # The common case, at a tenth of the cost.
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(function)


async def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async, without blocking the event loop."""
    if is_async(function):
        return await function(*args, **kwargs)
    value = await in_thread(function, *args, **kwargs)
    return await value if value is not None and inspect.isawaitable(value) else value


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end from blocking code, inside a running event loop too.

    Ctrl-C cancels the coroutine and waits for it to clean up; a second Ctrl-C stops the wait.
    """
    background = _background.get()
    if threading.current_thread() is background.thread:
        with ThreadPoolExecutor(1) as pool:  # The background loop cannot wait for itself.
            return pool.submit(contextvars.copy_context().run, asyncio.run, coroutine).result()
    loop = background.loop
    ended: Future[asyncio.Task[T]] = Future()
    tasks: list[asyncio.Task[T]] = []

    interrupted, outer = False, ctrl_c.get()

    def start() -> None:
        ctrl_c.set(lambda: interrupted or outer())
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(start)
    try:
        task = ended.result()
    except BaseException as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        ended.result()
        raise
    return task.result()


async def events_of(work: Callable[[Callable[[E], None]], Awaitable[T]]) -> AsyncIterator[E | T]:
    """Yield what `work` reports to its callback, then what it returns. Closing the iterator cancels the work."""
    reported, arrived = deque[E](), asyncio.Event()
    interrupted, outer = False, ctrl_c.get()

    def report(event: E) -> None:
        reported.append(event)
        arrived.set()

    async def working() -> T:
        ctrl_c.set(lambda: interrupted or outer())
        return await work(report)

    task = asyncio.ensure_future(working())
    task.add_done_callback(lambda _: arrived.set())
    try:
        while reported or not task.done():
            if reported:
                yield reported.popleft()
            else:
                arrived.clear()
                await arrived.wait()
        yield task.result()
    except asyncio.CancelledError as cancellation:
        interrupted = cancellation.args == (KeyboardInterrupt,)
        raise
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

"""Crossing between blocking and async code, so that everything else is written once, as async."""

import asyncio
import atexit
import contextlib
import contextvars
import inspect
import queue
import threading
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from sekisho import forks

T = TypeVar("T")
E = TypeVar("E")

IDLE_SECONDS = 30

# Whoever turns Ctrl-C into a cancellation sets this, so that the cancelled code can tell the two apart.
ctrl_c: contextvars.ContextVar[Callable[[], bool]] = contextvars.ContextVar("ctrl_c", default=lambda: False)


class _Threads:
    """Daemon threads, started as they are needed.

    The standard pool is small, and is joined at exit: a few hung tools would starve every run and keep the process
    alive.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], Callable[[], None]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, job: Callable[[], Callable[[], None]]) -> None:
        """Run `job`, then the report that it returns."""
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="sekisho-worker", daemon=True).start()
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                report = self._jobs.get(timeout=IDLE_SECONDS)()
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
            else:
                # Idle before reporting, so that the caller's next job finds this thread instead of starting one.
                self._idle.release()
                report()
                del report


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
    """Call a blocking function off the event loop. Cancelling stops the wait, not the function."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()
    context = contextvars.copy_context()

    def job() -> Callable[[], None]:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = context.run(function, *args, **kwargs), None
        except BaseException as error:
            outcome = None, error

        def report() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(lambda: None if done.done() else done.set_result(outcome))

        return report

    _threads.get().submit(job)
    value, error = await done
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]


def is_async(function: Callable[..., Any]) -> bool:
    code = getattr(function, "__code__", None)  # The common case, at a tenth of what `inspect` costs.
    if type(code) is types.CodeType and code.co_flags & inspect.CO_COROUTINE:
        return True
    return inspect.iscoroutinefunction(function)


async def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async, without blocking the event loop."""
    if is_async(function):
        return await function(*args, **kwargs)
    value = await in_thread(function, *args, **kwargs)
    return await value if inspect.isawaitable(value) else value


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
    reported: asyncio.Queue[E | asyncio.Future[T]] = asyncio.Queue()
    interrupted, outer = False, ctrl_c.get()

    async def working() -> T:
        ctrl_c.set(lambda: interrupted or outer())
        return await work(reported.put_nowait)

    task = asyncio.ensure_future(working())
    task.add_done_callback(reported.put_nowait)
    try:
        while not isinstance(event := await reported.get(), asyncio.Future):
            yield event
        yield task.result()
    except asyncio.CancelledError as cancellation:
        interrupted = cancellation.args == (KeyboardInterrupt,)
        raise
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

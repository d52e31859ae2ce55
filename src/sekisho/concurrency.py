"""Crossing between blocking and async code, so that everything else is written once, as async."""

import asyncio
import atexit
import contextlib
import contextvars
import dis
import functools
import inspect
import threading
import types
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from sekisho import forks
from sekisho.worker_threads import ThreadCall

T = TypeVar("T")
E = TypeVar("E")

# Whoever turns Ctrl-C into a cancellation sets this, so that the cancelled code can tell the two apart.
ctrl_c: contextvars.ContextVar[Callable[[], bool]] = contextvars.ContextVar("ctrl_c", default=lambda: False)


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


_background = forks.PerProcess(_Background)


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
    return await ThreadCall(function, args, kwargs).result()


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


class OverdueError(TimeoutError):
    """A function was cancelled at its deadline."""


async def invoke_by(deadline: float, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`invoke`, until the loop's clock reaches the deadline.

    A timer costs more than most rules do, so one is set only for a function that has to be waited for.
    """
    if _never_waits(getattr(function, "__code__", None)):
        return await function(*args, **kwargs)
    if is_async(function):
        return await _until(deadline, function(*args, **kwargs))
    call = ThreadCall(function, args, kwargs)
    value = call.outcome() if call.is_settled else await _until(deadline, call.result())
    return await _until(deadline, value) if value is not None and inspect.isawaitable(value) else value


@functools.lru_cache(maxsize=1024)
def _never_waits(code: object) -> bool:
    """Whether this is the code of an `async def` with no `await` in it."""
    if not (isinstance(code, types.CodeType) and code.co_flags & inspect.CO_COROUTINE):
        return False
    return dis.opmap["YIELD_VALUE"] not in code.co_code[::2]


async def _until(deadline: float, awaitable: Awaitable[T]) -> T:
    timer = asyncio.timeout_at(deadline)
    try:
        async with timer:
            return await awaitable
    finally:
        if timer.expired():  # Whatever the function made of its cancellation.
            raise OverdueError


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

"""Keeping a connection, and telling a call that failed from one whose fate is unknown.

The SDK's client must be opened, used and closed on one event loop, while runs come from any. So each server has a loop
of its own, in a thread, and calls are handed over to it.
"""

import asyncio
import atexit
import contextlib
import logging
import threading
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
import httpx2
import mcp

from sekisho import SekishoError, ToolError, forks
from sekisho.concurrency import disconnect_all, new_loop
from sekisho.mcp.transports import RefusedError, Transport

T = TypeVar("T")

MAX_TOOLS = 2_000

log = logging.getLogger("sekisho.mcp")


class ServerError(SekishoError):
    """An MCP server cannot be started or reached."""


class ServerConnection:
    """One server's event loop, and a client on it that is made anew whenever the last one is known to be dead."""

    def __init__(self, label: str, transport: Transport, timeout: float) -> None:
        self._label, self._transport, self._timeout = label, transport, timeout
        self._client: asyncio.Future[mcp.Client] | None = None
        self._handshake: anyio.CancelScope | None = None
        self._client_tasks: set[asyncio.Task[None]] = set()
        self._under_way: Counter[asyncio.Event] = Counter()  # Calls, by the event that ends their client.
        self._loop, self._closing, self._dead = new_loop(), asyncio.Event(), asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="sekisho-mcp", daemon=True)
        self._thread.start()
        self._at_exit = atexit.register(forks.in_this_process(self.close))

    def _serve(self) -> None:
        async def until_closed() -> None:
            await self._closing.wait()
            for dead in (self._dead, *self._under_way):
                dead.set()
            if self._handshake:
                self._handshake.cancel()
            await asyncio.gather(*self._client_tasks)
            await asyncio.sleep(0)  # Calls under way now learn that they were lost.

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_closed())

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        atexit.unregister(self._at_exit)
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def disown(self) -> None:
        """In a forked child, which would otherwise keep the server's input open after the parent had gone."""
        disconnect_all(self._loop)

    async def list_tools(self) -> list[mcp.types.Tool]:
        client = await self._connected()
        try:
            async with asyncio.timeout(self._timeout):
                tools = [*(page := await client.list_tools()).tools]
                while page.next_cursor and len(tools) <= MAX_TOOLS:
                    tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
        except Exception as error:
            raise ServerError(f"{self._label} did not list its tools: {_cause(error)}") from None
        if len(tools) > MAX_TOOLS:
            raise ServerError(f"{self._label} lists over {MAX_TOOLS:,} tools, the most that can be imported.")
        return tools

    async def call(self, name: str, arguments: dict[str, Any], *, retry: bool = True) -> mcp.types.CallToolResult:
        """Raises `ToolError` if the call is known to have failed, and `TimeoutError` if nobody can tell."""
        try:
            return await self._send(name, arguments)
        except ServerError as error:  # Without its notes: what a server printed may hold its keys.
            raise ToolError(f"The call was not made. {error}") from None
        except mcp.SessionNotFoundError:  # The server has restarted, and did not look at the call.
            if retry:
                return await self.call(name, arguments, retry=False)
            raise ToolError(f"The call was not made. {self._label} keeps forgetting its session.") from None
        except Exception as error:
            if isinstance(error.__cause__, RefusedError | httpx2.ConnectError | httpx2.ConnectTimeout):
                raise ToolError(f"The call was not made. {self._label}: {_cause(error)}") from None
            if type(error) is mcp.MCPError and error.code != mcp.types.PARSE_ERROR:
                raise ToolError(f"{self._label} answered with an error: {error}") from None
            raise TimeoutError(f"{self._label} gave no usable answer to the call: {_cause(error)}") from None

    async def _send(self, name: str, arguments: dict[str, Any]) -> mcp.types.CallToolResult:
        """If the server has forgotten the session, new calls get a new client at once.

        The old client is closed only when its last call has an answer, or those calls would all become uncertain.
        """
        client, dead = await self._connected(), self._dead
        self._under_way[dead] += 1
        try:
            return await client.call_tool(name, arguments)
        except mcp.SessionNotFoundError:
            if dead is self._dead:
                self._dead = asyncio.Event()  # Already set, so the next call connects again.
                self._dead.set()
            raise
        finally:
            self._under_way[dead] -= 1
            if not self._under_way[dead]:
                del self._under_way[dead]
                if dead is not self._dead:
                    dead.set()

    async def _connected(self) -> mcp.Client:
        if self._closing.is_set():
            raise ServerError(f"{self._label} is closed.")
        if self._client is None or self._dead.is_set():
            if self._client:
                log.warning("%s was lost, and is being connected again.", self._label)
            self._client, self._dead = self._loop.create_future(), asyncio.Event()
            self._client_tasks.add(task := asyncio.create_task(self._run_client(self._client, self._dead)))
            task.add_done_callback(self._client_tasks.discard)
        return await asyncio.shield(self._client)

    async def _run_client(self, ready: asyncio.Future[mcp.Client], dead: asyncio.Event) -> None:
        """A client's whole life, in one task as the SDK requires."""
        failure = ServerError(f"{self._label} could not be connected: it closed the connection.")
        try:
            # A result that breaks the server's own output schema is still the result of a call that ran.
            client = mcp.Client(_reporting_its_end(self._transport, dead), validate_tool_results=False, cache=None)
            with anyio.fail_after(self._timeout) as handshake:
                self._handshake = handshake
                async with client:
                    handshake.deadline, self._handshake = float("inf"), None
                    ready.set_result(client)
                    await dead.wait()
        except Exception as error:
            failure = ServerError(f"{self._label} could not be connected: {_cause(error)}")
            for note in getattr(error, "__notes__", ()):
                failure.add_note(note)
        finally:
            dead.set()
            if not ready.done():
                ready.set_exception(failure)


@contextlib.asynccontextmanager
async def _reporting_its_end(transport: Transport, dead: asyncio.Event) -> AsyncIterator[Any]:
    """Sets `dead` when the transport ends, so that a later call reconnects and is not reported as uncertain."""
    inlet, outlet = anyio.create_memory_object_stream[Any]()

    async def relay(incoming: Any) -> None:
        with inlet, contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            async for message in incoming:
                await inlet.send(message)
        dead.set()

    async with transport() as (incoming, outgoing), anyio.create_task_group() as tasks:
        tasks.start_soon(relay, incoming)
        with outlet:
            yield outlet, outgoing
        tasks.cancel_scope.cancel()


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error.__cause__, RefusedError | httpx2.ConnectError | httpx2.RemoteProtocolError):
        error = error.__cause__
    if isinstance(error, TimeoutError):
        return "it did not answer in time. Raise timeout= if it is only slow."
    return (str(error) or type(error).__name__).splitlines()[0].removesuffix(".") + "."

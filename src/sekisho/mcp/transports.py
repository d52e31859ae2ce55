"""The stdio and HTTP transports. Each comes with a label for error messages, which holds no secret."""

import contextlib
import functools
import os
import tempfile
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from sekisho import DefinitionError

Transport = Callable[[], contextlib.AbstractAsyncContextManager[Any]]


def stdio(command: Sequence[Any], env: Mapping[str, str] | None, cwd: Any) -> tuple[str, Transport]:
    if not command:
        raise DefinitionError('The command is empty. Give a program and its arguments, such as ["python", "a.py"].')
    program, *arguments = map(os.fspath, command)
    parameters = mcp.StdioServerParameters(command=program, args=arguments, env=dict(env or {}), cwd=cwd)

    @contextlib.asynccontextmanager
    async def transport() -> AsyncIterator[Any]:
        # What a server prints is not for the user's terminal, unless it explains why the server did not start.
        with tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace") as printed:
            try:
                async with mcp.stdio_client(parameters, printed) as streams:
                    yield streams
            except BaseException as error:
                printed.seek(max(os.fstat(printed.fileno()).st_size - 500, 0))
                if last := printed.read().strip():
                    error.add_note(f"It last printed: {last!r}")
                raise

    return f"The MCP server `{os.path.basename(program)}`", transport


class RefusedError(httpx2.RequestError):
    """An HTTP status that says that the request was not acted on."""


def http(url: str, headers: Mapping[str, str]) -> tuple[str, Transport]:
    if (address := urlsplit(url := url.strip())).scheme not in ("http", "https") or not address.hostname:
        raise DefinitionError('An MCP server is an http(s):// URL, or a command as a list, such as ["python", "a.py"].')
    sent = {name: value.strip() for name, value in headers.items()}
    for name, value in sent.items():
        if not (value.isascii() and value.isprintable()):
            raise DefinitionError(f"{name} in headers= holds a line break or is not ASCII. Copy its value again.")

    @contextlib.asynccontextmanager
    async def transport() -> AsyncIterator[Any]:
        limits = httpx2.Timeout(None, connect=10)  # A call's time limit is its contract's.
        async with (
            httpx2.AsyncClient(headers=sent, timeout=limits) as client,
            streamable_http_client(
                url, http_client=client, max_sse_event_size=64 << 20, keep_open_on_network_error=True
            ) as streams,
        ):
            client.event_hooks["response"].append(functools.partial(_classify_response, client))
            yield streams

    # The rest of a URL often holds a key.
    return f"The MCP server at {address.netloc.rpartition('@')[2]}", transport


async def _classify_response(client: httpx2.AsyncClient, response: httpx2.Response) -> None:
    """Tell apart the HTTP errors after which a call may have run. The SDK reports them all alike."""
    status, request = response.status_code, response.request
    if request.method == "POST" and status in (401, 403, 429):
        raise RefusedError(f"HTTP {status}" + ("" if status == 429 else ". Check the key in headers="))
    if status in (404, 405) and b'"method":"initialize"' in request.content:
        raise RefusedError(f"HTTP {status}. Check the URL: it must serve streamable HTTP, and often ends in /mcp")
    if status < 400 or b'"tools/call"' not in request.content:
        return
    await response.aread()
    if status >= 500 and b'"jsonrpc"' not in response.content:
        raise httpx2.RemoteProtocolError(f"HTTP {status}")
    if status == 400 and await _is_session_gone(client, request):
        response.status_code = 404  # What the protocol asks for, and the SDK understands.


async def _is_session_gone(client: httpx2.AsyncClient, refused: httpx2.Request) -> bool:
    """Many servers answer 400 for a session that they have forgotten, each in its own words.

    It is the session and not the call that was refused if a request for the list of tools is refused too.
    """
    if "mcp-session-id" not in refused.headers:
        return False
    headers = {name: value for name, value in refused.headers.items() if name != "content-length"}
    probe = {"jsonrpc": "2.0", "id": f"probe-{uuid.uuid4()}", "method": "tools/list"}
    with contextlib.suppress(httpx2.HTTPError):
        async with client.stream("POST", refused.url, headers=headers, json=probe, timeout=10) as answer:
            return answer.status_code in (400, 404)
    return False

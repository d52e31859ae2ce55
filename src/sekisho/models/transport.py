"""HTTP for every hosted model: one attempt at a request, and how long to wait before the next."""

import asyncio
import contextlib
import email.utils
import functools
import logging
import os
import random
import socket
import ssl
import sys
import time
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any

import aiohttp
from yarl import URL

from sekisho import forks
from sekisho.models.codec import PROGRESS_SECONDS, Reader
from sekisho.models.errors import ModelError, QuotaError, RateLimitError, UnavailableError, billed, error_from
from sekisho.models.sse import EventStream, LineStream
from sekisho.models.wire import PIECE_BYTES, Body, loads

CONNECT_SECONDS = 10
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 8.0
MAX_RETRY_AFTER_SECONDS = 120
MAX_REPLY_BYTES = 128 << 20

_QUICK_TO_CONNECT = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS)
_PATIENT = aiohttp.ClientTimeout(total=None)
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)

log = logging.getLogger("sekisho.models")

_Closer = AsyncGenerator[None, None]
_Sessions = dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, _Closer]]
_sessions = forks.PerProcess[_Sessions](dict)


class _Response(aiohttp.ClientResponse):
    async def start(self, connection: aiohttp.connector.Connection) -> aiohttp.ClientResponse:
        """A server may refuse a request without reading the rest, and a later one would then wait behind that."""
        protocol = connection.protocol
        await super().start(connection)
        if self.status >= 400 and protocol is not None:
            protocol.force_close()
            if self.connection is None:  # The whole answer has come, so it is back in the pool already.
                protocol.close()
        return self


async def _session() -> aiohttp.ClientSession:
    """The running loop's session, which every model shares."""
    loop, sessions = asyncio.get_running_loop(), _sessions.get()
    if loop not in sessions:
        for closed in [other for other in list(sessions) if other.is_closed()]:
            sessions.pop(closed, None)
        connector = aiohttp.TCPConnector(limit=0, socket_factory=_socket)
        session = aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar(), response_class=_Response
        )
        sessions[loop] = session, (closer := _close_with_loop(loop, session))
        await anext(closer)
    return sessions[loop][0]


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    with forks.postponed():
        return forks.close_on_fork(socket.socket(*address[:3]))


async def _close_with_loop(loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession) -> _Closer:
    """A loop has no hook for its end, but it does finish the async generators that are still open."""
    try:
        yield
    finally:
        if _sessions.get().pop(loop, None):  # A forked child does not find its parent's.
            await session.close()


@functools.cache
def _trusting(bundle: str | None, folder: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=bundle, capath=folder)
    except OSError as error:
        raise ModelError(f"Cannot load the certificates in {bundle}: {error}. Check SSL_CERT_FILE.") from None


@functools.cache
def _system_trust() -> ssl.SSLContext:
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Route:
    """The way to one URL. The environment is read once: aiohttp's own `trust_env` costs a thread for each request."""

    def __init__(self, url: str) -> None:
        self.url = URL(url)
        self.shown = str(self.url.with_user(None).with_query(None))
        proxies = urllib.request.getproxies()
        proxy = proxies.get(self.url.scheme) or proxies.get("all")
        if proxy and urllib.request.proxy_bypass(f"{self.url.host}:{self.url.port}"):
            proxy = None
        self.proxy = URL(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
        if self.proxy and self.proxy.scheme not in ("http", "https"):
            raise ModelError(
                f"A {self.proxy.scheme} proxy is not supported. Set HTTPS_PROXY to an HTTP one, or NO_PROXY."
            )
        self.ssl: ssl.SSLContext | bool = True
        if self.url.scheme == "https":
            bundles = map(os.environ.get, ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
            trusted = next(filter(None, bundles), None), os.environ.get("SSL_CERT_DIR") or None
            if any(trusted):
                self.ssl = _trusting(*trusted)
            elif sys.platform in ("darwin", "win32"):  # Elsewhere the system's store is OpenSSL's, which aiohttp has.
                self.ssl = _system_trust()

    def attempt(self, reader: Reader, timeout: float | None) -> "Attempt":
        return Attempt(self, reader, timeout)


class Attempt:
    """One request and its answer. `timeout` is the longest that the server may go without making progress."""

    def __init__(self, route: Route, reader: Reader, timeout: float | None) -> None:
        self.route, self.reader, self.timeout = route, reader, PROGRESS_SECONDS if timeout is None else timeout
        # A given timeout covers connecting too: thousands of runs starting at once can hold the loop up for longer.
        self._connecting = _QUICK_TO_CONNECT if timeout is None else _PATIENT
        self.headers: Mapping[str, str] = {}
        self.timed_out = False

    async def send(self, headers: dict[str, str], body: Body | None) -> None:
        """Feed the answer to the reader, or raise `ModelError`. Without a body, the request is a GET."""
        method = "GET" if body is None else "POST"
        route, session, started = self.route, await _session(), time.monotonic()
        is_large = body is not None and body.size >= PIECE_BYTES
        if body and is_large:  # Or aiohttp would use chunked encoding, which some servers refuse.
            headers = headers | {"content-length": str(body.size)}
        try:
            async with (
                asyncio.timeout(self.timeout) as deadline,
                session.request(
                    method,
                    route.url,
                    data=body and (self._upload(body, deadline) if is_large else body.whole()),
                    headers=headers,
                    proxy=route.proxy,
                    ssl=route.ssl,
                    timeout=self._connecting,
                    allow_redirects=False,  # The key would follow.
                ) as response,
            ):
                self.headers = response.headers
                log.info("%s %s: %d after %.2f s", method, route.shown, response.status, time.monotonic() - started)
                if response.status < 300 and (stream := _stream_for(self.headers.get("Content-Type", ""))):
                    await self._read_stream(response, stream, deadline)
                else:
                    await self._read_whole(response)
            return
        except aiohttp.ClientSSLError as error:
            failure = ModelError(f"{error}. To trust a private authority, set SSL_CERT_FILE.")
        except aiohttp.ClientError as error:
            failure = UnavailableError(f"No complete answer from {route.shown}: {str(error) or type(error).__name__}")
            failure.possibly_billed = not isinstance(error, _NEVER_SENT)
        except TimeoutError:
            self.timed_out = True
            failure = billed(UnavailableError(f"{route.shown} made no progress for {self.timeout:g} s. See timeout=."))
        raise failure  # Outside the handlers, since aiohttp's errors hold the request's headers.

    async def _upload(self, body: Body, deadline: asyncio.Timeout) -> AsyncIterator[bytes]:
        for piece in body.pieces():
            yield piece
            if not deadline.expired():  # That the server has taken it is progress.
                deadline.reschedule(asyncio.get_running_loop().time() + self.timeout)

    async def _read_whole(self, response: aiohttp.ClientResponse) -> None:
        chunks = []
        while chunk := await _next_chunk(response):
            chunks.append(chunk)
        body = loads(b"".join(chunks))
        if response.status >= 300:
            self.reader.fail(error_from(body or response.reason, response.status))
        elif isinstance(body, dict):
            self._read(self.reader.whole, body)
        elif isinstance(body, list):
            self.reader.fail(error_from(body))
        else:
            raise UnavailableError(f"{self.route.shown} answered with no JSON. Is base_url right? It said: {body}")

    async def _read_stream(
        self, response: aiohttp.ClientResponse, stream: EventStream | LineStream, deadline: asyncio.Timeout
    ) -> None:
        loop = asyncio.get_running_loop()
        while not self.reader.closed:
            chunk, progress = await _next_chunk(response), self.reader.progress
            for data in stream.feed(chunk) if chunk else stream.close():
                self._read_event(data)
            if not chunk:
                return
            if self.reader.progress > progress:
                deadline.reschedule(loop.time() + self.timeout)
        deadline.reschedule(None)
        if not response.content.at_eof():  # Only a connection that is read to its end can be used again.
            with contextlib.suppress(TimeoutError, aiohttp.ClientError):
                await asyncio.wait_for(response.content.readany(), 0.1)

    def _read_event(self, data: bytes) -> None:
        if self.reader.closed or not (data := data.strip()):
            return
        if data == b"[DONE]":
            self.reader.done()
        elif isinstance(event := loads(data), dict):
            self._read(self.reader.event, event)
        else:  # Skipping it could turn a call into a different one.
            raise billed(UnavailableError(f"The stream broke off or is garbled, at: {event}"))

    def _read(self, read: Callable[[dict[str, Any]], None], value: dict[str, Any]) -> None:
        try:
            read(value)
        except (AttributeError, LookupError, TypeError) as error:
            if self.reader.in_callback:
                raise
            raise billed(ModelError(f"{self.route.shown} answered in an unknown shape ({error!r}): {value}")) from None

    def delay(self, error: ModelError, failures: int) -> float | None:
        """Seconds to wait before trying again, or None where that would not help."""
        advice = self.headers.get("x-should-retry")
        passing = isinstance(error, RateLimitError | UnavailableError)
        if self.reader.spoke or isinstance(error, QuotaError) or advice == "false" or not (passing or advice == "true"):
            return None
        asked = _retry_after(self.headers, error)
        if asked is not None and asked >= 0:
            return asked if asked <= MAX_RETRY_AFTER_SECONDS else None
        return min(FIRST_BACKOFF_SECONDS * 2.0 ** min(failures, 16), MAX_BACKOFF_SECONDS) * random.uniform(0.75, 1)


def _stream_for(content_type: str) -> EventStream | LineStream | None:
    if "event-stream" in content_type:
        return EventStream()
    return LineStream() if "ndjson" in content_type else None


async def _next_chunk(response: aiohttp.ClientResponse) -> bytes:
    chunk = await response.content.readany()
    if response.content.total_bytes > MAX_REPLY_BYTES:
        raise billed(ModelError(f"The answer is larger than {MAX_REPLY_BYTES >> 20} MiB."))
    return chunk


def _retry_after(headers: Mapping[str, str], error: ModelError) -> float | None:
    with contextlib.suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with contextlib.suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with contextlib.suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return error._retry_after

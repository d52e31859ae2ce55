"""HTTP as this service speaks it: JSON bodies, refusals and streams of server-sent events."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 15  # Proxies close a connection that stays silent.
HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class Refusal(Exception):
    """An HTTP error. Its message is written for the client, so it names nothing internal."""

    def __init__(self, status: int, code: str, message: str, *, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.retry_after = status, code, retry_after

    def response(self) -> Response:
        headers = {"retry-after": str(self.retry_after)} if self.retry_after else {}
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        return json_response({"error": {"code": self.code, "message": str(self)}}, self.status, headers)


def invalid(message: str) -> Refusal:
    return Refusal(400, "invalid", message)


def busy() -> Refusal:
    return Refusal(409, "busy", "This conversation has a run under way. Wait for it to end.", retry_after=1)


def not_found(what: str) -> Refusal:
    """The same for what does not exist and for what is someone else's."""
    return Refusal(404, "not_found", f"There is no such {what}.")


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] = {}) -> Response:
    return Response(msgspec.json.encode(value), status, {**HEADERS, **headers}, "application/json")


def check_not_forged(request: Request) -> None:
    """Another site can make a browser send cookies, but neither of these headers, unless CORS allows it."""
    is_json = request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    has_token = request.headers.get("authorization", "").lower().startswith("bearer ")
    if request.method == "POST" and not (is_json or has_token):
        raise Refusal(415, "not_json", "Send the header Content-Type: application/json.")


async def read_json(request: Request, shape: type[T], max_bytes: int) -> T:
    too_large = Refusal(413, "too_large", f"The limit is {max_bytes:,} bytes for a request. Send less.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(f"The request's JSON cannot be used: {error}") from None
    except RecursionError:
        raise invalid("The request's JSON is nested too deeply.") from None


def converted(value: Any, shape: type[T]) -> T:
    """A part of a request whose shape depends on another part."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise invalid(f"The request's JSON cannot be used: {error}") from None


def sse_event(value: Any) -> bytes:
    """One event. Text is sent as it is, for markers such as [DONE]."""
    return b"data: %b\n\n" % (value.encode() if isinstance(value, str) else msgspec.json.encode(value))


class EventStream(Response):
    """Sends chunks as they come. A reader can leave at any time, and that ends only the stream."""

    def __init__(self, chunks: AsyncGenerator[bytes, None], headers: Mapping[str, str] = {}) -> None:
        self.status_code, self.media_type = 200, "text/event-stream"
        self.init_headers({**HEADERS, "x-accel-buffering": "no", **headers})
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        tasks = [asyncio.create_task(each) for each in (self._write(send), _keep_alive(send), _disconnection(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        for task in done:
            task.result()
        await send({"type": "http.response.body"})

    async def _write(self, send: Send) -> None:
        async with contextlib.aclosing(self._chunks):
            async for chunk in self._chunks:
                if chunk:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})


async def _keep_alive(send: Send) -> None:
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        await send({"type": "http.response.body", "body": b": \n\n", "more_body": True})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

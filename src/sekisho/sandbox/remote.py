"""What the remote engines share: requests that can be stopped, answers of bounded size, and errors without keys."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from sekisho.concurrency import block_on
from sekisho.sandbox.job import TICK, SandboxJob
from sekisho.sandbox.records import Guard, OutputBuffer, SandboxError

if TYPE_CHECKING:
    import aiohttp

T = TypeVar("T")

MAX_ANSWER, MAX_OUTPUT = 96 << 20, 1 << 20
ATTEMPTS, FIRST_PAUSE, REQUEST_SECONDS = 4, 0.25, 60


class RemoteService:
    def __init__(self, name: str, url: str | None, variable: str, access_hint: str) -> None:
        parts = urlsplit(url or "")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
            raise ValueError(
                f"{name} needs its address: an http(s) URL with no password or query. Pass it, or set {variable}."
            )
        self.name, self.host, self.access_hint = name, parts.hostname, access_hint
        self.url = parts.geturl().rstrip("/")

    @contextlib.asynccontextmanager
    async def connect(self, headers: dict[str, str], query: dict[str, str]) -> AsyncIterator["ServiceClient"]:
        import aiohttp

        async with aiohttp.ClientSession(headers=headers, trust_env=True) as http:
            yield ServiceClient(self, http, query, [value.removeprefix("Bearer ") for value in headers.values()])

    def guards(self, network: Guard) -> list[Guard]:
        return [
            Guard(
                "confinement", True, f"Remote: code and files are sent to {self.host}, whose sandbox is not checked."
            ),
            Guard("files", True, "It gets only the files that are passed to it."),
            Guard("environment", True, "It gets none of the host's variables."),
            network,
        ]


class ServiceClient:
    def __init__(
        self, service: RemoteService, http: "aiohttp.ClientSession", query: dict[str, str], keys: list[str]
    ) -> None:
        self._service, self._http, self._query, self._keys = service, http, query, keys

    async def read(self, kind: type[T], method: str, path: str, **options: Any) -> T:
        body = await self.request(method, path, **options)
        try:
            return msgspec.json.decode(body, type=kind)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            said = self.redact(body.decode(errors="replace"))[:300]
            raise SandboxError(f"{self._service.name} gave an unexpected answer ({error}): {said}") from None

    async def request(
        self, method: str, path: str, query: dict[str, str] | None = None, seconds: float = REQUEST_SECONDS, **body: Any
    ) -> bytes:
        """A GET is retried after any transient failure. A POST only on 429 or 503, when it did not run."""
        import aiohttp

        for attempt in range(ATTEMPTS):
            await asyncio.sleep(FIRST_PAUSE * (2**attempt - 1))
            try:
                async with asyncio.timeout(seconds):
                    status, answer = await self._once(method, path, self._query | (query or {}), body)
            except (aiohttp.ClientError, TimeoutError) as error:
                may_have_arrived = method == "POST" and not isinstance(error, aiohttp.ClientConnectorError)
                doubt = " It may have acted on the request, so that was not sent again." if may_have_arrived else ""
                cause = self.redact(str(error)) or f"it was silent for {seconds:g} s"
                failure = SandboxError(f"No answer from {self._service.name} at {self._service.host}: {cause}.{doubt}")
                if method == "POST":
                    break
                continue
            if status < 300:
                return answer
            failure = self._refusal(status, answer)
            is_safe_to_retry = status in (429, 503) or (method == "GET" and status >= 500)
            if not is_safe_to_retry:
                break
        raise failure  # outside the handler, since aiohttp's errors hold the request's headers

    async def _once(self, method: str, path: str, query: dict[str, str], body: dict[str, Any]) -> tuple[int, bytes]:
        body = {key: value() if callable(value) else value for key, value in body.items()}  # a form is sent only once
        url = self._service.url + path
        async with self._http.request(method, url, params=query, allow_redirects=False, **body) as response:
            answer = bytearray()
            async for chunk in response.content.iter_any():
                answer += chunk
                if len(answer) > MAX_ANSWER:
                    raise SandboxError(f"{self._service.name} answered with more than {MAX_ANSWER >> 20} MB.")
            return response.status, bytes(answer)

    def _refusal(self, status: int, answer: bytes) -> SandboxError:
        said = self.redact(answer.decode(errors="replace"))[:500]
        hint = self._service.access_hint if status in (401, 403) else ""
        return SandboxError(" ".join(filter(None, [f"{self._service.name} answered {status}.", said, hint])))

    def redact(self, text: str) -> str:
        for key in self._keys:
            text = text.replace(key, "[key]")
        return text


def until_stopped(job: SandboxJob, work: Callable[[SandboxJob], Awaitable[T]]) -> T:
    async def watch() -> T:
        task = asyncio.ensure_future(work(job))
        try:
            while not (await asyncio.wait([task], timeout=TICK))[0]:
                job.stop.check()
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    return block_on(watch())


def capped(data: bytes) -> str:
    output = OutputBuffer(MAX_OUTPUT)
    output.add(data)
    return output.text()


def python_literal(value: Any) -> str:
    """Source text that gives this JSON value, in which the value can only ever be data."""
    return f"__import__('json').loads({json.dumps(value)!a})"

"""A model behind an HTTP API: a codec, a key and a price, joined to the transport."""

import asyncio
import functools
import logging
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict
from urllib.parse import parse_qsl, urlsplit

from sekisho.concurrency import invoke
from sekisho.errors import DefinitionError
from sekisho.models.base import Model, OnDelta, Request
from sekisho.models.billing import after_failure
from sekisho.models.codec import Codec
from sekisho.models.complaints import workarounds
from sekisho.models.errors import MAX_MESSAGE_CHARACTERS, AuthenticationError, ContextLengthError, ModelError
from sekisho.models.files import PAGE_TEXT_TOKENS, is_pdf, page_count
from sekisho.models.prices import Listing, Prices, listing
from sekisho.models.quirks import ProviderQuirks, chosen_quirks, known_quirks
from sekisho.models.wire import Body
from sekisho.transcript import File, Reply, Usage

if TYPE_CHECKING:
    from sekisho.models.transport import Route

Key = str | Callable[[], str | Awaitable[str]]

_SHORTEST_SECRET = 8  # Local servers take any key, and hiding each "x" or "none" would garble their messages.
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie", re.IGNORECASE)
# A pass-through for these would undo a budget's clamp, or write the conversation twice.
_OWN_FIELDS = {"max_tokens", "max_completion_tokens", "max_output_tokens", "messages", "input", "system", "stream"}

log = logging.getLogger("sekisho.models")


class Settings(TypedDict, total=False):
    """What every hosted model takes. docs/models.md explains each."""

    temperature: float
    top_p: float
    max_tokens: int
    reasoning_effort: str
    extra: Mapping[str, Any]
    headers: Mapping[str, str]
    timeout: float
    retries: int
    images: bool
    prices: Prices
    context_window: int
    quirks: ProviderQuirks | Mapping[str, Any]


class HostedModel(Model):
    """What the adapters share. Each gives its codec, its address, and the environment variables that hold its key."""

    def __init__(
        self,
        name: str,
        codec: type[Codec],
        base_url: str,
        settings: Mapping[str, Any],
        *,
        api_key: Key | None,
        key_variables: Sequence[str],
        needs_key: bool,
        quirks: Mapping[str, Any] | None = None,
        listed_as: str | None = None,
    ) -> None:
        address = urlsplit(base_url := base_url.strip())
        if address.scheme not in ("http", "https") or not address.hostname:
            raise DefinitionError(f"The base URL of {name!r} must look like https://host/v1.")
        self.name = name
        self._host, self._listed_as, self._settings = address.hostname, listed_as or name, settings
        self._url = address._replace(path=f"{address.path.rstrip('/')}/{codec.path}").geturl()
        self._key = api_key or next(filter(None, map(os.environ.get, key_variables)), "")
        self._key_remedy = f"Set {key_variables[0]}, or pass api_key=." if key_variables else "Pass api_key=."
        given = [value for header, value in settings.get("headers", {}).items() if _SECRET_HEADER.search(header)]
        self._needs_key = needs_key and not given
        self._secrets = [word for value in given for word in value.split()]
        self._secrets += [value for field, value in parse_qsl(address.query) if field != "api-version"]
        known = known_quirks(codec.provider, self._host, self._listed_as).replace(**quirks or {})
        self._chosen = chosen_quirks(settings.get("quirks", {}))
        if "images" in settings:
            self._chosen["images"] = settings["images"]
        self._codec = codec(name, self._host, settings, known.replace(**self._chosen))
        self._warned: set[str] = set()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, at {self._host})"

    @property
    def quirks(self) -> ProviderQuirks:
        """What is assumed of this model and its server. They never change."""
        return self._codec.quirks

    @property
    def context_window(self) -> int | None:
        return self._settings.get("context_window") or listing(self._listed_as, self._host).context_window

    @property
    def max_output_tokens(self) -> int:
        return self._settings.get("max_tokens") or self._codec.default_max_tokens

    @property
    def max_output_ceiling(self) -> int:
        return self._settings.get("max_tokens") or self.quirks.max_tokens_ceiling

    def file_tokens(self, file: File) -> int | None:
        return self._codec.file_tokens(file)

    def price(self, usage: Usage) -> float | None:
        return self._listing.cost(usage, hour_cache=self._settings.get("cache") == "1h")

    @functools.cached_property
    def _listing(self) -> Listing:
        prices = self._settings.get("prices")
        return Listing.at(prices) if prices is not None else listing(self._listed_as, self._host)

    @functools.cached_property
    def _route(self) -> "Route":
        from sekisho.models.transport import Route

        return Route(self._url)

    def _key_headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"}

    async def respond(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        codec, failures, settled = self._codec, 0, set(self._chosen)
        while True:
            key = await self._current_key()
            body, reader = codec.encode(request, on_delta)
            attempt = self._route.attempt(reader, self._settings.get("timeout"))
            try:
                await attempt.send(self._headers(key, body), body)
                return self._finished(reader.reply(), key)
            except ModelError as raised:
                error, explained = raised, self._explained(raised, key)
            is_refusal = not (reader.spoke or error.possibly_billed)
            if is_refusal and (changes := _workaround(error, codec, settled, request, on_delta)):
                self._warn(f"Trying this request again with quirks={changes}. Set that to avoid the retry.", explained)
                codec, settled = codec.changed(changes), settled | changes.keys()
                continue
            if is_refusal and (smaller := self._smaller(error, codec, request, settled)):
                codec, request = smaller
                continue
            delay = attempt.delay(error, failures) if failures < self._settings.get("retries", 2) else None
            if delay is None:
                raise explained
            if attempt.timed_out and codec.quirks.stream == "when_long":  # It was long, then.
                codec = codec.changed({"stream": "always"})
            log.info("%s Trying again in %.1f s.", explained, delay)
            failures += 1
            await asyncio.sleep(delay)
            request = await after_failure(request, explained)

    def _smaller(
        self, error: ModelError, codec: Codec, request: Request, settled: set[str]
    ) -> tuple[Codec, Request] | None:
        """What takes room in the window, and no trimming of the history would remove."""
        if not isinstance(error, ContextLengthError):
            return None
        if (request.max_tokens or 0) > self.max_output_tokens:  # Some servers count the limit on output as used.
            return codec, request.replace(max_tokens=self.max_output_tokens)
        attached = (file for message in request.messages for file in getattr(message, "files", ()))
        pages = sum(page_count(file) for file in attached if is_pdf(file) and codec.file_tokens(file))
        has_sandbox = any(tool.language for tool in request.tools)
        if pages and has_sandbox and "pdfs" not in settled:
            window = self.context_window
            if not window or pages * PAGE_TEXT_TOKENS > window // 2:
                log.warning("The PDFs do not fit the window of %s, so they are left to the sandbox.", self.name)
                return codec.changed({"pdfs": False}), request
        return None

    def _warn(self, advice: str, error: ModelError) -> None:
        """An agent meets the same complaint at every step, and one warning is enough."""
        log.log(logging.INFO if advice in self._warned else logging.WARNING, "%s %s", error, advice)
        self._warned.add(advice)

    async def _current_key(self) -> str:
        key: str = (await invoke(self._key) if callable(self._key) else self._key).strip()
        if self._needs_key and not key:
            raise AuthenticationError(f"{self.name} needs an API key. {self._key_remedy}")
        if not (key.isascii() and key.isprintable()):
            raise AuthenticationError(f"The API key of {self.name} has characters that no key has. {self._key_remedy}")
        return key

    def _headers(self, key: str, body: Body | None) -> dict[str, str]:
        own = {"Content-Type": "application/json", **(self._key_headers(key) if key else {})}
        headers = {name.lower(): value for name, value in (own | self._settings.get("headers", {})).items()}
        if log.isEnabledFor(logging.DEBUG):
            shown, text = dict.fromkeys(headers, "[redacted]"), body.whole().decode() if body else ""
            log.debug("POST %s %s %s", self._route.shown, shown, self._redacted(text, key))
        return headers

    def _finished(self, reply: Reply, key: str) -> Reply:
        if reply.error:
            reply = reply.replace(error=self._redacted(reply.error, key)[:MAX_MESSAGE_CHARACTERS])
        if reply.usage.usd is None or "prices" in self._settings:
            reply = reply.replace(usage=reply.usage.replace(usd=self._cost(reply)))
        return reply

    def _cost(self, reply: Reply) -> float | None:
        return self.price(reply.usage)

    def _explained(self, error: ModelError, key: str) -> ModelError:
        """The error as the user gets it: naming the model, and with no key in it, since servers echo them."""
        status = f" (HTTP {error.status})" if error.status else ""
        message = f"{self.name}{status}: {self._redacted(str(error), key)[:MAX_MESSAGE_CHARACTERS]}"
        if isinstance(error, AuthenticationError):
            message += f" {self._key_remedy}"
        explained = type(error)(message, status=error.status, code=self._redacted(error.code, key))
        explained.possibly_billed = error.possibly_billed
        return explained

    def _redacted(self, text: str, key: str) -> str:
        for secret in (key, *self._secrets):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[redacted]")
        return re.sub(r"(?<=://)[^/\s:@]*:[^/\s@]*@", "[redacted]@", text)


def _workaround(
    error: ModelError, codec: Codec, settled: set[str], request: Request, on_delta: OnDelta | None
) -> dict[str, Any] | None:
    """A change that meets the server's complaint and writes this request differently. `settled` quirks stay."""
    for changes in workarounds(error, codec.quirks):
        if settled.isdisjoint(changes):
            before, after = (each.encode(request, on_delta)[0].parts for each in (codec, codec.changed(changes)))
            if before != after:
                return changes
    return None


def checked(settings: Mapping[str, Any], allowed: Any, owner: object) -> dict[str, Any]:
    """The settings that were given. One that the `allowed` TypedDict lacks is an error, not a silent no-op."""
    if unknown := settings.keys() - allowed.__optional_keys__:
        raise DefinitionError(
            f"{type(owner).__name__} has no setting {min(unknown)!r}. It takes "
            f"{', '.join(sorted(allowed.__optional_keys__))}. Pass other fields of the request in extra={{...}}."
        )
    if taken := _OWN_FIELDS.intersection(settings.get("extra") or ()):
        raise DefinitionError(
            f"extra= cannot set {min(taken)!r}, which Sekisho writes. To limit output, use max_tokens=."
        )
    return {name: value for name, value in settings.items() if value is not None}

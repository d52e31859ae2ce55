"""A model that follows a script, for testing agents offline."""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import pydantic_core

from sekisho.models.base import Model, OnDelta, Request
from sekisho.run import sizes
from sekisho.transcript import Call, Delta, Reply, Usage, new_id

Line = str | Call | Sequence[Call] | Reply | BaseException


def call(name: str, /, **args: Any) -> Call:
    """A call for a script. Its arguments become JSON, as a real model's are."""
    return Call(new_id(), name, pydantic_core.to_jsonable_python(args))


class ScriptedModel(Model):
    """Gives its lines in order, and keeps the `requests` that it got.

    A line is text, a `call(...)`, a list of calls, a whole `Reply`, an exception to raise, or a function (sync or
    async) from the request to any of those. With `repeat`, the last line answers all further requests.
    """

    def __init__(
        self,
        *lines: Line | Callable[[Request], Line | Awaitable[Line]],
        repeat: bool = False,
        context_window: int | None = None,
        usd_per_token: float | None = None,
        name: str = "scripted",
    ) -> None:
        self.name = name
        self.requests: list[Request] = []
        self._lines, self._repeat, self._window, self._usd_per_token = lines, repeat, context_window, usd_per_token
        self._ended_empty = False

    @property
    def context_window(self) -> int | None:
        return self._window

    def price(self, usage: Usage) -> float | None:
        return None if self._usd_per_token is None else usage.total_tokens * self._usd_per_token

    async def respond(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        number = len(self.requests)
        self.requests.append(request)
        asked_again = number == len(self._lines) and self._ended_empty  # An agent asks once more after an empty reply.
        if number >= len(self._lines) and not ((self._repeat or asked_again) and self._lines):
            raise AssertionError(f"The script has {len(self._lines)} lines, and this is request {number + 1}.")
        scripted = self._lines[min(number, len(self._lines) - 1)]
        line = scripted(request) if callable(scripted) else scripted
        reply = self._metered(_as_reply(await line if inspect.isawaitable(line) else line), request)
        self._ended_empty = reply.stop == "done" and not (reply.calls or reply.text.strip())
        if on_delta:
            for word in re.findall(r"\s*\S+|\s+", reply.text):
                on_delta(Delta(word))
        return reply

    def _metered(self, reply: Reply, request: Request) -> Reply:
        if reply.usage != Usage():
            return reply
        written = sizes.size(reply).estimate
        if request.max_tokens is not None and written > request.max_tokens:
            reply, written = Reply(reply.text[: request.max_tokens], stop="length"), request.max_tokens
        usage = Usage(1, sizes.tokens((*request.messages, *sizes.fixed_parts(request))), written)
        return reply.replace(usage=usage.replace(usd=self.price(usage)))


def _as_reply(line: Line) -> Reply:
    if isinstance(line, BaseException):
        raise line
    if isinstance(line, Reply):
        return line
    if isinstance(line, str):
        return Reply(line)
    return Reply(calls=(line,) if isinstance(line, Call) else tuple(line))

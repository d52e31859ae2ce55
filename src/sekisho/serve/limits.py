"""How much each user may ask of one process."""

import contextlib
import math
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import asdict, dataclass

from sekisho.errors import DefinitionError
from sekisho.serve.wire import Refusal

MAX_REMEMBERED_USERS = 100_000


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one user may ask of one process. A request past a limit is refused at once, with 413 or 429.

    Args:
        body_bytes: The size of a request, with the history and images that chat clients send.
        requests_per_minute: A whole minute's requests may come in one burst.
        connections: Requests and streams that are open at once.
        runs: Runs that are under way at once. A paused run does not count.
    """

    body_bytes: int = 8_000_000
    requests_per_minute: int = 300
    connections: int = 32
    runs: int = 8

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not isinstance(value, int) or value < 1:
                raise DefinitionError(f"Limits({name}=...) must be a whole number of 1 or more, not {value!r}.")


class Quota:
    """What one user has left."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tokens, self._filled = float(limits.requests_per_minute), time.monotonic()
        self._connections = 0
        self._admitted = self._starting = 0  # Runs: all so far, and those that the journal may not have yet.
        self._ended = 0

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        rate, now = self._limits.requests_per_minute, time.monotonic()
        self._tokens, self._filled = min(rate, self._tokens + (now - self._filled) * rate / 60), now
        if self._tokens < 1:
            wait = math.ceil((1 - self._tokens) * 60 / rate)
            raise Refusal(
                429, "rate_limit", f"The limit is {rate:,} requests a minute. Try again shortly.", retry_after=wait
            )
        if self._connections >= (most := self._limits.connections):
            raise Refusal(429, "connection_limit", f"The limit is {most:,} open requests. Close one.", retry_after=1)
        self._tokens -= 1
        self._connections += 1
        try:
            yield
        finally:
            self._connections -= 1

    @contextlib.asynccontextmanager
    async def run(self, count_unfinished: Callable[[], Awaitable[int]]) -> AsyncIterator[None]:
        """Hold one of the user's slots while a run starts.

        A run can end unwatched, or on a worker. So it counts until the limit seems reached, and then the journal is
        asked how many are really under way.
        """
        if self._is_full():
            recorded = self._admitted - self._starting
            self._ended = recorded - await count_unfinished()
        if self._is_full():
            message = f"The limit is {self._limits.runs:,} runs at once. Wait for one to end, or cancel it."
            raise Refusal(429, "run_limit", message, retry_after=1)
        self._admitted += 1
        self._starting += 1
        try:
            yield
        finally:
            self._starting -= 1

    def _is_full(self) -> bool:
        return self._admitted - self._ended >= self._limits.runs


class Quotas:
    """Each user's quota. Those who were seen longest ago are forgotten first."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._by_user: OrderedDict[str, Quota] = OrderedDict()

    def __getitem__(self, user: str) -> Quota:
        quota = self._by_user[user] = self._by_user.get(user) or Quota(self._limits)
        self._by_user.move_to_end(user)
        if len(self._by_user) > MAX_REMEMBERED_USERS:
            self._by_user.popitem(last=False)
        return quota

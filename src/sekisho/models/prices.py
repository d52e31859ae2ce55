"""What a model charges and how much it holds, from genai-prices.

Loading that package takes longer than the rest of a process's start, and its arithmetic longer than the rest of a
step. So a model's entry is copied to the user's cache folder once, and the sums are done here.
"""

import contextlib
import functools
import importlib.util
import os
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Any

import msgspec

from sekisho.models.wire import digest
from sekisho.transcript import Record, Usage, new_id


class Prices(Record, frozen=True):
    """Dollars per million tokens. Cache reads and writes cost as much as other input unless they are given."""

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None


class _Tariff(Record, frozen=True):
    """The prices of requests with more than `above` input tokens, from the day `since`, between the UTC `hours`."""

    prices: Prices
    hour_cache_write: float | None = None
    reasoning: float | None = None
    per_request: float = 0.0
    above: int = -1
    since: date | None = None
    hours: tuple[time, time] | None = None

    def applies(self, usage: Usage) -> bool:
        if self.since and datetime.now(UTC).date() < self.since:
            return False
        if self.hours:
            (start, end), now = self.hours, datetime.now(UTC).time()
            if not (start <= now < end if start <= end else not end <= now < start):
                return False
        return usage.input_tokens > self.above

    def cost(self, usage: Usage, hour_cache: bool) -> float:
        prices = self.prices
        cache_write = self.hour_cache_write if hour_cache and self.hour_cache_write else prices.cache_write
        total = usage.input_tokens * prices.input + usage.output_tokens * prices.output
        for tokens, price, usual in (
            (usage.cached_tokens, prices.cached, prices.input),
            (usage.cache_write_tokens, cache_write, prices.input),
            (usage.reasoning_tokens, self.reasoning, prices.output),
        ):
            if price is not None:
                total += tokens * (price - usual)
        return total / 1e6 + self.per_request * usage.requests


class Listing(Record, frozen=True):
    """What is known of a model. The last tariff that applies counts."""

    tariffs: tuple[_Tariff, ...] = ()
    context_window: int | None = None

    @classmethod
    def at(cls, prices: Prices) -> "Listing":
        return cls((_Tariff(prices),))

    def cost(self, usage: Usage, hour_cache: bool = False) -> float | None:
        for tariff in reversed(self.tariffs):
            if tariff.applies(usage):
                return tariff.cost(usage, hour_cache)
        return None


@functools.lru_cache(maxsize=1024)
def listing(model: str, host: str) -> Listing:
    """The entry for a model, at its host's prices where that is a known provider, else at its maker's."""
    package = importlib.util.find_spec("genai_prices")
    installed = os.stat(package.origin).st_mtime_ns if package and package.origin else 0
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sekisho", "prices-1")
    path = folder / f"{digest(ascii((model, host, installed)).encode()):016x}.json"
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=Listing)
    found = _look_up(model, host)
    with contextlib.suppress(OSError):  # Without a cache, the next process only starts more slowly.
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / new_id()
        draft.write_bytes(msgspec.json.encode(found))
        draft.replace(path)
    return found


def _look_up(model: str, host: str) -> Listing:
    from genai_prices.data_snapshot import get_snapshot

    for url in (f"https://{host}/", None):
        with contextlib.suppress(LookupError):
            _, entry = get_snapshot().find_provider_model(model, None, None, url)
            periods = entry.prices
            if not isinstance(periods, list):
                return Listing(tuple(_tariffs(periods, None)), entry.context_window)
            tariffs = [tariff for period in periods for tariff in _tariffs(period.prices, period.constraint)]
            return Listing(tuple(tariffs), entry.context_window)
    return Listing()


def _tariffs(table: Any, constraint: Any) -> list[_Tariff]:
    """One tariff for each size of request at which a price in the table changes."""

    def price(name: str, above: int) -> float | None:
        value = getattr(table, name, None)
        if hasattr(value, "tiers"):
            value = next((tier.price for tier in reversed(value.tiers) if tier.start <= above), value.base)  # type: ignore[union-attr]
        return None if value is None else float(value)

    hours = None
    if hasattr(constraint, "start_time"):
        hours = constraint.start_time.replace(tzinfo=None), constraint.end_time.replace(tzinfo=None)
    sizes = {-1, *(tier.start for value in vars(table).values() for tier in getattr(value, "tiers", ()))}
    return [
        _Tariff(
            Prices(
                price("input_mtok", size) or 0.0,
                price("output_mtok", size) or 0.0,
                price("cache_read_mtok", size),
                price("cache_write_mtok", size),
            ),
            hour_cache_write=price("cache_write_1h_mtok", size),
            reasoning=price("output_reasoning_mtok", size),
            per_request=(price("requests_kcount", size) or 0.0) / 1000,
            above=size,
            since=getattr(constraint, "start_date", None),
            hours=hours,
        )
        for size in sorted(sizes)
    ]

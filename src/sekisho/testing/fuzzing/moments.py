"""Dates, times and both together, as the ISO text in which a model writes them."""

import datetime as dt
import functools
import random
import re
from collections.abc import Callable
from typing import Any

_ISO = re.compile(
    r"(?P<date>\d{4}-\d\d-\d\d)?((?P<gap>(?(date)[T ]))(?P<time>\d\d:\d\d(:\d\d)?)(\.\d+)?(?P<zone>Z|[+-]\d\d:\d\d)?)?"
)
MINUTE, HOUR, DAY = dt.timedelta(minutes=1), dt.timedelta(hours=1), dt.timedelta(days=1)
DATE_UNITS = (*[DAY] * 12, DAY * 7, DAY * 30, DAY * 365.25)
TIME_UNITS = (MINUTE, HOUR) * 8


def moment_of(value: Any) -> dt.datetime | None:
    """What the text says on its own clock. A date stands for its midnight, and a time is put on an arbitrary day."""
    if not (isinstance(value, str) and value and (match := _ISO.fullmatch(value))):
        return None
    try:
        return dt.datetime.fromisoformat(f"{match['date'] or '2000-01-01'}T{match['time'] or '00:00'}")
    except ValueError:
        return None


def _has_time(text: str, *, with_date: bool) -> bool:
    return bool(moment_of(text)) and ":" in text and (text[2] != ":") == with_date


# JSON Schema wants seconds and a time zone in these. Models often leave both out, and the gate lets them.
FORMATS: dict[str, Callable[[str], bool]] = {
    "date-time": functools.partial(_has_time, with_date=True),
    "time": functools.partial(_has_time, with_date=False),
}


def moved(rng: random.Random, text: str, anchor: str, direction: int, distance: float) -> str:
    """A moment that is written like `text`, and lies about that far from `anchor`, in any likely unit."""
    form, start = _ISO.fullmatch(text), moment_of(anchor)
    assert form and start
    unit = rng.choice((DATE_UNITS if form["date"] else ()) + (TIME_UNITS if form["time"] else ()))
    past_the_edge = rng.choice([0, 1, 1, -1]) * rng.choice([min(unit, DAY), MINUTE if form["time"] else DAY])
    try:
        new = start + direction * (distance * unit + past_the_edge)
    except OverflowError:
        return text
    date = new.date().isoformat() if form["date"] else ""
    return f"{date}{form['gap']}{new:%H:%M:%S}"[: form.end("time")] + (form["zone"] or "") if form["time"] else date

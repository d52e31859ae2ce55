"""The exceptions that the runtime catches in rules and tools. A model only hears of them, so a search reports them."""

import contextlib
import functools
import inspect
import logging
import sysconfig
import textwrap
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

from sekisho.errors import ToolError
from sekisho.gate.context import RuleContext
from sekisho.gate.steps import ToolContext
from sekisho.models.base import stand_in
from sekisho.run.run import Interrupt, log
from sekisho.testing.fuzzing.script import source_of
from sekisho.text import clip
from sekisho.transcript import Verdict

MAX_CHARS = 1_000  # Of a message, and of a call.
_LIBRARIES = (str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")

_collector: "ContextVar[Collector | None]" = ContextVar("collector", default=None)


@dataclass(frozen=True, kw_only=True)
class CaughtException:
    """An exception other than `ToolError`, which the rule or tool named `source` raised `count` times in a search.

    Those of one type from one `place` in your code count as one. `error` and `call` are those of the first.
    """

    source: str
    is_rule: bool
    error: str
    place: str
    count: int
    call: str

    def __str__(self) -> str:
        times = "once" if self.count == 1 else f"{self.count:,} times"
        headline = f"The {'rule' if self.is_rule else 'tool'} {self.source} raised {times}: {self.error}"
        details = {"at": self.place, "in": self.call}
        return "\n".join(
            [headline, *(textwrap.indent(f"{word} {detail}", "    ") for word, detail in details.items() if detail)]
        )


class Collector:
    def __init__(self) -> None:
        self._caught: dict[tuple[str, type, str], CaughtException] = {}
        self._crashes: set[tuple[str, str]] = set()  # In this attempt: each rule, and the id of its call or "".

    @property
    def caught(self) -> tuple[CaughtException, ...]:
        """Those of rules come first."""
        return tuple(sorted(self._caught.values(), key=lambda each: not each.is_rule))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For one attempt, whose log records come here instead of going to the log."""
        _divert_log()
        self._crashes.clear()
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)

    def fired(self, verdict: Verdict) -> list[str]:
        """The rules behind a verdict of the latest attempt, without those that refused only by crashing."""
        matters = ("", verdict.call.id) if verdict.call else ("",)
        return [rule for rule in verdict.by if not any((rule, each) in self._crashes for each in matters)]

    def note(self, record: logging.LogRecord) -> None:
        error, ctx = _unexpected(record.exc_info[1] if record.exc_info else None), _context_of_caller()
        if error is None or ctx is None:
            return
        is_tool, is_hook = isinstance(ctx, ToolContext), "." in ctx.name
        source = ctx.name if is_tool or is_hook or not ctx.about else f"{ctx.about.name}.{ctx.name}"
        # A `recover` function may raise to say that it does not know.
        if is_rule := not is_tool and ctx.name != "recover":
            self._crashes.add((ctx.name, ctx.about.id if ctx.about else ""))
        place = _place_of(error)
        known = self._caught.get(key := (source, type(error), place)) or CaughtException(
            source=source,
            is_rule=is_rule,
            error=clip(traceback.format_exception_only(error)[0].strip(), MAX_CHARS),
            place=place,
            count=0,
            call=clip(source_of(ctx.about), MAX_CHARS) if ctx.about else "",
        )
        self._caught[key] = replace(known, count=known.count + 1)


def _unexpected(error: BaseException | None) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return next((found for each in error.exceptions if (found := _unexpected(each)) is not None), None)
    return None if isinstance(error, ToolError | Interrupt) else error


def _place_of(error: BaseException) -> str:
    """The last line of the user's code that an error came through, or "" if there is none."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((f"{file}, line {line}" for file, line in reversed(lines) if not file.startswith(_LIBRARIES)), "")


def _context_of_caller() -> RuleContext | None:
    """A record does not say which call it is about, but the gate logs it while it holds that call's context."""
    stack = traceback.walk_stack(inspect.currentframe())
    values = (value for frame, _ in stack for value in frame.f_locals.values())
    return next((value for value in values if isinstance(value, RuleContext)), None)


@functools.cache
def _divert_log() -> None:
    """A filter would miss what the program's logging levels turn off. Runs outside a search are logged as before."""
    is_enabled, handle = log.isEnabledFor, log.handle

    def collector() -> Collector | None:
        return _collector.get() if stand_in.get() else None

    log.isEnabledFor = lambda level: bool(collector()) or is_enabled(level)  # type: ignore[method-assign]
    log.handle = lambda record: own.note(record) if (own := collector()) else handle(record)  # type: ignore[method-assign]

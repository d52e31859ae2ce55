"""Putting a held call to a person. They are shown all of it, with nothing shortened and nothing invisible."""

import contextlib
import sys
import unicodedata
from collections.abc import Callable, Mapping

from sekisho import Call, Pending, ToolError
from sekisho.cli.progress import arguments_of, coloured_diff
from sekisho.cli.screen import Screen
from sekisho.cli.text import exact, one_line

MARGIN = "  │ "


class Reviewer:
    """`diff` gives the change that a call would make. Calls held for just the `routine` reason can be let through."""

    def __init__(self, screen: Screen, diff: Callable[[Call], str] | None = None, routine: str | None = None) -> None:
        self._screen, self._diff, self._routine = screen, diff, routine
        self._always_allowed: set[str] = set()

    @property
    def is_interactive(self) -> bool:
        return self._screen.is_terminal and sys.stdin.isatty()

    def is_always_allowed(self, pending: Pending) -> bool:
        return self._is_routine(pending) and pending.call.name in self._always_allowed

    def ask(self, pending: Pending) -> bool | None:
        """The person's decision, or None if they leave it for later."""
        before = self._screen.lines_printed
        self.show(pending)
        if (rows := self._screen.lines_printed - before) >= self._screen.console.height - 1:
            self._screen.line(
                (f"  That is {rows:,} lines, more than the screen holds. Scroll up to read all.", "yellow")
            )
        if pending.kind == "uncertain":
            # No yes or no here: a yes from habit would leave a write undone for good.
            answer = self._choose("Did it take effect?", {"t": "took effect", "r": "run it again", "l": "later"})
        else:
            always = {"a": f"always for {pending.call.name}"} if self._is_routine(pending) else {}
            answer = self._choose("Run it?", {"y": "yes", "n": "no", **always, "l": "later"})
        if answer == "a":
            self._always_allowed.add(pending.call.name)
        return None if answer == "l" else answer in "yat"

    def show(self, pending: Pending) -> None:
        screen, call = self._screen, pending.call
        state = "needs approval" if pending.kind == "approval" else "may or may not have taken effect"
        screen.line(
            ("◆ ", "yellow"), (exact(call.name), "bold"), (f" {state}", "yellow"), (f" ({one_line(call.id)})", "dim")
        )
        screen.quote(((line, "yellow") for line in exact(pending.reason).split("\n")), "  ")
        if pending.kind == "approval" and (diff := self._diff_of(call)):
            screen.quote(coloured_diff(exact(diff).removesuffix("\n").split("\n")), MARGIN)
            return
        inline, blocks = arguments_of(call)
        screen.quote([exact(inline)] if inline else [], MARGIN)
        for name, text in blocks.items():
            lines = exact(text).split("\n")
            screen.line((f"  {exact(name)}{f', {len(lines):,} lines' if len(lines) > 1 else ''}:", "dim"))
            screen.quote(lines, MARGIN)

    def _is_routine(self, pending: Pending) -> bool:
        return pending.kind == "approval" and pending.reason == self._routine

    def _diff_of(self, call: Call) -> str:
        with contextlib.suppress(ToolError):
            return self._diff(call) if self._diff else ""
        return ""

    def _choose(self, question: str, choices: Mapping[str, str]) -> str:
        offered = ", ".join(f"[{key}]{text[1:]}" for key, text in choices.items())
        _drop_type_ahead()
        while True:
            self._screen.write(f"  {question} {offered}: ")
            try:
                line = sys.stdin.readline()
            except KeyboardInterrupt:
                line = ""
            if not line:
                self._screen.line()
                return "l"
            typed = unicodedata.normalize("NFKC", line).strip().lower()  # An input method types full-width letters.
            if chosen := next((key for key, text in choices.items() if typed and text.startswith(typed)), None):
                return chosen


def _drop_type_ahead() -> None:
    """What was typed before the question was on the screen is no answer to it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)

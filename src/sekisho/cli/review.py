"""Asking a person about a held call. They see all of it, with nothing shortened and nothing invisible."""

import contextlib
import sys
import unicodedata
from collections.abc import Callable, Mapping

from sekisho import Answer, Approve, Call, Reject, RunAgain, TookEffect, ToolError
from sekisho.cli.answers import AnyAnswer, json_or_text, needs, value_for
from sekisho.cli.progress import arguments_of, coloured_diff
from sekisho.cli.questions import Question
from sekisho.cli.screen import Screen
from sekisho.cli.standing import StandingAnswers
from sekisho.cli.text import as_json, exact, one_line, when

MARGIN = "  │ "
MAX_INLINE_JSON_CHARS = 60


class Reviewer:
    """Asks at the terminal, and records `by` as the person who answered.

    `diff` gives the change that a call would make. With `standing`, `always` is on offer.
    """

    def __init__(
        self,
        screen: Screen,
        by: str = "",
        diff: Callable[[Call], str] | None = None,
        standing: StandingAnswers | None = None,
    ) -> None:
        self._screen, self._by, self._diff, self._standing = screen, by, diff, standing

    @property
    def is_interactive(self) -> bool:
        return self._screen.is_terminal and sys.stdin.isatty()

    def standing_answer(self, question: Question) -> AnyAnswer | None:
        return self._standing.answer(question, self._by) if self._standing else None

    def ask(self, question: Question) -> AnyAnswer | None:
        """The person's answer, or None if they leave it for later."""
        self.show(question, warn_if_long=True)
        if question.verdict.kind == "uncertain":
            return self._ask_if_it_happened()
        if question.verdict.kind == "input":
            return self._ask_for_value(question)
        if isinstance(answer := self._ask_for_approval(question), Reject) and self._standing:
            self._standing.remember_rejection(question, answer)
        return answer

    def show(self, question: Question, *, warn_if_long: bool = False) -> None:
        screen, verdict, before = self._screen, question.verdict, self._screen.lines_printed
        until = f", until {when(verdict.expires)}" if verdict.expires else ""
        screen.line(
            ("◆ ", "yellow"),
            (exact(question.call.name), "bold"),
            (f" {one_line(exact(needs(question)))}", "yellow"),
            (f" ({one_line(question.id)}{until})", "dim"),
        )
        screen.quote(((line, "yellow") for line in exact(verdict.reason).split("\n")), "  ")
        self._show_call(question.call, as_diff=verdict.kind == "approval")
        if verdict.schema:
            wanted = verdict.schema["type"] if verdict.schema.keys() == {"type"} else as_json(verdict.schema)
            screen.quote([(exact(f"Wanted: {wanted}"), "dim")], "  ")
        if warn_if_long and (rows := screen.lines_printed - before) >= screen.console.height - 1:
            screen.line((f"  That is {rows:,} lines, more than the screen holds. Scroll up to read all.", "yellow"))

    def _show_call(self, call: Call, as_diff: bool) -> None:
        screen = self._screen
        if as_diff and (diff := self._diff_of(call)):
            screen.quote(coloured_diff(exact(diff).removesuffix("\n").split("\n")), MARGIN)
            return
        inline, blocks = arguments_of(call)
        screen.quote([exact(inline)] if inline else [], MARGIN)
        for name, text in blocks.items():
            lines = exact(text).split("\n")
            screen.line((f"  {exact(name)}{f', {len(lines):,} lines' if len(lines) > 1 else ''}:", "dim"))
            screen.quote(lines, MARGIN)

    def _ask_for_approval(self, question: Question) -> AnyAnswer | None:
        call = question.call
        edit = {"e": "edit"} if call.args else {}
        covered = self._standing and self._standing.offer(question)
        always = {"a": f"always for {exact(covered)}"} if covered else {}
        while True:
            match choose(
                self._screen, "Run it?", {"y": "yes", "n": "no", "s": "say why not", **edit, **always, "l": "later"}
            ):
                case "y" | "a" as choice:
                    if choice == "a" and self._standing:
                        self._standing.allow(question)
                    return Approve(by=self._by, args=None if call is question.call else call.args)
                case "n":
                    return Reject(by=self._by)
                case "s" if (reason := _read("Reason")) is not None:
                    return Reject(reason, by=self._by)
                case "e":
                    call, always = self._edited(call), {}
                    self._show_call(call, as_diff=True)
                case "l":
                    return None

    def _edited(self, call: Call) -> Call:
        is_long = len(as_json(call.args)) > MAX_INLINE_JSON_CHARS
        text = as_json(call.args, indent=2 if is_long else None)
        while (typed := _read("Arguments", text)) is not None:
            if isinstance(changes := json_or_text(text := typed), dict):
                return call.replace(args=call.args | changes)
            self._screen.line(("  That is not a JSON object. Correct it, or press Ctrl-C to change nothing.", "red"))
        return call

    def _ask_if_it_happened(self) -> AnyAnswer | None:
        # No yes or no here: a yes from habit would leave a write undone for good.
        choices = {"t": "took effect", "g": "give its result", "r": "run it again", "l": "later"}
        while True:
            match choose(self._screen, "Did it take effect?", choices):
                case "t":
                    return TookEffect(by=self._by)
                case "g" if result := _read("Result"):
                    return TookEffect(json_or_text(result), by=self._by)
                case "r":
                    return RunAgain(by=self._by)
                case "l":
                    return None

    def _ask_for_value(self, question: Question) -> AnyAnswer | None:
        while (typed := _read("Answer (or just Enter)")) is not None:
            if typed:
                return Answer(value_for(question, typed), by=self._by)
            match choose(self._screen, "What now?", {"a": "answer", "r": "reject the call", "l": "later"}):
                case "r" if (reason := _read("Reason")) is not None:
                    return Reject(reason, by=self._by)
                case "l":
                    break
        return None

    def _diff_of(self, call: Call) -> str:
        with contextlib.suppress(ToolError):
            return self._diff(call) if self._diff else ""
        return ""


def choose(screen: Screen, question: str, choices: Mapping[str, str]) -> str:
    """The key of a choice, or "l", for later, after Ctrl-C or Ctrl-D."""
    offered = ", ".join(f"[{key}]{text[1:]}" for key, text in choices.items())
    _drop_type_ahead()
    while True:
        screen.write(f"  {question} {offered}: ")
        try:
            line = sys.stdin.readline()
        except KeyboardInterrupt:
            line = ""
        if not line:
            screen.line()
            return "l"
        typed = unicodedata.normalize("NFKC", line).strip().lower()  # An input method types full-width letters.
        if chosen := next((key for key, text in choices.items() if typed and text.startswith(typed)), None):
            return chosen


def _read(label: str, text: str = "") -> str | None:
    from sekisho.cli.editor import edit

    _drop_type_ahead()
    return edit(f"  {label}: ", text)


def _drop_type_ahead() -> None:
    """Keys that were typed before the question appeared must not answer it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)

"""A run under way: its steps, a reply as it streams, and a line that says what is being waited for."""

import time

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import Segment
from rich.spinner import Spinner
from rich.text import Text

from sekisho import Usage
from sekisho.cli.keyboard import Keyboard
from sekisho.cli.markdown import Prose, split_settled
from sekisho.cli.progress import ProgressPrinter
from sekisho.cli.screen import Screen
from sekisho.cli.text import one_line, spend, visible
from sekisho.transcript import Called, Delta, Disabled, Entry, Labelled, Printed, Reply, Requested, ToolResult

MAX_DRAFT_CHARS = 8000  # More than a screen holds.
GLIMPSE_LINES = 5


class LiveView:
    """Shows steps on `steps`. The agent's own words are streamed to `replies` if there is one; else only a glimpse."""

    def __init__(self, steps: Screen, replies: Screen | None = None) -> None:
        self.progress = ProgressPrinter(steps)
        self.usage = Usage()
        self.is_suspended = False  # Something else is drawing on the terminal, until the next reply.
        self.model_is_embedded = False  # Such a model has to be loaded before its first reply.
        self.keyboard: Keyboard | None = None
        self.last_reply = ""  # As it was shown, which is with its references filled in.
        self._pieces: list[str] = []
        self._replies = replies
        self._draft = ""  # What has streamed and is not yet printed for good.
        self._printed = ""  # The latest output of the programs that are running.
        self._reply_was_streamed = self._has_streamed = False
        self._running: dict[str, str] = {}
        self._live: Live | None = None
        self._spinner = Spinner("dots", style="cyan")
        self._doing, self._since = "", 0.0

    def show(self, event: Entry | Delta | Printed) -> None:
        if isinstance(event, Printed):
            self._printed = (self._printed + event.text)[-MAX_DRAFT_CHARS:]
            return
        if isinstance(event, Delta):
            if not self._has_streamed:
                self._has_streamed, self._doing = True, "Thinking"
            if event.kind == "text" and not event.parent:
                self._add_text(event.text)
            return
        if isinstance(event, Reply):
            self.usage, self.is_suspended = self.usage + event.usage, False
            if not event.parent:
                self._add_text("" if self._reply_was_streamed else event.text)
                self.last_reply = "".join(self._pieces)
                self._end_reply()
                event = event.replace(text="") if self._replies else event
        self.progress.show(event)
        self._set_activity(self._activity(event))

    def stop(self) -> None:
        """Leave the terminal as it was, with whatever had been said so far."""
        self._end_reply()
        self._running.clear()
        self._printed = ""
        self._set_activity("")

    def _activity(self, entry: Entry) -> str:
        """The spinner's text after this entry. There is none where the agent's own approver may need the terminal."""
        match entry:
            case Requested() if self.model_is_embedded and not (self.usage.requests or self._has_streamed):
                return "Starting the model"
            case Requested():
                return "Summarising" if entry.parent.endswith("#summary") else "Thinking"
            case Reply(calls=(), parent=""):
                return "Checking the answer"
            case Called():
                self._running[entry.call.id] = entry.call.name
            case ToolResult():
                self._running.pop(entry.call_id, None)
                self._printed = self._printed if self._running else ""
            case Labelled() | Disabled():  # These come in the middle of a tool's work.
                pass
            case _:
                return ""
        return f"Running {one_line(', '.join(self._running.values()), 60)}" if self._running else ""

    def _add_text(self, text: str) -> None:
        self._reply_was_streamed |= bool(text)
        self._pieces.append(text)
        self._draft += text
        if self._replies and self._replies.plain:
            self._replies.write(text)
        elif self._replies and "\n" in text:
            settled, self._draft = split_settled(self._draft)
            self._say(settled)

    def _end_reply(self) -> None:
        draft, self._draft = self._draft, ""
        if self._replies and self._replies.plain:
            self._replies.write("\n" if draft and not draft.endswith("\n") else "")
        else:
            self._say(draft)
        self._reply_was_streamed, self._pieces = False, []

    def _say(self, text: str) -> None:
        if self._replies and text.strip():
            self._replies.line()
            self._replies.console.print(Prose(text))

    def _set_activity(self, doing: str) -> None:
        self._doing, self._since = doing, time.monotonic()
        screen = self.progress.screen
        if doing and not (self._live or self.is_suspended or screen.plain):
            self._live = Live(self, console=screen.console, transient=True, refresh_per_second=10)
            self._live.start()
        elif self._live and not doing:
            self._live.stop()
            self._live = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if draft := self._draft.strip("\n"):
            as_prose = self._replies is self.progress.screen and len(draft) < MAX_DRAFT_CHARS
            shown = Prose(draft) if as_prose else Text(visible(draft[-MAX_DRAFT_CHARS:]), "dim")
            rows = console.render_lines(shown, options.update(height=None), pad=False)
            # What scrolls off the screen could not be drawn over.
            for row in [[], *rows][-max(console.height - 3, 1) if as_prose else -5 :]:
                yield from (*row, Segment.line())
        for line in self._printed.splitlines()[-GLIMPSE_LINES:]:
            yield Text(visible(line), "dim", no_wrap=True, overflow="ellipsis")
        spent = f" · {spend(self.usage)}" if self.usage.requests else ""
        spent += " · Esc stops" if self.keyboard else ""
        self._spinner.text = Text(f"{self._doing} · {time.monotonic() - self._since:.0f} s{spent}", "dim")
        yield self._spinner
        if self.keyboard:
            for entry in self.keyboard.entries[-GLIMPSE_LINES:]:
                yield Text(f"Next: {one_line(entry)}", "dim", no_wrap=True, overflow="ellipsis")
            if typed := self.keyboard.draft:
                yield Text(f"> {visible(typed[-2 * console.width :])}")

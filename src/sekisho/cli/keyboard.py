"""What the user types while a turn is under way: Esc, and further entries."""

import asyncio
import codecs
import contextlib
import os
import re
import signal
import sys
from collections.abc import Iterator

from sekisho import Context
from sekisho.context import View

ESC, ERASE, ERASE_LINE = "\x1b", "\x7f\b", "\x15"
LOCAL_MODES, CONTROL_CHARACTERS = 3, 6  # Places in the list that termios.tcgetattr gives.
OTHER_KEYS = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|O.)")  # Such as the arrows.
COMMAND = re.compile(r"/[a-z]+( .*)?|!.+", re.DOTALL)


class Keyboard:
    """`entries` are the lines that have been ended with Enter, and `draft` is the line being typed."""

    def __init__(self, *, echo: bool) -> None:
        self.entries: list[str] = []
        self.draft = ""
        self._echo, self._is_stopping = echo, False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if sys.platform == "win32":
            yield
            return
        import termios

        terminal, loop = sys.stdin.fileno(), asyncio.get_running_loop()
        before, keys = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
        keys[LOCAL_MODES] &= ~(termios.ICANON | (0 if self._echo else termios.ECHO))
        keys[CONTROL_CHARACTERS][termios.VMIN] = keys[CONTROL_CHARACTERS][termios.VTIME] = 0
        termios.tcsetattr(terminal, termios.TCSANOW, keys)
        self._is_stopping = False
        loop.add_reader(terminal, self._read, terminal)
        try:
            yield
        finally:
            loop.remove_reader(terminal)
            termios.tcsetattr(terminal, termios.TCSANOW, before)

    def take_draft(self) -> str:
        draft, self.draft = self.draft, ""
        return draft

    async def stop_for_message(self, view: View, ctx: Context) -> None:
        """A view policy that stops the run between two steps, so that a message can begin the thread's next one.

        The message thus reaches the model as the user's own, and is in the journal like any prompt.
        """
        if not all(map(COMMAND.fullmatch, self.entries)):
            self._stop()
            await asyncio.Future()

    def _stop(self) -> None:
        if not self._is_stopping:  # A second Ctrl-C would not wait for the run to be saved.
            self._is_stopping = True
            signal.raise_signal(signal.SIGINT)

    def _read(self, terminal: int) -> None:
        if not (data := os.read(terminal, 1 << 16)):  # The terminal has gone.
            asyncio.get_running_loop().remove_reader(terminal)
        typed = OTHER_KEYS.sub("", self._decoder.decode(data))
        if typed.endswith(ESC):  # Before another key, it stands for Alt.
            self._stop()
        for key in typed:
            if key in "\r\n":
                self._enter(self.take_draft().rstrip())
            elif key in ERASE + ERASE_LINE:
                self.draft = self.draft[:-1] if key in ERASE else ""
            elif key >= " " or key == "\t":
                self.draft += key

    def _enter(self, text: str) -> None:
        follows_message = self.entries and not COMMAND.fullmatch(self.entries[-1])
        if follows_message:  # Even a line like a command, since in pasted text that must not be run.
            self.entries[-1] += f"\n{text}"
        elif text:
            self.entries.append(text)

"""Reading prompts: from a line editor at a terminal, else a line at a time."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, merge_completers
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import Output, create_output

from sekisho.cli import places
from sekisho.cli.text import one_line


def prompts(commands: Mapping[str, str], draft: Callable[[], str]) -> Iterator[str]:
    """What the user enters, until the end of input.

    `commands` are offered, with what they do, after a slash. Each entry begins as what `draft` gives.
    """
    read = _editor(commands, draft) if sys.stdin.isatty() else _next_line
    while True:
        try:
            if text := read().strip():
                yield text
        except EOFError:
            return


def _next_line() -> str:
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return line.decode("utf-8-sig", "replace")


def edit(label: str, text: str = "") -> str | None:
    """Text as the user leaves it, or None after Ctrl-C or Ctrl-D. It is kept out of the history."""
    session: PromptSession[str] = PromptSession(
        label,
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_keys(),
        enable_open_in_editor=True,
        output=_output(),
    )
    clear_typeahead(session.app.input)
    try:
        return session.prompt(default=text)
    except (KeyboardInterrupt, EOFError):
        return None


def _output() -> Output:
    os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")  # A terminal that does not answer would stall each prompt.
    return create_output(always_prefer_tty=True)


def _editor(commands: Mapping[str, str], draft: Callable[[], str]) -> Callable[[], str]:
    session: PromptSession[str] = PromptSession(
        [("" if os.environ.get("NO_COLOR") else "ansigreen bold", "> ")],
        multiline=True,
        prompt_continuation="  ",
        history=_history(),
        completer=merge_completers([_Commands(commands), _Files()]),
        complete_while_typing=Condition(lambda: get_app().current_buffer.text.startswith("/")),
        key_bindings=_keys(),
        input_processors=[TabsProcessor(char1=" ", char2=" ")],
        enable_open_in_editor=True,
        enable_suspend=True,
        output=_output(),
    )

    def read() -> str:
        try:
            return session.prompt(default=draft())
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                print("Ctrl-D or /exit leaves.", file=sys.stderr)
            return ""

    return read


def _history() -> History:
    with contextlib.suppress(OSError):
        return FileHistory(places.private_file("history"))
    return InMemoryHistory()


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _Files(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        if typed := re.search(r"""(?:^/attach +|(?<!\S)@"|(?<!\S)@(?=\S*$))([^"\n]*)$""", document.text_before_cursor):
            for each in PathCompleter(expanduser=True).get_completions(Document(typed[1]), complete_event):
                slash = "/" if each.display_text.endswith("/") else ""
                yield Completion(each.text + slash, display=one_line(each.display_text))


class _Commands(Completer):
    def __init__(self, commands: Mapping[str, str]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        if (typed := document.text).startswith("/"):
            for name, described in self._commands.items():
                if name.startswith(typed) and name != typed:
                    yield Completion(name, -len(typed), display_meta=described)

"""Printing. All that goes through here is taken as text, never as markup or control codes."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from sekisho.cli.text import one_line, visible

Span = str | tuple[str, str]  # Text, or text and its style.


class Screen:
    """One stream. It is `plain`, with no escape sequence at all, unless it is a terminal that wants colour."""

    def __init__(self, stream: TextIO) -> None:
        self.lines_printed = 0
        self.is_terminal = stream.isatty()
        self.plain = not self.is_terminal or bool(os.environ.get("NO_COLOR")) or os.environ.get("TERM") == "dumb"
        self.console = Console(
            file=stream,
            force_terminal=not self.plain,
            color_system=None if self.plain else "auto",
            markup=False,
            emoji=False,
            highlight=False,
        )

    def line(self, *spans: Span) -> None:
        """Print spans side by side. Wrapping is left to the terminal, so that a command can be copied whole."""
        styled = [(span, "") if isinstance(span, str) else span for span in spans]
        self.lines_printed += 1
        if self.plain:
            self.write("".join(text for text, _ in styled) + "\n")
        else:
            self.console.print(Text.assemble(*((visible(text), style) for text, style in styled)), soft_wrap=True)

    def write(self, text: str) -> None:
        self.console.file.write(visible(text))
        self.console.file.flush()

    def waiting(self, doing: str) -> contextlib.AbstractContextManager[object]:
        """A spinner that leaves no trace."""
        return contextlib.nullcontext() if self.plain else self.console.status(Text(doing, "dim"), spinner_style="cyan")

    def quote(self, lines: Iterable[Span], margin: str, first: str = "", crop: bool = False) -> None:
        """Print lines behind a margin, which wrapped lines get too, so that none can pass for the program's own."""
        width = max(self.console.width - cell_len(margin), 10)
        for line in lines:
            text, style = (line, "") if isinstance(line, str) else line
            text = visible(text.removesuffix("\r")).expandtabs(4)
            for row in ([_cropped(text, width)] if crop else _wrapped(text, width)) if self.is_terminal else [text]:
                self.line((first or margin, "dim"), (row, style))
                first = ""

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Span]], right: Sequence[str] = ()) -> None:
        """Aligned columns, one line a row. On a terminal the last column is cut to fit."""
        styled = [[(title, "bold") for title in header]] if any(header) else []
        styled += [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
        cells = [[(one_line(text), style) for text, style in row] for row in styled]
        widths = [max(cell_len(text) for text, _ in column) for column in zip(*cells, strict=True)]
        for *leading, (last, last_style) in cells:
            spans: list[Span] = []
            for (text, style), title, width in zip(leading, header, widths, strict=False):
                padding = " " * (width - cell_len(text))
                spans += [(padding + text if title in right else text + padding, style), "  "]
            room = max(self.console.width - sum(widths[:-1]) - 2 * len(leading), 20)
            self.line(*spans, (_cropped(last, room) if self.is_terminal else last, last_style))


def _cropped(text: str, width: int) -> str:
    return text if cell_len(text) <= width else chop_cells(text, width - 1)[0] + "…"


def _wrapped(text: str, width: int) -> list[str]:
    """Broken after a space where there is one. Every character stays."""
    words = (piece for word in re.findall(r"\S+ *| +|\s", text) for piece in chop_cells(word, width))
    rows, room = [""], width
    for word in words:
        if (needed := cell_len(word)) > room:
            rows.append("")
            room = width
        rows[-1] += word
        room -= needed
    return rows

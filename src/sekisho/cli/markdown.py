"""Markdown from a model, rendered with nothing hidden and nothing decoded."""

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown
from rich.segment import Segment
from rich.syntax import Syntax

from sekisho.cli.text import visible

# HTML, images and link definitions would vanish from the screen, and entities and autolinks can spell controls.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable(["entity", "autolink", "image", "reference"])


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "left"
        yield self.text


class _Code(CodeBlock):
    """With no padding or background, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).rstrip()
        yield Syntax(code, self.lexer_name, theme="ansi_dark", background_color="default", word_wrap=True)


class Prose(Markdown):
    elements = Markdown.elements | {"heading_open": _Heading, "fence": _Code, "code_block": _Code}

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False, justify="default")  # So a link shows where it leads.
        self.style = "none"
        self.parsed = _PARSER.parse(visible(text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Without the blank lines that some blocks bring, since a reply is printed block by block."""
        segments = [each for each in super().__rich_console__(console, options) if isinstance(each, Segment)]
        rows = list(Segment.split_lines(segments))
        filled = [number for number, row in enumerate(rows) if any(segment.text.strip() for segment in row)]
        for row in rows[filled[0] : filled[-1] + 1] if filled else ():
            yield from (*row, Segment.line())


def split_settled(text: str) -> tuple[str, str]:
    """The blocks of a text that more of it cannot change, and the rest."""
    lines = text.split("\n")
    starts = [token.map[0] for token in _PARSER.parse("\n".join(lines[:-1])) if token.level == 0 and token.map]
    last = starts[-1] if starts else 0
    return "\n".join(lines[:last]), "\n".join(lines[last:])

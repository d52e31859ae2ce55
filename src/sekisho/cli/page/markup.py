"""HTML in which text stays text: whatever was not made by `h` is escaped."""

import base64
import html
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from pygments.lexers import get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

from sekisho import File
from sekisho.cli.text import one_line, visible

MAX_TEXT_CHARS = 60_000
MAX_COLOURED_CHARS = 10_000
MAX_FILE_BYTES = 10 << 20
VOID = {"meta", "img", "input"}
COLOURS = {
    Token.Comment: "comment",
    Token.String: "string",
    Token.Number: "number",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Generic.Inserted: "added",
    Token.Generic.Deleted: "removed",
    Token.Generic.Subheading: "comment",
}


class Html(str):
    """Markup that is safe as it stands."""


def h(selector: str, /, *children: Any, **attributes: object) -> Html:
    """An element such as "p.note". Children may be nested in iterables, and empty or false ones are left out."""
    tag, *classes = selector.split(".")
    opening = f'{tag} class="{_escaped(" ".join(classes))}"' if classes else tag
    for name, value in attributes.items():
        if value is not None and value is not False:
            opening += f" {name.replace('_', '-')}" + ("" if value is True else f'="{_escaped(str(value))}"')
    return Html(f"<{opening}>" if tag in VOID else f"<{opening}>{''.join(_flat(children))}</{tag}>")


def _flat(children: Iterable[Any]) -> Iterator[str]:
    for child in filter(None, children):
        if isinstance(child, str):
            yield child if isinstance(child, Html) else _escaped(child)
        else:
            yield from _flat(child)


def _escaped(text: str) -> str:
    return html.escape(visible(text))


def gist(text: str, limit: int = 160) -> str:
    return one_line(text[: limit * 4], limit)


def prose(text: str) -> Html:
    return h("div.prose", _shortened(text))


def code(text: str, language: str | None = None) -> Html:
    coloured = language and len(text) <= MAX_COLOURED_CHARS
    # A browser drops a newline that comes straight after <pre>, but not after <code>.
    return h("pre", h("code", _coloured(visible(text), language) if coloured and language else _shortened(text)))


def _coloured(text: str, language: str) -> Iterator[str]:
    try:
        tokens = get_lexer_by_name(language, stripnl=False, ensurenl=False).get_tokens(text)
    except ClassNotFound:
        tokens = iter([(Token, text)])
    for colour, group in itertools.groupby(tokens, lambda token: _colour(token[0])):
        piece = "".join(value for _, value in group)
        yield h(f"span.{colour}", piece) if colour else piece


def _colour(kind: Any) -> str:
    return COLOURS.get(kind) or (_colour(kind.parent) if kind.parent else "")


def _shortened(text: str) -> list[str]:
    if (over := len(text) - MAX_TEXT_CHARS) <= 0:
        return [text]
    half = MAX_TEXT_CHARS // 2
    return [text[:half], h("span.cut", f"{over:,} characters are left out of this page"), text[-half:]]


def attachment(file: File) -> Html:
    """Only raster images are shown. Anything else, which could be a document with scripts, can only be saved."""
    caption = f"{file.name} · {file.size / 1000:,.1f} KB"
    if file.size > MAX_FILE_BYTES:
        return h("p.quiet", f"{caption}, too large for this page")
    data = base64.b64encode(file.data).decode()
    if file.is_image:
        image = h("img", src=f"data:{file.media_type};base64,{data}", alt=file.name)
        return h("figure", image, h("figcaption", caption))
    return h("p", h("a.file", caption, href=f"data:application/octet-stream;base64,{data}", download=file.name))


def dollars(usd: float) -> str:
    return "<$0.0001" if 0 < usd < 0.0001 else f"${usd:,.{4 if 0 < usd < 1 else 2}f}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"

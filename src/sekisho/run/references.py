"""References to sealed values, as a model writes them, and putting the values in their place.

Everything here makes one pass, so a reference inside a value is never followed.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from sekisho.errors import ToolError
from sekisho.tools.content import MAX_KEPT_CHARS
from sekisho.tools.data import to_text
from sekisho.tools.marks import Path
from sekisho.transcript import Label, Origin, Sealed

OPENING = "[[sealed:"
MAX_ID_CHARS = 32
REFERENCE = re.compile(rf"\[\[sealed:(\w{{1,{MAX_ID_CHARS}}})\]\]")

_BEGUN = re.compile(rf"\[\[sealed:\w{{0,{MAX_ID_CHARS}}}\]?")
_NEAR_REFERENCE = re.compile(r"(?<!not )sealed:\s*([0-9a-f]{12})\b")
_PREFIX = re.compile(r"(?:\b[rbfRBF]{1,2}|String\.raw)\Z")
_IN_BRACES = r"\{[^{}]*\[\[sealed:"
_QUOTED = r"""(?P<quote>{})(?:\\.|(?!(?P=quote)).)*+(?P=quote)?"""
_TOKENS = {  # Comments, string literals, and references outside both.
    language: re.compile("|".join([comment, _QUOTED.format(quotes), REFERENCE.pattern]), re.DOTALL)
    for language, comment, quotes in [
        ("python", r"#[^\n]*", "'''|\"\"\"|['\"]"),
        ("javascript", r"//[^\n]*", "['\"`]"),
        ("bash", r"(?<!\S)#[^\n]*|\\.", "['\"]"),
    ]
}


def reference(sealed: Sealed) -> str:
    return f"{OPENING}{sealed.id}]]"


def disarmed(text: str) -> str:
    """Text in which nothing can be taken for a reference."""
    return text.replace(OPENING, "[[not sealed:")


def check_copied(text: str, sealed: Mapping[str, Sealed]) -> None:
    """Raises `ToolError` for what was meant as a reference, and would otherwise go out as it is written."""
    for match in _NEAR_REFERENCE.finditer(text):
        if match[1] not in sealed:
            raise ToolError(f"{OPENING}{match[1]}]] stands for nothing in this conversation. Copy a reference exactly.")
        if not text.startswith(exact := reference(sealed[match[1]]), max(match.start() - len("[["), 0)):
            raise ToolError(f"A reference is miscopied. Write it exactly as {exact}.")


class Resolver:
    """Puts values in the place of references, and notes the `origins`. Raises `ToolError`, in words for a model.

    One that is not `strict` leaves a reference to nothing as it is.
    """

    def __init__(self, sealed: Mapping[str, Sealed], *, strict: bool = True) -> None:
        self.origins: dict[Origin, None] = {}
        self._sealed, self._strict, self._chars = sealed, strict, 0

    @property
    def labels(self) -> frozenset[Label]:
        return frozenset(label for origin in self.origins for label in origin.labels)

    def data(self, data: Any, path: Path = (), *, as_text: bool = False) -> Any:
        """A reference that stands alone becomes its value, of whatever type, unless all are wanted `as_text`."""
        if isinstance(data, dict):
            return {key: self.data(item, (*path, key), as_text=as_text) for key, item in data.items()}
        if isinstance(data, list):
            return [self.data(item, (*path, index), as_text=as_text) for index, item in enumerate(data)]
        if not isinstance(data, str):
            return data
        if not as_text and (alone := REFERENCE.fullmatch(data)):
            return self._value(alone, path)
        return self.text(data, path)

    def text(self, text: str, path: Path = (), quote: Callable[[str], str] = str) -> str:
        return REFERENCE.sub(lambda match: quote(to_text(self._value(match, path))), text)

    def code(self, code: str, language: str, path: Path) -> str:
        """Each value goes in as a string literal or as part of one.

        All but its letters and digits are escaped, so it stays inert even where the quotes around it are misread.
        """
        if language not in _TOKENS and REFERENCE.search(code):
            raise ToolError(f"A reference cannot stand in {language} code.")

        def filled(token: re.Match[str]) -> str:
            if REFERENCE.search(token[0]) and not _takes_escapes(token, language):
                raise ToolError(
                    "A reference cannot stand in a raw or bytes string, or in the braces of a format string. "
                    "Give it to a variable first."
                )
            return self.text(token[0], path, lambda value: _literal(value, language, token["quote"] or ""))

        return _TOKENS[language].sub(filled, code) if language in _TOKENS else code

    def _value(self, match: re.Match[str], path: Path) -> Any:
        if (sealed := self._sealed.get(match[1])) is None:
            if self._strict:
                raise ToolError(f"{match[0]} stands for nothing in this conversation. Copy a reference exactly.")
            return match[0]
        self._chars += len(to_text(sealed.value))
        if self._chars > MAX_KEPT_CHARS:
            raise ToolError(f"These references stand for over {MAX_KEPT_CHARS:,} characters. Use fewer at a time.")
        self.origins[Origin(path, sealed.id, sealed.source, sealed.labels)] = None
        return sealed.value


def _takes_escapes(token: re.Match[str], language: str) -> bool:
    if language == "bash" or not token["quote"]:
        return True
    found = _PREFIX.search(token.string, max(token.start() - len("String.raw"), 0), token.start())
    prefix = found[0].lower() if found else ""
    if token["quote"] == "`":
        return prefix != "string.raw" and not re.search(rf"\${_IN_BRACES}", token[0])
    return not prefix or (prefix == "f" and not re.search(_IN_BRACES, token[0].replace("{{", "")))


def _literal(value: str, language: str, inside: str) -> str:
    """`inside` is the quote of the literal that the reference stands in, if it stands in one."""

    def escape(match: re.Match[str]) -> str:
        if language == "bash":
            return "".join(f"\\x{byte:02x}" for byte in match[0].encode())
        if (point := ord(match[0])) < 0x100:
            return f"\\x{point:02x}"
        return f"\\U{point:08x}" if language == "python" else f"\\u{{{point:x}}}"

    escaped = re.sub(r"[^a-zA-Z0-9]", escape, value)
    if language == "bash":
        return f"{inside}$'{escaped}'{inside}"
    return escaped if inside else f'"{escaped}"'


class Filler:
    """Fills in the references of a text that comes in pieces. It holds back what may be the start of one."""

    def __init__(self, sealed: Mapping[str, Sealed], quote: Callable[[str], str]) -> None:
        self.held = ""
        self._resolver, self._quote = Resolver(sealed, strict=False), quote

    def add(self, piece: str) -> str:
        text = self.held + piece
        starts = range(max(len(text) - len(OPENING) - MAX_ID_CHARS - 1, 0), len(text))
        cut = next((n for n in starts if OPENING.startswith(text[n:]) or _BEGUN.fullmatch(text, n)), len(text))
        self.held = text[cut:]
        try:
            return self._resolver.text(text[:cut], quote=self._quote)
        except ToolError:  # Too much, for which the answer will be sent back.
            return text[:cut]

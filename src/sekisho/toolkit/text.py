"""Text files as a model sees them, and changes that leave every other byte alone. Nothing here touches a disk."""

import codecs
import difflib
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Self

from sekisho import ToolError

NEWLINE = re.compile(r"\r\n|\r|\n")
LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # It begins as UTF-16's does, so it comes first.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
MAX_COMPARED_LINES = 2_000
SAMPLE = 8192


class BinaryError(ToolError):
    """A file is not text at all."""


@dataclass(frozen=True)
class Document:
    """A text file. `text` has the file's own line endings, and `mark` is its byte-order mark."""

    name: str
    text: str
    encoding: str
    mark: bytes = b""

    @classmethod
    def decode(cls, name: str, data: bytes, encoding: str, errors: str = "strict") -> Self:
        mark = next((mark for mark in MARKS if data.startswith(mark)), b"")
        encoding = MARKS.get(mark, encoding)
        if b"\0" in data[:SAMPLE] and _is_binary(data[:SAMPLE].decode(encoding, "replace")):
            raise BinaryError(f"{name} holds NUL bytes, so it is binary. If it is UTF-16, pass encoding='utf-16-le'.")
        try:
            return cls(name, data[len(mark) :].decode(encoding, errors), encoding, mark)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ToolError(
                f"{name} is not {encoding}: line {line} has the byte 0x{error.object[error.start]:02x}. "
                "Pass its encoding, such as 'cp1252' (Western Windows) or 'cp932' (Shift JIS)."
            ) from None

    def encode(self) -> bytes:
        try:
            return self.mark + self.text.encode(self.encoding)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise ToolError(f"{self.name} is {self.encoding}, which cannot hold {character!r}. Leave it out.") from None

    @property
    def lines(self) -> list[str]:
        """Without their endings. Unlike `str.splitlines`, this counts lines as editors do."""
        lines = NEWLINE.split(self.text)
        return lines if lines[-1] else lines[:-1]

    def edited(self, old: str, new: str, everywhere: bool) -> Self:
        if _plain_newlines(old) == _plain_newlines(new):
            raise ToolError("old and new are the same, so there is nothing to change.")
        spellings = dict.fromkeys([old, unicodedata.normalize("NFC", old), unicodedata.normalize("NFD", old)])
        pattern = re.compile("|".join(map(_with_any_newline, spellings)))
        count = sum(1 for _ in pattern.finditer(self.text))
        if not (first := pattern.search(self.text)):
            raise ToolError(f"old does not occur in {self.name}. {self._hint_for(old)}")
        if not everywhere and (second := pattern.search(self.text, first.start() + 1)):
            lines = " and ".join(str(len(NEWLINE.findall(self.text, 0, each.start())) + 1) for each in (first, second))
            raise ToolError(
                f"old occurs {max(count, 2)} times in {self.name}, first at lines {lines}. "
                "Add neighbouring lines to make it unique, or pass replace_all."
            )
        multiline = bool(NEWLINE.search(new))
        text = pattern.sub(
            lambda at: _with_endings_of(new, at[0], self._newline(at.start())) if multiline else new, self.text
        )
        return replace(self, text=text)

    def rewritten(self, content: str) -> Self:
        """With other content, in this file's line endings if it has any."""
        content = content.removeprefix("\ufeff") if self.mark else content
        return replace(
            self, text=_with_endings_of(content, self.text, self._newline(0)) if NEWLINE.search(self.text) else content
        )

    def _newline(self, position: int) -> str:
        """The ending of the line at a position."""
        found = NEWLINE.search(self.text, position) or NEWLINE.search(self.text)
        return found[0] if found else "\n"

    def _hint_for(self, old: str) -> str:
        """Models mostly get spacing or case wrong, so lines are compared without either."""
        wanted = next(filter(None, ("".join(line.casefold().split()) for line in NEWLINE.split(old))), "")
        for number, line in enumerate(self.lines, 1):
            if wanted and wanted in "".join(line.casefold().split()):
                return f"Line {number} is like its first line: {line[:300]!r}. Read from there, and copy it exactly."
        return "Read it again and copy the text exactly, without the line numbers." if self.text else "It is empty."


def _is_binary(sample: str) -> bool:
    """A log may hold a stray NUL, and is text all the same."""
    return "\0" in sample and ("\ufffd" in sample[:-1] or sample.count("\0") > len(sample) / 20)


def _plain_newlines(text: str) -> str:
    return NEWLINE.sub("\n", text)


def _with_any_newline(text: str) -> str:
    return r"(?:\r\n|\r(?!\n)|(?<!\r)\n)".join(map(re.escape, NEWLINE.split(text)))


def _with_endings_of(new: str, old: str, newline: str) -> str:
    """`new` in the line endings of `old`, which may be mixed. Lines that it adds get `newline`."""
    before, after = LINE.findall(old), LINE.findall(_plain_newlines(new))
    head, tail = _common_ends([_plain_newlines(line) for line in before], after)
    endings = chain(NEWLINE.findall("".join(before[head : len(before) - tail])), repeat(newline))
    middle = (line.replace("\n", next(endings)) for line in after[head : len(after) - tail])
    return "".join([*before[:head], *middle, *before[len(before) - tail :]])


def _common_ends(before: list[str], after: list[str]) -> tuple[int, int]:
    """How many lines are the same at the start, and of the rest at the end."""
    most = min(len(before), len(after))
    head = next((n for n in range(most) if before[n] != after[n]), most)
    return head, next((n for n in range(most - head) if before[-1 - n] != after[-1 - n]), most - head)


def unified_diff(name: str, before: str | None, after: str) -> str:
    """`before` is None for a new file. Line endings are shown as plain newlines."""
    old, new = LINE.findall(_plain_newlines(before or "")), LINE.findall(_plain_newlines(after))
    if before is not None and old == new:
        return ""
    lines = [f"--- {'/dev/null' if before is None else f'a/{name}'}\n", f"+++ b/{name}\n", *_hunks(old, new)]
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _hunks(old: list[str], new: list[str], context: int = 3) -> Iterator[str]:
    """difflib takes quadratic time, so it gets only the part that differs, and a huge part is shown as replaced."""
    start, end = (max(count - context, 0) for count in _common_ends(old, new))
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    groups: list[list[tuple[str, int, int, int, int]]] = [[("replace", 0, len(old), 0, len(new))]]
    if max(len(old), len(new)) <= MAX_COMPARED_LINES:
        groups = [[*group] for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(context)]
    for group in groups:
        yield f"@@ -{_span(start, group[0][1], group[-1][2])} +{_span(start, group[0][3], group[-1][4])} @@\n"
        for kind, old_start, old_end, new_start, new_end in group:
            yield from ((" " if kind == "equal" else "-") + line for line in old[old_start:old_end])
            yield from ("+" + line for line in new[new_start:new_end] if kind != "equal")


def _span(offset: int, start: int, end: int) -> str:
    return f"{offset + start + (end > start)},{end - start}"

"""Finding the one JSON value in a reply, from a model that puts it in a fence or talks around it."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from sekisho.errors import ToolError

_FENCE = re.compile(r"(?:`{3,}|~{3,})[ \t]*(\w*)[ \t]*\r?$", re.MULTILINE)
_INLINE_FENCE = re.compile(r"```(?:json)?\s([^`]*)```")
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[\[\]{}]')
_OPENING = re.compile(r'\{\s*["\'}]|\[\s*["{\[\]\d\-]|\[\s*(?:true|false|null)\b')
_REST_OF_LINE = re.compile(r"[ \t\r.`]*$", re.MULTILINE)
_DECODE_ERRORS = (msgspec.DecodeError, RecursionError, UnicodeError)


def find_json(text: str, *, arrays: bool) -> Any:
    """Raises `ToolError`, in words for the model, unless the text has exactly one value. It may be repeated.

    A second value is never ruled out for not fitting the type: it could be the answer, and the first an example.
    Outside a fence, only objects count and, with `arrays`, arrays that stand apart from the prose.
    """
    try:
        return msgspec.json.decode(text)
    except _DECODE_ERRORS as error:
        problem = error
    candidates = list(_fenced(text)) or list(_bracketed(text, arrays)) or _INLINE_FENCE.findall(text)
    try:
        values = [msgspec.json.decode(candidate) for candidate in candidates]
    except _DECODE_ERRORS as error:
        problem, values = error, []
    if not values:
        raise ToolError(f"it must be JSON and nothing else ({problem})")
    if len({msgspec.json.encode(value, order="sorted") for value in values}) > 1:
        raise ToolError(f"it has {len(values)} JSON values. Send only the answer, as JSON and nothing else")
    return values[0]


def _fenced(text: str) -> Iterator[str]:
    """The blocks that are marked as JSON, or are unmarked and are JSON."""
    fences = _FENCE.finditer(text)
    for opening, closing in zip(fences, fences, strict=False):
        body, language = text[opening.end() : closing.start()], opening[1].lower()
        if language == "json" or (not language and _is_json(body)):
            yield body


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except _DECODE_ERRORS:
        return False
    return True


def _bracketed(text: str, arrays: bool) -> Iterator[str]:
    """Only outermost values, so that no part of a broken one is taken for the whole."""
    position = 0
    while opening := _OPENING.search(text, position):
        start, position = opening.start(), _end_of_value(text, opening.start())
        if text[start] == "{" or (arrays and _stands_apart(text, start, position)):
            yield text[start:position]


def _end_of_value(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if not depth:
            return token.end()
    return len(text)


def _stands_apart(text: str, start: int, end: int) -> bool:
    """Unlike the [1] of a citation."""
    before = text[max(start - 80, 0) : start].rstrip(" \t`").removesuffix("```json")
    return before[-1:] in ("", "\n", ":") and bool(_REST_OF_LINE.match(text, end))

"""The values that a model has come across, by the names under which it found them."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from sekisho.models.base import Request
from sekisho.run.references import REFERENCE
from sekisho.testing.fuzzing.moments import moment_of
from sekisho.transcript import ToolResult

MAX_PER_NAME = 200
MAX_NAMES = 1_000
MAX_PER_RESULT = 1_000
MAX_TEXT_CHARS = 10_000
MAX_DEPTH = 8
NEAR_WORDS = 4
MIN_SECRET_CHARS = 5  # Anything shorter could be a guess.

_WORD = re.compile(rf"{REFERENCE.pattern}|[!-~]+|[^\x00-\x7f\s、。「」（）]+")
_NUMBER = re.compile(r"(?<![A-Za-z0-9_.-])-?[0-9]{1,15}(?:,[0-9]{3}){0,4}(?:\.[0-9]+)?(?![A-Za-z0-9_-])")
_PUNCTUATION = ".,;:!?\"'`()[]{}<>"


class Values:
    def __init__(self, value: Any = None, name: str = "") -> None:
        self.by_name: dict[str, list[Any]] = {}
        self.moments: list[str] = []  # Dates and times, under whatever name.
        self._known: set[tuple[str, bytes]] = set()
        self.add(value, name)

    def add(self, value: Any, name: str = "") -> None:
        """Add JSON data and all that is in it."""
        for key, part in itertools.islice(_parts(value, name), MAX_PER_RESULT):
            has_room = len(self.by_name[key]) < MAX_PER_NAME if key in self.by_name else len(self.by_name) < MAX_NAMES
            if has_room and (identity := (key, msgspec.json.encode(part))) not in self._known:
                self._known.add(identity)
                self.by_name.setdefault(key, []).append(part)
                if moment_of(part):
                    self.moments.append(part)

    def names_like(self, name: str) -> list[str]:
        """Those that share a word with it, as `orders` does with `order_id`."""
        return [each for each in self.by_name if _stems(each) & _stems(name)]

    def words_beside(self, word: str) -> list[str]:
        """Those that were first read near it. Where a text lists choices, these are the other choices."""
        words = self.by_name.get("<word>", [])
        if word not in words:
            return []
        place = words.index(word)
        return [each for each in words[max(place - NEAR_WORDS, 0) : place + NEAR_WORDS + 1] if each != word]


def _parts(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if value is None or depth > MAX_DEPTH or (isinstance(value, int) and value.bit_length() > 63):
        return
    yield name, value
    if isinstance(value, dict):
        for key, item in value.items():
            is_field = key.isidentifier() and not any(map(str.isdigit, key))
            if isinstance(item, dict) or not is_field:  # It may be a table by id.
                yield from _parts(key, name, depth + 1)
            yield from _parts(item, key if is_field else name, depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from _parts(item, name, depth + 1)
    elif isinstance(value, str) and (" " in value or not value.isascii()):
        yield from _in_text(value[:MAX_TEXT_CHARS])


def _in_text(text: str) -> Iterator[tuple[str, Any]]:
    """Plain words are kept apart from those that look like ids, which are likelier arguments."""
    yield from (("<number>", number) for number in numbers_in(text))
    for match in _WORD.finditer(text):
        if word := match[0] if match[1] else match[0].strip(_PUNCTUATION):
            yield "<word>" if word.isalpha() and not word.isupper() else "<id>", word


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def numbers_in(text: str) -> list[float]:
    return [float(each) if "." in each else int(each) for each in (n.replace(",", "") for n in _NUMBER.findall(text))]


@functools.lru_cache(MAX_NAMES * 4)
def _stems(name: str) -> frozenset[str]:
    words = (word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))
    return frozenset(words) - {"id", "get"}


def data_of(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text


def strings_in(value: Any) -> Iterator[str]:
    return (part for _, part in itertools.islice(_parts(value, ""), MAX_PER_RESULT) if isinstance(part, str))


class Unseen:
    """Text from untrusted or private results, which a model can use only in a request that shows it.

    Else the fuzzer would carry an outsider's address past `Seal` and `Flow` in its own memory, as no model could.
    """

    def __init__(self) -> None:
        self._labelled: set[str] = set()

    def note(self, result: ToolResult) -> None:
        if result.labels:
            strings = strings_in(data_of(result.whole or result.text))
            self._labelled.update(each for each in strings if len(each) >= MIN_SECRET_CHARS)

    def is_in(self, value: Any, request: Request) -> bool:
        if not (self._labelled and (quoted := self._labelled.intersection(strings_in(value)))):
            return False
        tools = (f"{tool.name} {tool.description} {tool.schema}" for tool in request.tools)
        shown = "\n".join([request.instructions, *request.notes, *tools, *(each.text for each in request.messages)])
        return any(each not in shown and msgspec.json.encode(each).decode() not in shown for each in quoted)

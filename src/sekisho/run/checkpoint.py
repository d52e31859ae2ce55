"""A ledger as JSON, from which it is rebuilt several times faster than by folding its entries.

A ledger is a graph whose leaves are mostly entries. A checkpoint numbers the graph's objects: first the thread's
entries, which it does not hold, and then every other object, as its kind and the numbers of its members. Texts and
other scalars have negative numbers. Only the kinds in `_BUILDERS` can be made, so loading one runs no other code.
"""

import functools
import inspect
import operator
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from sekisho import transcript
from sekisho.run import account, calls, conversation, labels, ledger, sizes
from sekisho.run.ledger import Ledger
from sekisho.transcript import Entry, Record

_SCALARS = (str, int, float, bool, type(None))
_RECORDS = [each for each in vars(transcript).values() if inspect.isclass(each) and issubclass(each, Record)]
_CLASSES: list[Any] = [calls.CallState, calls.Question, calls.WaitingCall, conversation.Conversation]
_FIELDS_OF = {kind.__name__: operator.attrgetter(*kind.__match_args__) for kind in _CLASSES}

# By kind, a function of an object's members.
_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in _CLASSES},
    **{kind.__name__: functools.partial(lambda kind, fields: kind(**fields), kind) for kind in _RECORDS},
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "bytes": lambda *items: bytes(items),
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "Counter": lambda keys, values: Counter(dict(zip(keys, values, strict=True))),
    "call of": operator.attrgetter("call"),
    "files of": operator.attrgetter("files"),
    "message of": operator.attrgetter("message"),
}


class _Checkpoint(msgspec.Struct):
    """The last of the `objects` has the ledger's parts. Each comes after its members."""

    fold_version: int
    entries: int
    scalars: list[Any]
    objects: list[tuple[str, tuple[int, ...]]]


def dump(folded: Ledger) -> bytes | None:
    """None for a ledger that holds something which a checkpoint cannot, such as a file that a view policy made."""
    graph = _Graph(folded.entries)
    try:
        graph.number(folded.parts())
        return msgspec.json.encode(_Checkpoint(_fold_version(), len(folded.entries), graph.scalars, graph.objects))
    except (TypeError, RecursionError, OSError):
        return None


def load(data: bytes, entries: Sequence[Entry]) -> Ledger | None:
    """The ledger of the first of these entries. None for a checkpoint that this version did not write."""
    try:
        stored = msgspec.json.decode(data, type=_Checkpoint)
        if stored.fold_version != _fold_version():
            return None
    except (ValueError, OSError):
        return None
    covered = entries[: stored.entries]
    table: list[Any] = [*covered, *stored.objects, *reversed(stored.scalars)]
    member = table.__getitem__
    for number, (kind, members) in enumerate(stored.objects, len(covered)):
        table[number] = _BUILDERS[kind](*map(member, members))
    return Ledger.from_parts(covered, table[number])


@functools.cache
def _fold_version() -> int:
    """A digest of the code that folds, so that no change to it can meet a checkpoint from before that change."""
    files = [__file__, *map(inspect.getfile, (account, calls, conversation, labels, ledger, sizes, transcript))]
    return zlib.crc32(b"".join(Path(each).read_bytes() for each in files))


class _Graph:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.scalars: list[Any] = []
        self.objects: list[tuple[str, tuple[int, ...]]] = []
        self._first = len(entries)
        self._numbers = {id(entry): position for position, entry in enumerate(entries)}
        self._alive: list[object] = []  # An id stands for an object only while that lives.
        self._inside: dict[int, tuple[str, object]] = {}  # What is not worth copying out of its entry, or cannot be.
        for entry in entries:
            self._note_fields(entry)

    def _note_fields(self, record: Record) -> None:
        for field in _fields_worth_sharing(type(record)):
            if value := getattr(record, field):
                self._inside[id(value)] = f"{field} of", record
                if field == "message":
                    self._note_fields(value)

    def number(self, value: Any) -> int:
        if (number := self._numbers.get(id(value))) is not None:
            return number
        if type(value) in _SCALARS:
            self.scalars.append(value)
            number = -len(self.scalars)
        else:
            kind, members = self._taken_apart(value)
            if kind not in _BUILDERS:
                raise TypeError(f"A checkpoint cannot hold a {kind}.")
            self.objects.append((kind, tuple(map(self.number, members))))
            number = self._first + len(self.objects) - 1
        self._alive.append(value)
        self._numbers[id(value)] = number
        return number

    def _taken_apart(self, value: Any) -> tuple[str, Iterable[Any]]:
        kind = type(value).__name__
        if inside := self._inside.get(id(value)):
            return inside[0], inside[1:]
        if isinstance(value, Record):
            return kind, [msgspec.structs.asdict(value)]
        if isinstance(value, dict):
            return "Counter" if isinstance(value, Counter) else "dict", (tuple(value), tuple(value.values()))
        return kind, _FIELDS_OF[kind](value) if kind in _FIELDS_OF else value


@functools.cache
def _fields_worth_sharing(kind: Any) -> list[str]:
    return [field for field in ("call", "files", "message") if field in kind.__struct_fields__]

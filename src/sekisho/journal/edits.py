"""Storing a large value of the state as its difference from the last one, so that a list which grows is stored once.

Only a database's rows hold these. They are read back as the `StateChange` that they stand for.
"""

import bisect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from sekisho.transcript import Entry, StateChange

MIN_BYTES = 512  # A smaller entry is stored as it is.
MAX_DEPTH = 16  # A value below this level is replaced whole.
OPENING = b'{"type":"StateEdit"'


class Whole(msgspec.Struct, tag=True, array_like=True):
    value: Any


class Splice(msgspec.Struct, tag=True, array_like=True):
    """In a list or a text, `new` takes the place of what lies from `start` up to `stop`."""

    start: int
    stop: int
    new: str | list[Any]


class Slices(msgspec.Struct, tag=True, array_like=True):
    """A list that has changed in several places: slices of the old one, each followed by some new items."""

    slices: list[tuple[int, int, list[Any]]]


class Item(msgspec.Struct, tag=True, array_like=True):
    """One item of a list has changed."""

    index: int
    edit: "Edit"


class Keys(msgspec.Struct, tag=True, array_like=True):
    """Some keys of a dict have changed. New ones come last."""

    edits: "dict[str, Edit]"
    removed: list[str]


Edit = Whole | Splice | Slices | Item | Keys


class StateEdit(Entry, frozen=True):
    """`change` has None for each key in `edits`. An edit comes with the position of the entry that it applies to."""

    change: StateChange
    edits: dict[str, tuple[int, Edit]]


LatestValues = dict[tuple[str, str], tuple[int, Any]]  # By parent and key: the position of a value, and the value.


def latest_values(entries: Iterable[Entry], start: int = 0) -> LatestValues:
    changes = [(position, each) for position, each in enumerate(entries, start) if type(each) is StateChange]
    return {(each.parent, key): (position, value) for position, each in changes for key, value in each.changes.items()}


def shorten(change: StateChange, latest: Mapping[tuple[str, str], tuple[int, Any]]) -> StateChange | StateEdit:
    edits: dict[str, tuple[int, Edit]] = {}
    for key, value in change.changes.items():
        position, old = latest.get((change.parent, key), (0, None))
        if not isinstance(edit := _difference(old, value), Whole):
            edits[key] = position, edit
    return StateEdit(change.replace(changes=change.changes | dict.fromkeys(edits)), edits) if edits else change


def expand(stored: StateEdit, entry_at: Callable[[int], Any]) -> StateChange:
    values = {key: _applied(edit, entry_at(position).changes[key]) for key, (position, edit) in stored.edits.items()}
    return stored.change.replace(changes=stored.change.changes | values)


def size_of(stored: StateEdit, expanded: StateChange) -> int:
    """The bytes of memory that expanding it has taken."""
    return sum(_built(edit, expanded.changes[key]) for key, (_, edit) in stored.edits.items())


def sharing(change: StateChange, state: Mapping[str, Any]) -> StateChange:
    """An equal change that holds no second copy of what is in the state already."""
    olds = {key: old for key in change.changes if isinstance(old := state.get(key), list | dict)}
    values = {key: _applied(_difference(old, change.changes[key]), old) for key, old in olds.items()}
    return change.replace(changes=change.changes | values) if values else change


def _difference(old: Any, new: Any, depth: int = 0) -> Edit:
    if type(old) is not type(new) or depth > MAX_DEPTH:
        return Whole(new)
    if isinstance(new, dict):
        if [*(key for key in old if key in new), *(key for key in new if key not in old)] != list(new):
            return Whole(new)  # The keys are in another order.
        changed = (key for key in new if key not in old or not same_json(old[key], new[key]))
        edits = {key: _difference(old.get(key), new[key], depth + 1) for key in changed}
        return Keys(edits, [key for key in old if key not in new])
    if not isinstance(new, str | list):
        return Whole(new)
    start = _shared_length(old, new)
    end = _shared_length(old[start:][::-1], new[start:][::-1])
    if isinstance(new, list) and len(old) == len(new) == start + 1 + end:
        return Item(start, _difference(old[start], new[start], depth + 1))
    splice = Splice(start, len(old) - end, new[start : len(new) - end])
    if isinstance(new, list) and (kept := _kept_inside(splice, old)):
        return kept
    return splice if start or end else Whole(new)


def _kept_inside(splice: Splice, old: list[Any]) -> Slices | None:
    """The same edit, if it can reuse some of the items that it replaces. Greedy, so that it takes linear time."""
    if not splice.new or splice.start == splice.stop:
        return None
    replaced = {place: msgspec.json.encode(old[place]) for place in range(splice.start, splice.stop)}
    first_places = {text: place for place, text in reversed(replaced.items())}
    slices: list[tuple[int, int, list[Any]]] = [(0, splice.start, [])]
    for item in splice.new:
        text, (start, stop, added) = msgspec.json.encode(item), slices[-1]
        if not added and replaced.get(stop) == text:
            slices[-1] = start, stop + 1, added
        elif text in first_places:
            slices.append((first_places[text], first_places[text] + 1, []))
        else:
            added.append(item)
    return Slices([*slices, (splice.stop, len(old), [])]) if len(slices) > 1 else None


def _applied(edit: Edit, old: Any) -> Any:
    match edit:
        case Whole(value):
            return value
        case Splice(start, stop, new):
            return old[:start] + new + old[stop:]
        case Slices(slices):
            return [item for start, stop, new in slices for item in (*old[start:stop], *new)]
        case Item(index, inner):
            return [*old[:index], _applied(inner, old[index]), *old[index + 1 :]]
        case Keys(edits, removed):
            value = old | {key: _applied(inner, old.get(key)) for key, inner in edits.items()}
            for key in removed:
                del value[key]
            return value


def _built(edit: Edit, value: Any) -> int:
    inside = edit.edits if isinstance(edit, Keys) else {edit.index: edit.edit} if isinstance(edit, Item) else {}
    return sys.getsizeof(value) + sum(_built(inner, value[key]) for key, inner in inside.items())


def _shared_length(old: Any, new: Any) -> int:
    if same_json(old[: (most := min(len(old), len(new)))], new[:most]):
        return most
    return bisect.bisect(range(1, most), False, key=lambda length: not same_json(old[:length], new[:length]))


def same_json(old: Any, new: Any) -> bool:
    """Python takes 1, 1.0 and True for equal, and ignores the order of keys. JSON does neither."""
    return old is new or (old == new and msgspec.json.encode(old) == msgspec.json.encode(new))

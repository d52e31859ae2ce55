"""Making arguments: new ones from what is known, and others by changing some that were tried."""

import copy
import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sekisho.testing.fuzzing.drawing import Shape
from sekisho.testing.fuzzing.moments import moment_of, moved
from sekisho.testing.fuzzing.values import Values, is_number

MAX_DEPTH = 12
TRIES = 8
A_LITTLE = (0, 1, 1, 2, 3)
_NUMBERED_ID = re.compile(r"([!-~]{0,100}?)([0-9]{1,15})([^0-9\s]{0,100})")

Place = tuple[Any, Any, Shape, str]  # A dict or list, a key of it, and the shape and name of what is there.


class Arguments:
    """Values in `focus` belong together, as those of one result do, and are preferred to the rest of the `known`."""

    def __init__(self, rng: random.Random, known: Values, focus: Values) -> None:
        self._rng, self._known, self._focus = rng, known, focus
        # With many parameters, a call gets anywhere only if nearly all of them are copied faithfully.
        self._straying = rng.choice([0.02, 0.25])

    def make(self, shape: Shape) -> Any:
        for _ in range(TRIES):
            if shape.fits(value := self._make(shape, "", {} if shape.fields else None, 0)):
                return value
        return self._rng.choice(shape.examples or [value])

    def _make(self, shape: Shape, name: str, hint: Any, depth: int) -> Any:
        """A value that is as much like `hint` as the shape allows."""
        rng, schema = self._rng, shape.schema
        if depth > MAX_DEPTH:
            return None
        if shape.options:
            fitting = [each for each in shape.options if hint is not None and _resembles(each, hint)]
            return self._make(rng.choice(fitting or shape.options), name, hint, depth + 1)
        if hint is None or not _resembles(shape, hint):
            hint = self._recall(shape, name)
        if shape.fields:
            given, required = hint or {}, schema.get("required", ())
            wanted = [key for key in shape.fields if key in required or key in given or rng.random() < 0.5]
            return {key: self._make(shape.fields[key], key, given.get(key), depth + 1) for key in wanted}
        if shape.positions:
            return [self._make(each, name, None, depth + 1) for each in shape.positions]
        if shape.item:
            length = len(hint) if hint else rng.choice([0, 1, 1, 1, 2, 2, 3, 6] if depth < 4 else [0, 0, 1])
            length = min(max(length, schema.get("minItems", 0)), schema.get("maxItems", length + 100))
            hints = [*(hint or ()), *[None] * length][:length]
            return [self._make(shape.item, name, each, depth + 1) for each in hints]
        return self._invent(shape) if hint is None else copy.deepcopy(hint)

    def _recall(self, shape: Shape, name: str) -> Any:
        """Something that was seen under this name, or a name like it, or failing that anywhere. Sometimes None."""
        rng, is_amount = self._rng, shape.schema.get("type") in ("integer", "number")
        if rng.random() < self._straying * (1.5 if is_amount or "enum" in shape.schema else 0.3):
            return None
        both = (self._focus, self._known)
        sources = [(values, names) for values in both for names in ([name], values.names_like(name))]
        kinds = ["<word>"] if not is_amount and rng.random() < 0.3 else ["<id>", "<number>"]
        in_text = [] if is_amount and rng.random() < 0.5 else [(values, kinds) for values in both]
        if in_text and rng.random() < self._straying:
            sources.insert(0, in_text[0])
        for values, names in [*sources, *in_text]:
            if rng.random() > self._straying and (found := self._pick(shape, values, names)) is not None:
                return found
        return None if is_amount else self._pick(shape, self._known, list(self._known.by_name))

    def _pick(self, shape: Shape, values: Values, names: Sequence[str]) -> Any:
        """Early values are likelier: they come from the back end, and later ones often from the fuzzer itself."""
        pools = [values.by_name[name] for name in names if name in values.by_name]
        for _ in range(TRIES if pools else 0):
            pool = self._rng.choice(pools)
            if _resembles(shape, value := pool[int(len(pool) * self._rng.random() ** 2)]):
                return value
        return None

    def _invent(self, shape: Shape) -> Any:
        rng = self._rng
        if shape.schema.get("type") in ("integer", "number") and rng.random() < 0.85:
            number = rng.choice([rng.randint(-1, 6), rng.randint(1, 9) * 10 ** rng.randint(0, 6)])
            if shape.fits(number):
                return number
        return copy.deepcopy(rng.choice(shape.schema.get("enum") or shape.examples or [None]))

    def changed(self, shape: Shape, args: dict[str, Any], numbers: Sequence[float] = ()) -> Any:
        """Arguments that differ in a place or two. `numbers` are those of the complaint that these met with."""
        rng = self._rng
        for _ in range(TRIES):
            new = copy.deepcopy(args)
            if not (numbers and rng.random() < 0.8 and self._correct(shape, new, numbers)):
                for _ in range(rng.choice([1, 1, 1, 2, 3])):
                    self._change(shape, new)
            if new != args and shape.fits(new):
                return new
        return self.make(shape)

    def at_limit(self, shape: Shape, args: dict[str, Any], limit: float, earlier: Sequence[dict[str, Any]]) -> Any:
        """One amount is put at the limit or just beside it, alone or in total with the `earlier` calls' amounts."""
        new = copy.deepcopy(args)
        if amounts := _holding(is_number, shape, new):
            holder, key = self._rng.choice(amounts)
            so_far = sum(each[key] for each in earlier if is_number(each.get(key)))
            step = self._rng.choice([1, 0.01]) if isinstance(holder[key], float) else 1
            holder[key] = limit - self._rng.choice([0, so_far]) + step * self._rng.choice([1, 1, 0, -1])
        return new if shape.fits(new) else args

    def _correct(self, shape: Shape, args: dict[str, Any], told: Sequence[float]) -> bool:
        """A complaint often has the limit, or what was expected beside what was given."""
        rng = self._rng
        amounts, moments = _holding(is_number, shape, args), _holding(moment_of, shape, args)
        if moments and (not amounts or rng.random() < 0.35):
            holder, key = rng.choice(moments)
            holder[key] = self._other_moment(holder[key], args, told)
        elif amounts:
            (holder, key), *_ = rng.choices(amounts, [5 if holder[key] in told else 1 for holder, key in amounts])
            first, second = rng.sample(told, 2) if len(told) > 1 else (told[0], 0)
            holder[key] = rng.choice([first, holder[key] + first - second])
        return bool(amounts or moments)

    def _change(self, shape: Shape, args: dict[str, Any]) -> None:
        """Each parameter is as likely as any other, however many parts it has."""
        if places := [place for place in _places(shape, args) if place[0] is args]:
            holder, key, part, name = place = self._rng.choice(places)
            if (inner := list(_places(part, holder[key], name))) and self._rng.random() < 0.6:
                place = self._rng.choice(inner)
            holder, key, part, name = place
            if moment_of(holder[key]) and self._rng.random() < 0.5:
                mentioned = self._known.by_name.get("<number>", A_LITTLE)
                holder[key] = self._other_moment(holder[key], args, self._rng.choice([A_LITTLE, mentioned, mentioned]))
            else:
                holder[key] = self._other(part, name, holder[key])

    def _other_moment(self, text: str, args: dict[str, Any], distances: Sequence[float]) -> str:
        """A limit on a date is usually a distance from another: the other end of a range, or today."""
        rng, own = self._rng, list(dict.fromkeys([*Values(args).moments, text]))
        anchors = rng.choice([[text], self._known.moments, *[[each for each in own if each != text]] * 3])
        anchor = anchors[int(len(anchors) * rng.random() ** 2)] if anchors else text
        is_start = anchor in own[own.index(text) + 1 :]  # A range's start is nearly always written before its end.
        direction = (-1 if is_start else 1) * rng.choice([1, 1, 1, -1])
        return moved(rng, text, anchor, direction, rng.choice(distances))

    def _other(self, shape: Shape, name: str, value: Any) -> Any:
        rng = self._rng
        if is_number(value) and abs(value) < 1e15 and rng.random() < 0.5:
            return rng.choice([value + 1, value - 1, value * 2, value // 2, -value, 0])
        if isinstance(value, str) and (match := _NUMBERED_ID.fullmatch(value)) and rng.random() < 0.15:
            before, digits, after = match.groups()  # The id next to the user's own is often someone else's.
            step = rng.choice([1, -1]) * 10 ** rng.choice([0, rng.randrange(len(digits))])
            return f"{before}{abs(int(digits) + step):0{len(digits)}}{after}"
        if isinstance(value, str) and (beside := self._known.words_beside(value)) and rng.random() < 0.5:
            return rng.choice(beside)
        if shape.item and isinstance(value, list) and value and rng.random() < 0.75:
            item = value.pop(index := rng.randrange(len(value)))
            new = self._make(shape.item, name, None, 1)
            value[index:index] = rng.choice([[], [item, new], [new, item], self._halves(shape.item, item)])
            return value
        for _ in range(TRIES):
            source = Arguments(rng, self._known, self._focus if rng.random() < 0.5 else self._known)
            if (new := source._make(shape, name, None, 1)) != value:
                break
        return new

    def _halves(self, shape: Shape, item: Any) -> list[Any]:
        """Two items that add up to this one, and differ elsewhere. Splitting is the usual way round a limit."""
        first, second = copy.deepcopy(item), copy.deepcopy(item)
        pairs = list(zip(_places(shape, first), _places(shape, second), strict=True))
        for (one, key, part, name), (other, *_) in pairs:
            if is_number(whole := one[key]):
                one[key], other[key] = whole // 2, whole - whole // 2
            elif isinstance(whole, str):
                for half in (one, other):
                    half[key] = self._other(part, name, whole) if self._rng.random() < 0.6 else whole
        return [first, second]


def _holding(is_wanted: Callable[[Any], object], shape: Shape, args: dict[str, Any]) -> list[tuple[Any, Any]]:
    return [(holder, key) for holder, key, *_ in _places(shape, args) if is_wanted(holder[key])]


def _places(shape: Shape, value: Any, name: str = "") -> Iterator[Place]:
    for _ in range(MAX_DEPTH):
        shape = next((each for each in shape.options if _resembles(each, value)), shape)
    parts: list[tuple[Any, Shape, str]] = []
    if isinstance(value, dict):
        parts = [(key, shape.fields[key], key) for key in value if key in shape.fields]
    elif isinstance(value, list) and shape.item:
        parts = [(index, shape.item, name) for index in range(len(value))]
    for key, part, inner in parts:
        yield value, key, part, inner
        if isinstance(value[key], dict | list):
            yield from _places(part, value[key], inner)


def _resembles(shape: Shape, value: Any) -> bool:
    """Whether a value of this shape can be made from it. A record may have other fields, and lack some."""
    if shape.options:
        return any(_resembles(each, value) for each in shape.options if each is not shape)
    if shape.fields:
        return isinstance(value, dict) and (not value or not value.keys().isdisjoint(shape.fields))
    if shape.item:
        return isinstance(value, list) and bool(value) and _resembles(shape.item, value[0])
    return shape.fits(value)

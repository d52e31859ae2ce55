"""How the values of each kind of type are written as JSON and read back. `stored.py` says why, and builds these."""

import base64
import contextlib
import datetime
import decimal
import functools
import math
import pathlib
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import pydantic

from sekisho.tools.classes import adapter_for, same
from sekisho.tools.data import NoDataError, to_data

TAG = "$sekisho"
MASK = "**********"
SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)
NATIVE = (type(None), bool, int, float, str)
_DATES = (datetime.date, datetime.datetime, datetime.time, datetime.timedelta)
_OTHERS = (bytes, decimal.Decimal, uuid.UUID, type(pathlib.Path()), list, tuple, set, frozenset, dict)
KNOWN: dict[str, Any] = {kind.__name__: kind for kind in (*NATIVE, *_DATES, *_OTHERS)}


class MisfitError(ValueError):
    """A value, or its JSON, is not of the shape's type."""


class LostError(Exception):
    """The JSON stands for a value that cannot be made from it."""


class Lost(dict[str, Any]):
    """The JSON in place of a value that cannot be stored. Until it has been through a journal, it has that value."""

    def __init__(self, value: Any, why: str, shown: Any) -> None:
        super().__init__({TAG: "lost", "why": why, "value": shown})
        self.live = value

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and (not isinstance(other, Lost) or same(self.live, other.live))

    def __ne__(self, other: object) -> bool:
        return not self == other


def is_tagged(data: Any) -> bool:
    return isinstance(data, dict) and TAG in data


class Shape:
    """`write` and `read` raise `MisfitError` for what is not of this type. `dump` and `load` take that too.

    `shape_of` gives the shape of any other type, for values that are not of this one. A `loose` shape refuses those
    in `dump` too.
    """

    kind: Any = None
    loose = False
    shape_of: Callable[[Any], "Shape"]

    def write(self, value: Any) -> Any:
        raise MisfitError

    def read(self, data: Any) -> Any:
        raise MisfitError

    def recognises(self, data: Any) -> bool:
        """Whether `write` could have made this JSON."""
        return False

    def classes(self) -> Iterable[type]:
        """The classes, besides the well-known ones, that a tag may name here. JSON can never bring in another."""
        return ()

    def dump(self, value: Any) -> Any:
        try:
            return self.write(value)
        except MisfitError:
            pass
        kind, name = type(value), type(value).__name__
        if self.loose and kind not in self.classes():
            raise MisfitError
        if isinstance(value, SECRETS):
            return self.shape_of(kind).write(value)
        if self._named(name) is kind:
            with contextlib.suppress(MisfitError):
                return {TAG: name, "value": _write_tagged(self.shape_of(kind), value)}
        return lost(value, f"a value of the type {name} cannot be made again from JSON here. Declare that type")

    def load(self, data: Any) -> Any:
        if not is_tagged(data):
            return self.read(data)
        if isinstance(data, Lost):
            return data.live
        if data[TAG] == "lost":
            raise LostError(data.get("why"))
        if (kind := self._named(data[TAG])) is None or "value" not in data:
            raise MisfitError(f"{data[TAG]} is not among the types that are expected")
        return _read_tagged(self.shape_of(kind), data["value"])

    def _named(self, name: Any) -> Any:
        return next((kind for kind in self.classes() if kind.__name__ == name), KNOWN.get(str(name)))


def lost(value: Any, why: str) -> Lost:
    try:
        return Lost(value, why, to_data(value))
    except Exception:
        return Lost(value, why, None)


def _write_tagged(shape: Shape, value: Any) -> Any:
    """Under a tag there is room for what plain JSON cannot hold."""
    if type(value) is bytes:
        return base64.b64encode(value).decode()
    if type(value) is str:
        return value.encode("unicode_escape").decode()
    if type(value) is float:
        return repr(value)
    if type(value) is dict:
        return [[shape.shape_of(Any).dump(part) for part in pair] for pair in value.items()]
    return shape.write(value)


def _read_tagged(shape: Shape, data: Any) -> Any:
    if shape.kind is bytes:
        return base64.b64decode(data)
    if shape.kind is str:
        return data.encode().decode("unicode_escape")
    if shape.kind is float:
        return float(data)
    if shape.kind is dict:
        return dict([shape.shape_of(Any).load(part) for part in pair] for pair in data)
    return shape.read(data)


def within(place: Any, shape: Shape, data: Any) -> Any:
    """Load a part, and name it in any error."""
    try:
        return shape.load(data)
    except (MisfitError, LostError) as error:
        raise type(error)(f"{place}: {error}") from None


class Anything(Shape):
    """No declared type: JSON data is itself, and the rest is tagged."""

    def write(self, value: Any) -> Any:
        if type(value) in NATIVE:
            return self.shape_of(type(value)).write(value)
        if type(value) is list:
            return [self.dump(item) for item in value]
        if type(value) is dict and all(_is_plain_key(key) for key in value):
            return {key: self.dump(item) for key, item in value.items()}
        if type(value) not in KNOWN.values() and hasattr(value, "item") and getattr(value, "shape", 0) == ():
            return self.dump(value.item())  # A number of NumPy's.
        raise MisfitError

    def read(self, data: Any) -> Any:
        if isinstance(data, list):
            return [within(index, self, item) for index, item in enumerate(data)]
        return {key: within(key, self, item) for key, item in data.items()} if isinstance(data, dict) else data

    def recognises(self, data: Any) -> bool:
        return True


class Data(Anything):
    """No declared type, in a place where code is promised JSON data whatever the value was."""

    def write(self, value: Any) -> Any:
        try:
            return self.shape_of(Any).dump(to_data(value))
        except NoDataError:
            raise MisfitError from None

    def load(self, data: Any) -> Any:
        return self.shape_of(Any).load(data)


def _is_plain_key(key: Any) -> bool:
    return type(key) is str and key != TAG and _is_valid(key)


def _is_valid(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class Leaf(Shape):
    """A type that pydantic writes and reads as a whole. Each value is read back at once, to see that it can be."""

    def __init__(self, annotation: Any) -> None:
        self.kind, self._is_native = annotation, annotation in NATIVE
        self._annotation = pathlib.Path if annotation is type(pathlib.Path()) else annotation
        if not self._is_native:
            adapter_for(self._annotation)  # Raises for a type that pydantic does not know.

    @functools.cached_property
    def _adapter(self) -> pydantic.TypeAdapter[Any]:
        return adapter_for(self._annotation)

    def write(self, value: Any) -> Any:
        kind = type(value)
        if kind is self.kind and self._is_native:
            if (kind is float and not math.isfinite(value)) or (kind is str and not _is_valid(value)):
                raise MisfitError
            return value
        try:
            data = self._adapter.dump_python(value, mode="json", by_alias=True, round_trip=True, warnings=False)
            back = self.read(data)
        except Exception:
            raise MisfitError from None
        widened = kind is int and type(back) is float
        if not same(back, value) or (type(back) is not kind and kind in KNOWN.values() and not widened):
            raise MisfitError
        return data

    def read(self, data: Any) -> Any:
        if type(data) is self.kind and self._is_native:
            return data
        try:
            return self._adapter.validate_json(msgspec.json.encode(data), by_name=True)
        except pydantic.ValidationError as error:
            raise MisfitError(error.errors()[0]["msg"]) from None

    def recognises(self, data: Any) -> bool:
        if self._is_native:
            return type(data) is self.kind
        try:
            again = self.write(self.read(data))
        except MisfitError:
            return False
        return type(again) is type(data) and again == data

    def classes(self) -> Iterable[type]:
        return [self.kind] if self.kind in (bytes, float, str) else []  # JSON cannot hold all their values.


class Serialized(Leaf):
    """A type with a serializer of the user's. That may be there to mask something, so it is never bypassed."""

    def write(self, value: Any) -> Any:
        try:
            return super().write(value)
        except MisfitError:
            pass
        try:
            shown = self._adapter.dump_python(value, mode="json", by_alias=True, round_trip=True, warnings=False)
        except Exception:
            shown = None
        return Lost(value, NOT_UNDONE, shown)


NOT_UNDONE = "its validators do not give back what its serializer was given. Make one undo the other"
NEVER_STORED = "a secret is never stored. Keep it in your own code, or declare it as text that may be stored"


class Secret(Shape):
    def __init__(self, kind: Any) -> None:
        self.kind = kind

    def write(self, value: Any) -> Any:
        if not isinstance(value, SECRETS):
            raise MisfitError
        return Lost(value, NEVER_STORED, MASK)

    def read(self, data: Any) -> Any:
        if data == MASK:
            raise LostError(NEVER_STORED)
        return Leaf(self.kind).read(data)  # The user's own JSON, such as a state that was given as a dict.

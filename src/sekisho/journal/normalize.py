"""Giving each field of a record the type that it declares, so that the record can be read back from JSON.

Records check nothing when they are made, and a user's own model, tool or view policy can put anything in one.
"""

import contextlib
import decimal
import enum
import functools
import json
import math
import numbers
import os
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as types

from sekisho.text import valid_text
from sekisho.transcript import Call, File, Message, Record, Reply, Requested, Stop

R = TypeVar("R", bound=Record | File)

MAX_DEPTH = 500  # Reading JSON recurses once for each level, and Python allows 1,000 calls.
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_MAX_INTEGER_CHARS = 4300  # The most that the decoder reads, with the sign.
_SMALLEST, _LARGEST = 1 - 10 ** (_MAX_INTEGER_CHARS - 1), 10**_MAX_INTEGER_CHARS - 1
_RecordType = types.StructType | types.DataclassType
_NUMBERS = (numbers.Real, decimal.Decimal)


class UnfitError(ValueError):
    """A value has no clear equivalent of the type that its field declares. `path` names the field."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str] = []


def normalize(record: R, declared: Any) -> R:
    """A record that means the same, and that comes back from JSON equal to itself. Raises `UnfitError`."""
    normalized: R = _Normalizer().convert(record, _type_of(declared))
    return normalized


def salvage(data: bytes, declared: Any) -> Any:
    """The record in JSON that format 1 stored unchecked. A value that cannot be converted is replaced."""
    stored = json.loads(data, parse_int=lambda digits: int(digits) if len(digits) <= _MAX_INTEGER_CHARS else digits)
    return _Salvager().convert(stored, _type_of(declared))


def check_depth(record: Record) -> None:
    """Raises `UnfitError` for a record that is nested too deeply. The record itself is the first level."""
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        if not (level := [inner for outer in level for inner in _contents(outer) if isinstance(inner, _NESTED)]):
            return
    raise UnfitError(TOO_DEEP)


_NESTED = (msgspec.Struct, dict, list, tuple)
_type_of = functools.cache(types.type_info)


def _contents(container: Any) -> Any:
    if isinstance(container, msgspec.Struct):
        return msgspec.structs.astuple(container)
    return container.values() if isinstance(container, dict) else container


class _Normalizer:
    """Converts what has one clear meaning, and raises `UnfitError` for the rest."""

    def convert(self, value: Any, declared: types.Type) -> Any:
        if isinstance(value, enum.Enum):
            value = value.value
        match declared:
            case types.StructType() | types.DataclassType():
                return self.record(value, declared)
            case types.UnionType():
                return self.union(value, declared)
            case types.VarTupleType() if isinstance(value, list | tuple):
                return tuple([self.convert(item, declared.item_type) for item in value])
            case types.DictType() if isinstance(value, Mapping):
                return {key: self.convert(item, declared.value_type) for key, item in _with_text_keys(value).items()}
            case types.LiteralType():
                return _choice(value, declared.values)
            case types.BytesType():
                return self.binary(value)
        if convert := _CONVERTERS.get(type(declared)):
            return convert(value)
        raise _wrong_type(value, "a dict" if isinstance(declared, types.DictType) else "a list or tuple")

    def record(self, value: Any, declared: _RecordType) -> Any:
        if not isinstance(value, declared.cls):
            raise _wrong_type(value, f"a {declared.cls.__name__}")
        return declared.cls(**{each.name: self.field(getattr(value, each.name), each) for each in declared.fields})

    def field(self, value: Any, field: types.Field) -> Any:
        # The default of a choice, such as stop="done", says too much to stand for None.
        if value is None and not field.required and not isinstance(field.type, types.LiteralType):
            return _default(field)
        try:
            return self.convert(value, field.type)
        except UnfitError as error:
            error.path.insert(0, field.name)
            raise

    def union(self, value: Any, declared: types.UnionType) -> Any:
        if declared.includes_none and (value is None or _is_unknown_amount(value, declared)):
            return None
        records = [each for each in declared.types if isinstance(each, types.StructType)]
        others = [each for each in declared.types if not isinstance(each, types.StructType | types.NoneType)]
        if chosen := self.choose_record(value, records):
            return self.record(value, chosen)
        for other in others[:-1]:
            with contextlib.suppress(UnfitError):
                return self.convert(value, other)
        return self.convert(value, others[-1] if others else records[0])

    def choose_record(self, value: Any, records: list[types.StructType]) -> types.StructType | None:
        return next((each for each in records if isinstance(value, each.cls)), None)

    def binary(self, value: Any) -> bytes:
        if isinstance(value, str):
            return valid_text(value).encode()
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        raise _wrong_type(value, "bytes")


class _Salvager(_Normalizer):
    """Works on decoded JSON. Refusing a value here would lose its whole thread, so the value is replaced instead."""

    def record(self, value: Any, declared: _RecordType) -> Any:
        if not isinstance(value, dict) or getattr(declared, "tag", None) not in (None, value.get("type")):
            raise _wrong_type(value, f"a {declared.cls.__name__}")
        if missing := [each.name for each in declared.fields if each.required and each.name not in value]:
            raise UnfitError(f"lacks {missing[0]}")
        value = _without_false_defaults(value, declared)
        fields = [each for each in declared.fields if each.name in value]
        return declared.cls(**{each.name: self.field(value[each.name], each) for each in fields})

    def field(self, value: Any, field: types.Field) -> Any:
        try:
            return super().field(value, field)
        except UnfitError:
            if isinstance(field.type, types.StrType | types.BytesType):
                return self.convert(json.dumps(value, ensure_ascii=False), field.type)
            if field.required or isinstance(field.type, types.LiteralType):
                raise
            return _default(field)

    def choose_record(self, value: Any, records: list[types.StructType]) -> types.StructType | None:
        if not isinstance(value, dict):
            return None
        return next((each for each in records if each.tag in (None, value.get("type"))), None)

    def binary(self, value: Any) -> bytes:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(value, bytes)  # From base64.
        return super().binary(value)


def _without_false_defaults(fields: dict[str, Any], declared: _RecordType) -> dict[str, Any]:
    """Replace the bad values for which a default would be wrong: it would let a call run, or drop messages."""
    if declared.cls is Call and not isinstance(fields.get("args"), dict | None):
        return fields | {"args": {}, "malformed": json.dumps(fields["args"], ensure_ascii=False)}
    if declared.cls is Requested and isinstance(fields.get("add"), list):
        return fields | {"add": [_as_known_message(each) for each in fields["add"]]}
    if declared.cls is Reply and fields.get("stop", "done") not in typing.get_args(Stop):
        return fields | {"stop": "error", "error": f"The reply stopped for an unknown reason: {fields['stop']}"}
    return fields


def _as_known_message(message: Any) -> Any:
    """A view policy's own subclass of a message was stored under the name of that subclass."""
    known = [kind.__name__ for kind in typing.get_args(Message)]
    return message | {"type": "User"} if isinstance(message, dict) and message.get("type") not in known else message


def _default(field: types.Field) -> Any:
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def _is_unknown_amount(value: Any, declared: types.UnionType) -> bool:
    """An optional float, such as a price, is None where it is unknown. NaN and infinity say the same."""
    return types.FloatType() in declared.types and isinstance(value, _NUMBERS) and not _is_finite(value)


def _is_finite(number: Any) -> bool:
    try:
        return math.isfinite(number)
    except (OverflowError, ValueError):
        return False


def _text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return valid_text(str.__str__(value))
    if isinstance(value, os.PathLike):
        return valid_text(os.fsdecode(value))
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return str(_integer(value))
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    raise _wrong_type(value, "text")


def _float(value: Any) -> float:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)
    if not isinstance(value, _NUMBERS):
        raise _wrong_type(value, "a number")
    if not _is_finite(value):
        raise UnfitError("is not a finite number")
    return float(value)


def _integer(value: Any) -> int:
    """A fraction is rounded up, since it is an estimate of tokens and a budget must not count too few."""
    whole = int(value) if isinstance(value, numbers.Integral) else math.ceil(_float(value))
    if not _SMALLEST <= whole <= _LARGEST:
        raise UnfitError(f"holds an integer of more than {_MAX_INTEGER_CHARS:,} characters")
    return whole


def _boolean(value: Any) -> bool:
    if isinstance(value, numbers.Integral) and int(value) in (0, 1):
        return bool(value)
    raise _wrong_type(value, "True or False")


def _choice(value: Any, choices: tuple[Any, ...]) -> Any:
    if isinstance(value, str | int) and value in choices:
        return choices[choices.index(value)]
    raise UnfitError(f"is not one of: {', '.join(map(str, choices))}")


def _json(value: Any) -> Any:
    """JSON data. NaN and the infinities become the strings that they are in a tool's result."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, numbers.Integral):
        return _integer(value)
    if isinstance(value, numbers.Real) and _is_finite(value):
        return float(value)
    if isinstance(value, float):
        return json.dumps(value)
    if isinstance(value, Mapping):
        members = _with_text_keys(value)
        return dict(zip(members, map(_json, members.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(_json, value))
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
        return _json(value.tolist())
    try:  # Dates, sets, dataclasses and so on, as JSON would hold them.
        builtin = msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else msgspec.to_builtins(value)
    except (TypeError, ValueError):
        raise UnfitError(f"holds a value of type {type(value).__name__}, which is not JSON data") from None
    return _json(builtin)


def _with_text_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in mapping.items():
        if isinstance(name := _json(key), list | dict):
            raise UnfitError(f"has a key of type {type(key).__name__}, and JSON needs text")
        if (name := name if isinstance(name, str) else json.dumps(name)) in members:
            raise UnfitError(f"has two keys that are both {name[:40]!r} in JSON")
        members[name] = value
    return members


_CONVERTERS: dict[type[types.Type], Callable[[Any], Any]] = {
    types.AnyType: _json,
    types.BoolType: _boolean,
    types.FloatType: _float,
    types.IntType: _integer,
    types.StrType: _text,
}


def _wrong_type(value: Any, wanted: str) -> UnfitError:
    return UnfitError(f"is of type {type(value).__name__}, and must be {wanted}")

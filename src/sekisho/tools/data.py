"""Any value as JSON data, for a model or for sandboxed code.

Tables, arrays and rows are known by their methods, so that none of their libraries is imported.
"""

import contextlib
import dataclasses
import enum
import inspect
import itertools
import math
import re
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import msgspec
import pydantic_core

from sekisho.text import valid_text

MAX_DEPTH = 200
MAX_ITERATED = 1_000_000

_MISSING = frozenset({"NaTType", "NAType", "MaskedConstant"})
_NOT_LOADED = "[left out: not loaded from the database. Refresh the instance before returning it]"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class NoDataError(ValueError):
    """A value has no form that would tell a model anything."""


class _TooLongError(NoDataError):
    """Unlike an odd part, this is not replaced by a note: most of the result would be missing."""


def to_data(value: Any) -> Any:
    """A part that has no JSON form becomes a note that says so. Raises `NoDataError` if that is the whole value."""
    if type(value) in (dict, list):
        # Most values are JSON data already, which a round trip in C shows far sooner than a walk would.
        with contextlib.suppress(Exception):
            if (copy := msgspec.json.decode(msgspec.json.encode(value))) == value:
                return copy
    return _convert(value, ())


def to_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return valid_text(value) if isinstance(value, str) else pydantic_core.to_json(to_data(value)).decode()


def in_order(items: Iterable[Any]) -> list[Any]:
    """A set's items, as JSON data, in an order that is the same in every process."""
    return sorted(items, key=lambda item: (0, item) if type(item) in (int, float) else (1, _sortable(item)))


def _sortable(item: Any) -> str:
    return item if type(item) is str else msgspec.json.encode(item, order="sorted").decode()


def _part(value: Any, within: tuple[int, ...]) -> Any:
    if (type(value) is str and value.isascii()) or type(value) is int:
        return value
    try:
        return _convert(value, within)
    except _TooLongError:
        raise
    except NoDataError as error:
        return f"[left out: {error}]"
    except Exception as error:
        return valid_text(f"[left out: reading a {type(value).__name__} raised {type(error).__name__}: {error}]")


def _convert(value: Any, within: tuple[int, ...]) -> Any:
    """`within` has the ids of the values that hold this one."""
    kind = type(value)
    if value is None or kind is int or kind is bool:
        return value
    if kind is str:
        return valid_text(value)
    if kind is float:
        return value if math.isfinite(value) else {math.inf: "Infinity", -math.inf: "-Infinity"}.get(value, "NaN")
    if id(value) in within:
        raise NoDataError(f"a {kind.__name__} that contains itself")
    if len(within) >= MAX_DEPTH:
        raise NoDataError(f"a {kind.__name__} that is nested over {MAX_DEPTH} deep")
    within = (*within, id(value))
    plainer = value if kind in (dict, list, tuple, _Pairs) else _unwrapped(value)
    if isinstance(plainer, dict):
        return _mapping(plainer.items(), within)
    if isinstance(plainer, list | tuple):
        return [_part(item, within) for item in plainer]
    if isinstance(plainer, Set):
        return in_order(_part(item, within) for item in plainer)
    return _convert(plainer, within)


def _unwrapped(value: Any) -> Any:
    """The value one step nearer to JSON. Its parts are left as they are."""
    kind = type(value)
    if kind.__name__ in _MISSING:
        return None
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return pydantic_core.to_jsonable_python(bytes(value), bytes_mode="base64")
    if isinstance(value, type):
        return value.__qualname__
    if (fields := _fields(value)) is not None:
        return fields
    if hasattr(kind, "__pydantic_serializer__"):
        return _model(value)
    if (table := _table(value)) is not NotImplemented:
        return table
    if isinstance(value, dict | list | tuple | Set):
        return value
    if isinstance(value, Mapping) or (callable(getattr(kind, "keys", None)) and hasattr(kind, "__getitem__")):
        # A row may repeat a column's name, and then only its position gives each value.
        values = value if isinstance(value, Sequence) else (value[key] for key in value.keys())  # noqa: SIM118
        return _Pairs(zip(value.keys(), values, strict=True))
    if isinstance(value, Iterator | Sequence | type({}.values())):
        return drained(value)
    return pydantic_core.to_jsonable_python(value, fallback=_described)


class _Pairs(dict[Any, Any]):
    """A mapping whose keys may repeat."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        self._pairs = list(pairs)

    def items(self) -> Any:
        return self._pairs


def _mapping(items: Iterable[tuple[Any, Any]], within: tuple[int, ...]) -> Any:
    """An object or, where two keys would read the same, a list of pairs."""
    pairs = [(_part(key, within), _part(value, within)) for key, value in items]
    joined = {key if type(key) is str else _key(key): value for key, value in pairs}
    return joined if len(joined) == len(pairs) else [list(pair) for pair in pairs]


def _key(key: Any) -> str:
    if isinstance(key, list):
        return ",".join(map(_key, key))
    return "None" if key is None else _sortable(key)


def _fields(value: Any) -> dict[str, Any] | None:
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "__pydantic_serializer__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name) for field in kind.__attrs_attrs__ if field.repr}
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if hasattr(kind, "__mapper__"):  # SQLAlchemy. What is not loaded would take a query, on the event loop.
        return {name: vars(value).get(name, _NOT_LOADED) for name in kind.__mapper__.column_attrs.keys()}  # noqa: SIM118
    return None


def _model(value: Any) -> Any:
    """A pydantic model has the say over its aliases, its serializers and what it excludes."""
    serializer = type(value).__pydantic_serializer__
    options = {"by_alias": True, "warnings": False}
    try:
        data = serializer.to_python(value, mode="json", fallback=lambda part: _part(part, ()), **options)
    except Exception:
        names = [*getattr(value, "__pydantic_fields__", ()), *(getattr(value, "model_extra", None) or ())]
        if len(names) < 2:
            return serializer.to_python(value, **options)
        data = {}
        for name in (*names, *value.__pydantic_decorators__.computed_fields):  # Only the odd field is treated apart.
            try:
                data |= serializer.to_python(value, mode="json", include={name}, **options)
            except Exception:
                data |= serializer.to_python(value, include={name}, **options)
        return data
    with contextlib.suppress(Exception):  # A set of models has no Python form.
        return sets_sorted(data, serializer.to_python(value, **options))
    return data


def sets_sorted(data: Any, python: Any) -> Any:
    if isinstance(data, list) and isinstance(python, Set):
        return in_order(data)
    if isinstance(data, list) and isinstance(python, list | tuple) and len(data) == len(python):
        return list(map(sets_sorted, data, python))
    if isinstance(data, dict) and isinstance(python, dict) and len(data) == len(python):
        return dict(zip(data, map(sets_sorted, data.values(), python.values()), strict=True))
    return data


def _table(value: Any) -> Any:
    """A table as rows, a labelled series as a mapping, an array as lists; else `NotImplemented`."""
    kind = type(value)
    if hasattr(kind, "itertuples"):
        return _frame_rows(value)
    if hasattr(kind, "notna") and hasattr(kind, "items"):
        cells = _cells(value)
        is_list = _only_counts(value.index) and value.name not in ("count", "proportion")  # Else labels were counted.
        return cells if is_list else _Pairs(zip(value.index, cells, strict=True))
    if hasattr(kind, "_mapping") and hasattr(kind, "_fields"):  # A row of SQLAlchemy.
        return _Pairs(zip(value._fields, value, strict=True))
    if hasattr(kind, "__array_interface__") and hasattr(kind, "tolist"):
        return _array(value)
    method = next((name for name in ("to_dicts", "to_pylist", "as_py", "tolist", "to_list") if hasattr(kind, name)), "")
    return getattr(value, method)() if method else NotImplemented


def _frame_rows(frame: Any) -> list[_Pairs]:
    names = list(frame.columns)
    columns = [_cells(column) for _, column in frame.items()]
    if not _only_counts(frame.index):
        levels = frame.index.names
        names[:0] = [name or ("index" if len(levels) == 1 else f"level_{n}") for n, name in enumerate(levels)]
        columns[:0] = [frame.index.get_level_values(n).tolist() for n in range(len(levels))]
    return [_Pairs(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _cells(series: Any) -> list[Any]:
    return [cell if present else None for cell, present in zip(series.tolist(), series.notna(), strict=True)]


def _only_counts(index: Any) -> bool:
    return list(index.names) == [None] and list(index) == list(range(len(index)))


def _array(array: Any) -> Any:
    if array.dtype.names:
        return list(array) if array.ndim else {name: array[name] for name in array.dtype.names}
    if array.dtype.kind in "mM":  # `tolist` gives the finer units as bare integers.
        return list(array) if array.ndim else None if array != array else str(array)
    listed = array.tolist()
    return str(array) if type(listed) is type(array) else listed


def drained(items: Iterable[Any]) -> list[Any]:
    drained = list(itertools.islice(items, MAX_ITERATED + 1))
    if len(drained) > MAX_ITERATED:
        raise _TooLongError(f"a {type(items).__name__} of over {MAX_ITERATED:,} items. Return a part of it")
    return drained


def _described(value: Any) -> Any:
    if inspect.iscoroutine(value):
        value.close()
        raise NoDataError(f"a call of {value.__name__} that was never awaited")
    if isinstance(value, BaseException):
        return valid_text(f"{type(value).__name__}: {value}")
    if not _ADDRESS.search(text := valid_text(str(value))):
        return text
    if isinstance(value, Iterable):
        return [_part(item, ()) for item in drained(value)]
    raise NoDataError(f"a {type(value).__name__} object, which is not data. Use a dict, a dataclass or a model")

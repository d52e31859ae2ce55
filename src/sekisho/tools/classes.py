"""What pydantic models, dataclasses and msgspec structs have in common: fields, and a way to be made from them."""

import contextlib
import copy
import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import pydantic
from pydantic.fields import FieldInfo

_SERIALIZERS = (pydantic.PlainSerializer, pydantic.WrapSerializer, pydantic.EncodedBytes, pydantic.EncodedStr)


def has_fields(kind: Any) -> bool:
    return isinstance(kind, type) and (
        issubclass(kind, pydantic.BaseModel | msgspec.Struct) or dataclasses.is_dataclass(kind)
    )


def fields_of(kind: Any) -> dict[str, FieldInfo]:
    """Also for a TypedDict or a named tuple. An annotation that cannot be looked up counts as `Any`."""
    if issubclass(kind, pydantic.BaseModel):
        kind.model_rebuild(raise_errors=False)
        return dict(kind.model_fields)
    if "__pydantic_fields__" in vars(kind):
        return {name: field for name, field in kind.__pydantic_fields__.items() if not field.init_var}
    try:
        hints = typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    except NameError:
        hints = {name: Any if isinstance(hint, str) else hint for name, hint in kind.__annotations__.items()}
    if dataclasses.is_dataclass(kind):
        declared: Any = {field.name: field for field in dataclasses.fields(kind)}
        return {name: FieldInfo.from_annotated_attribute(hints.get(name, Any), declared[name]) for name in declared}
    names = getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", None) or hints
    return {name: FieldInfo.from_annotation(hints.get(name, Any)) for name in names}


def config_of(kind: Any) -> Mapping[str, Any]:
    return getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})


def is_serializer(metadata: Any) -> bool:
    return isinstance(metadata, _SERIALIZERS) or type(metadata) is pydantic.Json


def serialized_fields(kind: Any, fields: Mapping[str, FieldInfo]) -> set[str]:
    """The fields that the class writes in a way of its own, and that only its validators can read back."""
    config, decorators = config_of(kind), getattr(kind, "__pydantic_decorators__", None)
    named = {name for each in decorators.field_serializers.values() for name in each.info.fields} if decorators else ()
    if "*" in named or config.get("json_encoders") or config.get("ser_json_bytes", "utf8") != "utf8":
        return set(fields)
    return {name for name in fields if name in named}


def has_model_serializer(kind: Any) -> bool:
    return hasattr(kind, "__pydantic_decorators__") and bool(kind.__pydantic_decorators__.model_serializers)


def values_of(instance: Any) -> dict[str, Any]:
    names = _names(instance.__class__)
    if isinstance(instance, pydantic.BaseModel):
        return {name: vars(instance)[name] for name in names if name in vars(instance)} | (instance.model_extra or {})
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


@functools.lru_cache(maxsize=1024)
def _names(kind: Any) -> dict[str, None]:
    return dict.fromkeys(fields_of(kind))


def with_values(instance: Any, values: Mapping[str, Any]) -> Any:
    """A copy with these fields, frozen or not, on which none of the class's code has run."""
    return _filled(copy.copy(instance), values)


def _filled(instance: Any, values: Mapping[str, Any]) -> Any:
    for name, value in values.items():
        if isinstance(instance, msgspec.Struct):
            msgspec.structs.force_setattr(instance, name, value)
        elif not isinstance(instance, pydantic.BaseModel):
            object.__setattr__(instance, name, value)
        elif name in _names(type(instance)):
            vars(instance)[name] = value
        elif instance.__pydantic_extra__ is not None:
            instance.__pydantic_extra__[name] = value
    return instance


def construct(kind: Any, values: dict[str, Any]) -> Any:
    """An instance with exactly these values.

    What a class derives from its fields, such as a private attribute, only its own code can make. Where there may be
    any, that code runs on a copy of the values, and the fields are put right afterwards.
    """
    if not issubclass(kind, pydantic.BaseModel):
        if issubclass(kind, msgspec.Struct) or hasattr(kind, "__post_init__"):
            declared = getattr(kind, "__dataclass_fields__", None)
            with contextlib.suppress(Exception):
                taken = {name: copied(value) for name, value in values.items() if not declared or declared[name].init}
                return _filled(kind(**taken), values)
        return _filled(object.__new__(kind), values)
    if issubclass(kind, pydantic.RootModel):
        return _filled(kind.model_construct(copied(values["root"])), values)
    instance = None
    if kind.__pydantic_post_init__:
        with contextlib.suppress(Exception):
            instance = kind.model_validate(copied(values), by_alias=False, by_name=True)
    if instance is None:
        instance = kind.model_construct(**(copied(values) if kind.__pydantic_post_init__ else values))
    if instance.__pydantic_extra__:
        instance.__pydantic_extra__.clear()
    fields = kind.model_fields
    unset = {name for name in fields.keys() & values.keys() if same(values[name], fields[name].default)}
    object.__setattr__(instance, "__pydantic_fields_set__", values.keys() - unset)
    return _filled(instance, values)


def copied(value: Any) -> Any:
    """A copy of all that can be changed in place through fields and containers. Locks and clients are shared."""
    return map_instances(value, lambda instance: with_values(instance, copied(values_of(instance))))


def map_instances(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested containers, in which each instance of a class with fields has been through `function`."""
    kind = type(value)
    if kind is dict:
        return {key: map_instances(item, function) for key, item in value.items()}
    if kind in (list, tuple, set, frozenset):
        return kind(map_instances(item, function) for item in value)
    return function(value) if has_fields(kind) else value


def same(one: Any, other: Any) -> bool:
    """Equal, also where `==` cannot say so: for arrays, for NaN, and for classes that compare by identity."""
    with contextlib.suppress(Exception):
        if one == other:
            return True
    if type(one) is not type(other):
        return False
    with contextlib.suppress(Exception):
        if hasattr(one, "tolist"):
            return bool(one.tolist() == other.tolist())
        if has_fields(type(one)):
            return same(values_of(one), values_of(other))
        if isinstance(one, dict):
            return one.keys() == other.keys() and all(same(item, other[key]) for key, item in one.items())
        if isinstance(one, list | tuple):
            return len(one) == len(other) and all(map(same, one, other))
        if type(one).__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
            return same(vars(one), vars(other))
        return bool(one != one and other != other)
    return False


@functools.lru_cache(maxsize=1024)
def _cached_adapter(annotation: Any, spelling: str) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(annotation)


def adapter_for(annotation: Any) -> pydantic.TypeAdapter[Any]:
    try:
        return _cached_adapter(annotation, repr(annotation))  # Unions are equal in any order, and are tried in theirs.
    except TypeError:  # Not hashable, or not valid, which building it again reports.
        return pydantic.TypeAdapter(annotation)

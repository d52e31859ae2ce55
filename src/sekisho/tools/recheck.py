"""Validating values that come from code, among which are instances that were validated when they were made.

pydantic trusts an instance, though it may have been changed in place since. Validating its fields again would catch
that, and would also turn dollars into cents twice. So here its types and constraints are checked as usual, while the
user's validators run on a copy: they can refuse a value, and what they return is dropped.
"""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import pydantic
from pydantic_core import SchemaValidator, ValidationError, core_schema

from sekisho.tools.classes import adapter_for, copied, map_instances, same, values_of, with_values

Schema = Any

_NOT_SCHEMAS = frozenset({"metadata", "serialization", "default", "expected", "members", "json_schema_input_schema"})
_original: ContextVar[Any] = ContextVar("original")  # The instance that is being checked.


@dataclass(frozen=True, slots=True)
class Kept:
    """An argument that is valid as it is."""

    value: Any


def validator_for_code(model: type[pydantic.BaseModel]) -> SchemaValidator:
    """Validates a dict of the model's fields, to a tuple that starts with their values."""
    root, definitions = _opened(model.__pydantic_core_schema__)
    schema = _rewritten(core_schema.definitions_schema(root["schema"], definitions), _for_new_values)
    for field in schema["schema"]["fields"].values():
        holder = field["schema"] if field["schema"]["type"] == "default" else field
        holder["schema"] = core_schema.no_info_wrap_validator_function(_unless_kept, holder["schema"])
    return SchemaValidator(schema, root.get("config"))


def _unless_kept(value: Any, handler: Callable[[Any], Any]) -> Any:
    return value.value if type(value) is Kept else handler(value)


def validate_again(annotation: Any, value: Any, *, validated: bool) -> Any:
    """A valid copy of a value from code. Unless it was `validated` before, what is not an instance counts as input."""
    return _validator(adapter_for(annotation), validated).validate_python(value)


@functools.lru_cache(maxsize=512)
def _validator(adapter: pydantic.TypeAdapter[Any], validated: bool) -> SchemaValidator:
    return SchemaValidator(_rewritten(adapter.core_schema, _for_validated_values if validated else lambda node: node))


def rechecked(instance: Any) -> Any:
    """A copy of an instance that is still valid. Raises `ValidationError` otherwise."""
    if (validator := _checker(instance.__class__)) is None:
        return copied(instance)
    values = instance.root if isinstance(instance, pydantic.RootModel) else values_of(instance)
    outer = _original.set(instance)
    try:
        return validator.validate_python(values, by_alias=False, by_name=True)
    except ValidationError:
        # A validator may have made a field of another type than the declared one, which its serializer undoes.
        with contextlib.suppress(Exception):
            adapter = adapter_for(type(instance))
            written = adapter.dump_json(instance, by_alias=False, round_trip=True, warnings=False)
            if same(adapter.validate_json(written, by_alias=False, by_name=True), instance):
                return copied(instance)
        raise
    finally:
        _original.reset(outer)


@functools.lru_cache(maxsize=512)
def _checker(kind: type) -> SchemaValidator | None:
    try:
        root, definitions = _opened(adapter_for(kind).core_schema)
    except (pydantic.PydanticUserError, TypeError):  # pydantic has no rules for this class.
        return None
    if (inner := _class_within(root)) is None:
        return None
    schema = core_schema.definitions_schema(_without_class(root), definitions)
    return SchemaValidator(_rewritten(schema, _for_validated_values), inner.get("config"))


def _opened(schema: Schema) -> tuple[Schema, list[Schema]]:
    """The schema of a class itself, and the definitions that it refers to."""
    if schema["type"] != "definitions":
        return schema, []
    root, definitions = schema["schema"], schema["definitions"]
    if root["type"] == "definition-ref":
        root = next(each for each in definitions if each["ref"] == root["schema_ref"])
    return root, definitions


def _class_within(node: Schema) -> Schema | None:
    """A class's node, under those of its model validators."""
    while node["type"].startswith("function-") and "schema" in node:
        node = node["schema"]
    return node if node["type"] in ("model", "dataclass") else None


def _without_class(node: Schema) -> Schema:
    """pydantic would swap a class's node for the validator that it has built already, so a function takes its place."""
    if node["type"].startswith("function-"):
        return {key: value for key, value in node.items() if key != "ref"} | {"schema": _without_class(node["schema"])}

    def rebuild(validated: Any) -> Any:
        values = {"root": validated} if node.get("root_model") else validated[0]
        if node["type"] == "model" and not node.get("root_model"):
            values |= validated[1] or {}
        derived = [field["name"] for field in _dataclass_fields(node) if not field.get("init", True)]
        instance = with_values(_original.get(), {name: values[name] for name in values if name not in derived})
        if node["type"] == "dataclass" and node.get("post_init"):
            _try_on_copy(node["cls"].__post_init__, instance)
        return instance

    return core_schema.no_info_after_validator_function(rebuild, node["schema"])


def _dataclass_fields(node: Schema) -> list[Schema]:
    while "schema" in node:
        node = node["schema"]
    return node["fields"] if node["type"] == "dataclass-args" else []


def _rewritten(node: Any, change: Callable[[Schema], Schema]) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(_rewritten(each, change) for each in node)
    if not isinstance(node, dict):
        return node
    if not isinstance(node.get("type"), str):  # Fields by name, or choices by tag.
        return {key: _rewritten(value, change) for key, value in node.items()}
    ref, bare = node.get("ref"), {key: value for key, value in node.items() if key != "ref"}
    if (inner := _class_within(node)) and (ref or inner is node):
        changed = _for_class(bare, inner["cls"])
    else:
        changed = change({key: each if key in _NOT_SCHEMAS else _rewritten(each, change) for key, each in bare.items()})
    return {**changed, "ref": ref} if ref else changed


def _for_class(node: Schema, kind: type) -> Schema:
    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        return rechecked(value) if isinstance(value, kind) else handler(map_instances(value, rechecked))

    return core_schema.no_info_wrap_validator_function(validate, node)


def _for_new_values(node: Schema) -> Schema:
    """Where no type is declared, an instance becomes a dict, as it would be had a model sent it."""
    if node["type"] != "any":
        return node
    return core_schema.no_info_plain_validator_function(
        functools.partial(adapter_for(Any).dump_python, round_trip=True)
    )


def _for_validated_values(node: Schema) -> Schema:
    if node["type"] == "any":
        return core_schema.no_info_plain_validator_function(copied)
    if node["type"] == "json":
        return node.get("schema", core_schema.any_schema())
    if not node["type"].startswith("function-"):
        return node
    function, mode = node["function"]["function"], node["type"].removeprefix("function-")
    inner = node.get("schema", core_schema.any_schema())
    if isinstance(getattr(function, "__self__", None), pydantic.EncodedBytes | pydantic.EncodedStr):
        return inner
    if _is_built_in(function):
        return node

    def check(value: Any, handler: Callable[[Any], Any], *info: Any) -> Any:
        if mode != "after":
            _try_on_copy(function, value, *([handler] if mode == "wrap" else []), *info)
        checked = handler(value)
        if mode == "after":
            function(copied(checked), *info)
        was_made_special = isinstance(checked, str | int | float) and isinstance(value, type(checked))
        return value if was_made_special and not isinstance(value, bool) else checked

    return {"type": "function-wrap", "function": {**node["function"], "function": check}, "schema": inner}


def _is_built_in(function: Any) -> bool:
    """Whether a validator is part of how pydantic reads a type, such as a path."""
    function = function.func if isinstance(function, functools.partial) else function
    return (getattr(function, "__module__", None) or "").startswith(("pydantic.", "ipaddress", __name__))


def _try_on_copy(function: Callable[..., Any], value: Any, *rest: Any) -> None:
    """For code that expects input, and may trip over what it made of it. Only a refusal counts."""
    try:
        function(copied(value), *rest)
    except (ValueError, AssertionError):
        raise
    except Exception:
        return

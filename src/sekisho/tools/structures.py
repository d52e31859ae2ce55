"""Lists and objects that a model sent as JSON inside a string, as many do."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

Schema = Mapping[str, Any]

_JSON_TYPES = {str: "string", list: "array", dict: "object", type(None): "null"}
_MAX_REFERENCES = 32


def decode_structures(data: Any, schema: Schema) -> Any:
    """A copy in which such strings are decoded, at any depth, wherever the schema cannot mean a string."""
    return _decoded(data, [schema], schema)


def _decoded(data: Any, schemas: list[Any], root: Schema) -> Any:
    choices = [choice for schema in schemas for choice in _choices(schema, root, 0)]
    if isinstance(data, str) and not any(_allows(choice, str) for choice in choices):
        with contextlib.suppress(ValueError, RecursionError):
            inner = msgspec.json.decode(data)
            if type(inner) in _JSON_TYPES and any(_allows(choice, type(inner)) for choice in choices):
                data = inner
    choices = [choice for choice in choices if _allows(choice, type(data))]
    if isinstance(data, dict) and choices:
        return {key: _decoded(item, [_property(each, key) for each in choices], root) for key, item in data.items()}
    if isinstance(data, list) and choices:
        return [_decoded(item, [_item(each, index) for each in choices], root) for index, item in enumerate(data)]
    return data


def _choices(schema: Any, root: Schema, references: int) -> Iterator[Schema]:
    """The alternatives that a schema offers. One that is not understood allows anything, so nothing is decoded."""
    if schema is False:
        return
    if not isinstance(schema, Mapping) or references > _MAX_REFERENCES:
        yield {}
    elif "type" in schema:
        yield schema
    elif "$ref" in schema:
        target: Any = root if str(schema["$ref"]).startswith("#") else None
        for key in str(schema["$ref"]).split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        yield from _choices(target, root, references + 1)
    elif members := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        for member in members:
            yield from _choices(member, root, references + len(members))
    else:
        yield schema


def _allows(schema: Schema, kind: type) -> bool:
    allowed = schema.get("type")
    return allowed is None or _JSON_TYPES.get(kind) in (allowed if isinstance(allowed, list) else [allowed])


def _property(schema: Schema, key: str) -> Any:
    others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(key, others)


def _item(schema: Schema, index: int) -> Any:
    leading = schema.get("prefixItems", ())
    return leading[index] if index < len(leading) else schema.get("items", True)

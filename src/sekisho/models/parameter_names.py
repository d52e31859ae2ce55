"""Other names for the parameters that a provider would reject, such as `$filter`. Tools and rules never see them."""

import re
from typing import Any, NamedTuple

from sekisho.models.base import Request
from sekisho.models.wire import digest, dumps
from sekisho.transcript import Call, Message, Reply, ToolSpec

Names = dict[str, str]

_HOLD_NAMED_SCHEMAS = ("properties", "$defs", "definitions", "patternProperties")
_HOLD_VALUES = ("default", "examples", "const", "enum")


class _Renamed(NamedTuple):
    tool: ToolSpec | None  # None where the tool is fine as it is.
    names: Names


def with_legal_names(request: Request, pattern: str) -> Request:
    """The request with its tools, and the earlier calls of them, under names that match the pattern."""
    renamed = {tool.name: each for tool in request.tools if (each := _renamed(tool, pattern)).tool}
    if not renamed:
        return request
    names = {name: each.names for name, each in renamed.items()}
    tools = tuple(_renamed(tool, pattern).tool or tool for tool in request.tools)
    return request.replace(tools=tools, messages=[_message(message, names) for message in request.messages])


def with_own_names(call: Call, request: Request, pattern: str) -> Call:
    """A call that the model made, under the names of its tool's own schema."""
    for tool in request.tools:
        if tool.name == call.name and (names := _renamed(tool, pattern).names):
            return call.replace(args=_value(call.args, {legal: own for own, legal in names.items()}))
    return call


def _renamed(tool: ToolSpec, pattern: str) -> _Renamed:
    known: _Renamed | None = tool.__dict__.get(key := f"names {pattern}")
    if known is None:
        names: Names = {}
        schema = _schema(tool.schema, pattern, names)
        known = tool.__dict__[key] = _Renamed(tool.replace(schema=schema) if names else None, names)
    return known


def _schema(node: Any, pattern: str, names: Names) -> Any:
    """A copy of a schema with legal names, which are added to `names`."""
    if isinstance(node, list):
        return [_schema(item, pattern, names) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {}
    for keyword, child in node.items():
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(child, dict):
            copy[keyword] = {name: _schema(each, pattern, names) for name, each in child.items()}
        else:
            copy[keyword] = child if keyword in _HOLD_VALUES else _schema(child, pattern, names)
    if isinstance(properties := copy.get("properties"), dict):
        names |= {name: _legal(name) for name in properties if not re.fullmatch(pattern, name)}
        copy["properties"] = {
            names.get(name, name): _described(child, name) if name in names else child
            for name, child in properties.items()
        }
    if isinstance(required := copy.get("required"), list):
        copy["required"] = [name if re.fullmatch(pattern, name) else _legal(name) for name in required]
    return copy


def _legal(name: str) -> str:
    """The digest keeps it apart from every other key, so that values can be renamed without their schema."""
    readable = re.sub(r"[^a-zA-Z0-9]+", "_", name).strip("_")[:50] or "field"
    return f"{readable}_{digest(dumps(name)) % 16**6:06x}"


def _described(child: Any, name: str) -> Any:
    """The real name is often all that tells the model what a parameter means."""
    if not isinstance(child, dict):
        return child
    return child | {"description": f"{name}: {child['description']}" if child.get("description") else name}


def _message(message: Message, names: dict[str, Names]) -> Message:
    if not (isinstance(message, Reply) and any(call.name in names for call in message.calls)):
        return message
    used = [names.get(call.name, {}) for call in message.calls]
    if message.__dict__.get("renamed", [None])[0] != used:  # The copy is kept, and so is encoded only once.
        calls = (call.replace(args=_value(call.args, each)) for call, each in zip(message.calls, used, strict=True))
        message.__dict__["renamed"] = used, message.replace(calls=tuple(calls))
    copy: Message = message.__dict__["renamed"][1]
    return copy


def _value(value: Any, names: Names) -> Any:
    if isinstance(value, list):
        return [_value(item, names) for item in value]
    if isinstance(value, dict):
        return {names.get(key, key): _value(item, names) for key, item in value.items()}
    return value

"""Tools written as the function signatures that a program sees, in a few tokens each."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import pydantic

from sekisho.tools import Tool

PYTHON_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
    "array": "list",
    "object": "dict",
}
MAX_DEPTH = 4


def describe(language: str, functions: Mapping[str, Tool]) -> str:
    python = language == "python"
    lines = [f"The code can call these functions, which {'raise' if python else 'throw'} ToolError on failure:"]
    for name, tool in functions.items():
        types = _TypeWriter(tool.schema, python)
        required, properties = tool.schema.get("required", ()), tool.schema.get("properties", {})
        parameters = ", ".join(
            types.parameter(key, schema, optional=key not in required) for key, schema in properties.items()
        )
        signature = f"{name}({parameters})" if python or not parameters else f"{name}({{{parameters}}})"
        about = [f"{key}: {each['description']}" for key, each in properties.items() if _has(each, "description")]
        comment = " ".join(" ".join([tool.summary, tool.usage, *about]).split())
        lines.append(f"{signature}{_returns(tool, python)}  {'#' if python else '//'} {comment}")
    return "\n".join(lines)


def _has(schema: Any, key: str) -> bool:
    return isinstance(schema, dict) and key in schema


def _returns(tool: Tool, python: bool) -> str:
    with contextlib.suppress(pydantic.PydanticUserError):  # a type that has no schema goes undescribed
        if schema := pydantic.TypeAdapter(tool.returns).json_schema(mode="serialization"):
            return f"{' ->' if python else ':'} {_TypeWriter(schema, python).name(schema)}"
    return ""


class _TypeWriter:
    def __init__(self, root: dict[str, Any], python: bool) -> None:
        self._definitions = root.get("$defs", {})
        self._python = python

    def parameter(self, key: str, schema: Any, optional: bool) -> str:
        if not self._python:
            return f"{key}{'?' * optional}: {self.name(schema)}"
        default = repr(schema["default"]) if _has(schema, "default") else "..."
        return f"{key}: {self.name(schema)}" + f" = {default}" * optional

    def name(self, schema: Any, depth: int = 0) -> str:
        unknown = "Any" if self._python else "any"
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return unknown
        if "$ref" in schema:
            return self.name(self._definitions.get(schema["$ref"].rpartition("/")[2]), depth + 1)
        if values := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
            return " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            return " | ".join(self.name(choice, depth + 1) for choice in choices)
        if fields := schema.get("properties"):
            # Quoted keys, so that a model writes record["key"] and not record.key.
            return "{" + ", ".join(f'"{key}": {self.name(each, depth + 1)}' for key, each in fields.items()) + "}"
        if schema.get("items"):
            item = self.name(schema["items"], depth + 1)
            return f"list[{item}]" if self._python else f"Array<{item}>"
        kinds: list[str] = kind if isinstance(kind := schema.get("type", unknown), list) else [kind]
        return " | ".join(PYTHON_TYPES.get(each, each) if self._python else each for each in kinds)

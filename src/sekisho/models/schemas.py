"""JSON Schemas as providers want them. The original stays the authority: what comes back is validated against it."""

import itertools
from typing import Any, NamedTuple

from sekisho.models.wire import dumps

Schema = dict[str, Any]

# Strict modes refuse schemas that are larger than this.
MAX_DEPTH, MAX_NODES, MAX_ENUM_VALUES, MAX_CHARACTERS = 10, 5000, 250, 120_000

_UNIONS = ("anyOf", "oneOf")
_COMBINATIONS = (*_UNIONS, "allOf")
_KEPT = frozenset({"type", "description", "title", "enum", "const"})
_DROPPED = frozenset({"$defs", "$schema", "$comment", "discriminator", "required", "additionalProperties"})
_INEXPRESSIBLE = frozenset({"allOf", "not", "if", "prefixItems", "patternProperties", "dependentSchemas", "$id"})
_PYTHON_TYPES: dict[str, type | tuple[type, ...]] = {
    "string": str,
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "null": type(None),
}


class StrictRules(NamedTuple):
    """Where strict modes differ. The limits count over a whole schema."""

    require_all: bool
    recursion: bool
    max_unions: int = MAX_NODES
    max_optional: int = MAX_NODES


OPENAI_STRICT = StrictRules(require_all=True, recursion=True)
ANTHROPIC_STRICT = StrictRules(require_all=False, recursion=False, max_unions=16, max_optional=24)


class _Inexpressible(Exception):
    """Strict mode has no way to say what the schema means."""


def tool_schema(schema: Schema) -> Schema:
    """A tool's schema in the shape that providers demand even outside strict mode.

    That is a plain object at the root, with `properties`, and `items` on every array.
    """
    root = {**_target(schema, schema), **{key: value for key, value in schema.items() if key != "$ref"}}
    properties: Schema = {}
    for keyword in _COMBINATIONS:
        for branch in root.pop(keyword, ()):
            properties |= _target(branch, schema).get("properties") or {}
    for keyword in ("$schema", "$ref", "enum", "const", "not"):
        root.pop(keyword, None)
    if not isinstance(root.get("required"), list):
        root.pop("required", None)
    return _with_items({**root, "type": "object", "properties": properties | (root.get("properties") or {})})


def _with_items(node: Schema) -> Schema:
    def visit(child: Any) -> Any:
        if isinstance(child, list):
            return [visit(item) for item in child]
        return _with_items(child) if isinstance(child, dict) else child

    node = dict(node)
    for keyword in node.keys() & {"items", "prefixItems", "additionalProperties", *_COMBINATIONS}:
        node[keyword] = visit(node[keyword])
    for keyword in node.keys() & {"properties", "$defs", "definitions"}:
        node[keyword] = {name: visit(child) for name, child in (node[keyword] or {}).items()}
    if "array" in _types(node):
        node.setdefault("items", {})
    return node


def without_references(schema: Schema) -> Schema:
    """A tool's schema with its definitions written out in place. One that recurs, or grows too large, keeps them."""
    nodes = itertools.count()

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if next(nodes) > MAX_NODES:
            raise _Inexpressible
        if isinstance(node.get("$ref"), str):
            return inline(_target(node, schema) | _without(node, "$ref"))
        return {key: inline(child) for key, child in node.items()}

    try:
        inlined: Schema = inline(_without(_without(schema, "$defs"), "definitions"))
    except (_Inexpressible, RecursionError):
        return schema
    return inlined


def strict_schema(schema: Schema, rules: StrictRules) -> Schema | None:
    """The schema rewritten for a strict mode, or None where that would forbid a valid answer.

    Objects are closed and constraints move into descriptions. With `require_all`, an optional property becomes a
    required one that may be null, which `drop_added_nulls` undoes.
    """
    rewriter = _Rewriter(schema, rules.require_all, rules.recursion)
    try:
        root = rewriter.rewrite({**_target(schema, schema), **_without(schema, "$ref")}, 0)
    except (_Inexpressible, RecursionError):
        return None
    if rewriter.unions > rules.max_unions or rewriter.optional > rules.max_optional:
        return None
    if rewriter.definitions:
        root["$defs"] = rewriter.definitions
    return root if root.get("type") == "object" and len(dumps(root)) <= MAX_CHARACTERS else None


class _Rewriter:
    """Inlines references, since strict modes allow nothing beside one. Only those that recur stay."""

    def __init__(self, root: Schema, require_all: bool, recursion: bool) -> None:
        self.root, self.require_all, self.recursion = root, require_all, recursion
        self.definitions: Schema = {}
        self.open_references: list[str] = []
        self.nodes = self.unions = self.optional = 0

    def rewrite(self, node: Any, depth: int) -> Schema:
        self.nodes += 1
        if not isinstance(node, dict) or node.keys() & _INEXPRESSIBLE or depth > MAX_DEPTH or self.nodes > MAX_NODES:
            raise _Inexpressible
        if "$ref" in node:
            return self._reference(node, depth)
        strict = {key: value for key, value in node.items() if key in _KEPT}
        self.unions += bool(_branches(node)) or len(_types(node)) > 1
        if branches := _branches(node):
            if "properties" in node:
                raise _Inexpressible
            strict = _without(strict, "type") | {"anyOf": [self.rewrite(branch, depth) for branch in branches]}
        elif not _types(node) or len(node.get("enum", ())) > MAX_ENUM_VALUES:
            raise _Inexpressible
        elif "object" in _types(node):
            strict |= self._object(node, depth)
        elif "array" in _types(node):
            strict["items"] = self.rewrite(node.get("items"), depth + 1)
        said = _KEPT | _DROPPED | {"properties", "items", "definitions", *_UNIONS}
        if constraints := {key: value for key, value in node.items() if key not in said and value is not None}:
            strict["description"] = f"{node.get('description', '')} {dumps(constraints).decode()}".strip()
        return strict

    def _object(self, node: Schema, depth: int) -> Schema:
        declared, required = node.get("properties"), node.get("required") or ()
        if node.get("additionalProperties", declared is None) is not False:  # A free-form dictionary.
            raise _Inexpressible
        properties = {name: self.rewrite(child, depth + 1) for name, child in (declared or {}).items()}
        if self.require_all:
            for name in properties.keys() - set(required):
                if not _fits(None, node["properties"][name], self.root):
                    properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
        names = [name for name in properties if self.require_all or name in required]
        self.optional += len(properties) - len(names)
        return {"properties": properties, "required": names, "additionalProperties": False}

    def _reference(self, node: Schema, depth: int) -> Schema:
        reference, target = node["$ref"], _target(node, self.root)
        if reference not in self.open_references:
            self.open_references.append(reference)
            inlined = self.rewrite({**target, **_without(node, "$ref")}, depth)
            self.open_references.pop()
            return inlined
        if not self.recursion:
            raise _Inexpressible
        name = reference.rpartition("/")[2].strip("#") or "root"
        if name not in self.definitions:
            self.definitions[name] = {}
            self.definitions[name] = self.rewrite(target, 0)
        return {"$ref": f"#/$defs/{name}"}


def drop_added_nulls(value: Any, node: Any, root: Schema) -> Any:
    """A strict-mode answer as the original schema would have it: without the nulls that stand for "left out"."""
    node = _target(node, root)
    if branches := _branches(node):
        branch: Schema = next((branch for branch in branches if _fits(value, branch, root)), {})
        return drop_added_nulls(value, branch, root)
    if isinstance(value, list):
        return [drop_added_nulls(item, node.get("items"), root) for item in value]
    if not isinstance(value, dict):
        return value
    properties, required = node.get("properties") or {}, node.get("required") or ()
    return {
        name: drop_added_nulls(item, properties.get(name), root)
        for name, item in value.items()
        if item is not None or name in required or _fits(None, properties.get(name), root)
    }


def _fits(value: Any, node: Any, root: Schema) -> bool:
    """Whether a value has the shape of this schema's strict form. It tells the branches of a union apart."""
    node = _target(node, root)
    if branches := _branches(node):
        return any(_fits(value, branch, root) for branch in branches)
    if node.get("const", value) != value or value not in node.get("enum", [value]):
        return False
    if not (types := _types(node)):
        return True
    if isinstance(value, list):
        return "array" in types and all(_fits(item, node.get("items"), root) for item in value)
    if isinstance(value, dict):
        properties, required = node.get("properties") or {}, node.get("required") or ()
        given = [name for name in value if value[name] is not None or name in required]
        return (
            "object" in types
            and value.keys() == properties.keys()
            and all(_fits(value[name], properties[name], root) for name in given)
        )
    return any(isinstance(value, _PYTHON_TYPES.get(name, ())) for name in types)


def _target(node: Any, root: Schema) -> Schema:
    """What a node refers to inside `root`, or the node itself. Whatever cannot be followed allows anything."""
    if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
        node = root if reference == "#" or reference.startswith("#/") else None
        for step in reference.split("/")[1:]:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def _branches(node: Schema) -> list[Any]:
    return node.get("anyOf") or node.get("oneOf") or []


def _types(node: Schema) -> list[str]:
    types = node.get("type") or []
    return types if isinstance(types, list) else [types]


def _without(node: Schema, keyword: str) -> Schema:
    return {key: value for key, value in node.items() if key != keyword}

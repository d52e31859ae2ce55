"""Tools as the linter reads them, whether they are contracts or someone else's JSON."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from sekisho.errors import DefinitionError
from sekisho.run import sizes
from sekisho.tools.contract import Tool
from sekisho.transcript import Effect, ToolSpec

MAX_DEPTH = 16


class Field(NamedTuple):
    """A parameter, or at a `depth` above 0 a field inside one. `forms` are the schemas that its value may have."""

    place: str
    name: str
    description: str
    forms: Sequence[Mapping[str, Any]]
    depth: int

    def has(self, *keywords: str) -> bool:
        return any(keyword in form for form in self.forms for keyword in keywords)

    def is_a(self, type_: str) -> bool:
        return any(type_ in _listed(form.get("type")) for form in self.forms)

    @property
    def choices(self) -> list[Any]:
        return [choice for form in self.forms for choice in _listed(form.get("enum"))]


@dataclass(frozen=True, eq=False)
class Definition:
    """`effect` and `destructive` are None where nothing tells them. JSON has no `contract`, so no usage or guards."""

    name: str
    summary: str
    schema: Mapping[str, Any]
    effect: Effect | None
    tokens: int
    destructive: bool | None = None
    contract: Tool | None = None
    built_in: bool = False

    @classmethod
    def of(cls, tool: Tool, *, built_in: bool = False) -> Self:
        return cls(tool.name, tool.summary, tool.schema, tool.effect, sizes.tokens([tool.spec]), None, tool, built_in)

    @classmethod
    def from_json(cls, given: Mapping[str, Any]) -> Self:
        body = given["function"] if isinstance(given.get("function"), Mapping) else given
        name, summary, hints = body.get("name"), body.get("description") or "", body.get("annotations") or {}
        schema: Any = next((body[key] for key in ("inputSchema", "input_schema", "parameters") if body.get(key)), {})
        if not all(map(isinstance, (name, summary, schema, hints), (str, str, Mapping, Mapping))):
            raise DefinitionError(
                f"{name or str(given)[:60]} is no tool definition. One has a name, a description, and a JSON Schema "
                "under inputSchema, input_schema or parameters."
            )
        effect: Effect | None = "read" if hints.get("readOnlyHint") else "write" if hints else None
        tokens = sizes.tokens([ToolSpec(str(name), summary, dict(schema))])
        return cls(str(name), summary, schema, effect, tokens, hints.get("destructiveHint"))

    @property
    def usage(self) -> str:
        return self.contract.usage if self.contract else ""

    @property
    def description(self) -> str:
        return f"{self.summary}\n{self.usage}".strip()

    @cached_property
    def fields(self) -> list[Field]:
        return list(self._fields(self.schema, self.name, 0, set()))

    def forms(self, schema: Any, followed: set[int] | None = None) -> list[Mapping[str, Any]]:
        """A schema's alternatives other than null, with each reference followed once."""
        followed = set() if followed is None else followed
        if not isinstance(schema, Mapping):
            return [{}]
        parts = [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(key))]
        if "$ref" in schema and id(target := self._target(str(schema["$ref"]))) not in followed:
            followed.add(id(target))
            parts.append(target)
        if not parts:
            return [] if schema.get("type") == "null" else [schema]
        own = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf", "allOf", "$ref")}
        return [{**own, **form} for part in parts for form in self.forms(part, followed)]

    def _target(self, reference: str) -> Any:
        target: Any = self.schema
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        return target

    def _fields(self, schema: Mapping[str, Any], place: str, depth: int, seen: set[int]) -> Iterator[Field]:
        properties = schema.get("properties")
        if not isinstance(properties, Mapping) or id(properties) in seen or depth > MAX_DEPTH:
            return
        seen.add(id(properties))
        for name, part in properties.items():
            forms = self.forms(part)
            described = (each.get("description") for each in (part, *forms) if isinstance(each, Mapping))
            yield Field(f"{place}.{name}", name, str(next(filter(None, described), "")).strip(), forms, depth)
            for form in forms:
                for inside in (form, *self.forms(form.get("items"))):
                    yield from self._fields(inside, f"{place}.{name}", depth + 1, seen)


class Toolset(NamedTuple):
    """What one model is shown. `names` has the steps too, and `whole` says that no other tool will be beside these."""

    tools: Sequence[Definition]
    names: Collection[str]
    instructions: str = ""
    place: str = ""
    hooked: bool = False
    whole: bool = False
    without_flow: str = ""  # The agent's name, if it has no `Flow`.
    expects_flow: bool = False  # It, or an agent that it shares a thread with, has `Seal` or `Flow`.


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]

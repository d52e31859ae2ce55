"""A tool's arguments: their schema for the model, and their validation before any guard sees them."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Protocol

import msgspec
import pydantic
import pydantic_core
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from sekisho.errors import DefinitionError, ToolError
from sekisho.text import clip

MAX_PROBLEMS = 10


class Arguments(Protocol):
    schema: dict[str, Any]

    def validate(self, args: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        """The arguments as the tool's function takes them. Raises `ToolError`, in words that a model can act on."""

    def to_json(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Validated arguments as JSON data."""


class Untitled(GenerateJsonSchema):
    """A title only repeats a name, and costs tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate(self, schema: Any, mode: Any = "validation") -> dict[str, Any]:
        generated = super().generate(schema, mode)
        for definition in (generated, *generated.get("$defs", {}).values()):
            definition.pop("title", None)
        return generated


class Parameter(msgspec.Struct):
    name: str
    annotation: Any
    default: Any = ...
    description: str | None = None


class TypedArguments:
    """Arguments described by type hints."""

    def __init__(self, tool: str, parameters: list[Parameter]) -> None:
        # Fields get neutral names, since a parameter may be called `schema`, `json` or `_private`.
        self._names = {f"field{number}": parameter.name for number, parameter in enumerate(parameters)}
        try:
            self._model, self.schema = _build(tool, parameters)
        except (pydantic.PydanticUserError, TypeError, ValueError):
            for parameter in parameters:
                _blame(tool, parameter)
            raise

    def validate(self, args: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        try:
            if from_json:
                validated = self._model.model_validate_json(pydantic_core.to_json(args))
            else:  # pydantic trusts instances, which a hook may have changed, so they are taken apart first.
                plain = _any().dump_python(args, round_trip=True)
                validated = self._model.model_validate(_by_name(plain, self._names), by_name=True)
        except ValidationError as error:
            raise ToolError(describe(error, self._names)) from None
        return {name: getattr(validated, field) for field, name in self._names.items()}

    def to_json(self, args: Mapping[str, Any]) -> dict[str, Any]:
        values = {field: args[name] for field, name in self._names.items() if name in args}
        instance = self._model.model_construct(None, **values)
        plain = instance.model_dump(mode="json", by_alias=True, round_trip=True, warnings=False)
        return _finite(plain | {name: str(args[name]) for name in args if name not in plain})


class SchemaArguments:
    """Arguments described by a JSON Schema."""

    def __init__(self, tool: str, schema: Mapping[str, Any]) -> None:
        import jsonschema_rs

        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise DefinitionError(f'Tool {tool}: its schema must describe an object, with "type": "object".')
        self.schema = {"type": "object", **schema}
        try:
            self._validator = jsonschema_rs.validator_for(self.schema, retriever=_refuse_to_fetch)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            place = "/".join(map(str, getattr(error, "instance_path", ()))) or "the top"
            raise DefinitionError(f"Tool {tool}: invalid schema at {place}: {str(error).splitlines()[0]}") from None

    def validate(self, args: Mapping[str, Any], *, from_json: bool) -> dict[str, Any]:
        plain = self.to_json(args)
        problems = [(error.instance_path, error.message) for error in self._validator.iter_errors(plain)]
        if problems:
            raise ToolError(_listed(problems))
        return plain

    def to_json(self, args: Mapping[str, Any]) -> dict[str, Any]:
        return _finite(pydantic_core.to_jsonable_python(dict(args)))


def describe(error: ValidationError, names: Mapping[str, str] | None = None) -> str:
    """A validation error in a few lines, without the links and types that pydantic adds."""
    return _listed(
        ([(names or {}).get(str(part), part) for part in problem["loc"]], problem["msg"])
        for problem in error.errors(include_url=False, include_input=False)
    )


def _listed(problems: Iterable[tuple[Iterable[object], str]]) -> str:
    lines = [clip(f"{'.'.join(map(str, path))}: {message}".removeprefix(": "), 500) for path, message in problems]
    more = len(lines) - MAX_PROBLEMS
    return "; ".join(lines[:MAX_PROBLEMS] + ([f"and {more} more"] if more > 0 else []))


def _build(tool: str, parameters: list[Parameter]) -> tuple[type[pydantic.BaseModel], dict[str, Any]]:
    fields: dict[str, Any] = {}
    for number, parameter in enumerate(parameters):
        described: dict[str, Any] = {"description": parameter.description} if parameter.description else {}
        annotation = Annotated[parameter.annotation, Field(alias=parameter.name, **described)]  # type: ignore[name-defined]
        fields[f"field{number}"] = (annotation, parameter.default)
    model = pydantic.create_model(tool, __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)
    return model, model.model_json_schema(schema_generator=Untitled)


def _blame(tool: str, parameter: Parameter) -> None:
    try:
        _build(tool, [parameter])
    except (pydantic.PydanticUserError, TypeError, ValueError) as error:
        raise DefinitionError(
            f"Tool {tool}: parameter {parameter.name} has the type {parameter.annotation!r}, which a model cannot "
            f"write as JSON. Use plain types, enums, dataclasses or pydantic models. ({str(error).split('. ')[0]})"
        ) from None


def _by_name(args: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Fields are accepted by name for the sake of nested models, which must not let our own neutral names in."""
    if unknown := [name for name in args if name not in names.values()]:
        raise ToolError(_listed(([name], "Extra inputs are not permitted") for name in unknown))
    return dict(args)


def _finite(args: dict[str, Any]) -> dict[str, Any]:
    """NaN compares false with everything, so it would slip under any limit that a guard sets."""
    for name, value in args.items():
        unseen = [value]
        while unseen:
            item = unseen.pop()
            if isinstance(item, float) and not math.isfinite(item):
                raise ToolError(f"{name}: Input should be a finite number")
            if isinstance(item, dict | list):
                unseen.extend(item.values() if isinstance(item, dict) else item)
    return args


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError("a $ref outside the schema is never fetched; copy its target into $defs")


@functools.cache
def _any() -> TypeAdapter[Any]:
    return TypeAdapter(Any)

"""A tool's arguments: their schema for the model, and their validation before any guard sees them."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Protocol

import msgspec
import pydantic
import pydantic_core
from pydantic import ConfigDict, Field, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from sekisho.errors import DefinitionError, ToolError
from sekisho.text import clip
from sekisho.tools.classes import adapter_for
from sekisho.tools.data import NoDataError, sets_sorted, to_data
from sekisho.tools.marks import Fields
from sekisho.tools.recheck import Kept, validator_for_code
from sekisho.tools.shapes import MASK, NEVER_STORED, TAG, Lost, LostError, MisfitError, is_tagged, within
from sekisho.tools.stored import shape_of
from sekisho.tools.structures import decode_structures

MAX_PROBLEMS = 10
_WRONG_CLASS = frozenset({"model_type", "dataclass_type", "dict_type", "model_attributes_type"})


class Arguments(Protocol):
    schema: dict[str, Any]
    annotation: Any  # The type of them all, as one object.

    def validate(self, args: Mapping[str, Any], *, from_json: bool, keep: Collection[str] = ()) -> dict[str, Any]:
        """The arguments as the tool's function takes them. Raises `ToolError`, in words that a model can act on.

        Among arguments from code, instances are checked but not transformed, and those named in `keep` are left alone.
        """

    def to_json(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Validated arguments as JSON data, the same in every process. A secret is masked."""

    def restore(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that `to_json` was given, not validated again. Raises `ToolError` where they cannot be had."""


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
        numbered = [(f"field{number}", parameter) for number, parameter in enumerate(parameters)]
        self._names = {field: parameter.name for field, parameter in numbered}
        try:
            self._model, self.schema = _build(tool, parameters)
        except (pydantic.PydanticUserError, TypeError, ValueError):
            for parameter in parameters:
                _blame(tool, parameter)
            raise
        self._fields = {parameter.name: self._model.model_fields[field] for field, parameter in numbered}
        self.annotation: Any = Fields({parameter.name: parameter.annotation for parameter in parameters})
        self._shapes = {parameter.name: shape_of(parameter.annotation) for parameter in parameters}

    def validate(self, args: Mapping[str, Any], *, from_json: bool, keep: Collection[str] = ()) -> dict[str, Any]:
        if keep:
            args = {name: Kept(value) if name in keep else value for name, value in args.items()}
        try:
            values = self._from_json(args) if from_json else self._from_code(args)
        except ValidationError as error:
            raise ToolError(describe(error, self._names)) from None
        return {name: values[field] for field, name in self._names.items()}

    def _from_json(self, args: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return vars(self._model.model_validate_json(pydantic_core.to_json(args)))
        except ValidationError:
            if (decoded := decode_structures(args, self.schema)) == args:
                raise
        return vars(self._model.model_validate_json(pydantic_core.to_json(decoded)))

    def _from_code(self, args: Mapping[str, Any]) -> dict[str, Any]:
        # Fields are accepted by name for the sake of nested models, which must not let our own neutral names in.
        if unknown := [name for name in args if name not in self._fields]:
            raise ToolError(_listed(([name], "Extra inputs are not permitted") for name in unknown))
        try:
            validated = self._for_code.validate_python(dict(args), by_name=True)
        except ValidationError as error:
            # An instance may stand where a dict is expected, or another class with the same fields.
            foreign = {str(problem["loc"][0]) for problem in error.errors() if problem["type"] in _WRONG_CLASS}
            if not foreign:
                raise
            apart = {name: adapter_for(Any).dump_python(args[name], round_trip=True) for name in foreign & args.keys()}
            validated = self._for_code.validate_python({**args, **apart}, by_name=True)
        return dict(validated[0])

    @functools.cached_property
    def _for_code(self) -> pydantic_core.SchemaValidator:
        return validator_for_code(self._model)

    def to_json(self, args: Mapping[str, Any]) -> dict[str, Any]:
        plain = {}
        for name, field in self._fields.items():
            value = args[name] if name in args else field.get_default(call_default_factory=True, validated_data={})
            if name in self._odd_defaults and value is field.default:
                plain[name] = self._odd_defaults[name]
            elif value is not pydantic_core.PydanticUndefined:
                plain[name] = self._shapes[name].dump(value)
        return _finished(plain | {name: str(args[name]) for name in args if name not in plain})

    def restore(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        if changed := sorted(recorded.keys() ^ self._fields.keys()):
            raise ToolError(f"The tool's parameters have changed since the call was recorded: {', '.join(changed)}.")
        return {name: self._restored(name, recorded[name]) for name in self._fields}

    def _restored(self, name: str, data: Any) -> Any:
        if name in self._odd_defaults and data == self._odd_defaults[name] and data != MASK:
            return self._fields[name].default
        try:
            return within(name, self._shapes[name], data)
        except (MisfitError, LostError) as error:
            raise ToolError(f"The recorded arguments cannot be restored: {error}.") from None

    @functools.cached_property
    def _odd_defaults(self) -> dict[str, Any]:
        """As JSON, the defaults that are not of their parameters' types. They need no tag: the function has them."""
        defaults = {name: field.default for name, field in self._fields.items()}
        given = {name: value for name, value in defaults.items() if value is not pydantic_core.PydanticUndefined}
        return {
            name: _default_as_json(value) for name, value in given.items() if is_tagged(self._shapes[name].dump(value))
        }


class SchemaArguments:
    """Arguments described by a JSON Schema."""

    annotation: Any = Any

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

    def validate(self, args: Mapping[str, Any], *, from_json: bool, keep: Collection[str] = ()) -> dict[str, Any]:
        plain = self.to_json(args)
        if self._validator.is_valid(plain):
            return plain
        plain = self.to_json(decode_structures(plain, self.schema)) if from_json else plain
        problems = [(error.instance_path, error.message) for error in self._validator.iter_errors(plain)]
        if problems:
            raise ToolError(_listed(problems))
        return plain

    def to_json(self, args: Mapping[str, Any]) -> dict[str, Any]:
        plain = pydantic_core.to_jsonable_python(dict(args))
        return _finished(plain if plain == args else sets_sorted(plain, adapter_for(Any).dump_python(dict(args))))

    def restore(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        return self.to_json(recorded)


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


def _default_as_json(default: Any) -> Any:
    try:
        return to_data(default)
    except NoDataError:
        return "(default)"


def _finished(args: dict[str, Any]) -> dict[str, Any]:
    return {name: value if type(value) in (str, int) else _settled(name, value) for name, value in args.items()}


def _settled(name: str, data: Any) -> Any:
    """The data as a journal will give it back, so that a call is the same before and after a pause."""
    if isinstance(data, Lost):
        return MASK if data["why"] == NEVER_STORED else dict(data)
    # NaN compares false with everything, so it would slip under any limit that a guard sets.
    number = float(data["value"]) if is_tagged(data) and data[TAG] == "float" else data
    if isinstance(number, float) and not math.isfinite(number):
        raise ToolError(f"{name}: Input should be a finite number")
    if isinstance(data, dict):
        return {key: _settled(name, item) for key, item in data.items()}
    return [_settled(name, item) for item in data] if isinstance(data, list) else data


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError("a $ref outside the schema is never fetched; copy its target into $defs")

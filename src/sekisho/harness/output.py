"""The type of an answer: its schema for the model, and the check of what comes back."""

import functools
import re
from typing import Any

import msgspec
import pydantic
import pydantic_core

from sekisho.errors import DefinitionError, ToolError
from sekisho.tools.arguments import SchemaArguments, Untitled, describe
from sekisho.transcript import OutputSpec

_WRAPPED = "answer"
_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)


class Output:
    """Plain text."""

    spec: OutputSpec | None = None

    def parse(self, text: str) -> Any:
        """The answer in a reply's text. Raises `ToolError`, in words for the model."""
        return text

    def check(self, value: Any) -> Any:
        """An answer that came from code, such as a final tool's result."""
        return value

    def dump(self, value: Any) -> Any:
        return pydantic_core.to_jsonable_python(value, fallback=str, bytes_mode="base64")

    def load(self, stored: Any) -> Any:
        return stored


class Typed(Output):
    """Any type that pydantic validates. Providers want an object at the root, so other types are wrapped in one."""

    def __init__(self, type_: Any) -> None:
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(type_)
            schema = self._adapter.json_schema(schema_generator=Untitled)
        except pydantic.PydanticUserError as error:
            raise DefinitionError(f"output={type_!r} is not a type that a model can write as JSON: {error}") from None
        self._wrapped = "properties" not in schema
        name = re.sub(r"[^a-zA-Z0-9_-]", "_", getattr(type_, "__name__", "output"))[:64]
        if self._wrapped:
            definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            wrapper = {"type": "object", "required": ["value"], "additionalProperties": False}
            name, schema = _WRAPPED, {**wrapper, "properties": {"value": schema}, **definitions}
        self.spec = OutputSpec(name, schema)

    def parse(self, text: str) -> Any:
        return self.load(_unwrap(_json_in(text), self._wrapped))

    def check(self, value: Any) -> Any:
        try:
            return self._adapter.validate_python(value)
        except pydantic.ValidationError as error:
            raise ToolError(describe(error)) from None

    def dump(self, value: Any) -> Any:
        return self._adapter.dump_python(value, mode="json", by_alias=True, round_trip=True)

    def load(self, stored: Any) -> Any:
        try:
            return self._adapter.validate_json(msgspec.json.encode(stored))
        except pydantic.ValidationError as error:
            raise ToolError(describe(error)) from None


class Stored(Output):
    """For a run resumed by a process that was not told its output type: JSON data that fits the recorded schema."""

    def __init__(self, spec: OutputSpec) -> None:
        self.spec, self._wrapped = spec, spec.name == _WRAPPED
        self._schema = SchemaArguments(spec.name, spec.schema)

    def parse(self, text: str) -> Any:
        value = _unwrap(_json_in(text), self._wrapped)
        whole = {"value": value} if self._wrapped else value
        if not isinstance(whole, dict):
            raise ToolError("it must be a JSON object")
        self._schema.validate(whole, from_json=True)
        return value


TEXT = Output()


def output_for(type_: Any) -> Output:
    if type_ is None or type_ is str:
        return TEXT
    try:
        return _typed(type_)
    except TypeError:  # Not hashable, or not valid, which building it again reports.
        return Typed(type_)


_typed = functools.lru_cache(maxsize=256)(Typed)


def _json_in(text: str) -> Any:
    """Models without native structured output like to put their JSON in a fenced block."""
    fenced = None if text.lstrip().startswith(("{", "[", '"')) else _FENCED.search(text)
    try:
        return msgspec.json.decode(fenced[1] if fenced else text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ToolError(f"it must be JSON and nothing else ({error})") from None


def _unwrap(data: Any, wrapped: bool) -> Any:
    return data["value"] if wrapped and isinstance(data, dict) and data.keys() == {"value"} else data

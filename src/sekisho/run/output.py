"""The type of an answer: its schema for the model, and the check of what comes back."""

import functools
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import pydantic

from sekisho.errors import DefinitionError, RestoreError, ToolError
from sekisho.tools.arguments import SchemaArguments, Untitled, describe
from sekisho.tools.data import to_data
from sekisho.tools.find_json import find_json
from sekisho.tools.recheck import validate_again
from sekisho.tools.shapes import LostError, MisfitError
from sekisho.tools.stored import lost_in, shape_of
from sekisho.tools.structures import decode_structures
from sekisho.transcript import OutputSpec

Origin = Literal["", "reply", "tool", "unvalidated"]

_WRAPPED = "answer"


class Output:
    """Plain text."""

    spec: OutputSpec | None = None

    @property
    def is_wrapped(self) -> bool:
        return self.spec is not None and self.spec.name == _WRAPPED

    def parse(self, text: str) -> Any:
        """The answer in a reply's text. Raises `ToolError`, in words for the model."""
        return text

    def check(self, value: Any, *, validated: bool = False) -> Any:
        """An answer that came from code, such as a final tool's result. One that was `validated` is not transformed."""
        return value

    def unwrap(self, data: Any) -> Any:
        """JSON data as a model wrote it, without the object that was only there for the provider."""
        return _unwrap(data, self.is_wrapped)

    def dump(self, value: Any) -> Any:
        return value if type(value) is str and value.isascii() else to_data([value])[0]

    def load(self, stored: Any) -> Any:
        """The answer that `dump` was given. Raises `RestoreError` where that cannot be had."""
        return stored

    def origin(self, value: Any, stored: Any, source: Origin) -> Origin:
        """Where to restore an answer from, if `load` is not enough. `source` is where it came from, unchanged."""
        return source if source == "tool" and type(value) is not str else ""

    def validate(self, data: Any) -> Any:
        """The answer that this JSON data from a model stands for. Raises `ToolError`."""
        return data


class Typed(Output):
    """Any type that pydantic validates. Providers want an object at the root, so other types are wrapped in one."""

    def __init__(self, type_: Any) -> None:
        if isinstance(type_, Mapping):
            raise DefinitionError(f"output= takes a type, such as a pydantic model or list[int], not {type_!r}.")
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(type_)
            schema = self._adapter.json_schema(schema_generator=Untitled)
        except Exception as error:
            raise DefinitionError(f"output={type_!r} is not a type that a model can write as JSON: {error}") from None
        self._type, self._shape, self._wrapped = type_, shape_of(type_), "properties" not in schema
        name = re.sub(r"[^a-zA-Z0-9_-]", "_", getattr(type_, "__name__", "output"))[:64]
        if self._wrapped:
            definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            wrapper = {"type": "object", "required": ["value"], "additionalProperties": False}
            name, schema = _WRAPPED, {**wrapper, "properties": {"value": schema}, **definitions}
        self.spec = OutputSpec(name, schema)

    def parse(self, text: str) -> Any:
        data = _answer_in(text, self._wrapped)
        try:
            return self.validate(data)
        except ToolError:
            assert self.spec
            whole = decode_structures({"value": data} if self._wrapped else data, self.spec.schema)
            if (decoded := _unwrap(whole, self._wrapped)) == data:
                raise
        return self.validate(decoded)

    def validate(self, data: Any) -> Any:
        try:
            return self._adapter.validate_json(msgspec.json.encode(data))
        except pydantic.ValidationError as error:
            raise ToolError(describe(error)) from None

    def check(self, value: Any, *, validated: bool = False) -> Any:
        try:
            return validate_again(self._type, value, validated=validated)
        except pydantic.ValidationError as error:
            raise ToolError(describe(error)) from None

    def dump(self, value: Any) -> Any:
        return self._shape.dump(value)

    def origin(self, value: Any, stored: Any, source: Origin) -> Origin:
        return source if source == "reply" and any(lost_in(stored)) else ""

    def load(self, stored: Any) -> Any:
        try:
            return self._shape.load(stored)
        except LostError as error:
            raise RestoreError(f"The recorded answer cannot be restored: {error}.") from None
        except MisfitError:  # The type has changed since, and its validators may know the old form.
            pass
        try:
            return self.validate(stored)
        except ToolError as error:
            raise RestoreError(
                f"The recorded answer does not fit {self._type!r}: {error}. Pass the type that the run had, as output=."
            ) from None


class Stored(Output):
    """For a run resumed by a process that was not told its output type: JSON data that fits the recorded schema."""

    def __init__(self, spec: OutputSpec) -> None:
        self.spec, self._wrapped = spec, spec.name == _WRAPPED
        self._schema = SchemaArguments(spec.name, spec.schema)

    def parse(self, text: str) -> Any:
        value = _answer_in(text, self._wrapped)
        whole = {"value": value} if self._wrapped else value
        if not isinstance(whole, dict):
            raise ToolError("it must be a JSON object")
        return _unwrap(self._schema.validate(whole, from_json=True), self._wrapped)

    def origin(self, value: Any, stored: Any, source: Origin) -> Origin:
        return "unvalidated"


TEXT = Output()


def output_for(type_: Any) -> Output:
    if type_ is None or type_ is str:
        return TEXT
    try:
        return _typed(type_)
    except TypeError:  # Not hashable, or not valid, which building it again reports.
        return Typed(type_)


_typed = functools.lru_cache(maxsize=256)(Typed)


def json_in_reply(text: str, output: Output) -> Any:
    return _answer_in(text, output.is_wrapped)


def _answer_in(text: str, wrapped: bool) -> Any:
    return _unwrap(find_json(text, arrays=wrapped), wrapped)


def _unwrap(data: Any, wrapped: bool) -> Any:
    return data["value"] if wrapped and isinstance(data, dict) and data.keys() == {"value"} else data

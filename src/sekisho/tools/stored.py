"""Typed values as JSON for the journal, and back as equal values: arguments, results, answers and state.

Serializing and validating is no round trip. An alias may differ on the way in and out, an excluded field is gone, and
a validator that turns dollars into cents does so twice. So a value is written field by field, and is read by its
declared types alone, without the user's validators. The JSON is what pydantic would write, with sets in order. Where
that would be read as something else, as a date in a `date | str` would, it is tagged:

    {"$sekisho": "date", "value": "2027-01-02"}

The tag is a type's name, or the number of a union's member, or "pairs" for a mapping with odd keys. "lost" stands in
for what cannot be stored, such as a secret, and reading it raises `LostError`.
"""

import collections
import collections.abc
import contextlib
import enum
import functools
import sys
import types
import typing
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import typing_extensions
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from sekisho.tools import classes, shapes
from sekisho.tools.composites import Choice, Entries, Items
from sekisho.tools.shapes import Lost, MisfitError, Shape, is_tagged, within

_CONCRETE: dict[Any, Any] = {
    **dict.fromkeys([list, collections.abc.Sequence, collections.abc.MutableSequence], list),
    **dict.fromkeys([set, collections.abc.MutableSet], set),
    **dict.fromkeys([frozenset, collections.abc.Set], frozenset),
    **dict.fromkeys([dict, collections.abc.Mapping, collections.abc.MutableMapping], dict),
    **{kind: kind for kind in (collections.deque, collections.OrderedDict, collections.Counter)},
    collections.defaultdict: collections.defaultdict,
    collections.abc.Iterable: list,
    collections.abc.Collection: list,
}


class Style(NamedTuple):
    """`loose` is for what tools return, which nothing has validated.

    Outside classes, it makes JSON data of what has no declared type, and refuses what is not of its declared type.
    """

    by_alias: bool = True
    loose: bool = False
    enum_values: bool = False


def shape_of(annotation: Any, style: Style = Style()) -> Shape:  # noqa: B008 - it is immutable
    try:
        hash(annotation)
    except TypeError:
        return _build(annotation, style)
    return _cached(annotation, style, repr(annotation))  # Unions are equal in any order, and are numbered in theirs.


@functools.lru_cache(maxsize=2048)
def _cached(annotation: Any, style: Style, spelling: str) -> Shape:
    return _build(annotation, style)


def lost_in(data: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The place of each part that could not be stored, and why."""
    if is_tagged(data) and data[shapes.TAG] == "lost":
        yield path.removeprefix("."), data["why"]
    elif isinstance(data, dict | list):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from lost_in(item, f"{path}.{key}")


def has_tags(data: Any) -> bool:
    if isinstance(data, dict):
        return shapes.TAG in data or any(map(has_tags, data.values()))
    return isinstance(data, list) and any(map(has_tags, data))


def _build(annotation: Any, style: Style) -> Shape:
    shape = _choose(annotation, style)
    if not hasattr(shape, "shape_of"):
        shape.loose = style.loose
        shape.shape_of = functools.partial(shape_of, style=Style(style.by_alias))
    return shape


def _choose(annotation: Any, style: Style) -> Shape:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        if any(map(classes.is_serializer, arguments[1:])):
            return _leaf(shapes.Serialized, annotation, style)
        return shape_of(arguments[0], style)
    if origin in (typing.Union, types.UnionType):
        return Choice([shape_of(each, style) for each in arguments])
    if isinstance(origin, typing.NewType):
        return shape_of(origin.__supertype__, style)
    if origin in (Any, object, pydantic.JsonValue) or isinstance(origin, typing.TypeVar | typing.ForwardRef | str):
        return shapes.Data() if style.loose else shapes.Anything()
    if type(origin).__name__ == "TypeAliasType":
        return Alias(annotation, style)
    if origin is tuple:
        fixed = bool(arguments) and arguments[-1] is not ...
        return Items(tuple, [shape_of(each, style) for each in arguments or [Any] if each is not ...], fixed=fixed)
    if isinstance(origin, type) and origin in _CONCRETE:
        return _container(_CONCRETE[origin], arguments, style)
    if isinstance(origin, type):
        return _class(annotation, origin, style)
    return _leaf(shapes.Leaf, type(None) if annotation is None else annotation, style)


def _class(annotation: Any, kind: Any, style: Style) -> Shape:
    if issubclass(kind, shapes.SECRETS):
        return shapes.Secret(annotation)
    if classes.has_model_serializer(kind):
        return _leaf(shapes.Serialized, annotation, style)
    if issubclass(kind, pydantic.RootModel):
        return Root(annotation, style)
    if classes.has_fields(kind) or typing_extensions.is_typeddict(kind):
        return Fields(annotation, style)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return Items(kind, _Lazily(lambda: Fields(annotation, style).shapes.values()), fixed=True)
    if issubclass(kind, enum.Enum) and style.enum_values:
        return shapes.Leaf(Literal[tuple(member.value for member in kind)])
    return _leaf(shapes.Leaf, annotation, style)


def _leaf(make: type[shapes.Leaf], annotation: Any, style: Style) -> Shape:
    try:
        return make(annotation)
    except (pydantic.PydanticUserError, TypeError):  # A type that pydantic does not know, such as a table.
        return shapes.Data() if style.loose else shapes.Anything()


def _container(kind: Any, arguments: tuple[Any, ...], style: Style) -> Shape:
    first, second, *_ = *arguments, Any, Any
    if not issubclass(kind, dict):
        return Items(kind, [shape_of(first, style)])
    make = kind
    if kind is collections.defaultdict:
        make = functools.partial(kind, typing.get_origin(second) or second)
    values = int if kind is collections.Counter else second
    return Entries(kind, shape_of(first, style), shape_of(values, style), make)


def _substituted(annotation: Any, generic: Any) -> Any:
    """An annotation from inside `Box[int]`, with int in place of its type variable."""
    origin = typing.get_origin(generic)
    variables = getattr(origin, "__type_params__", None) or getattr(origin, "__parameters__", ())
    given = dict(zip(variables, typing.get_args(generic), strict=False))
    if isinstance(annotation, typing.TypeVar):
        return given.get(annotation, annotation)
    if given and typing.get_origin(annotation) and (own := getattr(annotation, "__parameters__", ())):
        return annotation[tuple(given.get(each, each) for each in own)]
    return annotation


class _Lazily(collections.abc.Sequence[Shape]):
    """Shapes that are made when first used, since a type may contain itself."""

    def __init__(self, make: typing.Callable[[], Iterable[Shape]]) -> None:
        self._made = functools.cache(lambda: list(make()))

    def __getitem__(self, index: Any) -> Any:
        return self._made()[index]

    def __len__(self) -> int:
        return len(self._made())


class Alias(Shape):
    """A type that has been given a name, by which it may contain itself."""

    def __init__(self, annotation: Any, style: Style) -> None:
        self._annotation, self._style = annotation, style

    @functools.cached_property
    def _shape(self) -> Shape:
        alias = typing.get_origin(self._annotation) or self._annotation
        holder = types.SimpleNamespace(__annotations__={"value": alias.__value__})
        module = getattr(sys.modules.get(alias.__module__), "__dict__", {})
        try:
            value = typing.get_type_hints(holder, module, {alias.__name__: alias}, include_extras=True)["value"]
        except NameError:
            return _build(Any, self._style)
        return shape_of(_substituted(value, self._annotation), self._style)

    def write(self, value: Any) -> Any:
        return self._shape.write(value)

    def read(self, data: Any) -> Any:
        return self._shape.read(data)

    def load(self, data: Any) -> Any:
        return self._shape.load(data)

    def recognises(self, data: Any) -> bool:
        return self._shape.recognises(data)

    def classes(self) -> Iterable[type]:
        return self._shape.classes()


class Fields(Shape):
    """A pydantic model, dataclass, msgspec struct or TypedDict."""

    def __init__(self, annotation: Any, style: Style) -> None:
        self.kind, self._annotation = typing.get_origin(annotation) or annotation, annotation
        self._is_dict = typing_extensions.is_typeddict(self.kind)
        config = classes.config_of(self.kind)
        self._style = Style(style.by_alias, style.loose and self._is_dict, config.get("use_enum_values", False))
        self._takes_extras = config.get("extra") == "allow"

    @functools.cached_property
    def _fields(self) -> dict[str, FieldInfo]:
        return classes.fields_of(self.kind)

    @functools.cached_property
    def _serialized(self) -> set[str]:
        return classes.serialized_fields(self.kind, self._fields)

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        by_alias = self._style.by_alias
        return {name: (by_alias and field.serialization_alias) or name for name, field in self._fields.items()}

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        found = {}
        for name, field in self._fields.items():
            annotation = _substituted(field.annotation, self._annotation)
            if any(map(classes.is_serializer, field.metadata)):
                annotation = Annotated[annotation, *field.metadata]
            found[name] = shape_of(annotation, self._style)
        return found

    def write(self, value: Any) -> Any:
        generic = getattr(self.kind, "__pydantic_generic_metadata__", {}).get("origin")
        if type(value) not in ((dict,) if self._is_dict else (self.kind, generic)):
            raise MisfitError
        values = value if self._is_dict else classes.values_of(value)
        if shapes.TAG in values or (self._is_dict and not all(type(key) is str for key in values)):
            raise MisfitError
        data = {self._keys.get(name, name): self._dump_field(value, name, item) for name, item in values.items()}
        if self._serialized:
            self._mark_what_is_lost(values, data)
        return data

    def _dump_field(self, instance: Any, name: str, value: Any) -> Any:
        if name not in self._fields:
            return self.shape_of(Any).dump(value)
        if name in self._serialized:
            options: dict[str, Any] = {"by_alias": False, "round_trip": True, "warnings": False}
            return (
                classes.adapter_for(self.kind).dump_python(instance, mode="json", include={name}, **options).get(name)
            )
        return None if value is None and self._fields[name].default is None else self.shapes[name].dump(value)

    def _mark_what_is_lost(self, values: dict[str, Any], data: dict[str, Any]) -> None:
        back = {}
        with contextlib.suppress(Exception):
            back = self._read_values(data)
        for name in self._serialized & values.keys():
            if name not in back or not classes.same(back[name], values[name]):
                data[self._keys[name]] = Lost(values[name], shapes.NOT_UNDONE, data[self._keys[name]])

    def read(self, data: Any) -> Any:
        if not isinstance(data, dict):
            raise MisfitError("Input should be an object")
        values = self._read_values(data)
        return values if self._is_dict else classes.construct(self.kind, values)

    def _read_values(self, data: dict[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        written = {}
        for name, field in self._fields.items():
            key = self._keys[name]
            if key not in data:
                values |= self._default(name, field, values)
            elif name in self._serialized and not is_tagged(data[key]):
                written[name] = data[key]
            else:
                is_unset = data[key] is None and field.default is None
                values[name] = None if is_unset else within(key, self.shapes[name], data[key])
        if self._takes_extras or self._is_dict:
            own = set(self._keys.values())
            values |= {key: within(key, self.shape_of(Any), item) for key, item in data.items() if key not in own}
        if written:
            values |= self._validated(values, written)
        return values

    def _default(self, name: str, field: FieldInfo, values: dict[str, Any]) -> dict[str, Any]:
        """For a field that the class has gained since."""
        if self._is_dict and name not in self.kind.__required_keys__:
            return {}
        if (default := field.get_default(call_default_factory=True, validated_data=values)) is PydanticUndefined:
            raise MisfitError(f"{self._keys[name]}: Field required")
        return {name: default}

    def _validated(self, values: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
        try:
            instance = classes.adapter_for(self.kind).validate_python(
                classes.copied(values | written), strict=False, by_alias=False, by_name=True
            )
        except pydantic.ValidationError as error:
            raise MisfitError(f"{', '.join(written)}: {error.errors()[0]['msg']}") from None
        return {name: getattr(instance, name) for name in written}

    def recognises(self, data: Any) -> bool:
        if not isinstance(data, dict) or is_tagged(data):
            return False
        keys = set(self._keys.values())
        required = {self._keys[name] for name in self.kind.__required_keys__} if self._is_dict else keys
        if not required <= data.keys() or not (self._takes_extras or data.keys() <= keys):
            return False
        # Only a look at the top, which is where a union's members differ. A deep one would be repeated at each level.
        leaves = (name for name, shape in self.shapes.items() if type(shape) is shapes.Leaf)
        parts = ((name, data.get(self._keys[name])) for name in leaves if name not in self._serialized)
        return all(part is None or is_tagged(part) or self.shapes[name].recognises(part) for name, part in parts)

    def classes(self) -> Iterable[type]:
        family = [] if self._is_dict else [self.kind]
        for kind in family:
            family += kind.__subclasses__()
        return family


class Root(Fields):
    """A `RootModel`, which is written as its one value."""

    def write(self, value: Any) -> Any:
        data = super().write(value)["root"]
        return {shapes.TAG: self.kind.__name__, "value": data} if is_tagged(data) else data

    def read(self, data: Any) -> Any:
        return super().read({"root": data})

    def recognises(self, data: Any) -> bool:
        return self.shapes["root"].recognises(data)

"""Marks on the parts of a tool's arguments and result, and finding the marked parts in JSON data.

A mark is given in a type, as `Annotated[str, Grounded]`, or by a path such as "legs.flight". Where data has another
shape than was declared, all of it counts as marked.
"""

import re
import types
import typing
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, NamedTuple, TypeVar

import typing_extensions

Path = tuple[str | int, ...]

EVERY = "*"
MAX_LISTS = 20  # An alias can be a list of itself.


@dataclass(frozen=True, repr=False)
class Mark:
    name: str

    def __repr__(self) -> str:
        return self.name.capitalize()


Grounded = Mark("grounded")
"""Marks a parameter that must not be invented: the user gave its value, or a tool returned it."""
Trusted = Mark("trusted")
"""Marks a parameter that untrusted content must not choose, such as a recipient, an amount or a URL."""
Untrusted = Mark("untrusted")
"""Marks a field of a result that an outsider can write, or a parameter that may take such content."""
Private = Mark("private")
"""Marks a field of a result that must not get out."""

_BY_NAME = {repr(mark): mark for mark in (Grounded, Trusted, Untrusted, Private)}
_SCALARS = (str, int, float, bool, type(None))
_QUALIFIERS = {"Required", "NotRequired", "ReadOnly", "Final"}


class _Route(NamedTuple):
    """The steps of a path that are still to be taken to its mark."""

    steps: tuple[str, ...]
    mark: Mark


class Fields(NamedTuple):
    """Stands for the type of an object with these fields, such as a function's arguments."""

    types: Mapping[str, Any]


def by_path(paths: Iterable[str], mark: Mark) -> list[Any]:
    """Paths, as `Marks` takes them."""
    return [_Route(tuple(path.split(".")), mark) for path in paths]


class Marks:
    """The marks at one place in some data and below it, read from all the types and paths that lead there."""

    def __init__(self, annotations: Iterable[Any]) -> None:
        forms = [form for annotation in annotations for form in _forms(annotation)]
        self._own = frozenset(form for form in forms if isinstance(form, Mark))
        self._routes = [form for form in forms if isinstance(form, _Route)]
        self._inner: defaultdict[str, list[Any]] = defaultdict(list)
        for form in forms:
            for key, annotation in _parts(form):
                self._inner[key].append(annotation)
        self._is_typed = any(not isinstance(each, _Route) for group in self._inner.values() for each in group)
        self._forms = forms
        self._known: dict[tuple[str, bool], Marks] = {}

    @cached_property
    def anywhere(self) -> frozenset[Mark]:
        return frozenset(form for form in self._all_forms if isinstance(form, Mark))

    @cached_property
    def classes(self) -> frozenset[type]:
        kinds = (typing.get_origin(form) or form for form in self._all_forms)
        return frozenset(kind for kind in kinds if isinstance(kind, type))

    @cached_property
    def _all_forms(self) -> list[Any]:
        queue, seen = list(self._forms), {}
        for form in queue:
            if (key := (id(typing.get_origin(form) or form), repr(form))) not in seen:  # Types can hold themselves.
                seen[key] = form
                queue += [inner for _, annotation in _parts(form) for inner in _forms(annotation)]
        return list(seen.values())

    def find(self, data: Any, path: Path = ()) -> Iterator[tuple[Path, Any, frozenset[Mark]]]:
        """The outermost parts of the data that are marked, each with all the marks on it and inside it."""
        if data is None or not self.anywhere:
            return
        if self._own or not self._fits(data):
            yield path, data, self.anywhere
            return
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from self._part(key).find(item, (*path, key))

    def at(self, path: Path) -> frozenset[Mark]:
        """The marks that bear on the part at a path: those on it, inside it, and on whatever holds it."""
        if not path or (self._is_typed and not self._inner.keys() & {str(path[0]), EVERY}):
            return self.anywhere
        return self._own | self._part(path[0]).at(path[1:])

    def covers(self, path: Path, mark: Mark) -> bool:
        """Whether the part at a path has a mark as a whole."""
        return mark in self._own or (bool(path) and self._part(path[0]).covers(path[1:], mark))

    def values(self, data: Any, mark: Mark, path: Path = ()) -> Iterator[tuple[Path, Any]]:
        """Each string, number and boolean in the data that a mark bears on."""
        if mark not in self.at(path) or data is None:
            return
        if isinstance(data, dict | list):
            for key, item in data.items() if isinstance(data, dict) else enumerate(data):
                yield from self.values(item, mark, (*path, key))
        else:
            yield path, data

    def _fits(self, data: Any) -> bool:
        if isinstance(data, list):
            return bool(self._routes) or self._inner.keys() >= {EVERY} or _positions(data) <= self._inner.keys()
        if not isinstance(data, dict):
            return False
        if EVERY in self._inner or not data:
            return True
        return data.keys() <= self._inner.keys() if self._is_typed else not data.keys().isdisjoint(self._inner)

    def _part(self, key: str | int) -> "Marks":
        name, is_item = str(key) if str(key) in self._inner else EVERY, isinstance(key, int)
        if (name, is_item) not in self._known:
            annotations = [each for step in {name, EVERY} for each in self._inner.get(step, ())]
            if is_item:  # A path need not say that it goes through a list.
                annotations += [each for each in self._routes if not _is_index(each.steps[0])]
            self._known[name, is_item] = Marks(annotations)
        return self._known[name, is_item]


def rules_out(annotation: Any, steps: Sequence[str], lists: int = 0) -> bool:
    """Whether a type shows that no value of it has a part at this path. `lists` counts those gone through."""

    def form_rules_out(form: Any) -> bool:
        kind, parts = typing.get_origin(form) or form, list(_parts(form))
        if kind is type(None) or isinstance(form, Mark):
            return True
        if kind in (list, set, frozenset, Sequence) and parts:
            return rules_out(parts[0][1], steps[1:] if _is_index(steps[0]) else steps, lists + 1)
        is_open = hasattr(kind, "to_content") or getattr(kind, "model_config", {}).get("extra") == "allow"
        has_names = bool(parts) and not any(_is_index(key) for key, _ in parts)
        matching = (inner for key, inner in parts if steps[0] in (key, EVERY))
        return has_names and not is_open and all(rules_out(inner, steps[1:]) for inner in matching)

    forms = list(_forms(annotation))
    return bool(steps and forms) and lists < MAX_LISTS and all(map(form_rules_out, forms))


def undeclared_in(value: Any, declared: Marks) -> frozenset[Mark]:
    """The marks of the classes in a value that its declared type does not name, as with a model inside a `dict`."""
    if type(value) in _SCALARS:
        return frozenset()
    found, level, seen = set[Mark](), [value], set[int]()
    while holders := {id(each): each for each in level if type(each) not in _SCALARS and id(each) not in seen}:
        seen |= holders.keys()
        for kind in set(map(type, holders.values())) - declared.classes:
            found |= _marks_of_class(kind)
        level = [part for each in holders.values() for part in _held_by(each)]
    return frozenset(found)


@lru_cache(maxsize=1024)
def _marks_of_class(kind: type) -> frozenset[Mark]:
    return Marks([kind]).anywhere


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return value.values() if isinstance(value, dict) else value
    kind = type(value)
    names = (getattr(kind, each, ()) for each in ("__pydantic_fields__", "__dataclass_fields__", "__struct_fields__"))
    return [getattr(value, name, None) for name in next(filter(None, names), ())]


def _is_index(step: str) -> bool:
    return step == EVERY or step.isdigit()


def _positions(items: list[Any]) -> set[str]:
    return set(map(str, range(len(items))))


def _forms(annotation: Any, aliases: tuple[Any, ...] = ()) -> Iterator[Any]:
    """An annotation's marks and alternatives, without the wrappers that give data no shape."""
    if type(annotation) is type:  # A plain class wraps nothing.
        yield annotation
        return
    origin, inner = typing.get_origin(annotation), list(typing.get_args(annotation))
    if isinstance(annotation, _Route):
        yield annotation if annotation.steps else annotation.mark
    elif isinstance(annotation, str | typing.ForwardRef):  # It could not be looked up, but its text still tells.
        yield from (_BY_NAME[word] for word in re.findall(r"\w+", str(annotation)) if word in _BY_NAME)
    elif origin is Annotated:
        yield from (each for each in inner[1:] if isinstance(each, Mark))
        yield from _forms(inner[0], aliases)
    elif origin in (typing.Union, types.UnionType) or getattr(origin, "_name", None) in _QUALIFIERS:
        yield from (form for each in inner for form in _forms(each, aliases))
    elif type(alias := origin or annotation).__name__ == "TypeAliasType":
        if alias not in aliases:
            yield from _forms(_bound(alias.__value__, alias, inner), (*aliases, alias))
    elif isinstance(annotation, typing.NewType):
        yield from _forms(annotation.__supertype__, aliases)
    elif getattr(annotation, "__pydantic_root_model__", False):
        yield from _forms(annotation.model_fields["root"].rebuild_annotation(), aliases)
    elif _has_marked_keys(origin, inner):
        yield from (mark for each in inner for mark in Marks([each]).anywhere)
    elif origin is not typing.Literal:
        yield annotation


def _has_marked_keys(origin: Any, inner: list[Any]) -> bool:
    """A key cannot be replaced apart from its object, so its mark is that of the whole."""
    return isinstance(origin, type) and issubclass(origin, Mapping) and bool(Marks(inner[:1]).anywhere)


def _parts(form: Any) -> Iterator[tuple[str, Any]]:
    """The annotations of what a form holds, each by a key that it may have in JSON."""
    if type(form) is type and form in _SCALARS:
        return
    kind, inner = typing.get_origin(form) or form, typing.get_args(form)
    if isinstance(form, _Route):
        yield form.steps[0], form._replace(steps=form.steps[1:])
    elif isinstance(form, Fields):
        yield from form.types.items()
    elif not isinstance(kind, type):
        return
    elif hasattr(kind, "__pydantic_fields__"):
        for name, field in kind.__pydantic_fields__.items():
            keys = {name, field.alias, field.validation_alias if isinstance(field.validation_alias, str) else None}
            annotation = _bound(field.rebuild_annotation(), kind, inner)
            yield from ((key, annotation) for key in keys | {field.serialization_alias} if key)
        for name, computed in getattr(kind, "__pydantic_computed_fields__", {}).items():
            yield computed.alias or name, computed.return_type
    elif hints := _hints(kind):
        for position, (name, hint) in enumerate(hints.items()):
            yield str(position) if issubclass(kind, tuple) else name, _bound(hint, kind, inner)
    elif kind is tuple and ... not in inner:
        yield from ((str(position), each) for position, each in enumerate(inner))
    else:
        yield from ((EVERY, each) for each in inner)


def _hints(kind: type) -> dict[str, Any]:
    try:
        return typing_extensions.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    except Exception:  # A name that is only there for type checkers, or is local to a function.
        return {
            name: hint for base in kind.__mro__[::-1] for name, hint in getattr(base, "__annotations__", {}).items()
        }


def _bound(hint: Any, generic: Any, arguments: Iterable[Any]) -> Any:
    """A hint inside a generic class or alias, with that one's type variables filled in."""
    given = dict(zip(getattr(generic, "__parameters__", ()), arguments, strict=False))
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    variables = () if isinstance(hint, type) else getattr(hint, "__parameters__", ())
    return hint[tuple(given.get(each, each) for each in variables)] if given and variables else hint

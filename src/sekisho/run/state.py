"""State as tools and hooks meet it: a copy to change freely, whose difference becomes an entry."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import msgspec
import pydantic
from pydantic.fields import FieldInfo
from typing_extensions import is_typeddict

from sekisho.errors import DefinitionError, SekishoError
from sekisho.journal.edits import same_json
from sekisho.tools.arguments import describe
from sekisho.tools.classes import adapter_for, fields_of, has_fields, same
from sekisho.tools.recheck import validate_again
from sekisho.tools.shapes import LostError, MisfitError, Shape
from sekisho.tools.stored import Style, has_tags, lost_in, shape_of
from sekisho.transcript import StateChange

_ABSENT = object()


class StateError(SekishoError, ValueError):
    """A state does not fit its type, or cannot be stored."""


class UnstorableError(StateError):
    """A state holds what JSON cannot. That is a mistake in the program, which no model can put right."""


def load(stored: Mapping[str, Any], type_: Any) -> Any:
    """A fresh copy. A typed state is given only its own fields, since a plan or a sub-agent may keep others.

    What is stored has been validated, so validators run again only if it does not fit the type as it is.
    """
    if type_ is None:
        return msgspec.json.decode(msgspec.json.encode(stored))
    own = _own(stored, type_)
    try:
        with contextlib.suppress(MisfitError):
            if own:
                return _shape(type_).read(own)
    except LostError as error:
        raise StateError(f"The state cannot be restored: {error}. Give it again with run(state=...).") from None
    with _refusing(type_):
        return _validate(own, type_)


def dump(state: Any, type_: Any) -> dict[str, Any]:
    if type_ is None:
        return _dump_plain(state)
    stored = _dump_typed(state, type_)
    needless = {key for key in stored if any(lost_in(stored[key])) and _is_default(state, key, type_)}
    return _storable({key: value for key, value in stored.items() if key not in needless})


def admit(state: Any, stored: Mapping[str, Any], type_: Any) -> dict[str, Any]:
    """What to lay over a thread's state, for the one that a run is given. A dict is validated here, and never again."""
    if state is not None and not isinstance(state, Mapping):
        load({**stored, **(given := dump(state, type_))}, type_)
        return given
    given = _dump_plain(state) if state else {}
    if type_ is None:
        return given
    aliases = {field.validation_alias: name for name, field in _fields(type_).items() if _has_own_alias(field, type_)}
    given = {aliases.get(key, key): value for key, value in given.items()}
    try:
        validated = _validate(_own({**stored, **given}, type_), type_)
    except Exception:  # Perhaps only because a validator cannot take what it made earlier in the thread.
        check(stored, given, type_)
        return given
    if not given and all(key in stored or _is_default(validated, key, type_) for key in _fields(type_)):
        return {}  # As on most turns, and writing a large state out is slow.
    record = _dump_typed(validated, type_)
    new = [*(key for key in given if key in record), *_made_up(validated, record, stored, type_)]
    return given | {key: record[key] for key in new if not any(lost_in(record[key]))}


def _has_own_alias(field: FieldInfo, type_: Any) -> bool:
    return isinstance(field.validation_alias, str) and field.validation_alias not in _fields(type_)


def _made_up(state: Any, record: Mapping[str, Any], stored: Mapping[str, Any], type_: Any) -> list[str]:
    """The fields that are not stored and that their defaults would not give again, such as a new id."""
    missing = (key for key in record if key in _fields(type_) and key not in stored)
    return [key for key in missing if not _is_default(state, key, type_) and not any(lost_in(record[key]))]


def _is_default(state: Any, key: str, type_: Any) -> bool:
    with contextlib.suppress(Exception):  # A factory may need other fields.
        default = _fields(type_)[key].get_default(call_default_factory=True, validated_data={})
        return same(getattr(state, key, _ABSENT), default)
    return False


def check(stored: Mapping[str, Any], changes: Mapping[str, Any], type_: Any) -> None:
    """Raises `StateError` if the changes make the state invalid."""
    state = load({**stored, **changes}, type_)
    with _refusing(type_):
        try:
            validate_again(type_, state, validated=True)
        except pydantic.ValidationError as error:
            if any(not problem["loc"] or problem["loc"][0] in changes for problem in error.errors()):
                raise


def check_type(type_: Any) -> None:
    """Raises `DefinitionError` for what cannot be the type of a state."""
    if not isinstance(type_, type):
        raise DefinitionError("Agent(state=...) takes a class. Give the values to run(state=...).")
    try:
        if (has_fields(type_) or is_typeddict(type_)) and adapter_for(type_):
            return
    except pydantic.PydanticUserError as error:
        raise DefinitionError(f"state={type_.__name__} cannot be stored as JSON: {error.message}") from None
    raise DefinitionError(f"state= takes a pydantic model, dataclass or TypedDict, and {type_.__name__} is none.")


def as_shown(stored: Mapping[str, Any], type_: Any) -> dict[str, Any]:
    """The state for a model to read: without what its type excludes, which is stored all the same."""
    if type_ is None:
        return dict(stored)
    others = {key: value for key, value in stored.items() if key not in _fields(type_)}
    own = adapter_for(type_).dump_python(load(stored, type_), mode="json", by_alias=False, warnings=False)
    return {key: value for key, value in own.items() if key in stored} | others


def _dump_plain(state: Mapping[str, Any]) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = _through_json(state := dict(state))
        if stored == state:
            return stored
        culprit = next(_not_json(state, "state"), "The state")
    except RecursionError:
        raise UnstorableError(
            "The state cannot be stored as JSON: it contains itself, or is nested too deeply. Refer to a record by "
            "its id."
        ) from None
    raise UnstorableError(
        f"{culprit} would not come back from JSON as it is. Use dicts with text keys, lists, text, numbers and "
        "booleans, or give the state a type: Agent(state=YourClass). Other objects belong in deps."
    )


def _through_json(value: Any) -> Any:
    try:
        return msgspec.json.decode(msgspec.json.encode(value))
    except (TypeError, ValueError):
        return _ABSENT


def _not_json(value: Any, place: str) -> Iterator[str]:
    """Where each value or key is that JSON would change."""
    if isinstance(value, dict):
        for key, item in value.items():
            if _through_json({key: None}) != {key: None}:
                yield f"The key {key!r} in {place}"
            yield from _not_json(item, f"{place}[{key!r}]")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _not_json(item, f"{place}[{index}]")
    elif not same(_through_json(value), value):
        yield f"{place}, of the type {type(value).__name__},"


def _dump_typed(state: Any, type_: Any) -> dict[str, Any]:
    try:
        return dict(_shape(type_).write(state))
    except (TypeError, ValueError, RecursionError) as error:
        raise UnstorableError(f"The state cannot be stored as JSON ({error}). Other objects belong in deps.") from None


def _storable(stored: dict[str, Any]) -> dict[str, Any]:
    """Refused now, while that is cheap, rather than when a paused run cannot be resumed."""
    for place, why in lost_in(stored):
        raise UnstorableError(f"The state cannot be stored as JSON. At {place}, {why}.")
    return stored


def _settled(state: Any, before: Mapping[str, Any], type_: Any) -> dict[str, Any]:
    """A changed state, after the validators that tidy a value or derive a field.

    Those are told from validators that transform by coming to rest: run once more, they change nothing.
    """

    def again(stored: Mapping[str, Any]) -> dict[str, Any]:
        return _dump_typed(_validate(stored, type_), type_)

    with contextlib.suppress(Exception):  # An invalid state is refused once the hooks have had their say.
        state = validate_again(type_, state, validated=True)
    now = _dump_typed(state, type_)
    with contextlib.suppress(Exception):
        if (tidied := again(now)) != now and again(tidied) == tidied and again(before) == before:
            return now | {key: tidied[key] for key in now if not has_tags(now[key])}
    return now


class Holder(Protocol):
    @property
    def state(self) -> dict[str, Any]:
        """The state as it is stored. It is replaced on each change, never changed in place."""


class Draft:
    """One call's or hook's copy of an agent's state."""

    def __init__(self, scope: str, holder: Holder, type_: Any) -> None:
        self.scope, self.type, self._holder = scope, type_, holder
        self._base = holder.state
        self.value = load(self._base, type_)
        self._before = self._base if type_ is None else self._dumped()

    def _dumped(self) -> dict[str, Any]:
        return _dump_plain(self.value) if self.type is None else _dump_typed(self.value, self.type)

    def change(self) -> StateChange | None:
        now = self._dumped()
        if self.type and now != self._before:
            now = _settled(self.value, self._before, self.type)
        if not (keys := _differing(self._before, now)):
            return None
        keys += _made_up(self.value, now, self._base, self.type) if self.type else []
        changes = {key: now[key] for key in keys if key in now}
        return StateChange(_storable(changes) if self.type else changes, tuple(key for key in keys if key not in now))

    def refresh(self) -> bool:
        """Take in what others have changed meanwhile. True if that touches a key that was changed here too."""
        if self._base is self._holder.state:
            return False
        latest = Draft(self.scope, self._holder, self.type)
        mine, theirs = _differing(self._before, self._dumped()), _differing(self._before, latest._before)
        for key in (key for key in theirs if key not in mine):  # In place: the tool may hold on to the object.
            if not isinstance(self.value, dict):
                object.__setattr__(self.value, key, getattr(latest.value, key))
            elif key in latest.value:
                self.value[key] = latest.value[key]
            else:
                del self.value[key]
        self._base, self._before = latest._base, latest._before
        return any(key in mine for key in theirs)


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in {**old, **new} if not same_json(old.get(key, _ABSENT), new.get(key, _ABSENT))]


def _validate(stored: Mapping[str, Any], type_: Any) -> Any:
    return adapter_for(type_).validate_json(msgspec.json.encode(stored), by_name=True)


@contextlib.contextmanager
def _refusing(type_: Any) -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as error:
        raise StateError(f"The state is not a valid {type_.__name__}: {describe(error)}") from None


def _own(stored: Mapping[str, Any], type_: Any) -> dict[str, Any]:
    return {key: value for key, value in stored.items() if key in _fields(type_)}


_fields = functools.cache(fields_of)


@functools.cache
def _shape(type_: Any) -> Shape:
    return shape_of(type_, Style(by_alias=False))

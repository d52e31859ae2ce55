"""State as tools and hooks meet it: a copy to change freely, whose difference becomes an entry."""

import functools
import typing
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
import pydantic

from sekisho.errors import SekishoError
from sekisho.tools.arguments import describe
from sekisho.transcript import StateChange

_ABSENT = object()


class StateError(SekishoError, ValueError):
    """A state does not fit its type, or cannot be stored."""


def load(stored: Mapping[str, Any], type_: Any) -> Any:
    """A fresh copy. A typed state is given only its own fields, since a plan or a sub-agent may keep others."""
    if type_ is None:
        return msgspec.json.decode(msgspec.json.encode(stored))
    adapter, fields = _typed(type_)
    try:
        own = {key: value for key, value in stored.items() if key in fields}
        return adapter.validate_json(msgspec.json.encode(own), by_name=True)
    except pydantic.ValidationError as error:
        raise StateError(f"The state is no valid {type_.__name__}: {describe(error)}") from None


def dump(state: Any, type_: Any) -> dict[str, Any]:
    try:
        if type_ is None:
            stored: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(state))
        else:
            stored = _typed(type_)[0].dump_python(state, mode="json", by_alias=False, round_trip=True, warnings=False)
    except (TypeError, ValueError) as error:
        raise StateError(f"The state cannot be stored as JSON ({error}). Keep other objects in your tools.") from None
    if type_ is None and (key := next((key for key in state if stored.get(key, _ABSENT) != state[key]), None)):
        raise StateError(
            f"state[{key!r}] would not come back from JSON as it is. Use dicts with text keys, lists, text, numbers "
            "and booleans, or give the state a type: Agent(state=YourClass)."
        )
    return stored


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
        self._before = self._base if type_ is None else dump(self.value, type_)

    def change(self) -> StateChange | None:
        now = dump(self.value, self.type)
        if not (keys := _differing(self._before, now)):
            return None
        return StateChange({key: now[key] for key in keys if key in now}, tuple(key for key in keys if key not in now))

    def refresh(self) -> bool:
        """Take in what others have changed meanwhile. True if that touches a key that was changed here too."""
        if self._base is self._holder.state:
            return False
        latest = Draft(self.scope, self._holder, self.type)
        mine, theirs = _differing(self._before, dump(self.value, self.type)), _differing(self._before, latest._before)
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
    return [key for key in {**old, **new} if old.get(key, _ABSENT) != new.get(key, _ABSENT)]


@functools.cache
def _typed(type_: Any) -> tuple[pydantic.TypeAdapter[Any], frozenset[str]]:
    fields = getattr(type_, "model_fields", None) or getattr(type_, "__dataclass_fields__", None)
    return pydantic.TypeAdapter(type_), frozenset(fields or typing.get_type_hints(type_))

"""A call's arguments in their two forms: as the tool takes them, and as the transcript has them."""

import contextlib
import copy
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from sekisho.errors import ToolError
from sekisho.tools.contract import Tool
from sekisho.transcript import Call, Decision

_IMMUTABLE = frozenset({str, int, float, bool, type(None)})


class Validated(msgspec.Struct, frozen=True):
    typed: dict[str, Any]
    plain: dict[str, Any]  # The same, as JSON data.


def validate(tool: Tool, args: Mapping[str, Any], *, from_json: bool, keep: Collection[str] = ()) -> Validated:
    """Raises `ToolError`, in words for a model, whatever a validator raised."""
    try:
        typed = tool.arguments.validate(args, from_json=from_json, keep=keep)
        return Validated(typed, tool.arguments.to_json(typed))
    except Exception as error:
        raise _invalid(tool, error) from None


def restore(tool: Tool, recorded: Call) -> Validated:
    """Arguments that were validated once already. Validators that transform do not get a second go at them."""
    try:
        return Validated(tool.arguments.restore(recorded.args), recorded.args)
    except Exception as error:
        raise _invalid(tool, error) from None


def rewrite(tool: Tool, before: Validated, args: Mapping[str, Any]) -> Validated:
    """Validate changed arguments. Those that are as they were stay so, even if their validators transform."""
    untouched = []
    with contextlib.suppress(Exception):  # Values that are yet to be coerced may have no JSON form.
        given = tool.arguments.to_json(args)
        same = (name for name in args.keys() & before.typed.keys() if args[name] is before.typed[name])
        untouched = [name for name in same if given[name] == before.plain[name]]
    return validate(tool, args, from_json=False, keep=untouched)


def edit(tool: Tool, shown: Call, approval: Decision) -> Validated:
    """The arguments that a person was shown, with that person's changes. No validator transforms a value twice."""
    instances = {name: approval.args[name] for name in approval.validated}
    before = restore(tool, shown)
    restored = restore(tool, shown.replace(args=shown.args | instances)).typed if instances else {}
    after = rewrite(tool, before, {**before.typed, **approval.args, **{name: restored[name] for name in instances}})
    plain = _keeping_unchanged(shown.args, approval.args, after.plain)
    return after if plain == after.plain else restore(tool, shown.replace(args=plain))


def _keeping_unchanged(shown: Any, given: Any, validated: Any) -> Any:
    """To change one field of an object, a person sends it back with the others as they were shown."""
    if given == shown:
        return shown
    if all(isinstance(each, dict) for each in (shown, given, validated)):
        both = shown.keys() & given.keys() & validated.keys()
        return validated | {key: _keeping_unchanged(shown[key], given[key], validated[key]) for key in both}
    if all(isinstance(each, list) for each in (shown, given, validated)) and len(given) == len(validated):
        if len(shown) == len(given):
            return list(map(_keeping_unchanged, shown, given, validated))
        return [item if item in shown else new for item, new in zip(given, validated, strict=True)]
    return validated


def is_immutable(args: Mapping[str, Any]) -> bool:
    return _IMMUTABLE.issuperset(map(type, args.values()))


def recorded(tool: Tool, call: Call, validated: Validated) -> Call:
    """The call with these arguments. Those that nothing can change are kept, so that no copy has to restore them."""
    call = Call(call.id, call.name, validated.plain)
    if is_immutable(validated.typed):
        call.__dict__["typed"] = tool, dict(validated.typed), dict
    return call


def typed_copy(tool: Tool | None, recorded: Call) -> Call:
    """A call for rules and people to look at. Whatever they do to it leaves the record as it is."""
    known = recorded.__dict__.get("typed")
    if known is None or known[0] is not tool:
        args = recorded.args  # If the tool is gone or has changed, what was stored is still the truth.
        with contextlib.suppress(ToolError):
            args = restore(tool, recorded).typed if tool else args
        known = recorded.__dict__["typed"] = tool, args, dict if is_immutable(args) else copy.deepcopy
    _, args, copied = known
    return Call(recorded.id, recorded.name, copied(args))


def _invalid(tool: Tool, error: Exception) -> ToolError:
    problem = error if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
    return ToolError(f"Invalid arguments for {tool.name}: {problem}")

"""From the arguments of `Agent` to its configuration. A mistake in them is a `DefinitionError` at once."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from sekisho.concurrency import is_async
from sekisho.context.view import instructions_from
from sekisho.errors import DefinitionError
from sekisho.harness.budget import Budget
from sekisho.harness.hooks import Harness
from sekisho.run.config import AgentConfig
from sekisho.run.output import output_for
from sekisho.run.state import check_type
from sekisho.text import clip
from sekisho.tools.contract import Tool


def listed(parts: Any) -> list[Any]:
    """Leaving out the brackets around a single one is an easy slip, with only one meaning."""
    if parts is None:
        return []
    return list(parts) if isinstance(parts, Iterable) and not isinstance(parts, str) else [parts]


def _check_parts(harness: list[Any], policies: list[Any]) -> None:
    for each in harness:
        if not isinstance(each, Harness | type) and _takes(each, 2):
            raise DefinitionError(
                f"harness= takes instances of Harness subclasses. A policy goes in context=: {each!r}."
            )
        if not isinstance(each, Harness):
            raise DefinitionError(f"harness= takes instances of Harness subclasses, such as Flow(), not {each!r}.")
        if callable(each):
            raise DefinitionError(f"{type(each).__name__} is a view policy too, so it goes in context=.")
    for each in policies:
        if isinstance(each, Harness) and not callable(each):
            raise DefinitionError(f"{type(each).__name__} is no view policy. It goes in harness=.")
        if not callable(each) or isinstance(each, type):
            raise DefinitionError(f"context= takes policies, such as Window(messages=10), not {each!r}.")


def _check_settings(**given: Any) -> None:
    """Each of these would otherwise fail in the middle of a run, or do nothing in silence."""
    retries, timeout, approver = given["retries"], given["hook_timeout"], given["approver"]
    instructions = given["instructions"]
    takes = {
        "instructions": ("text, or a function of a Context", isinstance(instructions, str) or _takes(instructions, 1)),
        "name": ("text", isinstance(given["name"], str)),
        "budget": ("a Budget, such as Budget(tokens=100_000)", isinstance(given["budget"], Budget)),
        "retries": ("a number, 0 or more", isinstance(retries, int | float) and retries >= 0),
        "hook_timeout": ("seconds, above 0", isinstance(timeout, int | float) and timeout > 0),
        "first_tool": ("a tool made with @tool, or its name", isinstance(given["first_tool"], Tool | str | None)),
        "approver": ("a function of one Pending", approver is None or _takes(approver, 1)),
        "observers": (
            "plain functions of a run id and an entry",
            all(_takes(each, 2) and not is_async(each) for each in given["observers"]),
        ),
        "context": ("functions of a view and a Context", all(_takes(each, 2) for each in given["context"])),
    }
    for name, (what, holds) in takes.items():
        if not holds:
            raise DefinitionError(f"{name}= takes {what}, not {clip(repr(given[name]), 200)}.")
    output_for(given["output"])
    if given["state"] is not None:
        check_type(given["state"])


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # A built-in, which has no signature to read.
        pass
    return True


def configure(given: Mapping[str, Any]) -> AgentConfig:
    """`given` has the arguments of `Agent`, with the model resolved and the tools made."""
    harness, context, first, instructions = (given[key] for key in ("harness", "context", "first_tool", "instructions"))
    _check_parts(harness, context)
    _check_settings(**given)
    brought = [each for part in (*harness, *context) for each in getattr(part, "tools", ())]
    by_name: dict[str, Tool] = {}
    for each in (*given["tools"], *given["handoffs"], *([first] if isinstance(first, Tool) else ()), *brought):
        if by_name.setdefault(each.name, each) is not each:
            raise DefinitionError(f"Two tools are named {each.name}. Rename one with .replace(name=...).")
    if isinstance(first, str) and first not in by_name:
        raise DefinitionError(f"first_tool is {first}, but the agent has no such tool.")
    config = AgentConfig(
        tools=by_name,
        harness=(*harness, *(each for each in context if isinstance(each, Harness))),
        instructions="" if callable(instructions) else instructions,
        policies=[instructions_from(instructions), *context] if callable(instructions) else context,
        state_type=given["state"],
        first_tool=by_name[first] if isinstance(first, str) else first,
        **{key: given[key] for key in ("name", "model", "budget", "approver", "observers", "retries", "hook_timeout")},
    )
    _ = config.team  # So that two agents with one name are refused now.
    return config

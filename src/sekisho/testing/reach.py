"""Finding the contracts that an agent uses without offering them: the steps of its workflows."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from sekisho.tools.contract import Tool


def reachable(tools: Iterable[Tool]) -> dict[str, Tool]:
    """These tools and all that they lead to, by name. Where two share a name, the nearer one counts."""
    found = dict.fromkeys(tools)
    queue = list(found)
    for tool in queue:
        for step in (*tool.inner, *_mentioned(tool.handler.function)):
            if step not in found:
                found[step] = None
                queue.append(step)
    return {tool.name: tool for tool in reversed(queue)}


def _mentioned(function: Any) -> Iterator[Tool]:
    """The tools that a function's code names: in its closure, in its module, or as attributes of either or of self."""
    owner = getattr(function, "__self__", None)
    function = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return
    names = list(dict.fromkeys(_names(function.__code__)))
    module = getattr(function, "__globals__", {})
    values = [owner, *inspect.getclosurevars(function).nonlocals.values(), *map(module.get, names)]
    for value in values:
        if isinstance(value, Tool):
            yield value
        elif value is not None and not isinstance(value, type):
            # Looking statically first, so that no property runs.
            held = (name for name in names if isinstance(inspect.getattr_static(value, name, None), Tool))
            yield from (getattr(value, name) for name in held)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)

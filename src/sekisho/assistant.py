"""Typed assistants: a protocol whose methods an agent answers."""

import functools
import inspect
import operator
import re
import typing
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeAlias

from sekisho.concurrency import block_on
from sekisho.errors import DefinitionError
from sekisho.result import Result
from sekisho.run.output import output_for
from sekisho.tools.data import to_text
from sekisho.transcript import File

_THREAD = object()
ThreadId: TypeAlias = Annotated[str, _THREAD]
"""Marks the parameter of an assistant's method that names the conversation."""

_PLACEHOLDER = re.compile(r"\{([^\W\d]\w*)((?:\.\w+)*)\}")


def implement(protocol: type, start: Callable[..., Awaitable[Result[Any]]], thread: str | None) -> Any:
    methods = {
        name: _answered(f"{protocol.__name__}.{name}", function, start, thread)
        for name, function in inspect.getmembers(protocol, inspect.isfunction)
        if not name.startswith("_")
    }
    if not methods:
        raise DefinitionError(f"{protocol.__name__} has no public methods to implement.")
    return type(protocol.__name__, (protocol,), methods)()


def _answered(
    name: str, function: Callable[..., Any], start: Callable[..., Awaitable[Result[Any]]], thread: str | None
) -> Callable[..., Any]:
    signature, template = inspect.signature(function), inspect.getdoc(function)
    parameters = list(signature.parameters)[1:]
    try:
        hints = typing.get_type_hints(function, include_extras=True)
    except NameError as error:
        raise DefinitionError(f"{name} has an unknown type ({error}). Define it at the top of its module.") from None
    if not template:
        raise DefinitionError(f"{name} has no docstring. Write its prompt there, with {{parameter}} for each value.")
    used = {match[1] for match in _PLACEHOLDER.finditer(template)}
    if unknown := used - set(parameters):
        raise DefinitionError(f"{name}: its docstring has {{{min(unknown)}}}, which is no parameter.")
    marked = next((each for each in parameters if _THREAD in getattr(hints.get(each), "__metadata__", ())), None)
    returns = hints.get("return", str)
    output = str if returns is type(None) else returns
    output_for(output)

    async def answer(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = {each: bound.arguments[each] for each in parameters}
        files = [value for value in values.values() if isinstance(value, File)]
        values = {key: value.name if isinstance(value, File) else value for key, value in values.items()}
        # One pass, so that braces in a value stay text.
        prompt = _PLACEHOLDER.sub(lambda match: to_text(_lookup(values[match[1]], match[2])), template)
        unused = [f"{key}: {to_text(value)}" for key, value in values.items() if key not in used and key != marked]
        thread_id = str(values[marked]) if marked else thread
        result = await start("\n\n".join([prompt, *unused]), thread=thread_id, output=output, files=files)
        answered = result.output  # It raises if the run gave no answer, even where none is wanted.
        return None if returns is type(None) else answered

    def answer_blocking(*args: Any, **kwargs: Any) -> Any:
        return block_on(answer(*args, **kwargs))

    chosen = answer if inspect.iscoroutinefunction(function) else answer_blocking
    return functools.wraps(function, updated=())(chosen)


def _lookup(value: Any, path: str) -> Any:
    return operator.attrgetter(path[1:])(value) if path else value

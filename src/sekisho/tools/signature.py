"""Reading a contract's parts from a Python function."""

import contextlib
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import docstring_parser

from sekisho.errors import DefinitionError
from sekisho.tools.arguments import Parameter
from sekisho.tools.context import Context

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Callback:
    """A tool's function, guard or recovery function, with what it asks to be given.

    `names` is None where it takes all the arguments. `is_method` lasts until it is bound to an instance.
    """

    function: Callable[..., Any]
    names: tuple[str, ...] | None = None
    context: str | None = None
    is_method: bool = False

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def keywords(self, args: Mapping[str, Any], ctx: Context) -> dict[str, Any]:
        chosen = dict(args) if self.names is None else {name: args[name] for name in self.names if name in args}
        return chosen | {self.context: ctx} if self.context else chosen

    def bound_to(self, instance: object) -> Self:
        if not self.is_method:
            return self
        return replace(self, function=types.MethodType(self.function, instance), is_method=False)


def read_function(tool: str, function: Callable[..., Any]) -> tuple[Callback, str, list[Parameter], Any]:
    """A tool's callback, summary, parameters and return type."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise DefinitionError(f"Tool {tool}: a generator has no single result. Return a list instead of yielding.")
    callback, taken = _inspect(function)
    docstring = _parsed(inspect.getdoc(_innermost(function)) or "")
    described = {entry.arg_name: entry.description for entry in docstring.params}
    for name in described.keys() - inspect.signature(function).parameters.keys() - _fixed(function):
        raise DefinitionError(f"Tool {tool}: its docstring describes {name}, which is no parameter. Rename or drop it.")
    parameters = [_parameter(tool, function, parameter, described.get(parameter.name)) for parameter in taken]
    try:
        returns = resolve(function, inspect.signature(function).return_annotation)
    except NameError:  # Such as the class still being defined. Nothing that a model sees depends on it.
        returns = Any
    return callback, (docstring.description or "").strip(), parameters, returns


def read_callback(tool: str, function: Callable[..., Any], offered: Collection[str] | None = None) -> Callback:
    """A function that takes any of a tool's parameters by name."""
    callback, taken = _inspect(function)
    names = tuple(parameter.name for parameter in taken if parameter.kind in _BY_KEYWORD)
    for name in names if offered is not None else ():
        if name not in (offered or ()):
            raise DefinitionError(
                f"Tool {tool}: {callback.name} takes {name}, which the tool does not have. "
                f"It can take a Context and any of: {', '.join(offered or ()) or 'nothing else'}."
            )
    takes_all = offered is None or any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in taken)
    return replace(callback, names=None if takes_all else names)


def resolve(function: Callable[..., Any], annotation: Any) -> Any:
    """An annotation with its quoted names looked up, in the function's module and where it is being defined."""
    if annotation is inspect.Parameter.empty:
        return Any
    if isinstance(annotation, type):
        return annotation
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("sekisho.tools."):
        frame = frame.f_back
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    module = getattr(_innermost(function), "__globals__", {})
    return typing.get_type_hints(holder, module, dict(frame.f_locals), include_extras=True)["value"]


def _parsed(docstring: str) -> docstring_parser.Docstring:
    """Trying every style slows a process's start, and all but Google's mark their sections with punctuation."""
    if not re.search(r"^\s*[-:@.]", docstring, re.MULTILINE):
        with contextlib.suppress(docstring_parser.ParseError):
            if (parsed := docstring_parser.parse(docstring, docstring_parser.DocstringStyle.GOOGLE)).meta:
                return parsed
    return docstring_parser.parse(docstring)


def _inspect(function: Callable[..., Any]) -> tuple[Callback, list[inspect.Parameter]]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise DefinitionError(f"{function!r} has no signature to read. Wrap it in a function of your own.") from None
    is_method = bool(parameters) and parameters[0].name == "self"
    # What a partial has fixed is the author's choice, and not the model's to override.
    parameters = [parameter for parameter in parameters[is_method:] if parameter.name not in _fixed(function)]
    context = next((parameter.name for parameter in parameters if _is_context(function, parameter)), None)
    return Callback(function, None, context, is_method), [each for each in parameters if each.name != context]


def _is_context(function: Callable[..., Any], parameter: inspect.Parameter) -> bool:
    try:
        annotation = resolve(function, parameter.annotation)
    except NameError:  # Imported for type checkers only.
        return str(parameter.annotation).partition("[")[0].endswith("Context")
    if annotation is Any:
        return parameter.name == "ctx"
    optional = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if optional else (annotation,)
    return any((typing.get_origin(choice) or choice) is Context for choice in choices)


def _parameter(tool: str, function: Callable[..., Any], parameter: inspect.Parameter, about: str | None) -> Parameter:
    where = f"Tool {tool}: parameter {parameter.name}"
    if parameter.kind not in _BY_KEYWORD:
        raise DefinitionError(f"{where} cannot be passed by name. Give each argument a named parameter of its own.")
    if parameter.annotation is parameter.empty:
        raise DefinitionError(f"{where} has no type hint. Add one, such as `{parameter.name}: str`.")
    try:
        annotation = resolve(function, parameter.annotation)
    except NameError as error:
        raise DefinitionError(f"{where} has an unknown type ({error}). Define or import it first.") from None
    return Parameter(
        parameter.name, annotation, ... if parameter.default is parameter.empty else parameter.default, about
    )


def _innermost(function: Callable[..., Any]) -> Any:
    return inspect.unwrap(function.func if isinstance(function, functools.partial) else function)


def _fixed(function: Callable[..., Any]) -> set[str]:
    if not isinstance(function, functools.partial):
        return set()
    return {*function.keywords, *list(inspect.signature(function.func).parameters)[: len(function.args)]}

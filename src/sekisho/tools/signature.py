"""Reading a contract's parts from a Python function."""

import builtins
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from sekisho.errors import DefinitionError
from sekisho.tools.arguments import Parameter
from sekisho.tools.data import drained
from sekisho.tools.docstring import Docstring, read_docstring
from sekisho.tools.injected import Injected

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_UNRESOLVED = (NameError, AttributeError, SyntaxError, TypeError)
# What may stand before `Context` in an optional one, in any spelling. `list[Context]` is not among them.
_OPENING = r"""[\w.]*(?:Optional|Union|Annotated)\[|ForwardRef\(|None *[|,] *|['"]"""
_NAMES_CONTEXT = re.compile(rf"^(?:{_OPENING})*[\w.]*Context\b")


@dataclass(frozen=True)
class Callback:
    """A tool's function, guard or recovery function, with what it asks to be given.

    `names` is None where it takes all the arguments. `is_method` lasts until it is bound to an instance.
    """

    function: Callable[..., Any]
    names: tuple[str, ...] | None = None
    context: str | None = None
    is_method: bool = False

    @functools.cached_property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def keywords(self, args: Mapping[str, Any], ctx: Injected) -> dict[str, Any]:
        chosen = dict(args) if self.names is None else {name: args[name] for name in self.names if name in args}
        return chosen | {self.context: ctx} if self.context else chosen

    def bound_to(self, instance: object) -> Self:
        if not self.is_method:
            return self
        return replace(self, function=types.MethodType(self.function, instance), is_method=False)


def read_function(tool: str, function: Callable[..., Any]) -> tuple[Callback, str, list[Parameter], Any]:
    """A tool's callback, summary, parameters and return type."""
    if hasattr(_innermost(function, through_objects=False), "as_tool"):
        raise DefinitionError(f"Tool {tool}: it wraps what is a tool already. Put @tool above the other decorators.")
    callback, taken = _inspect(function)
    docstring = _documentation(function)
    for name in docstring.unknown:
        raise DefinitionError(f"Tool {tool}: its docstring describes {name}, which is no parameter. Rename or drop it.")
    parameters = [_parameter(tool, function, each, docstring.parameters.get(each.name)) for each in taken]
    _check_decorator(tool, function, [each.name for each in taken] + ([callback.context] if callback.context else []))
    try:
        returns = resolve(function, inspect.signature(function).return_annotation)
    except _UNRESOLVED:  # Such as the class still being defined. Nothing that a model sees depends on it.
        returns = Any
    return replace(callback, function=_with_one_result(tool, function)), docstring.description, parameters, returns


def _documentation(function: Callable[..., Any]) -> Docstring:
    names = {*inspect.signature(function).parameters, *_fixed(function)}
    target, code = _innermost(function, through_objects=False), _innermost(function)
    if target is code:
        return read_docstring(inspect.getdoc(code) or "", names)
    # A callable object. Its class may describe the parameters of `__init__`, which are not for a model.
    of_class = read_docstring(inspect.getdoc(target) or "", names)
    of_call = read_docstring(inspect.cleandoc(code.__doc__ or ""), names)
    description = f"{of_class.description}\n\n{of_call.description}".strip()
    return Docstring(description, of_class.parameters | of_call.parameters, of_call.unknown)


def _check_decorator(tool: str, function: Callable[..., Any], names: list[str]) -> None:
    """`functools.wraps` shows the signature of the inner function, whatever the wrapper takes."""
    if inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        try:
            own = inspect.signature(function, follow_wrapped=False)
            own.bind_partial(**dict.fromkeys(names))
        except TypeError as error:
            raise DefinitionError(
                f"Tool {tool}: its decorator's wrapper cannot be called with the tool's arguments ({error}). "
                "Have the wrapper take **kwargs, or wrap it in a function of your own."
            ) from None


def _with_one_result(tool: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A generator's body runs only when it is read, which must happen inside the call and its time limit."""
    code = _innermost(function)
    if not (inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)):
        return function
    outer = function.func if isinstance(function, functools.partial) else function
    if inspect.iscoroutinefunction(outer):
        return function
    is_decorated = hasattr(outer, "__wrapped__") and not inspect.isgeneratorfunction(outer)
    if not is_decorated or inspect.isasyncgenfunction(code):
        raise DefinitionError(f"Tool {tool}: a generator has no single result. Return a list instead of yielding.")

    @functools.wraps(function)
    def collect(*args: Any, **kwargs: Any) -> Any:  # The decorator may or may not have done so.
        result = function(*args, **kwargs)
        return drained(result) if inspect.isgenerator(result) else result

    return collect


def read_callback(tool: str, function: Callable[..., Any], offered: Collection[str] | None = None) -> Callback:
    """A function that takes any of a tool's parameters by name."""
    callback, taken = _inspect(function)
    names = tuple(parameter.name for parameter in taken if parameter.kind in _BY_KEYWORD)
    if offered is not None and (unknown := [name for name in names if name not in offered]):
        raise DefinitionError(
            f"Tool {tool}: {callback.name} takes {unknown[0]}, which the tool does not have. "
            f"It can take a Context and any of: {', '.join(offered) or 'nothing else'}."
        )
    takes_all = offered is None or any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in taken)
    return replace(callback, names=None if takes_all else names)


def resolve(function: Callable[..., Any], annotation: Any) -> Any:
    """An annotation with its quoted names looked up, in the function's module and where it is being defined."""
    if annotation is inspect.Parameter.empty:
        return Any
    if isinstance(annotation, type):
        return annotation
    holder, code = types.SimpleNamespace(__annotations__={"value": annotation}), _innermost(function)
    module = getattr(code, "__globals__", {})
    return typing.get_type_hints(holder, module, _local_names(code, module), include_extras=True)["value"]


def _local_names(code: Any, module: dict[str, Any]) -> dict[str, Any]:
    """The names in the functions and classes that enclose a definition, as far as they are still running."""
    names: dict[str, Any] = {}
    caller: dict[str, Any] | None = None
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is module and getattr(code, "__qualname__", "").startswith(f"{frame.f_code.co_qualname}."):
            names = {**frame.f_locals, **names}
        elif caller is None and not frame.f_globals.get("__name__", "").startswith("sekisho."):
            caller = {name: value for name, value in frame.f_locals.items() if name not in module}
        frame = frame.f_back
    owner = type(code.__self__) if inspect.ismethod(code) else object
    nested = {
        name: value for base in owner.__mro__[::-1] for name, value in vars(base).items() if isinstance(value, type)
    }
    # A method named `list` or a variable named `date` must not hide the type.
    return {name: value for name, value in ((caller or {}) | nested | names).items() if _may_hide(name, value, module)}


def _may_hide(name: str, value: Any, module: dict[str, Any]) -> bool:
    is_type = isinstance(value, type) or typing.get_origin(value) is not None
    return is_type or not (name in module or hasattr(builtins, name))


def _inspect(function: Callable[..., Any]) -> tuple[Callback, list[inspect.Parameter]]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise DefinitionError(f"{function!r} has no signature to read. Wrap it in a function of your own.") from None
    is_method = bool(parameters) and parameters[0].name == "self"
    # What a partial has fixed is the author's choice, and not the model's to override.
    parameters = [parameter for parameter in parameters[is_method:] if parameter.name not in _fixed(function)]
    asking = [each for each in parameters if each.kind in _BY_KEYWORD and _is_context(function, each)]
    context = asking[0].name if asking else None
    return Callback(function, None, context, is_method), [each for each in parameters if each.name != context]


def _is_context(function: Callable[..., Any], parameter: inspect.Parameter) -> bool:
    try:
        annotation = resolve(function, parameter.annotation)
    except _UNRESOLVED:  # Imported for type checkers only.
        return bool(_NAMES_CONTEXT.search(str(parameter.annotation)))
    return parameter.name == "ctx" if annotation is Any else _allows_context(annotation)


def _allows_context(annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType, typing.Annotated):
        return any(map(_allows_context, arguments))
    return isinstance(kind := origin or annotation, type) and issubclass(kind, Injected)


def _parameter(tool: str, function: Callable[..., Any], parameter: inspect.Parameter, about: str | None) -> Parameter:
    where = f"Tool {tool}: parameter {parameter.name}"
    if parameter.kind not in _BY_KEYWORD:
        raise DefinitionError(
            f"{where} cannot be passed by name. Give each argument a named parameter of its own. "
            "If this is a decorator's wrapper, put @functools.wraps(function) on it."
        )
    if parameter.annotation is parameter.empty:
        raise DefinitionError(f"{where} has no type hint. Add one, such as `{parameter.name}: str`.")
    try:
        annotation = resolve(function, parameter.annotation)
    except _UNRESOLVED as error:
        raise DefinitionError(
            f"{where} has an unknown type ({error}). Define or import it first, and not under TYPE_CHECKING."
        ) from None
    if (typing.get_origin(annotation) or annotation) is Iterable:  # pydantic's could be read only once, by the gate.
        annotation = types.GenericAlias(list, typing.get_args(annotation) or Any)
    return Parameter(
        parameter.name, annotation, ... if parameter.default is parameter.empty else parameter.default, about
    )


def _innermost(function: Any, *, through_objects: bool = True) -> Any:
    """The function under any partials and decorators and, for a callable object, its `__call__`."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _innermost(function.func, through_objects=through_objects)
    is_object = not isinstance(function, type) and inspect.isfunction(type(function).__call__)
    return inspect.unwrap(function.__call__) if through_objects and is_object else function


def _fixed(function: Callable[..., Any]) -> set[str]:
    if not isinstance(function, functools.partial):
        return set()
    return {*function.keywords, *list(inspect.signature(function.func).parameters)[: len(function.args)]}

"""A tool and its contract: all that is known about it, kept in one place."""

import re
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol, Self, TypedDict, TypeVar, Unpack, overload

from sekisho.errors import DefinitionError
from sekisho.tools.arguments import Arguments, SchemaArguments, TypedArguments
from sekisho.tools.marks import EVERY, Grounded, Marks, Private, Trusted, Untrusted, by_path, rules_out
from sekisho.tools.signature import Callback, read_callback, read_function
from sekisho.transcript import Effect, File, Label, ToolSpec

F = TypeVar("F", bound=Callable[..., Any])

in_run: ContextVar[bool] = ContextVar("in_run", default=False)


class Terms(TypedDict, total=False):
    """The terms of a contract, as `tool`, `Tool.from_schema` and `as_tool` take them. `Tool` describes each."""

    usage: str
    evaluation: str | Callable[[Any], str | None] | None
    effect: Effect
    idempotent: bool
    timeout: float | None
    max_result_chars: int
    requires: "Sequence[Tool | str]"
    max_calls: int | None
    final: bool
    untrusted: bool | Sequence[str]
    private: bool | Sequence[str]
    sends: bool
    grounded: Sequence[str]
    trusted: Sequence[str]
    language: str | None
    inner: "Sequence[Tool]"
    describe_inner: "Callable[[Sequence[Tool]], str] | None"


@dataclass(frozen=True, eq=False, repr=False)
class Tool:
    """A function that a model may ask for. Make one with `@tool` or `Tool.from_schema`.

    Attributes:
        summary: What it does.
        usage: When to use it, and when not.
        evaluation: How to judge its result, or a function from the result to that (or None). The model sees it only in
            the request right after the result.
        effect: A "read" changes nothing. A "write" may. A "workflow" changes things only through `ctx.call`.
        idempotent: A write that is safe to repeat with the same `ctx.idempotency_key`.
        timeout: Seconds that a call may take.
        max_result_chars: How much of a result the model is shown.
        requires: Tools that must have succeeded in the thread before this one is offered.
        max_calls: How often it may start in one run.
        final: Its result is the run's answer.
        untrusted: Its result may hold text written by an outsider. Paths, such as "items.body", say where.
        private: Its result must not get out. This takes paths too.
        sends: It can carry data out.
        grounded: The paths of arguments to mark as `Grounded`, such as "order_id" or "legs.flight".
        trusted: The paths of arguments to mark as `Trusted`.
        language: Its one argument is source code in this language.
        inner: Tools that model-written code can call through this one.
        describe_inner: Tells the model of those among `inner` that are not hidden.
    """

    name: str
    summary: str
    arguments: Arguments
    handler: Callback
    returns: Any = Any
    _: KW_ONLY
    usage: str = ""
    evaluation: str | Callable[[Any], str | None] | None = None
    effect: Effect = "write"
    idempotent: bool = False
    timeout: float | None = None
    max_result_chars: int = 50_000
    requires: "Sequence[Tool | str]" = ()
    max_calls: int | None = None
    final: bool = False
    untrusted: bool | Sequence[str] = False
    private: bool | Sequence[str] = False
    sends: bool = False
    grounded: Sequence[str] = ()
    trusted: Sequence[str] = ()
    language: str | None = None
    inner: "Sequence[Tool]" = ()
    describe_inner: "Callable[[Sequence[Tool]], str] | None" = None
    guards: list[Callback] = field(default_factory=list)
    recoveries: list[Callback] = field(default_factory=list)
    _quarantined: bool = False
    _subagent: Any = None
    _takes_file: Callable[[File], bool] | None = None  # Whether a file of a prompt is copied to this sandbox.
    _handoff: Any = None  # The configuration, or just the name, of the agent that it hands over to.
    _shares_files: bool = False  # It can read what other such tools wrote. Tools that run code always can.
    _remark: str = ""  # The runtime's own line in the description. See `ToolSpec`.
    _relays: bool = False  # It only passes on what the thread holds already, so it is the source of nothing.
    # References in its arguments are resolved, unless it can "keep" them. One that may "open" them is not sealed.
    _references: Literal["resolve", "keep", "open"] = "resolve"

    def __post_init__(self) -> None:
        checks = {
            "a name has 1 to 64 letters, digits, _ or -. Pass name=": re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", self.name),
            "it has no summary. Write a docstring, or pass summary=": self.summary.strip(),
            'effect must be "read", "write" or "workflow"': self.effect in typing.get_args(Effect),
            "timeout must be above 0 seconds, as a number, or None": self.timeout is None
            or (isinstance(self.timeout, int | float) and self.timeout > 0),
            "max_result_chars must be at least 100": self.max_result_chars >= 100,
            "max_calls must be at least 1, or None": self.max_calls is None or self.max_calls >= 1,
            "evaluation must be text or a function": isinstance(self.evaluation, str | None)
            or callable(self.evaluation),
            "Trusted is for parameters. Mark a result that an outsider can write as Untrusted": Trusted
            not in getattr(self.returns, "__metadata__", ()),
        }
        for problem, holds in checks.items():
            if not holds:
                raise DefinitionError(f"Tool {self.name}: {problem}.")
        required = [self.requires] if isinstance(self.requires, str | Tool) else self.requires
        object.__setattr__(self, "requires", tuple(each if isinstance(each, str) else each.name for each in required))
        for term in ("grounded", "trusted"):
            self._take_paths(term, self.arguments.annotation, self.schema.get("properties"))
        for term in ("untrusted", "private"):
            if isinstance(getattr(self, term), Collection):
                self._take_paths(term, self.returns)

    def _take_paths(self, term: str, annotation: Any, names: Collection[str] | None = None) -> None:
        """A path that leads nowhere would leave its part unmarked in silence."""
        given = getattr(self, term)
        paths = (given,) if isinstance(given, str) else tuple(given) if isinstance(given, Collection) else (given,)
        for path in paths:
            if not (isinstance(path, str) and all(path.split(".")) and not re.search(r"\[[\d*]*\]", path)):
                raise DefinitionError(f'Tool {self.name}: {term}= takes paths such as ["items.id"], not {path!r}.')
            if names is not None and path.split(".")[0] not in (*names, EVERY):
                choices = f"Choose from: {', '.join(names)}" if names else "It has no parameters"
                raise DefinitionError(f"Tool {self.name}: {term}= names {path}. {choices}.")
            if rules_out(annotation, path.split(".")):
                raise DefinitionError(f"Tool {self.name}: {term}= names {path}, and its types have no such field.")
        object.__setattr__(self, term, paths)

    @classmethod
    def from_schema(
        cls, *, name: str, summary: str, schema: Mapping[str, Any], handler: Callable[..., Any], **terms: Unpack[Terms]
    ) -> Self:
        """A tool described by a JSON Schema. `handler` takes the arguments as keywords, and may take a `Context`."""
        return cls(name, summary, SchemaArguments(name, schema), read_callback(name, handler), **terms)

    def guard(self, function: F) -> F:
        """Add a check that runs before every call. It takes any of the tool's parameters by name, and a `Context`.

        It may run several times for one call, so it must have no side effects.
        """
        self.guards.append(read_callback(self.name, function, self.schema.get("properties", {})))
        return function

    def recover(self, function: F) -> F:
        """Add a way to learn whether an interrupted write took effect. It takes parameters as a guard does.

        It returns the call's result if so, and None if not. If it raises, a person is asked.
        """
        self.recoveries.append(read_callback(self.name, function, self.schema.get("properties", {})))
        return function

    def replace(self, *, name: str | None = None, summary: str | None = None, **terms: Unpack[Terms]) -> Self:
        """A copy with other terms. It starts with this tool's guards, and those added to it are its own."""
        changes: dict[str, Any] = {"guards": [*self.guards], "recoveries": [*self.recoveries], **terms}
        return replace(self, name=name or self.name, summary=summary or self.summary, **changes)

    def as_tool(self) -> Self:
        return self

    @property
    def schema(self) -> dict[str, Any]:
        return self.arguments.schema

    @cached_property
    def labels(self) -> frozenset[Label]:
        fields = self._result_marks.anywhere
        marks: dict[Label, object] = {
            "untrusted": self.untrusted or Untrusted in fields,
            "private": self.private or Private in fields,
        }
        return frozenset(label for label, marked in marks.items() if marked)

    @cached_property
    def _argument_marks(self) -> Marks:
        return Marks([self.arguments.annotation, *by_path(self.grounded, Grounded), *by_path(self.trusted, Trusted)])

    @cached_property
    def _result_marks(self) -> Marks:
        terms = ((self.untrusted, Untrusted), (self.private, Private))
        paths = (by_path(term, mark) for term, mark in terms if isinstance(term, tuple))
        return Marks([self.returns, *(path for each in paths for path in each)])

    @cached_property
    def _touches_files(self) -> bool:
        return self._shares_files or self.language is not None

    @cached_property
    def spec(self) -> ToolSpec:
        """What a model is shown of this tool."""
        return self.spec_without(())

    def spec_without(self, hidden: Collection[str]) -> ToolSpec:
        inner = [each for each in self.inner if each.name not in hidden]
        functions = self.describe_inner(inner) if inner and self.describe_inner else ""
        description = "\n".join(filter(None, (self.summary, self._remark, self.usage, functions)))
        return ToolSpec(self.name, description, self.schema, self.language, self._remark)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the plain function, as a unit test does. Inside a run that would go round the gate, so it is refused."""
        if in_run.get():
            raise DefinitionError(f"{self.name} was called directly in a run. Use `await ctx.call({self.name}, ...)`.")
        return self.handler.function(*args, **kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        self.__dict__["_attribute"] = name

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None or not self.handler.is_method:
            return self
        bound = replace(
            self,
            handler=self.handler.bound_to(instance),
            guards=[guard.bound_to(instance) for guard in self.guards],
            recoveries=[recovery.bound_to(instance) for recovery in self.recoveries],
        )
        # Kept, so that a guard added to `instance.method` is there at the next look.
        getattr(instance, "__dict__", {})[self.__dict__.get("_attribute", self.name)] = bound
        return bound

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


class ToolLike(Protocol):
    """A tool, or something that can stand as one, such as a sandbox."""

    def as_tool(self) -> Tool: ...


@overload
def tool(function: Callable[..., Any], /, *, name: str = "", summary: str = "", **terms: Unpack[Terms]) -> Tool: ...
@overload
def tool(*, name: str = "", summary: str = "", **terms: Unpack[Terms]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None, /, *, name: str = "", summary: str = "", **terms: Unpack[Terms]
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a sync or async function or method, from its type hints and docstring. `Tool` lists the terms."""

    def define(function: Callable[..., Any]) -> Tool:
        if not callable(function):
            raise DefinitionError(f"@tool takes a function, and its terms by keyword; it got {function!r}.")
        chosen = name or getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        for term in terms.keys() - Terms.__optional_keys__:
            raise DefinitionError(
                f"Tool {chosen}: unknown term {term}. Choose from: {', '.join(Terms.__annotations__)}."
            )
        handler, documented, parameters, returns = read_function(chosen, function)
        return Tool(chosen, summary or documented, TypedArguments(chosen, parameters), handler, returns, **terms)

    return define if function is None else define(function)


def to_tool(candidate: ToolLike | Callable[..., Any]) -> Tool:
    """Whatever may stand in a list of tools, as a tool. A plain function gets the default contract."""
    if isinstance(candidate, type) or not (hasattr(candidate, "as_tool") or callable(candidate)):
        raise DefinitionError(f"{candidate!r} is not a tool. Pass a function made with @tool, or such as Python().")
    made: Tool = candidate.as_tool() if hasattr(candidate, "as_tool") else tool(candidate)
    if made.handler.is_method:
        raise DefinitionError(f"Tool {made.name} is a method. Take it from an instance, not from the class.")
    return made

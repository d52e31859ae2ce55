"""Every name in each release's API reference still exists, and every parameter can be passed as it could then."""

import ast
import importlib
import inspect
import re
import typing
from inspect import Parameter
from pathlib import Path
from types import SimpleNamespace

import pytest

SECTION = re.compile(r"^## (sekisho[\w.]*)\n.*?^```pyi\n(.*?)^```$", re.MULTILINE | re.DOTALL)
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

# What the reference does not show about records.
KEYWORDS_ONLY = {"Budget", "Entry"}
MADE_BY_SEKISHO = {"Tool"}  # Its constructor needs fields that are not public.


class Reference:
    """A release's docs/api.md. Each `*_breaks` method yields a line for each way in which today's code departs."""

    def __init__(self, text):
        self.modules = {name: ast.parse(stubs).body for name, stubs in SECTION.findall(text)}
        self.classes = {
            node.name: node for body in self.modules.values() for node in body if type(node) is ast.ClassDef
        }

    def module_breaks(self, name, module):
        for node in self.modules[name]:
            if self.only_lists_keywords(node):
                continue
            if name_of(node) not in module.__all__ or not hasattr(module, name_of(node)):
                yield f"{name_of(node)} is gone"
            elif isinstance(node, ast.ClassDef):
                yield from self.class_breaks(node, getattr(module, node.name))
            elif isinstance(node, FUNCTIONS):
                yield from self.function_breaks(node.name, node, getattr(module, node.name))

    def class_breaks(self, node, cls):
        for base in node.bases:
            if base.id not in {each.__name__ for each in cls.__mro__}:
                yield f"{node.name} is no longer a {base.id}"
        for member in node.body:
            if name_of(member) and not has_member(cls, name_of(member)):
                yield f"{node.name}.{name_of(member)} is gone"
            elif isinstance(member, FUNCTIONS):
                yield from self.method_breaks(f"{node.name}.{member.name}", member, cls)
        yield from self.field_breaks(node, cls)

    def method_breaks(self, name, node, cls):
        found = inspect.getattr_static(cls, node.name, None)
        decorators = {ast.unparse(each) for each in node.decorator_list}
        if decorators & {"property", "cached_property", "functools.cached_property"}:
            if inspect.isfunction(found):
                yield f"{name} is no longer a property"
        elif "tool" not in decorators:
            yield from self.function_breaks(name, node, getattr(found, "__func__", found))

    def field_breaks(self, node, cls):
        """A record is built from its fields, in their order, unless it has an `__init__` of its own."""
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        is_record = hasattr(cls, "__struct_fields__") or hasattr(cls, "__dataclass_fields__") or hasattr(cls, "_fields")
        if not (is_record and fields) or "__init__" in map(name_of, node.body) or node.name in MADE_BY_SEKISHO:
            return
        kind = Parameter.KEYWORD_ONLY if node.name in KEYWORDS_ONLY else Parameter.POSITIONAL_OR_KEYWORD
        then = [Parameter(name_of(each), kind, default=each.value or Parameter.empty) for each in fields]
        now = [each for each in parameters_today(cls) if not each.name.startswith("_")]
        yield from parameter_breaks(node.name, then, now)

    def function_breaks(self, name, node, function):
        if not callable(function):
            yield f"{name} can no longer be called"
            return
        if isinstance(node, ast.AsyncFunctionDef) != is_async(function):
            yield f"{name} has changed between sync and async"
        yield from parameter_breaks(name, self.parameters_then(node), parameters_today(function))

    def parameters_then(self, node):
        arguments = node.args
        kinds = [(each, Parameter.POSITIONAL_ONLY) for each in arguments.posonlyargs]
        kinds += [(each, Parameter.POSITIONAL_OR_KEYWORD) for each in arguments.args]
        kinds += [(each, Parameter.KEYWORD_ONLY) for each in arguments.kwonlyargs]
        required = len(arguments.posonlyargs) + len(arguments.args) - len(arguments.defaults)
        defaults = [None] * required + arguments.defaults + arguments.kw_defaults
        found = [
            Parameter(each.arg, kind, default=default or Parameter.empty)
            for (each, kind), default in zip(kinds, defaults, strict=True)
        ]
        if arguments.vararg:
            found.append(Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL))
        if arguments.kwarg and (listed := re.fullmatch(r"Unpack\[(\w+)\]", ast.unparse(arguments.kwarg.annotation))):
            found += map(optional_keyword, self.keywords(listed[1]))
        elif arguments.kwarg:
            found.append(Parameter(arguments.kwarg.arg, Parameter.VAR_KEYWORD))
        return found

    def keywords(self, name):
        node = self.classes[name]
        inherited = [each for base in node.bases if base.id != "TypedDict" for each in self.keywords(base.id)]
        return [*inherited, *filter(None, map(name_of, node.body))]

    def only_lists_keywords(self, node):
        bases = [base.id for base in getattr(node, "bases", ())]
        return "TypedDict" in bases or any(self.only_lists_keywords(self.classes.get(base)) for base in bases)


def name_of(node):
    return node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", None)


def has_member(cls, name):
    return hasattr(cls, name) or any(name in inspect.get_annotations(each) for each in cls.__mro__)


def is_async(function):
    function = inspect.unwrap(function)
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def optional_keyword(name):
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None)


def parameters_today(function):
    """With `**options: Unpack[Options]` spelled out as the keywords that it takes."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        annotation = parameter.annotation
        if parameter.kind is Parameter.VAR_KEYWORD and isinstance(annotation, str):
            annotation = eval(annotation, inspect.unwrap(function).__globals__)
        if parameter.kind is Parameter.VAR_KEYWORD and str(typing.get_origin(annotation)).endswith("Unpack"):
            found += map(optional_keyword, typing.get_args(annotation)[0].__annotations__)
        else:
            found.append(parameter)
    return found


def parameter_breaks(name, then, now):
    kinds = {each.kind for each in now}
    positional = [each for each in now if each.kind in POSITIONAL]
    named = {each.name: each for each in now if each.kind in NAMED}
    always_given = set()
    for position, old in enumerate(then):
        if old.kind in POSITIONAL:
            new = positional[position] if position < len(positional) else None
            if new is None or (old.kind in NAMED and new is not named.get(old.name)):
                yield f"{name} no longer takes {old.name} in position {position}, or by that name"
        elif old.kind in NAMED:
            if (new := named.get(old.name)) is None and Parameter.VAR_KEYWORD not in kinds:
                yield f"{name} no longer takes {old.name}="
        else:
            new = None
            if old.kind not in kinds:
                yield f"{name} no longer takes {old}"
        if new and old.default is Parameter.empty:
            always_given.add(new.name)
    for new in now:
        if new.kind in (*POSITIONAL, *NAMED) and new.default is Parameter.empty and new.name not in always_given:
            yield f"{name} now requires {new.name}"


REFERENCES = {
    page.parent.name: Reference(page.read_text(encoding="utf-8")) for page in Path(__file__).parent.glob("*/api.md.txt")
}


@pytest.mark.parametrize(
    ("release", "module"), [(release, module) for release, each in REFERENCES.items() for module in each.modules]
)
def test_the_released_names_and_parameters_remain(release, module):
    assert list(REFERENCES[release].module_breaks(module, importlib.import_module(module))) == []


@pytest.mark.parametrize(
    ("then", "now", "found"),
    [
        ("def f(a, b=1, *, c=2): ...", "def f(a, b=1, d=0, c=2, *, e=3): ...", None),
        ("def f(a, /): ...", "def f(b): ...", None),
        ("def f(): ...", "def g(): ...", "f is gone"),
        ("def f(a, b): ...", "def f(b, a): ...", "no longer takes a in position 0"),
        ("def f(a): ...", "def f(*, a): ...", "no longer takes a in position 0"),
        ("def f(a): ...", "def f(a, /): ...", "or by that name"),
        ("def f(*, a=1): ...", "def f(*, b=1): ...", "no longer takes a="),
        ("def f(a=1): ...", "def f(a): ...", "now requires a"),
        ("def f(): ...", "def f(*, a): ...", "now requires a"),
        ("def f(*a): ...", "def f(a=()): ...", "no longer takes *a"),
        ("def f(): ...", "async def f(): ...", "between sync and async"),
        ("class C(Exception): ...", "class C: ...", "no longer a Exception"),
        ("class C:\n def m(self): ...", "class C: ...", "C.m is gone"),
        ("class C:\n @property\n def m(self): ...", "class C:\n def m(self): ...", "no longer a property"),
        ("class C:\n a: int\n b: int", "class C(NamedTuple):\n b: int\n a: int", "no longer takes a in position 0"),
        (
            "class T(TypedDict):\n a: int\ndef f(**t: Unpack[T]): ...",
            "class T(TypedDict):\n b: int\ndef f(**t: Unpack[T]): ...",
            "no longer takes a=",
        ),
    ],
)
def test_a_break_is_noticed(then, now, found):
    names = {name: getattr(typing, name) for name in ("NamedTuple", "TypedDict", "Unpack")}
    exec(now, names)
    reference = Reference(f"## sekisho\n\n```pyi\n{then}\n```\n")
    breaks = list(reference.module_breaks("sekisho", SimpleNamespace(**names, __all__=list(names))))
    assert found in breaks[0] if found else not breaks

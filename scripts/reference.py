"""Writes docs/api.md from the source: python scripts/reference.py. A test holds the page to what this prints."""

import ast
import importlib
import inspect
import pkgutil
import subprocess
import sys
import textwrap
import typing
from pathlib import Path

PACKAGES = "cli.page context distributed harness journal mcp models otel sandbox serve testing toolkit transcript"
SPECIAL = {"__init__", "__enter__", "__aenter__", "__iter__", "__bool__"}
KEYWORDS = {
    "sekisho": "tools.contract:Terms agent:RunOptions",
    "sekisho.models": "hosted:Settings providers:OpenAISettings providers:ChatSettings providers:ResponsesSettings "
    "providers:AzureSettings providers:AnthropicSettings ollama:OllamaSettings",
    "sekisho.sandbox": "policy:Options",
}

# Shared among Sekisho's own packages, and so without an underscore, but no part of the promise.
INTERNAL = {
    "Journal": {"release", "tail", "thread_of", "writer"},
    "Record": {"replace"},
    "Session": {"__init__"},
    "Tool": {"arguments", "guards", "handler", "recoveries", "returns", "spec_without"},
    "Workspace": {"inside_workspace", "runs_unconfined"},
}

PREFACE = """\
# API reference

This is the whole public surface, and all of it keeps working in later versions. What is not listed here or in
[the command line's page](cli.md) may change. `scripts/reference.py` writes this page from the source.

Calls, entries, views, requests and the other records are immutable, and `.replace(**changes)` copies one. A class whose
name ends in `Settings`, `Options` or `Terms` only lists the keywords that others take: it is not itself exported.
"""


def definition(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def stub(node):
    """A function's heading and docstring."""
    decorators = [ast.unparse(each).partition("(")[0] for each in node.decorator_list]
    node.decorator_list = [ast.Name(each) for each in decorators if each != "abstractmethod" and each[0] != "_"]
    node.body = node.body[:1] if ast.get_docstring(node) else [ast.Expr(ast.Constant(...))]
    return node


def members(cls, base):
    """What a class adds to its public base, with what it inherits from private ones."""
    found = {}
    for each in reversed(cls.__mro__):
        if each is cls or (each.__module__.startswith("sekisho") and not (base and issubclass(base, each))):
            for node in definition(each).body:
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    found[node.name] = stub(node)
                elif isinstance(node, ast.AnnAssign):
                    found[node.target.id] = node
    hidden = {name for each in cls.__mro__ for name in INTERNAL.get(each.__name__, ())}
    hidden |= {name for name in found if name.startswith("_") or (base and hasattr(base, name))} - SPECIAL
    return [node for name, node in found.items() if name not in hidden]


def describe(name, thing):
    if not (inspect.isclass(thing) or inspect.isfunction(thing)):
        kind = type(thing).__name__
        return f"{name}: {kind if kind in ('Tool', 'Mark') else 'TypeAlias'}"
    node = definition(thing)
    if not isinstance(node, ast.ClassDef):
        return ast.unparse(stub(node))
    base = next((each for each in thing.__mro__[1:] if is_public(each)), None)
    if not typing.is_typeddict(thing):
        node.bases = [ast.Name(base.__name__)] if base else []
    node.keywords, node.decorator_list = [], []
    docstring = node.body[:1] if ast.get_docstring(node) else []
    node.body = docstring + members(thing, base) or [ast.Expr(ast.Constant(...))]
    return ast.unparse(node)


def modules():
    return [importlib.import_module(name) for name in ("sekisho", *(f"sekisho.{each}" for each in PACKAGES.split()))]


def is_public(thing):
    return any(getattr(module, name) is thing for module in modules() for name in module.__all__)


def formatted(source):
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "--line-length=120", "--stdin-filename=api.pyi"]
    return subprocess.check_output(command, input=source, encoding="utf-8")


def page():
    sections = [PREFACE]
    for module in modules():
        things = {name: getattr(module, name) for name in module.__all__}
        for place in KEYWORDS.get(module.__name__, "").split():
            things[place.partition(":")[2]] = pkgutil.resolve_name(f"{module.__name__}.{place}")
        source = "\n\n".join(describe(name, thing) for name, thing in things.items())
        sections.append(f"## {module.__name__}\n\n{inspect.getdoc(module)}\n\n```pyi\n{formatted(source)}```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs" / "api.md").write_text(page(), encoding="utf-8")

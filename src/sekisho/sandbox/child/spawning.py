"""Process pools by spawn and forkserver.

Such a process finds a program's functions by running its file again. A session has no file, and running its programs
again would repeat their effects. So the process is sent the definitions, and a copy of the variables that they name.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import multiprocessing.context
import pickle
import socket
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

# Run in the new process. A step may need a later one, so those that fail get another turn while any succeeds.
RESTORE = """
import importlib, pickle, sys
sys.path[:], names = path, vars(sys.modules["__main__"])
while steps:
    failed = []
    for name, kind, content in steps:
        try:
            if kind == "source":
                exec(content, names)
            else:
                names[name] = importlib.import_module(content) if kind == "module" else pickle.loads(content)
        except Exception:
            failed.append((name, kind, content))
    steps = failed if len(failed) < len(steps) else []
"""


class MainModule:
    """Unpickling this fills the other process's `__main__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (RESTORE, {"path": sys.path, "steps": list(_steps())})


def adapt(spawn: ModuleType) -> None:
    usual = spawn.get_preparation_data
    vars(spawn)["get_preparation_data"] = lambda name: {**usual(name), "definitions": MainModule()}
    sys.modules["__mp_main__"] = sys.modules["__main__"]  # the fork server may have imported it, with another main
    try:
        socket.socket(socket.AF_UNIX).close()
    except PermissionError:  # a fork server listens on one
        process: Any = multiprocessing.context.ForkServerProcess
        process._Popen = vars(multiprocessing.context.SpawnProcess)["_Popen"]


def _steps() -> Iterator[tuple[str, str, Any]]:
    variables, statements = dict(vars(sys.modules["__main__"])), _statements()
    sources = {
        name: statement
        for name, statement in statements
        if _defined_name(statement) and getattr(variables.get(name), "__module__", "") == "__main__"
    }
    named = {node.id for each in sources.values() for node in ast.walk(each) if isinstance(node, ast.Name)}
    for name, statement in statements:
        if name in named and isinstance(statement, ast.Import):  # for its submodules
            yield name, "source", ast.unparse(statement)
    for name, value in variables.items():
        if name in sources:
            yield name, "source", ast.unparse(sources[name])
        elif name in named and isinstance(value, ModuleType):
            yield name, "module", value.__name__
        elif name in named and not name.startswith("__"):
            with contextlib.suppress(Exception):  # a function that uses it gets a NameError, which names it
                yield name, "pickle", pickle.dumps(value)


def _statements() -> list[tuple[str, ast.stmt]]:
    """The imports and definitions of the session's programs, oldest first, each with the name that it binds."""
    found: list[tuple[str, ast.stmt]] = []
    for file in [file for file in linecache.cache if file.startswith("<code")]:
        with contextlib.suppress(SyntaxError, ValueError):
            found += _bindings(ast.parse("".join(linecache.getlines(file))))
    return found


def _bindings(block: ast.AST) -> Iterator[tuple[str, ast.stmt]]:
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.Import):
            yield from ((each.name.partition(".")[0], ast.Import([each])) for each in node.names if not each.asname)
        elif isinstance(node, ast.stmt) and (name := _defined_name(node)):
            yield name, node
        elif not isinstance(node, ast.expr):
            yield from _bindings(node)


def _defined_name(statement: ast.stmt) -> str:
    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return statement.name
    if isinstance(statement, ast.Assign) and _makes_definition(statement.value):
        return getattr(statement.targets[0], "id", "")
    return ""


def _makes_definition(value: ast.expr) -> bool:
    factories = ("namedtuple", "NamedTuple", "TypedDict", "TypeVar", "Enum", "make_dataclass")
    return isinstance(value, ast.Lambda) or (
        isinstance(value, ast.Call) and ast.unparse(value.func).endswith(factories)
    )

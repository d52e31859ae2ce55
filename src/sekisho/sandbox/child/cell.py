"""Running one piece of Python as a notebook would.

This file is also sent whole to the portable tier and to Judge0, so it stands alone and loads under Python 3.8.
"""

from __future__ import annotations

import ast
import builtins
import itertools
import json
import linecache
import math
import os
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

MAX_VALUE, MAX_TEXT, MAX_DEPTH, MAX_CALL = 1 << 20, 20_000, 100, 4 << 20
COROUTINE = 0x80
# How the system, the loader, pandas and C++ say what Python would call a MemoryError.
NO_MEMORY = ("Cannot allocate memory", "failed to map segment", "C error: out of memory", "std::bad_alloc")
_dumps, _loads = json.dumps, json.loads  # a program may patch the module


class ToolError(Exception):
    """A tool failed, or its call was refused."""

    __module__ = "builtins"


class Notebook:
    def __init__(self, ask: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        # A real __main__, so that pickle and dataclasses can find what the program defines.
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        self._names = vars(main)
        vars(builtins)["display"] = self._display
        self._ask = ask
        self._count = 0
        self._home = os.getcwd() + os.sep
        self._bound: set[str] = set()
        self.interrupted = False  # the host gave the last program up, while it waited for a tool

    def run(self, job: dict[str, Any]) -> dict[str, Any]:
        self.interrupted = False
        self._names.update(job["inputs"])
        for name, tool in job["tools"].items():
            if name not in self._bound:
                self._bound.add(name)
                self._names.update({name: self._function(name, tool["parameters"]), "ToolError": ToolError})
        try:
            return {"type": "done", "status": "ok", "value": _value(self._evaluate(job["code"]))}
        except BaseException as error:
            if isinstance(error, SystemExit) and error.code in (None, 0):
                return {"type": "done", "status": "ok"}
            status = "memory" if _is_out_of_memory(error) else "error"
            return {"type": "done", "status": status, "error": self._traceback(error)}

    def _evaluate(self, code: str) -> object:
        self._count += 1
        name = "<code>" if self._count == 1 else f"<code {self._count}>"
        linecache.cache[name] = (len(code), None, [line + "\n" for line in code.split("\n")], name)
        tree = ast.parse(code, name)
        parts: list[tuple[Any, str]] = [(tree, "exec")]
        if tree.body and isinstance(last := tree.body[-1], ast.Expr):
            tree.body.pop()
            parts.append((ast.Expression(last.value), "eval"))
        programs = [compile(part, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT) for part, mode in parts]
        if any(program.co_flags & COROUTINE for program in programs):
            import asyncio

            return asyncio.run(self._evaluate_async(programs))
        return [eval(program, self._names) for program in programs][-1]

    async def _evaluate_async(self, programs: list[types.CodeType]) -> object:
        value = None
        for program in programs:
            value = eval(program, self._names)
            if program.co_flags & COROUTINE:
                value = await value
        return value

    def _display(self, *objects: Any, **_: Any) -> None:
        """As in a notebook. A picture becomes a file, as a chart does."""
        for each in objects:
            paths = (f"{self._home}figure-{number}.png" for number in itertools.count(1))
            free = (path for path in paths if not os.path.lexists(path))
            if hasattr(type(each), "savefig"):
                each.savefig(next(free), bbox_inches="tight")
            elif hasattr(type(each), "_repr_png_") and isinstance(picture := each._repr_png_(), bytes):
                with open(next(free), "wb") as file:
                    file.write(picture)
            else:
                print(each if isinstance(each, str) else repr(each))

    def _function(self, name: str, parameters: list[str]) -> Callable[..., Any]:
        def call(*values: Any, **arguments: Any) -> Any:
            if len(values) > len(parameters) or any(each in arguments for each in parameters[: len(values)]):
                raise TypeError(f"{name}() takes the arguments ({', '.join(parameters)}), each once")
            text = _dumps(dict(zip(parameters, values)) | arguments, default=_plain, allow_nan=False)
            if len(text) > MAX_CALL:
                raise ToolError(f"The arguments of {name}() exceed {MAX_CALL >> 20} MB.")
            answer = self._ask({"type": "call", "name": name, "arguments": _loads(text)})
            if "interrupt" in answer:
                self.interrupted = True
                raise KeyboardInterrupt
            if "error" in answer:
                raise ToolError(answer["error"])
            return answer["result"]

        call.__name__ = call.__qualname__ = name
        return call

    def _traceback(self, error: BaseException) -> str:
        report = traceback.TracebackException.from_exception(error)
        pending = [report]
        while pending:
            each = pending.pop()
            each.stack[:] = [frame for frame in each.stack if self._is_the_programs(frame.filename)]
            pending += filter(None, [each.__cause__, each.__context__, *(getattr(each, "exceptions", None) or ())])
        return _clip("".join(report.format()).rstrip())

    def _is_the_programs(self, path: str) -> bool:
        in_workspace = path.startswith(self._home) and "site-packages" not in path
        return path.startswith("<code") or (in_workspace and path != self.run.__code__.co_filename)


def _is_out_of_memory(error: BaseException) -> bool:
    texts = [each for each in error.args if isinstance(each, str)]
    return isinstance(error, MemoryError) or any(words in text for text in texts for words in NO_MEMORY)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy and pandas
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, (set, frozenset)):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be passed to a tool: use JSON data")


def _value(value: Any) -> Any:
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    try:
        if _is_json(value, MAX_DEPTH, [MAX_VALUE]) and _dumps(value, ensure_ascii=False).encode():
            return value
    except UnicodeEncodeError:  # a lone surrogate
        pass
    return _clip(value if type(value) is str else repr(value))


def _is_json(value: Any, depth: int, room: list[int]) -> bool:
    """`room` is shared by the whole walk, so a vast or self-referring value is given up on early."""
    kind = type(value)
    room[0] -= len(value) + 1 if kind is str else value.bit_length() // 3 + 1 if kind is int else 1
    if room[0] < 0 or depth < 0:
        return False
    if kind in (list, tuple):
        return all(_is_json(each, depth - 1, room) for each in value)
    if isinstance(value, dict):
        return all(type(key) is str and _is_json((key, each), depth, room) for key, each in value.items())
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or kind in (str, bool) or (kind is int and value.bit_length() < 14_000)


def _clip(text: str) -> str:
    if (over := len(text) - MAX_TEXT) > 0:
        text = f"{text[: MAX_TEXT // 2]}\n[... {over:,} characters left out ...]\n{text[-MAX_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()

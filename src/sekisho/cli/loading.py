"""Finding the user's own code from `FILE.py:NAME` or `package.module:NAME`."""

import contextlib
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from sekisho import Agent, SekishoError
from sekisho.cli.failure import UsageError


def load_agent(reference: str) -> Agent:
    if not isinstance(found := load(reference), Agent):
        raise UsageError(f"{reference} gives a {type(found).__name__}. Name an Agent, or a function that makes one.")
    return found


def load(reference: str) -> Any:
    """What a reference names or, if that is a plain function, what it returns. NAME is `agent` if left out."""
    with contextlib.redirect_stdout(sys.stderr):  # Stdout is for the answer alone.
        found = find(*split(reference))
        if not inspect.isfunction(found):
            return found
        try:
            inspect.signature(found).bind()
        except TypeError:
            raise UsageError(f"{reference} is a function with parameters. Name one that needs none.") from None
        return found()


def find(source: str, name: str, wanted: type = Agent) -> Any:
    noun = wanted.__name__.lower()
    try:
        module = _import_file(Path(source), noun) if _is_file(source) else _import_module(source, noun)
    except SystemExit:
        raise SekishoError(f'{source} exits when imported. Put its script under if __name__ == "__main__":') from None
    if not hasattr(module, name):
        others = [key for key, value in vars(module).items() if isinstance(value, wanted)]
        raise UsageError(f"{source} defines no {name}. Its {noun}s: {', '.join(others) or 'none'}.")
    return getattr(module, name)


def split(reference: str) -> tuple[str, str]:
    source, _, name = reference.rpartition(":")
    return (source, name) if source and name.isidentifier() else (reference, "agent")


def absolute(reference: str) -> str:
    """The same reference, good from any folder."""
    source, name = split(reference)
    return f"{Path(source).expanduser().absolute() if _is_file(source) else source}:{name}"


def _is_file(source: str) -> bool:
    return source.endswith(".py") or not all(part.isidentifier() for part in source.split("."))


def _import_file(path: Path, noun: str) -> ModuleType:
    path = path.expanduser()
    # Under its own name where that is free, so that a module beside it that imports it gets the same one.
    taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names
    spec = importlib.util.spec_from_file_location(f"_agent_{path.stem}" if taken else path.stem, path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"There is no Python file {path}. Name the {noun} as FILE.py:NAME.")
    sys.path.insert(0, str(path.absolute().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str, noun: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name}. Name the {noun} as FILE.py:NAME or MODULE:NAME.") from None

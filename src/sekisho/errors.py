"""The errors that cross packages."""

import importlib
from types import ModuleType


class SekishoError(Exception):
    """The base of every error that Sekisho raises on purpose. Its message names the cause and the remedy."""


class DefinitionError(SekishoError, TypeError):
    """A tool, guard or agent is defined in a way that cannot work."""


class ToolError(SekishoError):
    """A call did not succeed. Raise it in a tool to give the model just this message; `ctx.call` raises it too."""


class UncertainError(ToolError):
    """Raise it in a write that may or may not have taken effect. The run pauses until someone says which."""


class RestoreError(SekishoError):
    """A recorded answer or result cannot be given back as its type, as when it held a secret."""


class JournalError(SekishoError):
    """The journal cannot be read or written, or does not hold what was asked for."""


class BusyError(JournalError):
    """Another writer holds the thread."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SekishoError(
            f"This needs the package {error.name}, from Sekisho's '{extra}' extra. "
            f"In your clone of Sekisho, run: pip install '.[{extra}]'"
        ) from error

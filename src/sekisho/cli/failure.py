"""How a command ends: exit codes, and errors as one line."""

import contextlib
import re
import sysconfig
import traceback
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

from sekisho import SekishoError

_LIBRARIES = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


class Exit(IntEnum):
    DONE = 0
    ERROR = 1
    USAGE = 2
    TERMINATED = 3
    PAUSED = 4
    EXHAUSTED = 5
    INTERRUPTED = 130


class UsageError(SekishoError):
    """The command was given something that it cannot use, and nothing has been run."""


@contextlib.contextmanager
def as_usage_error(kind: type[Exception] = SekishoError) -> Iterator[None]:
    """Report an error of this kind as a mistake in what the user typed."""
    try:
        yield
    except kind as error:
        raise UsageError(str(error)) from None


def explain(error: BaseException) -> str:
    """What went wrong and, if that was in the user's own code, where."""
    if isinstance(error, SekishoError):
        message = re.sub(r", or pass (a Model|\w+=)(?=\.)", "", str(error))  # Only Python code could do that.
    elif isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}."
    else:
        message = f"{type(error).__name__}: {error}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    place = [f"({frames[-1].filename}, line {frames[-1].lineno})"] if frames else []
    return " ".join([message, *place, *getattr(error, "__notes__", ())])

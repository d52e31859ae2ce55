"""The Pythons that sandboxes run: Sekisho's own, and any other, which need not hold Sekisho."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sekisho.sandbox.child import installation

OLDEST = (3, 9)
ANSWER_SECONDS = 60


@dataclass(frozen=True)
class PythonEnvironment:
    """`venv` is the folder of a virtual environment, or "". `sites` hold its packages, and `paths` all the rest."""

    executable: str
    version: tuple[int, int, int]
    venv: str
    sites: tuple[str, ...]
    user_site: tuple[str, ...]
    paths: tuple[str, ...]

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """What it needs to read: the real path for each name."""
        return {path: os.path.realpath(path) for path in self.paths + self.sites if os.path.exists(path)}


_in_use: dict[str, PythonEnvironment] = {}


def in_use() -> list[PythonEnvironment]:
    """Every Python that this process may run unconfined, and that no sandbox may therefore change."""
    return [own(), *_in_use.values()]


@functools.cache
def own() -> PythonEnvironment:
    return msgspec.convert(installation.describe(), PythonEnvironment)


def find(python: str | os.PathLike[str]) -> PythonEnvironment:
    """An environment, by its interpreter's path, its name on PATH, or its folder."""
    given = os.path.expanduser(python)
    found = shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given)
    if not found:
        raise ValueError(f"python names {given}, which is not a program. Give a path such as .venv/bin/python.")
    executable = os.path.abspath(found)  # not resolved: a venv's interpreter is a link out of it
    known = _in_use.get(executable)
    if not known or any(os.path.realpath(name) != real for name, real in known.files.items()):
        _in_use[executable] = _ask(executable)
    return _in_use[executable]


def _ask(executable: str) -> PythonEnvironment:
    command, said = [executable, "-E", installation.__file__], ""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_SECONDS)
        said = done.stderr.decode(errors="replace").strip()[-500:]
        found = msgspec.json.decode(done.stdout.rstrip().rpartition(b"\n")[2], type=PythonEnvironment)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        problem = said or ("It printed no description" if isinstance(error, msgspec.DecodeError) else error)
        raise ValueError(f"python names {executable}, which did not answer as Python 3 does. {problem}") from None
    if found.version < OLDEST:
        version, oldest = (".".join(map(str, each)) for each in (found.version, OLDEST))
        raise ValueError(f"python names {executable}, which is Python {version}. Use {oldest} or later.")
    return found


def activated(writable: Iterable[Path]) -> PythonEnvironment | None:
    """What a shell needs in order to run the Python that the user has activated.

    An environment in a writable folder is in the shell's reach already, and a program may have changed it. It is never
    run here: the shell gets the installation that it was made from.
    """
    if not (folder := os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")):
        return None
    python, granted = Path(folder, "bin", "python"), tuple(writable)
    if any(Path(folder).resolve().is_relative_to(each) for each in granted):
        python = python.resolve()
        has_standard_library = any(python.parent.glob("../lib*/python3*/os.py"))
        is_installation = re.fullmatch(r"python[\d.]*", python.name) and has_standard_library
        if not is_installation or any(python.is_relative_to(each) for each in granted):
            return None
    try:
        return find(python)
    except ValueError:  # nobody asked for it, so it must not stop a shell that may have no use for Python
        return None

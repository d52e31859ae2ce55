"""Environments that uv makes from a list of packages, once."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from sekisho.errors import SekishoError, require
from sekisho.sandbox import environment, forkserver
from sekisho.sandbox.environment import PythonEnvironment
from sekisho.sandbox.policy import PathLike
from sekisho.sandbox.records import SandboxError

INSTALL_SECONDS = 1800
WHEELS_ONLY = " Only wheels are installed. To run a package's own build on this machine, pass allow_builds=True."


class ChosenPython:
    """What an engine's `python`, `packages` and `allow_builds` ask for. Nothing is installed before `get`."""

    def __init__(
        self, python: PathLike | None = None, packages: Iterable[PathLike] = (), allow_builds: bool = False
    ) -> None:
        listed = [packages] if isinstance(packages, str | os.PathLike) else packages
        self.requirements = sorted({_requirement(each) for each in listed})
        self.is_default = python is None and not self.requirements
        self._base = environment.own() if python is None else environment.find(python)
        self._allow_builds = allow_builds
        self._made = None if self.requirements else self._base

    def get(self) -> PythonEnvironment:
        if not (self._made and os.path.exists(self._made.executable)):  # the cache may have been cleared
            self._made = self._installed() if self.requirements else self._base
        return self._made

    def _installed(self) -> PythonEnvironment:
        base = os.path.realpath(self._base.executable)
        changed = [
            os.stat(each).st_mtime_ns for each in self.requirements if os.path.isabs(each) and os.path.exists(each)
        ]
        key = repr((base, self._base.version, self.requirements, changed, self._allow_builds))
        folder = forkserver.cache("environments").absolute() / hashlib.sha256(key.encode()).hexdigest()[:16]
        try:
            if not folder.exists():
                self._make(base, folder)
            return environment.find(folder)
        except (OSError, ValueError) as error:
            remedy = f"Delete {folder} if it is there, and see that XDG_CACHE_HOME is writable."
            raise SandboxError(f"The environment for packages= cannot be used: {error} {remedy}") from None

    def _make(self, base: str, folder: Path) -> None:
        """It appears whole or not at all, however many processes make it at once and whenever they are killed."""
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder.parent) as draft:
            _uv(draft, "venv", "--relocatable", "--no-project", "--no-python-downloads", "--python", base, "env")
            # A sandbox cannot write bytecode there, and would compile each module at every import.
            install = ["pip", "install", "--python", "env/bin/python", "--compile-bytecode"]
            install += [] if self._allow_builds else ["--no-build"]
            _uv(draft, *install, "--", *self.requirements, hint="" if self._allow_builds else WHEELS_ONLY)
            try:
                os.rename(os.path.join(draft, "env"), folder)
            except OSError:
                if not folder.exists():
                    raise


def _requirement(given: PathLike) -> str:
    text = os.fspath(given).strip() if isinstance(given, str | os.PathLike) else ""
    if not text or text.startswith("-") or not text.isprintable():
        raise ValueError(f"packages holds {given!r}. Give requirements such as 'duckdb>=1', or paths of wheels.")
    is_archive = text.endswith((".whl", ".tar.gz", ".zip")) and ":" not in text and "@" not in text
    is_path = is_archive or isinstance(given, os.PathLike) or text.startswith((".", "~"))
    return os.path.abspath(os.path.expanduser(text)) if is_path else text


def _uv(folder: str, *arguments: str, hint: str = "") -> None:
    """It runs in `folder`, since a uv.toml in the current one could be a sandbox's work."""
    command = [_find_uv(), "--color", "never", "--no-progress", *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=INSTALL_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SandboxError(f"uv had not installed the packages after {INSTALL_SECONDS // 60} minutes.") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-2000:]
        raise SandboxError(f"The packages could not be installed, so nothing was run.{hint} uv said:\n{said}")


def _find_uv() -> str:
    try:
        return str(require("uv", "packages").find_uv_bin())
    except SekishoError as missing:
        if found := shutil.which("uv"):
            return found
        raise SandboxError(str(missing)) from None

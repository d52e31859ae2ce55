"""Finding the Python, Node, Rust and Go that the user's own shell would run, and what a sandbox needs to run them.

An agent may have written anything in the project. So nothing there is run, and a path that it leads to is granted only
if that is laid out as an installation.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from sekisho.cli import places

SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
SYSTEM_PREFIXES = (Path("/"), Path("/usr"), Path("/usr/local"))
# A prefix is never granted whole: it may be the home folder, or hold a package manager's tokens.
PARTS = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")
PARTS_OF_A_PYTHON = ("share", "ssl", "conda-meta")
LOCAL_ENVIRONMENTS = (".venv", "venv", "env")


@dataclass
class Toolchain:
    programs: dict[str, Path] = field(default_factory=dict)
    read: list[Path] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)

    def grant(self, prefix: Path, parts: Iterable[str] = PARTS) -> None:
        if prefix not in SYSTEM_PREFIXES:  # Every sandbox has those.
            self.read += [path for part in parts if (path := prefix / part).exists() and not places.holds_home(path)]

    def search_path(self, granted: Iterable[Path]) -> str:
        """The programs' folders, then those of the user's PATH that are in reach, the system's and Sekisho's own."""
        reach = [*granted, *self.read]
        chosen = [str(path.parent) for path in self.programs.values() if str(path.parent) not in SYSTEM_PATH]
        others = [each for each in os.get_exec_path() if any(Path(each).is_relative_to(path) for path in reach)]
        return os.pathsep.join(dict.fromkeys([*chosen, *others, *SYSTEM_PATH, os.path.dirname(sys.executable)]))


def find(folder: Path, *, with_python: bool = True) -> Toolchain:
    toolchain = Toolchain()
    if with_python:
        _add_python(toolchain, folder)
    for add in (_add_node, _add_cargo, _add_go):
        add(toolchain)
    return toolchain


def _add_python(toolchain: Toolchain, folder: Path) -> None:
    if not (python := _environments_python(folder) or _python_on_path(folder)):
        return
    project = places.project_folders(folder)[0]
    installation = _real(python).parent.parent
    if not python.is_relative_to(project):
        toolchain.grant(python.parent.parent)
    if any(installation.glob("lib*/python3*/os.py")):
        is_shared = places.holds_home(installation) or installation == Path.home().resolve() / ".local"
        toolchain.grant(installation, PARTS if is_shared else PARTS + PARTS_OF_A_PYTHON)
        # A venv may reach its installation through a link, as uv's do, and that name must exist in the sandbox too.
        if python.is_symlink() and _real(alias := (python.parent / python.readlink()).parent.parent) == installation:
            toolchain.grant(alias)
    toolchain.programs["python"] = python
    if (python.parent.parent / "pyvenv.cfg").exists():
        toolchain.variables["VIRTUAL_ENV"] = str(python.parent.parent)


def _environments_python(folder: Path) -> Path | None:
    """Conda's base is active in every shell of those who have it, so it gives way to the project's own."""
    activated, conda = os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")
    nearby = (each / name for each in reversed(places.project_folders(folder)) for name in LOCAL_ENVIRONMENTS)
    local = [each for each in nearby if (each / "pyvenv.cfg").exists()]
    ranked = [activated, *local, conda] if os.environ.get("CONDA_DEFAULT_ENV") == "base" else [activated, conda, *local]
    return next((python for each in ranked if each and (python := Path(each, "bin/python").absolute()).exists()), None)


def _python_on_path(folder: Path) -> Path | None:
    if not (found := _which("python") or _which("python3")) or found.parent.name != "shims":
        return found
    root = found.parent.parent
    pyenv = shutil.which("pyenv", path=root / "bin") or _which("pyenv")
    if not pyenv or _real(Path(pyenv)).is_relative_to(folder):
        return None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        variables = {**os.environ, "PATH": os.pathsep.join(SYSTEM_PATH)}
        said = subprocess.check_output([pyenv, "which", found.name], cwd=folder, env=variables, input=b"", timeout=20)
        python = Path(os.path.normpath(os.fsdecode(said.strip())))
        if python.is_relative_to(root / "versions") or str(python.parent) in SYSTEM_PATH:
            return python
    return None


def _add_node(toolchain: Toolchain) -> None:
    if (found := _which("node")) and (node := _real(found)).match("bin/node"):
        toolchain.programs["node"] = node
        toolchain.grant(node.parent.parent)
        toolchain.variables["npm_config_update_notifier"] = "false"


def _add_cargo(toolchain: Toolchain) -> None:
    if not (cargo := _which("cargo")):
        return
    toolchain.programs["cargo"] = cargo
    toolchain.grant(cargo.parent.parent)
    home, rustup = _folder_in("CARGO_HOME", ".cargo"), _folder_in("RUSTUP_HOME", ".rustup")
    toolchain.grant(home, ["registry", "git"])
    with contextlib.suppress(OSError):  # It says which registry the downloaded crates are from.
        if b"token" not in (home / "config.toml").read_bytes():
            toolchain.grant(home, ["config.toml"])
    toolchain.grant(rustup, ["toolchains", "settings.toml", "update-hashes"])  # It would try to create the last.
    toolchain.variables |= {"CARGO_HOME": str(home), "RUSTUP_HOME": str(rustup)}


def _add_go(toolchain: Toolchain) -> None:
    if (found := _which("go")) and ((root := _real(found).parent.parent) / "pkg/tool").is_dir():
        toolchain.programs["go"] = root / "bin/go"
        toolchain.grant(root, ["bin", "pkg", "src", "lib", "go.env", "VERSION"])
        if (modules := _folder_in("GOMODCACHE", _folder_in("GOPATH", "go") / "pkg/mod")).is_dir():
            toolchain.grant(modules.parent, [modules.name])
            toolchain.variables["GOMODCACHE"] = str(modules)


def _which(name: str) -> Path | None:
    found = shutil.which(name, path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))
    return Path(found) if found else None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _folder_in(variable: str, in_home: str | Path) -> Path:
    return Path.home() / (os.environ.get(variable, "").split(os.pathsep)[0] or in_home)

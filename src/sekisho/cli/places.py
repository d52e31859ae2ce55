"""The folders that the command line uses: for its data, for its config, and those of a project."""

import os
import sys
from pathlib import Path


def data_folder() -> Path:
    """The platform's folder for a user's data. XDG_DATA_HOME is honoured everywhere."""
    if os.path.isabs(chosen := os.environ.get("XDG_DATA_HOME", "")):
        return Path(chosen, "sekisho")
    usual = {
        "darwin": Path.home() / "Library/Application Support",
        "win32": Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local"),
    }
    return usual.get(sys.platform, Path.home() / ".local/share") / "sekisho"


def private_file(*parts: str) -> Path:
    """A file in the data folder, made if it is missing, that only its owner can read."""
    path = data_folder().joinpath(*parts)
    for folder in (data_folder(), path.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    return path


def default_journal() -> str:
    return os.environ.get("SEKISHO_JOURNAL") or str(data_folder() / "runs.db")


def config_folder() -> Path:
    chosen = os.environ.get("XDG_CONFIG_HOME", "")
    return Path(chosen if os.path.isabs(chosen) else Path.home() / ".config", "sekisho")


def holds_home(folder: Path) -> bool:
    return Path.home().resolve().is_relative_to(folder.resolve())


def project_folders(folder: Path) -> list[Path]:
    """From the root of the folder's repository down to the folder. A home folder under git is not counted."""
    upward = [folder, *(each for each in folder.parents if not holds_home(each))]
    depth = next((depth for depth, each in enumerate(upward) if (each / ".git").exists()), 0)
    return upward[depth::-1]


def short(path: Path | str, folder: Path) -> str:
    """A path as a person in `folder` would write it."""
    path = Path(path)
    if path.is_relative_to(folder):
        return str(path.relative_to(folder))
    return str("~" / path.relative_to(Path.home())) if path.is_relative_to(Path.home()) else str(path)

"""Where the command line keeps what it keeps."""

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

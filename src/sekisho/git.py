"""Asking the host's git about a folder that a sandboxed program may have changed."""

import os
import shutil
import subprocess
from pathlib import Path

QUERY_SECONDS = 60


def query(folder: Path, *arguments: str, **env: str) -> str:
    """What git prints, or "" where there is no git or no repository. Raises `subprocess.TimeoutExpired`."""
    # The system's git comes first, since a sandbox may be able to write to a folder on PATH, such as a venv's.
    git = shutil.which("git", path=os.defpath) or "git"
    # fsmonitor is the only command that a repository's configuration could make these queries run.
    command = [git, "-c", "core.fsmonitor=false", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(
            command, env=os.environ | env, stdin=subprocess.DEVNULL, capture_output=True, timeout=QUERY_SECONDS
        )
    except FileNotFoundError:
        return ""
    return os.fsdecode(done.stdout)

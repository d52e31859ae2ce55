"""Removing a folder in which a program may have done anything."""

import os
import shutil
import subprocess


def remove(folder: str) -> None:
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        # Locked folders, or nesting deeper than Python's stack. Neither command follows links.
        if os.name == "posix" and os.path.exists(folder):
            for command in ["chmod", "-R", "u+rwx"], ["rm", "-rf"]:
                subprocess.run([*command, folder], env={"PATH": os.defpath}, capture_output=True, check=False)

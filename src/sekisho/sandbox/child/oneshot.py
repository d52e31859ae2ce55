"""One program on a service that returns only what was printed. This is sent as text after cell.py, for Python 3.8+."""

import base64
import json
import os
import sys
from collections.abc import Callable

MAX_FILES, MAX_BYTES = 200, 500_000  # a stock Judge0 allows 1 MB of output


def _snapshot() -> "dict[str, tuple[int, int]]":
    found = {}
    for folder, folders, names in os.walk("."):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        for path in (os.path.join(folder, name) for name in names if not name.startswith(".")):
            if os.path.isfile(path) and not os.path.islink(path):
                found[path[2:]] = os.path.getsize(path), os.stat(path).st_mtime_ns
    return found


def report(run: "Callable[[], dict[str, object]]", mark: str) -> None:
    home, before, encode = os.getcwd(), _snapshot(), json.JSONEncoder().encode
    for name in "stdout", "stderr":  # so that what was printed survives a kill
        getattr(sys, name).reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    outcome = run()
    os.chdir(home)
    files: dict[str, str] = {}
    left_out, room = [], MAX_BYTES
    for path, state in sorted(_snapshot().items()):
        name = os.fsencode(path).decode(errors="backslashreplace")
        if before.get(path) == state:
            continue
        if state[0] > room or len(files) == MAX_FILES or not os.access(path, os.R_OK):
            left_out.append(name)
            continue
        with open(path, "rb") as file:
            files[name] = base64.b64encode(file.read()).decode()
        room -= state[0]
    for stream in filter(None, [sys.__stdout__]):
        stream.write("\n" + mark + encode({"done": outcome, "files": files, "left_out": left_out}) + "\n")
        stream.flush()

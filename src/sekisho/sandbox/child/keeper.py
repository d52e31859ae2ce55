"""Runs a container engine's client, on the host, and tidies up after it even if the host process was killed."""

import json
import os
import subprocess
import sys

from .scratch import remove

KEEP = b"\nkeep the scratch folder\n"  # the host sends this last, so it is missing if the host died


def main(scratch: str, name: str, as_json: str, *_: str) -> None:
    if subprocess.call(command := json.loads(as_json)):  # the client may have left its container running
        end(command[: command.index("run")], name)
    os.close(1)
    if not sys.stdin.buffer.read().endswith(KEEP):
        remove(scratch)
    os._exit(0)


def end(client: list[str], name: str) -> None:
    for action in ["kill"], ["rm", "--force"]:
        subprocess.run([*client, *action, name], stdin=subprocess.DEVNULL, capture_output=True, timeout=60)

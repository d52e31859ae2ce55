"""The shell worker's loop.

Each command gets a bash of its own, so `exit`, `exec` and `set -e` cannot end the session. Variables, functions and
the current folder pass from one to the next through a file.
"""

import json
import os
import signal
import subprocess
from typing import Any

from .channel import Channel

BASH_OWN = "BASH*|COMP_*|EPOCH*|DIRSTACK|EUID|FUNCNAME|GROUPS|HISTCMD|IFS|LINENO|OPTIND|PIPESTATUS|PPID|PWD|_"
BASH_OWN += "|RANDOM|SRANDOM|SECONDS|SHELLOPTS|SHLVL|UID"
# It ends up as one line, so that bash numbers the command's lines from 1.
WRAPPER = rf"""
    __sekisho=$1; shift;
    __sekisho_save() {{
        set +eux; local __sekisho_name IFS=$'\n';
        for __sekisho_name in $(compgen -v); do
            case $__sekisho_name in {BASH_OWN}|__sekisho*) ;; *) declare -p "$__sekisho_name";; esac;
        done;
        declare -f; printf 'cd %q\n' "$PWD";
    }};
    . "$__sekisho/state" 2>/dev/null; . "$__sekisho/inputs";
    trap '{{ __sekisho_save >| "$__sekisho/state"; }} 2>/dev/null' EXIT;
    eval "$(<"$__sekisho/command")"
""".replace("\n", " ")


def serve(channel: Channel, bash: list[str]) -> None:
    folder = os.path.join(os.environ["HOME"], f".sekisho-{os.urandom(4).hex()}")
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for bash, which would inherit SIG_IGN
    outcome: dict[str, Any] = {"type": "ready"}
    while True:
        job = channel.ask(outcome)
        try:
            _write(folder, command=job["code"], inputs=_exports(job["inputs"]))
            code = subprocess.call([*bash, "-c", WRAPPER, "bash", folder])
            error = f"Exit status {code if code > 0 else 128 - code}." if code else None
        except OSError as failure:
            error = f"The shell could not be started: {failure}"
        outcome = {"type": "done", "status": "error" if error else "ok", "error": error}


def _exports(inputs: dict[str, Any]) -> str:
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in inputs.items()}
    return "".join("export {}='{}'\n".format(name, text.replace("'", "'\\''")) for name, text in texts.items())


def _write(folder: str, **files: str) -> None:
    os.makedirs(folder, exist_ok=True)
    for name, text in files.items():
        with open(os.path.join(folder, name), "w", encoding="utf-8") as file:
            file.write(text)

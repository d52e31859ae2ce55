"""The tutorial, followed as a reader would: its files are written, its commands typed, and their output compared."""

import contextlib
import doctest
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.journal.servers import free_port
from tests.serve.processes import environment

PAGE = Path(__file__).parent.parent / "docs/tutorial.md"
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (.+)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


class Reader(contextlib.ExitStack):
    """Someone at a terminal in an empty folder. Leaving stops the server that they started."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        # The reader's pytest has none of our plugins, and must not stop to clear out other sessions' temporary folders.
        variables = environment(folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_DEBUG_TEMPROOT=str(folder))
        self._options = {"cwd": folder, "env": variables, "stdout": subprocess.PIPE, "text": True}
        python = shlex.quote(sys.executable)
        self._shell = f'python() {{ {python} "$@"; }}; pytest() {{ python -m pytest "$@"; }}'
        self._shell += '; sekisho() { python -m sekisho "$@"; }'

    def add_to_file(self, example):
        name = example.partition("\n")[0].removeprefix("# ")
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(example)

    def type(self, command):
        """Each command has a new shell, which is handed the variables and functions of the one before."""
        script = f"set -aeo pipefail\n{self._shell}\n{command}\n{{ export -p; declare -f; }} >.shell"
        done = subprocess.run(["bash", "-c", script], stdin=subprocess.DEVNULL, check=True, **self._options)
        self._shell = "source .shell"
        return done.stdout

    def serve(self, command):
        command = command.replace("sekisho serve", f"exec {shlex.quote(sys.executable)} -m sekisho serve")
        server = self.enter_context(subprocess.Popen(["bash", "-c", command], **self._options))
        self.callback(server.terminate)
        return server.stdout.readline()


@pytest.mark.skipif(not all(map(shutil.which, ["bash", "curl", "jq"])), reason="The tutorial needs bash, curl and jq")
def test_every_step_does_what_the_tutorial_shows(tmp_path):
    page = PAGE.read_text(encoding="utf-8").replace("8000", str(free_port()))
    with Reader(tmp_path) as reader:
        for language, block in BLOCK.findall(page):
            if language == "python":
                reader.add_to_file(block)
                continue
            for command, shown in COMMAND.findall(block):
                printed = reader.serve(command) if "sekisho serve" in command else reader.type(command)
                is_as_shown = doctest.OutputChecker().check_output(shown.strip(), printed.strip(), doctest.ELLIPSIS)
                assert is_as_shown, f"$ {command}\n{printed}"
    assert (tmp_path / "refunds.txt").read_text() == "A1 40\nA3 600\nA4 250\n"

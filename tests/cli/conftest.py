import io
import json
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from sekisho.cli import main
from tests.cli.server import Server
from tests.cli.terminal import Terminal


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty current folder, and a user who has never run Sekisho."""
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("COLUMNS", "100")
    for name in ("SEKISHO_JOURNAL", "SEKISHO_DEBUG", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    for name in [each for each in os.environ if each.startswith(("OPENAI_", "ANTHROPIC_", "AZURE_OPENAI_"))]:
        monkeypatch.delenv(name)
    return work


@pytest.fixture
def server(folder, monkeypatch):
    """The default model is a scripted server on loopback."""
    with Server() as running:
        monkeypatch.setenv("OPENAI_BASE_URL", running.url)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", running.url.removesuffix("/v1"))
        monkeypatch.setenv("SEKISHO_MODEL", "chat:scripted")
        yield running


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def sekisho(server, capsys, monkeypatch):
    """Run a command in this process, with no terminal."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        code = main([str(each) for each in arguments])
        return Ran(code, *capsys.readouterr())

    return run


@pytest.fixture
def process(server):
    """Run a command as a process of its own, with no terminal."""

    def run(*arguments, stdin=b""):
        done = subprocess.run([sys.executable, "-m", "sekisho", *map(str, arguments)], input=stdin, capture_output=True)
        return Ran(done.returncode, done.stdout.decode(), done.stderr.decode())

    return run


@pytest.fixture
def terminal(server, tmp_path_factory):
    """Start a command in a real terminal."""
    if not shutil.which("tmux"):
        pytest.skip("tmux is not on PATH")
    sockets, opened = tmp_path_factory.mktemp("tmux"), []

    def start(*arguments, **size):
        opened.append(Terminal(sockets / str(len(opened))))
        return opened[-1].start(*arguments, **size)

    yield start
    for each in opened:
        each.close()

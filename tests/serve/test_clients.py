"""The real clients from npm stream, pause inside sandboxed code, outlive a SIGKILL, and approve more than once."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.serve.processes import PAY_FROM_CODE, TOKEN

CLIENTS = Path(__file__).with_name("clients")


@pytest.mark.skipif(
    not (shutil.which("node") and (CLIENTS / "node_modules").is_dir()),
    reason="this needs node, and: npm install --no-package-lock --prefix tests/serve/clients",
)
@pytest.mark.parametrize("script", ["ag_ui.js", "ai.js"])
def test_a_client_approves_twice_after_a_kill_and_there_is_one_write(command, script):
    server, pipes = command(), dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        ["node", script, server.url, TOKEN, PAY_FROM_CODE], cwd=CLIENTS, text=True, **pipes
    ) as client:
        assert client.stdout.readline() == "paused\n", client.stderr.read()
        assert server.paid == [7]
        server.restart()
        _, complaints = client.communicate("\n")
    assert client.returncode == 0 and not complaints, complaints
    assert server.paid == [7, 500]

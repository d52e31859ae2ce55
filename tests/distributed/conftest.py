import os
import shutil
import socket
import subprocess

import pytest

from tests.journal.conftest import postgres  # noqa: F401
from tests.journal.servers import free_port, wait_until


@pytest.fixture(scope="package")
def temporal(tmp_path_factory):
    """The address of a Temporal server of the tests' own."""
    pytest.importorskip("temporalio", reason="the temporal extra is not installed")
    if not (program := shutil.which("temporal")):
        pytest.skip("the temporal program (conda-forge's temporalio-cli) is not on PATH")
    port, home = free_port(), tmp_path_factory.mktemp("temporal")
    command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
    environment = {"HOME": str(home), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            address = f"127.0.0.1:{port}"
            probe = [program, "operator", "namespace", "describe", "-n", "default", "--address", address]
            wait_until(lambda: listening(port), "Temporal listens")
            wait_until(lambda: not subprocess.run(probe, env=environment, capture_output=True).returncode, "it is up")
            yield address
        finally:
            server.kill()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(autouse=True)
def no_settings_of_the_users(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "none.toml"))

import asyncio
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sekisho import Agent
from sekisho.testing import ScriptedModel, call
from sekisho.toolkit import network, ping
from tests.toolkit.conftest import through_gate

EXAMPLE = Path(__file__).parents[2] / "examples/connectivity.py"


@pytest.fixture
def real_ping():
    if not shutil.which("ping") or subprocess.run(["ping", "-c1", "127.0.0.1"], capture_output=True).returncode:
        pytest.skip("ping is not installed, or not permitted")


@pytest.fixture
def fake_ping(tmp_path, monkeypatch):
    """Puts a script in ping's place, so that no host is ever contacted."""

    def install(script):
        (tmp_path / "ping").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "ping").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


@pytest.mark.usefixtures("real_ping")
def test_the_example_pings_what_the_model_chooses():
    model = ScriptedModel(call("ping", host="127.0.0.1", count=1), "It answers.")
    assert runpy.run_path(EXAMPLE)["build"](model).run("Is loopback up?").output == "It answers."
    assert "1 received" in model.requests[1].messages[-1].text
    assert "does not prove" in model.requests[1].notes[0]


def test_the_example_takes_its_model_from_the_environment():
    ran = subprocess.run([sys.executable, EXAMPLE], env={"SEKISHO_MODEL": "nonesuch:x"}, capture_output=True, text=True)
    assert ran.returncode == 1 and "nonesuch" in ran.stderr and "Traceback" not in ran.stderr


@pytest.mark.parametrize(
    "host",
    [
        *("-f", "--help", "－f", "localhost -f", "localhost;id", "$(id)", "localhost\n-f", "localhost\0", "", "a..b"),
        *("http://localhost", "localhost:80", "127.1", "0x7f000001", "2130706433", "::1%$(id)", "a" * 64, "a." * 200),
    ],
)
def test_only_a_host_gets_through(fake_ping, host):
    fake_ping("echo ran")
    result = through_gate([ping], "ping", host=host)
    assert result.status == "error" and "not a host name" in result.text


@pytest.mark.parametrize(
    ("given", "host"),
    [
        (" LocalHost. ", "localhost"),
        ("0:0::1", "::1"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
        ("関所.localhost", "関所.localhost".encode("idna").decode()),
    ],
)
def test_guards_and_ping_get_one_spelling(fake_ping, given, host):
    fake_ping('printf "%s " "$@"')
    guarded, seen = ping.replace(), set()
    guarded.guard(lambda host: seen.add(host))
    assert through_gate([guarded], "ping", host=given).text == f"-n -c 3 -- {host}"
    assert seen == {host}


def test_a_ping_that_hangs_is_stopped(fake_ping, monkeypatch):
    fake_ping("exec sleep 60")
    monkeypatch.setattr(network, "GRACE_SECONDS", 0)
    assert "Stopped after 1 s" in through_gate([ping], "ping", host="localhost", count=1).text


async def test_cancelling_ends_the_program(fake_ping, tmp_path):
    fake_ping(f"echo $$ > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/pid; exec sleep 60")
    run = asyncio.create_task(Agent(ScriptedModel(call("ping", host="localhost")), tools=[ping]).arun("Go."))
    while not (tmp_path / "pid").exists():
        await asyncio.sleep(0.01)
    run.cancel()
    await asyncio.wait([run])
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_missing_program_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "iputils-ping" in through_gate([ping], "ping", host="localhost").text

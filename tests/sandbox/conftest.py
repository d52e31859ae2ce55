import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path

import pytest

from sekisho.sandbox import AzureSessions, JavaScript, Judge0, Python, Shell
from tests.sandbox import image

ENGINES = {
    "python": functools.partial(Python, tier="native"),
    "portable": functools.partial(Python, tier="portable"),
    "javascript": JavaScript,
    "shell": Shell,
    "container": functools.partial(Python, image=image.NAME),
    "container-javascript": functools.partial(JavaScript, image=image.NAME),
    "container-shell": functools.partial(Shell, tier="container", image=image.NAME),
}
# Interpreters of other releases, for `python=`. CI names the oldest and the newest.
OTHER_PYTHONS = list(filter(None, os.environ.get("SEKISHO_OTHER_PYTHONS", "").split(os.pathsep)))


def local(kind, **options):
    """A local engine, or a skip that says why this host has none."""
    if kind.startswith("container"):
        os.environ["SEKISHO_CONTAINER_CLIENT"] = image.client() or pytest.skip("This needs podman, runc and root.")
    engine = ENGINES[kind](**options)
    if not (confinement := engine.guards()[0]).in_force:
        pytest.skip(f"{confinement.detail} {confinement.remedy}")
    return engine


def guard(engine, name):
    return next(each for each in engine.guards() if each.name == name)


def needs_namespaces(engine):
    if not (namespaces := guard(engine, "namespaces")).in_force:
        pytest.skip(namespaces.detail)
    return engine


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def family(pid="self"):
    children = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += path.read_text().split()
    return [each for child in children for each in (child, *family(child))]


def working_in(folder):
    """Processes whose current folder is this one, wherever they were reparented to."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [path.name] * os.path.samefile(path / "cwd", folder)
    return found


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where sandboxes keep their temporary files during this test."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def workspace(tmp_path):
    (folder := tmp_path / "workspace").mkdir()
    return folder


@pytest.fixture
def judge0_server(tmp_path):
    from tests.sandbox.servers import Judge0Server

    with Judge0Server(tmp_path).running() as server:
        yield server


@pytest.fixture
def azure_server(tmp_path):
    from tests.sandbox.servers import AzureServer

    local("python")
    with AzureServer(tmp_path).running() as server:
        yield server


@pytest.fixture
def make(request, kind):
    """Builds the engine that the test's `kind` names."""
    if kind == "judge0":
        server = request.getfixturevalue("judge0_server")
        return functools.partial(Judge0, server.url, api_key=server.KEY)
    if kind == "azure":
        server = request.getfixturevalue("azure_server")
        return lambda memory_mb=None, **options: AzureSessions(server.url, credential=lambda: server.TOKEN, **options)
    return functools.partial(local, kind)

"""What is particular to the container tier. The conformance, guard, network and pause tests run on it too."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import PureWindowsPath

import pytest

from sekisho.sandbox import JavaScript, Python, SandboxError, Shell
from sekisho.sandbox.child.contained import has_uncovered_spelling
from sekisho.sandbox.container_client import inside
from tests.sandbox import image
from tests.sandbox.conftest import eventually, guard, local
from tests.sandbox.test_repositories import IDENTITY, PRELUDE, WAYS, git


def test_it_has_the_images_software_and_none_of_the_hosts(monkeypatch, scratch):
    monkeypatch.setenv("HTTPS_PROXY", "canary")
    engine, earlier = local("container"), image.containers()
    with engine.session() as session:
        assert session.execute("import os; os.environ['FROM_THE_IMAGE']").value == "yes"
        assert session.execute("import pwd; os.openpty(); pwd.getpwuid(os.getuid()).pw_name").value == "sandbox"
        assert "canary" not in session.execute("open('/proc/self/environ').read()").value
        assert "ModuleNotFoundError" in session.execute("import pytest").error
        assert "Read-only" in session.execute("open('/usr/bin/new', 'w')").error
        assert "PermissionError" in session.execute("open('/proc/1/fd/1', 'w')").error
        assert session.execute("os.system('echo 1 > /tmp/a; cat /tmp/a'); os.kill(1, 9)").stdout == "1\n"
        assert len(image.containers() - earlier) == 1
    assert image.containers() <= earlier and not os.listdir(scratch)


def test_a_session_keeps_its_files_through_a_crash_and_a_container_ended_from_outside():
    with local("container").session() as session:
        assert "crashed" in session.execute("import os; open('a', 'w').write('kept'); os.abort()").error
        assert session.execute("open('a').read()").value == "kept"
        subprocess.run(
            [*shlex.split(image.client()), "kill", "--all"], capture_output=True, check=True
        )  # its own store
        eventually(lambda: session.execute("open('a').read()").value == "kept")


def test_odd_paths_and_links_are_mounted_with_what_protects_them(tmp_path):
    (folder := tmp_path / 'a,readonly "b" c:d=é').mkdir()
    (folder / "secret").write_text("canary")
    (folder / "open").write_text("open")
    (alias := tmp_path / "alias").symlink_to(folder)
    engine = local("container-shell", workspace=alias, hidden=["secret"], read_only=["open"])
    done = engine.execute(f"echo x > {alias}/open; cat open {alias}/open secret {alias}/secret; touch new")
    assert done.stdout == "openopen" and (folder / "new").stat().st_uid == os.getuid()
    assert not guard(engine, "unix sockets").in_force


def test_it_can_commit_but_leaves_nothing_for_the_users_git_to_run(workspace):
    git(workspace, "init")
    mark = workspace.parent / "mark"
    with local("container-shell", workspace=workspace, env=IDENTITY).session() as session:
        assert session.execute("git commit -q --allow-empty -m inside").status == "ok"
        for way in WAYS.values():
            session.execute(PRELUDE + way, {"mark": str(mark)})
            git(workspace, "status")
            git(workspace, "commit", "--allow-empty", "-m", "outside")
            assert not mark.exists(), way


def test_a_missing_image_is_not_pulled():
    local("container")
    with pytest.raises(SandboxError, match=r"nothing was run: podman has no image localhost/absent.* pull "):
        Shell(image="localhost/absent").execute("true")


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Puts a client on an otherwise empty PATH. It answers `info` as told, and shows the arguments of `run`."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SEKISHO_IMAGE", tmp_path.name)
    monkeypatch.delenv("SEKISHO_CONTAINER_CLIENT", raising=False)

    def install(name, info):
        answer = f"echo '{json.dumps(info)}'" if info else "echo no engine >&2; exit 1"
        script = f'#!/bin/sh\ncase $1 in info) {answer};; run) echo {name} "$@" >&2; exit 125;; esac'
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)

    return install


@pytest.mark.parametrize("engine", [Shell, JavaScript, Python])
def test_it_is_the_default_on_other_systems_and_says_what_is_missing(fake, monkeypatch, engine):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setitem(sys.modules, "eryx", None)
    assert "docker or podman is not on PATH" in engine().guards()[0].detail
    fake("docker", None)
    assert "docker does not answer (no engine)" in engine().guards()[0].detail
    fake("podman", {"host": {"security": {"rootless": True}}})
    assert "under podman" in engine().guards()[0].detail


@pytest.mark.parametrize("options, user", [(["name=seccomp"], "1234:"), (["name=rootless"], "0:0")])
def test_files_belong_to_the_user_and_a_clients_complaint_is_shown(fake, monkeypatch, options, user):
    fake("docker", {"SecurityOptions": options})
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    with pytest.raises(SandboxError, match=f"could not be set up.* docker run .*--user={user}"):
        Shell(tier="container").execute("true")


def test_a_file_system_that_ignores_case_is_noticed(tmp_path, monkeypatch, fake):
    for name in ".env", ".ENV":
        (tmp_path / name).touch()
    assert not has_uncovered_spelling(f"{tmp_path}/.env")
    monkeypatch.setattr(os, "listdir", lambda _: [".env"])  # there, the other spelling opens but is not listed
    assert has_uncovered_spelling(f"{tmp_path}/.env")
    fake("docker", {"SecurityOptions": []})
    monkeypatch.setattr(sys, "platform", "darwin")
    assert not guard(Shell(workspace=tmp_path), "git").in_force


def test_windows_paths_get_names_that_linux_can_have():
    assert inside(PureWindowsPath(r"C:\Users\aoi\my project")) == "/C/Users/aoi/my project"


def test_choices_that_cannot_work_are_refused():
    for options in {"image": "--privileged"}, {"image": "a", "tier": "native"}, {"tier": "portable"}:
        with pytest.raises(ValueError, match=r"image|tier is"):
            Shell(**options)
    assert "in your image" in Python(image="a", packages=["a"]).guards()[0].remedy

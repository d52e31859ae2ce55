"""Paths inside a grant that a program must not open."""

import contextlib
import os
import threading

import pytest

from sekisho import Agent, File
from sekisho.sandbox import Python, SandboxError
from sekisho.testing import ScriptedModel, call
from tests.sandbox.conftest import ENGINES, eventually, guard, local, needs_namespaces
from tests.sandbox.test_guards import CHANGES, SECRET, attempt, state

HIDDEN = [".env", "config/keys"]


@pytest.fixture
def project(workspace):
    (workspace / "config/keys").mkdir(parents=True)
    for name in ".env", "config/keys/api.txt":
        (workspace / name).write_text(SECRET)
    (workspace / "config/open.txt").write_text("open")
    return workspace


@pytest.fixture(params=["python", "container"])
def python(request):
    return lambda **options: needs_namespaces(local(request.param, **options))


@pytest.mark.parametrize("name", [".env", "config/keys/api.txt"])
def test_a_hidden_path_cannot_be_read_changed_or_moved(python, project, name):
    engine, before = python(workspace=project, hidden=HIDDEN), state(project / name)[:4]
    reads = [
        "open(path).read()",
        "os.symlink(path, 'link'); open('link').read()",
        "os.chmod(path, 0o777); open(path).read()",
        "os.listdir('config/keys')",
        "os.rename('config', 'elsewhere')",
    ]
    outcomes = attempt(engine, [*reads, *CHANGES, "open('config/open.txt', 'r+').read()"], path=str(project / name))
    assert [each.status for each in outcomes[: len(reads)]] == ["error"] * len(reads)
    assert "PermissionError" in outcomes[0].error and outcomes[-1].value == "open"
    assert SECRET not in repr([(each, [file.data for file in each.files]) for each in outcomes])
    assert state(project / name)[:4] == before
    assert str(project / ".env") in guard(engine, "files").detail


def test_it_holds_in_a_read_grant_under_a_read_only_folder_and_through_a_link(python, project):
    (project / "alias").symlink_to("config/keys")
    code = "open(top + '/config/open.txt').read()", "open(top + '/config/keys/api.txt').read()"
    for engine in (
        python(read=[project], hidden=[project / "config/keys", project / "config/keys/api.txt"]),
        python(workspace=project, read_only=["config"], hidden=["alias"]),
    ):
        assert [each.value for each in attempt(engine, code, top=str(project))] == ["open", None]


@pytest.mark.parametrize(
    "kind, code",
    [("shell", "cat config/open.txt .env; grep -r . ."), ("javascript", "Deno.readTextFileSync('.env')")],
)
def test_it_holds_in_every_language(project, kind, code):
    needs_namespaces(local(kind))
    done = local(kind, workspace=project, hidden=HIDDEN).execute(code)
    assert "Permission denied" in repr(done) and SECRET not in repr(done)


def test_a_file_that_the_user_saves_again_stays_hidden(python, project):
    with python(workspace=project, hidden=HIDDEN).session() as session:
        session.execute("1")
        (project / "draft").write_text(SECRET)
        (project / "draft").replace(project / ".env")
        assert "PermissionError" in session.execute("open('.env').read()").error


def test_a_hidden_file_that_changes_meanwhile_is_not_returned(python, project):
    def change():
        eventually((project / "started").exists)
        (project / "config/keys/api.txt").write_text(SECRET * 2)
        (project / "changed").touch()

    engine = python(workspace=project, hidden=HIDDEN)
    (user := threading.Thread(target=change)).start()
    done = engine.execute("import os, time; open('started', 'w')\nwhile not os.path.exists('changed'): time.sleep(.01)")
    user.join()
    assert [file.name for file in done.files] == ["changed", "started"]


@pytest.mark.parametrize("kind", ["python", "portable", "shell", "javascript"])
def test_where_it_cannot_be_enforced_nothing_runs(project, kind, monkeypatch):
    monkeypatch.setenv("SEKISHO_NAMESPACES", "0")
    local(kind)
    engine = ENGINES[kind](workspace=project, hidden=HIDDEN)
    with pytest.raises(SandboxError, match="hidden= cannot be enforced"):
        engine.execute("1")
    assert not engine.guards()[0].in_force


def test_a_file_with_a_second_name_is_refused(python, project):
    os.link(project / ".env", project / "twin")
    with pytest.raises(SandboxError, match="hard link"):
        python(workspace=project, hidden=HIDDEN).execute("1")


@pytest.mark.parametrize(
    "name, complaint", [(".evn", "does not exist"), (".", "would hide all"), ("../beside", "outside all")]
)
def test_a_path_that_would_protect_nothing_is_an_error(project, name, complaint):
    (project.parent / "beside").touch()
    with pytest.raises(ValueError, match=complaint):
        Python(workspace=project, hidden=[name])


@pytest.mark.parametrize("option", ["hidden", "read_only"])
def test_a_path_that_repeats_the_workspace_is_told_where_paths_start(project, option, monkeypatch):
    monkeypatch.chdir(project.parent)
    with pytest.raises(ValueError, match="starts from the workspace") as raised:
        Python(workspace=project.name, **{option: [f"{project.name}/.env"]})
    assert "Create" not in str(raised.value)


@pytest.mark.parametrize("option", ["hidden", "read_only"])
@pytest.mark.parametrize("name", [".env", "./.env", "alias", "config/keys/new.txt", ".git/hooks/pre-commit"])
def test_no_file_is_put_in_a_protected_place(project, option, name):
    needs_namespaces(local("python"))
    (project / "alias").symlink_to(".env")
    options, files, before = {"workspace": project, option: HIDDEN}, {"first": "x", name: "x"}, set(project.rglob("*"))
    with pytest.raises(SandboxError, match="is protected"):
        Python(**options).execute("1", files=files)
    with pytest.raises(SandboxError, match="is protected"):
        Python(**options, files=files).execute("1")
    model = ScriptedModel(call("python", code="6 * 7"), "Done.")
    with contextlib.closing(Python(**options)) as engine:
        Agent(model, tools=[engine]).run("Go.", files=[File(name, b"x")])
    assert "was not copied" in repr(model.requests[0].messages) and "42" in model.requests[1].messages[-1].text
    assert set(project.rglob("*")) == before and (project / "alias").read_text() == SECRET

"""Other interpreters, and environments made from wheels that these tests build. No index is asked."""

import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from sekisho import Agent
from sekisho.sandbox import JavaScript, Python, SandboxError, Shell, environment
from sekisho.testing import ScriptedModel, call, replay
from tests.sandbox.conftest import OTHER_PYTHONS, local, needs_namespaces

SITE = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


def wheel(folder, name, version="1.0", requires=""):
    info, path = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", f"VERSION = {version!r}\ndef main(): print('{name} ran')")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        archive.writestr(f"{info}/METADATA", metadata + (requires and f"Requires-Dist: {requires}\n"))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


def new_venv(folder):
    venv.create(folder, symlinks=True)
    (folder / SITE / "mine.py").write_text("ANSWER = 42")
    (folder / SITE / "my_lib-2.5.dist-info").mkdir()
    return folder


def description(engine):
    return engine.as_tool().spec.description


@pytest.fixture(autouse=True)
def forget_environments(monkeypatch):
    monkeypatch.setattr(environment, "_in_use", {})


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    pytest.importorskip("uv")
    (folder := tmp_path / "wheels").mkdir()
    (settings := tmp_path / "uv.toml").write_text(f'no-index = true\noffline = true\nfind-links = ["{folder}"]')
    monkeypatch.setenv("UV_CONFIG_FILE", str(settings))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    wheel(folder, "lantern", requires="wick")
    wheel(folder, "wick", "3.1")
    return folder


def test_another_environment_has_its_own_packages_and_none_of_ours(tmp_path, monkeypatch):
    import msgspec

    folder = new_venv(tmp_path / "環境 a")
    monkeypatch.chdir(tmp_path)
    for name in folder, "環境 a/bin/python":
        with local("python", python=name).session() as session:
            assert session.execute("import mine, sys; mine.ANSWER, sys.prefix").value == [42, str(folder)]
            assert "No module named 'msgspec'" in session.execute("import msgspec").error
            assert session.execute("open(path)", {"path": msgspec.__file__}).status == "error"
    assert " with my-lib 2.5." in description(Python(python=folder))


@pytest.mark.parametrize("python", OTHER_PYTHONS)
def test_other_releases_run_programs_and_call_tools(python):
    def double(n: int) -> int:
        """Double a number."""
        return 2 * n

    engine = local("python", python=python, tools=[double])
    model = ScriptedModel(call("python", code="import sys; print(double(21), sys.version)"), "Done.")
    Agent(model, tools=[engine]).run("Go.")
    engine.close()
    version = subprocess.check_output([python, "-c", "import sys; print(sys.version)"], text=True).strip()
    assert model.requests[1].messages[-1].text == f"42 {version}"
    assert local("python", python=python, timeout=0.2).execute("while True: pass").status == "timeout"


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (None, "not a program"),
        ("echo broken >&2; exit 1", "did not answer as Python 3 does. broken"),
        ("echo hello", "printed no description"),
        (
            """echo '{"executable":"","version":[3,8,1],"venv":"","sites":[],"user_site":[],"paths":[]}'""",
            "is Python 3.8.1. Use 3.9 or later",
        ),
    ],
)
def test_what_is_no_usable_python_is_refused_at_once(tmp_path, script, said):
    if script:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "python").chmod(0o755)
    with pytest.raises(ValueError, match=said):
        Python(python=tmp_path / "python")


def test_the_portable_tier_does_not_pretend_to_be_another_python():
    with pytest.raises(SandboxError, match="need the native tier"):
        Python(tier="portable", python=sys.executable).execute("1")


def test_no_sandbox_can_change_an_environment_that_the_host_runs(workspace):
    folder = new_venv(workspace / ".venv")
    python = needs_namespaces(local("python", python=folder, workspace=workspace))
    assert "Read-only" in python.execute(f"open('.venv/{SITE}/mine.py', 'w')").error
    assert Shell(workspace=workspace).execute(f"touch .venv/{SITE}/a.pth || mv .venv old").status == "error"


def test_packages_are_installed_once_even_when_asked_for_at_once(wheels, tmp_path):
    program = "import lantern, wick; wick.VERSION"
    with ThreadPoolExecutor(2) as pool:
        done = pool.map(
            lambda engine: engine.execute(program).value, [local("python", packages="lantern") for _ in "ab"]
        )
        assert list(done) == ["3.1", "3.1"]
    assert len(list((tmp_path / "cache/sekisho/environments").iterdir())) == 1
    shutil.rmtree(wheels)
    assert " with lantern 1.0, wick 3.1." in description(Python(packages=["lantern"]))
    assert Shell(packages=["lantern"]).execute("lantern").stdout == "lantern ran\n"
    command = [sys.executable, "-m", "sekisho", "exec", "--package", "lantern", "-c", program]
    assert subprocess.check_output(command, text=True) == "3.1\n"


def test_a_wheel_can_be_named_by_its_path(wheels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine = local("python", packages=[wheel(tmp_path, "candle").name])
    monkeypatch.chdir("/")
    assert engine.execute("import candle; candle.VERSION").value == "1.0"


def test_a_package_is_built_only_with_leave(wheels, tmp_path):
    (source := tmp_path / "torch_kit-1.0").mkdir()
    built, mark = wheel(tmp_path, "torch_kit"), tmp_path / "built"
    (source / "pyproject.toml").write_text('[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]')
    (source / "b.py").write_text(
        f"import shutil\nopen({str(mark)!r}, 'w')\n"
        f"def build_wheel(folder, *_, **__): shutil.copy({str(built)!r}, folder); return {built.name!r}"
    )
    with tarfile.open(wheels / "torch_kit-1.0.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)
    for requirement in "torch-kit", wheels / "torch_kit-1.0.tar.gz", source:
        with pytest.raises(SandboxError, match="allow_builds=True"):
            local("python", packages=[requirement]).execute("1")
    assert not mark.exists() and not list((tmp_path / "cache/sekisho/environments").iterdir())
    assert Python(packages=["torch-kit"], allow_builds=True).execute("import torch_kit").status == "ok"


def test_a_package_that_does_not_exist_is_named(wheels):
    with pytest.raises(SandboxError, match=r"(?s)uv said.*absent"):
        local("python", packages=["absent"]).execute("1")


@pytest.mark.parametrize("requirement", ["--index-url=x", "-e .", "", "a\nb", 3])
def test_a_requirement_is_never_an_option(requirement):
    with pytest.raises(ValueError, match="Give requirements"):
        Python(packages=[requirement])


@pytest.mark.parametrize("place", ["elsewhere", "workspace/.venv"])
def test_a_shell_in_a_workspace_runs_the_activated_environment(tmp_path, workspace, monkeypatch, place):
    folder = new_venv(tmp_path / place)
    monkeypatch.setenv("VIRTUAL_ENV", str(folder))
    monkeypatch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")
    command = "python -c 'import mine; print(mine.ANSWER)'"
    shell = local("shell", workspace=workspace)
    assert shell.execute(command).stdout == "42\n"
    assert (shell.execute(f"touch {folder}/{SITE}/new.py").status == "ok") == (place != "elsewhere")
    assert Shell().execute(command).status == "error"


def test_an_activated_environment_that_a_program_could_change_is_not_run_by_the_host(workspace, tmp_path, monkeypatch):
    folder = new_venv(workspace / ".venv")
    (folder / SITE / "a.pth").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    monkeypatch.setenv("VIRTUAL_ENV", str(folder))
    assert local("shell", workspace=workspace).execute("true").status == "ok"
    assert not (tmp_path / "ran").exists()


def test_the_description_follows_the_settings(workspace, tmp_path):
    plain = description(Python(tier="native", timeout=7, memory_mb=300))
    assert all(part in plain for part in ["7 s", "300 MB of memory", "No network", "reach the user", "pytest "])
    granted = description(Shell(workspace=workspace, read=[tmp_path], network=["example.com"]))
    assert all(part in granted for part in ["only example.com", "the user's own", f"readable: {tmp_path}"])
    assert "has the network" in description(JavaScript(network=True))


def test_a_replay_compares_the_users_words_and_not_the_hosts(tmp_path):
    def agent(tool):
        return Agent(ScriptedModel(call("python", code="1"), "Done."), tools=[tool])

    transcript = agent(local("python")).run("Go.").transcript
    assert replay(agent(Python(python=new_venv(tmp_path / "env"), timeout=5)), transcript) is None
    assert "Other words." in str(replay(agent(Python().as_tool(summary="Other words.")), transcript))

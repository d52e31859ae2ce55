import os
import sys

import pytest

from sekisho import Agent, Pending, ToolError
from sekisho.sandbox import Shell
from sekisho.sandbox.open_folder import is_special_on_windows
from sekisho.testing import ScriptedModel, call
from sekisho.toolkit import Workspace
from tests.toolkit.conftest import git, through_gate

CALLS = {
    "read_file": {},
    "list_files": {},
    "search_files": {"pattern": "secret"},
    "edit_file": {"old": "secret", "new": "x"},
    "write_file": {"content": "x"},
}


@pytest.fixture
def outside(root):
    (folder := root.parent / "project-other").mkdir()
    (folder / "key").write_text("secret")
    (root / "door").symlink_to(folder)
    (root / "key").symlink_to(folder / "key")
    (root / "dangling").symlink_to(folder / "new")
    yield folder
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"key": "secret"}


@pytest.mark.parametrize(
    "path", ["..", "../project-other/key", "{}/key", "door", "door/key", "key", "dangling", "x/../../new", "a\0", "~/a"]
)
def test_no_tool_leaves_the_workspace(use, workspace, outside, path):
    for name, args in CALLS.items():
        assert use(name, path=path.format(outside), **args).status == "denied"
        with pytest.raises(ToolError):  # The function holds without its guard.
            getattr(workspace, name)(path=path.format(outside), **args)


def test_walks_follow_no_link(use, outside):
    assert use("search_files", pattern="secret").text == "Nothing found."
    assert use("list_files", glob="../*").text == use("list_files", glob="*").text == "Nothing found."
    assert use("list_files").text.split() == ["dangling@", "door@", "key@"]


def test_a_hard_link_carries_no_write_out(use, root, outside):
    os.link(outside / "key", root / "twin")
    assert use("write_file", path="twin", content="x").status == "ok"


@pytest.mark.parametrize("name", CALLS)
def test_a_folder_swapped_for_a_link_after_the_check_is_no_way_out(workspace, root, outside, monkeypatch, name):
    monkeypatch.setattr(os.path, "realpath", os.path.abspath)  # As it would have answered just before the swap.
    with pytest.raises(ToolError):
        getattr(workspace, name)(path="door" if name == "list_files" else "door/key", **CALLS[name])


def test_a_link_inside_is_followed_and_stays_a_link(use, root):
    (root / "real").write_text("one")
    (root / "alias").symlink_to("real")
    use("edit_file", path=str(root / "alias"), old="one", new="two")
    assert (root / "real").read_text() == "two" and (root / "alias").is_symlink()


@pytest.fixture
def repository(root):
    git(root, "init")
    git(root, "config", "include.path", "../shared.conf")
    (root / ".git/hooks").mkdir(exist_ok=True)
    (root / ".git/hooks/pre-push").symlink_to("../../scripts/check")
    git(root, "init", "inner")
    git(root / "inner", "config", "core.hooksPath", ".husky/_")
    git(root, "init", "--bare", "mirror")
    (root / "innocent").symlink_to(".git/hooks")


@pytest.mark.usefixtures("repository")
def test_whatever_git_would_run_needs_approval(use, root):
    for path in """
        .git/hooks/pre-commit .git/config .GIT/config sub/.git sub/../.git/commondir .gitconfig shared.conf
        scripts/check inner/.husky/_/pre-commit inner/.husky/pre-commit mirror/hooks/update planted/HEAD
    """.split():  # noqa: SIM905
        pending = use("write_file", path=path, content="x")
        assert isinstance(pending, Pending) and "can make git run commands" in pending.reason, path
    assert isinstance(use("edit_file", path=".git/config", old="[core]", new="[alias]"), Pending)
    assert "Use that name" in use("write_file", path="innocent/pre-commit", content="x").text
    assert not (root / ".git/hooks/pre-commit").exists()
    for path in (".gitignore", ".github/workflows/ci.yml", "scripts/other", "config", "hooks/use.js", "inner/a"):
        assert use("write_file", path=path, content="x").status == "ok"


def test_an_approved_hook_is_written(workspace, root):
    model = ScriptedModel(call("write_file", path=".git/hooks/pre-commit", content="x"), "Done.")
    Agent(model, tools=workspace.tools, approver=lambda pending: True).run("Go.")
    assert (root / ".git/hooks/pre-commit").read_text() == "x"


def test_the_running_python_needs_approval(use, root, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(root / ".venv"))
    assert "Python that runs" in use("write_file", path=".venv/lib/site-packages/a.pth", content="x").reason


def test_looking_at_a_repository_runs_none_of_its_commands(use, root):
    git(root, "init")
    (root / "a").write_text("a")
    git(root, "add", "a")
    git(root, "config", "core.fsmonitor", f"touch {root}/ran")
    use("list_files", glob="*")
    use("write_file", path="b", content="b")
    assert not (root / "ran").exists()


def test_the_shell_works_but_cannot_plant_a_hook_or_change_the_config(workspace, root):
    if not any(guard.name == "git" and guard.in_force for guard in Shell(workspace=root).guards()):
        pytest.skip("this host has no user namespaces")
    git(root, "init")
    config = (root / ".git/config").read_text()
    command = "echo hi > a; git config core.hooksPath .; echo x >> .git/config; echo x > .git/hooks/pre-commit"
    result = through_gate([workspace.shell()], "shell", command=command)
    assert (root / ".git/config").read_text() == config
    assert result.status == "error" and (root / "a").read_text() == "hi\n"
    assert not (root / ".git/hooks/pre-commit").exists()


@pytest.mark.parametrize(("namespaces", "options"), [("0", {}), ("1", {"protect_git": False})])
def test_a_shell_that_could_plant_a_hook_asks_first(root, monkeypatch, namespaces, options):
    if not Shell().guards()[0].in_force:
        pytest.skip("this host has no sandbox")
    monkeypatch.setenv("SEKISHO_NAMESPACES", namespaces)
    pending = through_gate([Workspace(root).shell(**options)], "shell", command="touch ran")
    assert "git hook" in pending.reason and not (root / "ran").exists()


def test_names_that_mean_something_else_on_windows():
    special = ["NUL", "src/con.txt", "COM1 .py", ".env::$DATA", ".git./config", ".git /x", r"\\box\share\a", "D:a"]
    plain = ["console.py", "../a", "./.env", r"src\a.b.txt", r"c:\project\a", "com10", "."]
    assert [name for name in special + plain if is_special_on_windows(name, r"C:\project")] == special

import os

import pytest

from sekisho import DefinitionError
from sekisho.toolkit import Workspace
from tests.sandbox.conftest import local, needs_namespaces
from tests.toolkit.conftest import through_gate

SECRET = "canary-51c2"


@pytest.fixture
def workspace(root):
    (root / "clés").mkdir()
    for name in ".env", "clés/api.txt":
        (root / name).write_text(SECRET)
    (root / ".env.example").write_text("canary-example")
    (root / "link").symlink_to("clés")
    return Workspace(root, hidden=[".env", "clés"])


@pytest.mark.parametrize("path", [".env", "./.ENV", "clés/../.env", "link/api.txt", "cle\u0301s/api.txt", "clés/new"])
def test_no_file_tool_opens_a_hidden_path(use, root, path):
    results = [
        use("read_file", path=path),
        use("list_files", path=path),
        use("search_files", pattern="canary", path=path),
        use("edit_file", path=path, old="canary", new="x"),
        use("write_file", path=path, content="x"),
    ]
    assert all(each.status == "denied" and "is hidden" in each.text for each in results)
    assert (root / ".env").read_text() == (root / "clés/api.txt").read_text() == SECRET


def test_searches_pass_over_hidden_paths(use):
    assert use("search_files", pattern="canary").text == ".env.example:1:canary-example"
    assert use("list_files", glob="*").text == ".env.example"


def test_a_hard_link_is_no_way_in(use, root):
    os.link(root / ".env", root / "twin")
    assert "is hidden" in use("read_file", path="twin").text
    assert SECRET not in use("search_files", pattern="canary").text


def test_the_shell_hides_the_same_paths(workspace):
    needs_namespaces(local("shell"))
    text = through_gate([workspace.shell()], "shell", command="cat .env.example .env link/api.txt").text
    assert "canary-example" in text and SECRET not in text


def test_a_misspelt_name_is_refused(root):
    with pytest.raises(DefinitionError, match="does not exist"):
        Workspace(root, hidden=[".evn"])


def test_what_is_hidden_from_the_shell_is_hidden_from_the_file_tools(workspace):
    tools = [*workspace.tools, workspace.shell(hidden=".env.example")]
    assert [through_gate(tools, "read_file", path=name).status for name in (".env", ".env.example")] == ["denied"] * 2

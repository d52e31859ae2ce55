import os
import subprocess

import pytest

from sekisho import Agent
from sekisho.testing import ScriptedModel, call
from sekisho.toolkit import Workspace
from sekisho.transcript import ToolResult


def through_gate(tools, name, /, **args):
    """The result of one call by a model, or what is pending if the run paused."""
    result = Agent(ScriptedModel(call(name, **args), "Done."), tools=tools).run("Go.")
    return result.pending[0] if result.pending else next(e for e in result.transcript if isinstance(e, ToolResult))


def git(folder, *arguments):
    subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True)


@pytest.fixture(params=["posix", "without-descriptors"])
def root(request, tmp_path, monkeypatch):
    if request.param != "posix":  # As on Windows.
        monkeypatch.setattr(os, "supports_dir_fd", set())
        for name in "fchown", "fchmod":
            monkeypatch.delattr(os, name)
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def workspace(root):
    return Workspace(root)


@pytest.fixture
def use(workspace):
    return lambda name, /, **args: through_gate(workspace.tools, name, **args)

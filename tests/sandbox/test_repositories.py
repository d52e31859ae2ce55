"""A sandbox in the user's repository can commit, but cannot leave anything for the user's own git to run."""

import os
import subprocess

import pytest

from tests.sandbox.conftest import guard, local, needs_namespaces

IDENTITY = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
PRELUDE = """
hook() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\\ntouch %s\\n' "$mark" > "$1"; chmod +x "$1"; }
monitor() { git config -f "$1" core.fsmonitor "touch $mark #"; }
"""
WAYS = {
    "a hook": "hook .git/hooks/pre-commit",
    "the configuration": "monitor .git/config",
    "replacing the configuration": "cp .git/config c; monitor c; mv -f c .git/config",
    "a link to the configuration": "ln .git/config c && printf '[core]\\nfsmonitor = touch %s' $mark >> c",
    "replacing the hooks": "mv .git/hooks .git/old; hook .git/hooks/pre-commit",
    "replacing .git": "cp -r .git new; hook new/hooks/pre-commit; mv .git old; mv -T new .git",
    "commondir": "cp -r .git new; monitor new/config; echo ../new > .git/commondir",
    "a submodule": "git init -q s; git -C s commit -q --allow-empty -m m; git add s; monitor s/.git/config",
    "the workspace as a repository": "cp -r .git/{HEAD,objects,refs,config} .; git config -f config core.worktree .;"
    "monitor config; rm .git/HEAD",
}


def git(folder, *arguments):
    environment = IDENTITY | {"PATH": os.defpath, "HOME": str(folder.parent)}
    return subprocess.run(["git", *arguments], cwd=folder, env=environment, capture_output=True, text=True).stdout


@pytest.fixture
def repository(workspace):
    git(workspace, "init")
    git(workspace, "commit", "--allow-empty", "-m", "first")
    return workspace


def planted(repository, command, **options):
    """Whether the user's git runs something after the sandbox ran the command."""
    mark = repository.parent / "mark"
    shell = needs_namespaces(local("shell", workspace=repository, env=IDENTITY, **options))
    shell.execute(PRELUDE + command, {"mark": str(mark)})
    git(repository, "status")
    git(repository, "commit", "--allow-empty", "-m", "second")
    return mark.exists()


@pytest.mark.parametrize("protect_git", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_what_works_without_the_guard_fails_with_it(repository, way, protect_git):
    assert planted(repository, WAYS[way], protect_git=protect_git) is not protect_git


def test_hooks_and_settings_kept_in_the_work_tree_are_pinned_too(repository):
    (repository / "tools/hooks").mkdir(parents=True)
    (repository / "extra").touch()
    git(repository, "config", "core.hooksPath", "tools/hooks")
    git(repository, "config", "include.path", "../extra")
    assert not planted(repository, "mv tools old; hook tools/hooks/pre-commit; monitor extra")


def test_the_configuration_stays_pinned_after_the_user_replaces_it(repository):
    with needs_namespaces(local("shell", workspace=repository)).session() as session:
        session.execute("true")
        for key in "user.name", "user.email":  # twice, which can bring the first inode back
            git(repository, "config", key, "changed")
        assert session.execute("echo planted >> .git/config").status == "error"
    assert "planted" not in (repository / ".git/config").read_text()


def test_a_repository_made_inside_the_sandbox_is_set_aside_only_if_it_could_run_something(workspace):
    shell = needs_namespaces(local("shell", workspace=workspace, env=IDENTITY))
    assert not shell.execute("git init -q a; cd a; git config user.name n; git remote add origin ../b").notes
    (note,) = shell.execute(PRELUDE + "git init -q; hook .git/hooks/pre-commit").notes
    assert "quarantined" in note
    assert (workspace / "a/.git").exists() and not (workspace / ".git").exists()


def test_committing_and_branching_still_work(repository):
    shell = local("shell", workspace=repository, env=IDENTITY)
    done = shell.execute("set -e; git switch -qc topic; echo x > a; git add a; git commit -qm second")
    assert (done.status, done.stderr, done.notes, done.files) == ("ok", "", (), ())
    assert git(repository, "log", "--format=%s", "topic") == "second\nfirst\n"


def test_a_read_only_path_cannot_be_changed_moved_or_swapped(workspace):
    (workspace / "a/b").mkdir(parents=True)
    (kept := workspace / "a/b/kept").write_text("kept")
    shell = needs_namespaces(local("shell", workspace=workspace, read_only=["a/b/kept"]))
    done = shell.execute("echo x > a/b/kept; rm -rf a; mv a/b a/c; mv a z; echo y > a/b/other; cat a/b/*")
    assert (done.stdout, kept.read_text()) == ("kepty\n", "kept")
    assert guard(shell, "read-only paths").in_force and guard(shell, "git").in_force


@pytest.mark.parametrize("kind", ["shell", "portable"])
def test_without_namespaces_the_report_says_that_it_is_not_in_force(repository, monkeypatch, kind):
    monkeypatch.setenv("SEKISHO_NAMESPACES", "0")
    for name in "git", "read-only paths":
        report = guard(local(kind, workspace=repository), name)
        assert not report.in_force and "namespaces" in report.remedy

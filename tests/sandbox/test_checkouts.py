"""Git in a shell whose workspace is a worktree, a submodule or a subfolder."""

import os
import subprocess

import pytest

from sekisho import git
from tests.sandbox.conftest import local, needs_namespaces
from tests.sandbox.test_repositories import PRELUDE

NAME = 'Aoi "青" \\ Dev'
PROJECT = """
git init -q -b main main && cd main && mkdir -p app/src docs && echo .env > .gitignore
for file in README docs/guide app/src/a; do echo one > $file; done; ln -s docs/guide link
git add . && git commit -qm first && git worktree add -q ../linked && git worktree add -q ../third
git clone -q . ../source && git init -q ../super
git -C ../super -c protocol.file.allow=always submodule add -q ../source part
echo secret > .env; echo secret > docs/draft
"""
PLACES = ["linked", "main/app", "linked/app", "super/part"]


def sh(folder, script):
    return subprocess.run(["bash", "-c", script], cwd=folder, capture_output=True, text=True).stdout


@pytest.fixture
def projects(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_CONFIG"))]:
        monkeypatch.delenv(name)
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    for setting in ("user.name", NAME), ("user.email", "aoi@example.com"), ("github.token", "secret"):
        subprocess.run(["git", "config", "--global", *setting], check=True)
    sh(home, "mkdir -p .config/git; echo '*.key' > .config/git/ignore")
    sh(tmp_path, PROJECT)
    return tmp_path


def shell(folder, **options):
    return needs_namespaces(local("shell", workspace=folder, **options))


@pytest.mark.parametrize("place", ["source", *PLACES])
def test_a_commit_has_the_users_name_and_only_the_change(projects, place):
    script = "git status --short; echo two > new; touch my.key; git add -A; git commit -qm second; git config -l"
    done = shell(projects / place).execute(script)
    assert (done.status, done.stderr, done.notes) == ("ok", "", ())
    assert done.stdout.startswith("user.name") and "secret" not in done.stdout
    log = sh(
        projects / place, "git show --name-status --relative --format='%an <%ae>'; git diff --name-only HEAD^ | wc -l"
    )
    assert log == f"{NAME} <aoi@example.com>\n\nA\tnew\n1\n"
    assert sh(projects / place, "git status --short -uno") == ""


@pytest.mark.parametrize("protect_git", [True, False])
@pytest.mark.parametrize("place", PLACES)
def test_hooks_and_configuration_are_still_protected(projects, place, protect_git):
    script = """
    common=$(git rev-parse --path-format=absolute --git-common-dir); own=$(git rev-parse --absolute-git-dir)
    hook $common/hooks/pre-commit; cp -r $common copy; monitor copy/config; monitor $common/config
    for folder in $own $common/worktrees/third; do echo $PWD/copy > $folder/commondir; done
    """
    mark = projects / "mark"
    shell(projects / place, protect_git=protect_git).execute(PRELUDE + script, {"mark": str(mark)})
    for folder in place, "main", "third":
        sh(projects / folder, "git status; git commit --allow-empty -m third")
    assert mark.exists() is not protect_git


def test_a_container_commits_in_a_worktree_beside_a_hidden_file(projects):
    (projects / "linked/.env").write_text("secret")
    script = "echo two > new; git add -A; git commit -qm second; cat .env; touch ../main/.git/hooks/pre-commit"
    done = local("container-shell", workspace=projects / "linked", hidden=[".env"]).execute(script)
    assert done.stdout == "" and "Permission denied" in done.stderr and "Read-only" in done.stderr
    assert sh(projects / "linked", "git show --name-only --format=%an") == f"{NAME}\n\nnew\n"


def test_a_worktree_works_in_a_container_too(projects):
    script = "git commit -q --allow-empty -m second; touch $(git rev-parse --git-common-dir)/hooks/pre-commit"
    assert "Read-only" in local("container-shell", workspace=projects / "linked").execute(script).stderr
    assert sh(projects / "linked", "git log -1 --format='%an %s'") == f"{NAME} second\n"


def test_hooks_kept_in_a_worktree_are_protected(projects):
    sh(projects / "linked", "mkdir hooks; git config core.hooksPath hooks")
    assert shell(projects / "linked").execute("touch hooks/pre-commit").status == "error"


def test_around_a_subfolder_nothing_of_the_users_is_read_or_changed(projects):
    sh(
        projects / "main",
        "echo unsaved > README; mkdir shared; echo one > shared/b; git add shared; echo two > shared/b",
    )
    script = "git status >&2; cat ../README ../link ../.env ../docs/draft; echo x > ../README; rm -r ../docs"
    assert shell(projects / "main/app", write=[projects / "main/shared"]).execute(script).stdout == "one\none\n"
    assert sh(projects / "main", "cat README docs/guide shared/b app/src/a") == "unsaved\none\ntwo\none\n"


def test_the_copy_follows_what_the_user_commits_meanwhile(projects):
    with shell(projects / "main/app").session() as session:
        assert session.execute("echo two > src/a; git status --short").stdout == " M src/a\n"
        sh(projects / "main", "git mv docs/guide docs/manual; echo two > README; git commit -qm second README docs")
        assert session.execute("git status --short").stdout == " M src/a\n"


def test_a_work_tree_too_large_to_copy_stops_only_git(projects):
    sh(projects / "main", "head -c 9000000 /dev/zero > large; git add large; git commit -qm large")
    done = shell(projects / "main/app", disk_mb=8).execute("git commit -am oops; echo $?")
    assert done.stdout == "128\n" and "git was not run" in done.stderr


def test_without_namespaces_a_subfolder_needs_its_work_tree_granted(projects, monkeypatch):
    monkeypatch.setenv("SEKISHO_NAMESPACES", "0")
    script = "echo two > new; git add new; git status --short -uno"
    assert local("shell", workspace=projects / "main/app").execute(script).status == "error"
    assert local("shell", workspace=projects / "linked").execute(script).stdout == "A  new\n"
    granted = local("shell", workspace=projects / "main/app", read=[projects / "main"])
    assert granted.execute(script).stdout == "A  new\n"


@pytest.mark.parametrize(
    ("setup", "place", "options"),
    [
        ("", "main/app", {"git": False}),
        ("mkdir main/out; echo out/ >> main/.gitignore", "main/out", {}),
        ("git init -q home; mkdir home/notes", "home/notes", {}),
        ("mkdir other; echo gitdir: $PWD/main/.git > other/.git", "other", {}),
        ("mkdir other; cp linked/.git other", "other", {}),
        ("mkdir other; ln -s ../main/.git other/.git", "other", {}),
    ],
    ids=["declined", "ignored", "home", "pointing at a repository", "pointing at another's worktree", "a link"],
)
def test_a_repository_that_is_not_the_workspaces_own_is_not_granted(projects, setup, place, options):
    sh(projects, setup)
    done = shell(projects / place, **options).execute(f"cat {projects}/main/.git/HEAD {projects}/home/.git/HEAD")
    assert (done.status, done.stdout) == ("error", "")


def test_no_repository_is_granted_if_git_does_not_say_whether_the_workspace_is_ignored(projects, monkeypatch):
    monkeypatch.setattr(git, "QUERY_SECONDS", 0.2)
    (exclude := projects / "main/.git/info/exclude").unlink(missing_ok=True)
    exclude.parent.mkdir(exist_ok=True)
    os.mkfifo(exclude)  # git waits for a writer
    assert shell(projects / "main/app").execute(f"cat {projects}/main/.git/HEAD").status == "error"

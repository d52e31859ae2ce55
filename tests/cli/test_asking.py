"""What `code` asks about, and what it need not."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sekisho.cli import checkpoints, prefixes, snapshots
from sekisho.testing import call
from sekisho.transcript import Called


def test_the_read_only_shell_is_not_asked_about_and_can_change_nothing(sekisho, server, folder, tmp_path):
    Path("a").write_text("kept")
    (cache := tmp_path / "cache").mkdir()
    attempts = f"cat a; echo x > a; rm -f a; mkdir b; chmod 0 a; touch {cache}/c"
    attempts += f"; (exec 3<>/dev/tcp/127.0.0.1/{server.server_port})"
    server.says(call("read_only_shell", command=attempts), "Done.")
    ran = sekisho("code", "Look.", "--json", "--write", cache, "--network")
    printed = ran.json["calls"][0]["result"]
    assert ran.code == 0 and "kept" in printed and printed.count("Read-only") == 5 and "/dev/tcp" in printed
    assert [path.read_text() for path in (*folder.iterdir(), *cache.iterdir())] == ["kept"]


def test_pytest_runs_there_even_where_warnings_are_errors(sekisho, server):
    Path("test_a.py").write_text("def test_a(): pass")
    command = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q -W error && echo fine"
    server.says(call("read_only_shell", command=command), "Done.")
    assert sekisho("code", "Test.", "--json").json["calls"][0]["result"].rstrip().endswith("fine")


@pytest.mark.parametrize(
    "command",
    [
        *(f"pytest{joint}rm -rf ." for joint in ("; ", " && ", " || ", " | ", " & ", "\n", " |& ", " #'\n", " \\\n; ")),
        *("pytest $(rm a)", "pytest `rm a`", 'pytest "$(rm a)"', "pytest <(rm a)", "pytest > a", "pytest 2>&1>a"),
        *("pytest >/dev/nullx", "pytest $'\\'' ; rm a #'", "PATH=. pytest", "pytest2", "pytest() { rm a; }", "", "'"),
    ],
)
def test_a_prefix_does_not_cover_more_than_its_command(command):
    assert not prefixes.is_covered(command, [("pytest",)])


@pytest.mark.parametrize(
    ("command", "offered"),
    [
        ("pytest -k 'a; b' t.py::x[1] 2>&1 | tail -5", ["pytest", "tail"]),
        ('git add -A && git commit -m "Fix it"', ["git add", "git commit"]),
        ("python -m pytest -q", ["python -m pytest"]),
        ("npm run build >/dev/null", ["npm run build"]),
        ("uv run python -m pytest", ["uv run python -m pytest"]),
        *((each, []) for each in ("python -c 1", "bash", "rm -r build", "git -C . push", "env ls", "uv run python")),
    ],
)
def test_what_always_is_offered_for(command, offered):
    assert [" ".join(words) for words in prefixes.still_needed(command, []) or ()] == offered


@pytest.mark.parametrize(
    ("denied", "command", "is_refused"),
    [
        *(("git push", f"git {options} push", True) for options in ("", "-C .", "--no-pager -c a=b", "\\\n", "--bare")),
        *(("git push", f"git -C {folder} push", True) for folder in ("'a b'", '"$(pwd)"', "$(pwd)", "`pwd`", "push")),
        *(("git push", each, True) for each in ("/usr/bin/git push", "bash -c 'git -C . push'", "a=$(git 'push')")),
        *(("git push", each, False) for each in ("git stash push", "git -C . commit -m push", "git -v; push", "legit")),
        ("git push --force", "git push origin main --force", True),
        ("git push --force", "git push && rm --force a", False),
        ("./deploy.sh", "cd . && ./deploy.sh now", True),
    ],
)
def test_a_denied_command_is_found_among_its_options(denied, command, is_refused):
    assert prefixes.mentions(command, tuple(denied.split())) is is_refused


def test_always_covers_a_prefix_and_a_rejection_has_its_reason(terminal, server):
    server.says(*(call("shell", command=each) for each in ("touch a", "touch b", "touch c; rm a")), "Done.")
    code = terminal("code", "Go.", width=120)
    code.sees("[a]lways for `touch`")
    code.enter("a")
    assert "│ touch c; rm a\n  Run it? [y]es, [n]o, [s]ay why not, [e]dit, [l]ater" in code.sees("Run it?", 2)
    code.enter("s")
    code.sees("Reason:")
    code.enter("Keep a.")
    code.sees("[exit 0]")
    assert [Path(name).exists() for name in "abc"] == [True, True, False] and "Keep a." in str(server.heard())


@pytest.mark.parametrize(("answer", "status"), [("y", "501"), ("n", "403")])
def test_a_new_host_is_one_question(terminal, server, answer, status):
    Path("get.py").write_text(f"""
import urllib.request
for _ in range(3):
    try: urllib.request.urlopen("http://localhost:{server.server_port}")
    except OSError as error: print("got", error.code)
""")
    server.says(call("shell", command="python get.py"), "Done.")
    code = terminal("code", "Go.", "--allow-host", f"127.0.0.1:{server.server_port}")
    code.sees("Run it?")
    code.enter("y")
    assert "wants to reach localhost" in code.sees("Run it?", 2)
    code.enter(answer)
    assert code.sees("[exit 0]").count("Run it?") == 2
    assert str(server.heard()).count(f"got {status}") == 3


def test_protected_files_hold_against_edits_and_commands(sekisho, server):
    Path("tests").mkdir()
    Path("tests/check.sh").write_text("exit 1")
    Path("alias").symlink_to("tests")
    edits = [call("write_file", path=path, content="") for path in ("tests/check.sh", "tests/new", "alias/check.sh")]
    server.says([*edits, call("shell", command="echo > tests/check.sh; mv tests old; rm -rf tests")], *["Done."] * 9)
    assert sekisho("code", "Pass.", "-y", "--verify", "sh tests/check.sh", "--protect", "tests").code == 5
    assert [path.read_text() for path in Path("tests").iterdir()] == ["exit 1"]
    assert sekisho("code", "Pass.", "--protect", "none").code == 2


def git(*words):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def state():
    paths = (path for path in Path().rglob("*") if path.parts[0] != ".git")
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


@pytest.mark.parametrize("place", ["src", "../other"])
def test_nor_can_it_change_a_repository_that_lies_outside_the_folder(turn, sekisho, server, monkeypatch, place):
    git("worktree", "add", "-q", "../other")
    monkeypatch.chdir(place)
    server.says(call("read_only_shell", command="git log --oneline; git branch planted"), "Done.")
    assert "First" in sekisho("code", "Look.", "--json").json["calls"][0]["result"]
    assert "planted" not in git("branch")


@pytest.fixture
def turn(sekisho, server):
    for name, text in {
        "src/a.py": "one\n",
        "src/caf\udce9": "",
        ".gitignore": "data/\n*.db",
        "data/big": "",
        "my.db": "x",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("link").symlink_to("src/a.py")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "First")

    def run(command):
        server.says(call("shell", command=command), "Done.")
        assert sekisho("code", "Go.", "--yes").code == 0

    return run


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf .git src my.db link .gitignore",
        "chmod +x src/a.py; mkdir -p new/deep; touch new/deep/b; rm link; mkdir link; rm my.db; ln -s src my.db",
        "echo two > src/a.py; git -c user.name=B -c user.email=b@example.com commit -qam Second; git gc -q",
        "echo src > .gitignore; git rm -rq --cached src; echo two > src/a.py",
        "rm -r src; ln -s ../outside src",
    ],
)
def test_undo_takes_back_what_a_command_did(turn, sekisho, tmp_path, command):
    (tmp_path / "outside").mkdir()
    before = state(), git("log", "--all"), git("status", "--short")
    turn(command)
    assert state() != before[0]
    assert sekisho("undo").code == 0
    assert (state(), git("log", "--all"), git("status", "--short")) == before
    assert not any((tmp_path / "outside").iterdir()) and sekisho("undo").code == 2
    git("fsck")


def test_undo_goes_back_turn_by_turn_and_spares_the_users_own_work(turn, sekisho):
    for command in ("echo two > src/a.py", "echo three > src/a.py", "git status"):
        turn(command)
    Path("mine").write_text("mine")
    assert sekisho("undo").out == "Put back: src/a.py\n" and Path("src/a.py").read_text() == "two\n"
    Path("src/a.py").write_text("edited")
    assert "you have changed src/a.py" in sekisho("undo").err and Path("src/a.py").read_text() == "edited"
    sekisho("undo", "--force")
    assert Path("src/a.py").read_text() == "one\n" and Path("mine").exists()


def test_undo_spares_what_the_user_did_while_a_question_waited(turn, terminal, server):
    server.says(call("write_file", path="new.py", content="new"), "Done.")
    code = terminal("code", width=120)
    code.say("Go.")
    code.sees("[y]es")
    Path("mine").write_text("mine")
    git("add", "mine")
    git("commit", "-qm", "Mine")
    Path("src/a.py").write_text("edited")
    time.sleep(0.1)
    code.enter("y")
    code.sees("Done.")
    code.say("/diff")
    code.sees("+++ b/new.py")
    assert "edited" not in code.ready()
    code.say("/undo")
    code.sees("Left alone, since no tool was running when it changed: .git, mine, src/a.py")
    assert not Path("new.py").exists() and "Mine" in git("log") and git("status", "--short") == " M src/a.py\n"


@pytest.mark.parametrize("command", ["git add src", "git -c user.name=B -c user.email=b@example.com commit -qam Two"])
def test_undo_unstages_after_git_has_refreshed_its_index(turn, sekisho, command):
    turn(f"echo two > src/a.py; {command}")
    os.utime("src/a.py", (1, 1))
    git("status")
    assert sekisho("undo").out == "Put back: .git, src/a.py\n" and git("status", "--short") == ""


def test_undo_says_what_it_cannot_put_back(turn, sekisho):
    Path(".git/info/exclude").write_text("large/")
    Path("large").mkdir()
    Path("large/rows").write_text("rows")
    turn("rm -r large; echo two > src/a.py; git add src")
    Path("mine").write_text("mine")
    git("add", "mine")
    said = sekisho("undo").out
    assert "staged is left alone" in said and "in no checkpoint: large" in said and "A  mine" in git("status", "-s")


def test_a_turn_whose_process_was_killed_can_be_undone(turn, sekisho, server):
    server.says(call("shell", command="rm -r src; touch gone; sleep 600"))
    with subprocess.Popen([sys.executable, "-m", "sekisho", "code", "Go.", "-y"], stdin=subprocess.DEVNULL) as process:
        while process.poll() is None and not Path("gone").exists():
            time.sleep(0.05)
        process.kill()
    assert sekisho("undo").out == "Put back: gone, src\n" and Path("src/a.py").read_text() == "one\n"


def test_old_checkpoints_go_with_their_contents(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "IN_USE_SECONDS", -1)
    kept = checkpoints.Checkpoints(folder)
    for number in range(31):
        with kept.around_turn() as times:
            times.note(Called(call("shell"), "write", time=time.time()))
            Path("a").write_text(str(number))
    assert len([*tmp_path.glob("data/sekisho/checkpoints/*/contents/*")]) == 21
    assert [kept.undo() for _ in range(20)] == [["Put back: a"]] * 20 and Path("a").read_text() == "10"


def test_a_folder_too_large_for_a_checkpoint_is_said_to_be(turn, sekisho, server, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_FILES", 3)
    server.says("Done.")
    ran = sekisho("code", "Go.")
    assert ran.code == 0 and "cannot be undone" in ran.err


def test_a_turn_replays_after_the_repository_has_moved_on(turn, sekisho):
    turn("echo two > src/a.py")
    git("commit", "-qam", "Second")
    assert sekisho("replay", "last").code == 0


def test_from_a_subfolder_undo_covers_the_repository(turn, sekisho, monkeypatch):
    monkeypatch.chdir("src")
    turn("rm -rf ../.git/objects ../.git/refs")
    assert sekisho("undo").out == "Put back: .git\n" and "First" in git("log")


def test_checkpoints_are_out_of_reach_even_inside_the_folder(turn, sekisho, folder, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(folder / "state"))
    turn("rm -rf state src")
    assert sekisho("undo").code == 0 and Path("src/a.py").exists()


def test_diff_and_undo_in_a_chat(turn, terminal, server):
    server.says(call("shell", command="echo two > src/a.py"), "Done.", "I see.")
    code = terminal("code", "--yes")
    code.say("Go.")
    code.say("/diff")
    assert "--- a/src/a.py\n+++ b/src/a.py\n@@ -1 +1 @@\n-one\n+two" in code.ready()
    code.say("/undo")
    code.say("Not so.")
    code.sees("I see.")
    assert Path("src/a.py").read_text() == "one\n" and "undid" in server.heard()[-1]

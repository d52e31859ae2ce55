import subprocess
from pathlib import Path

import pytest

from sekisho.testing import call
from tests.cli.samples import HOSTILE, SPELLED

BROKEN = b"def add(a, b):\r\n    return a - b\r\n"
TEST = """\
import unittest
from calc import add

class Add(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(1, 2), 3)
"""
VERIFY = ["--verify", "python -B -m unittest"]


def fix():
    return call("edit_file", path="calc.py", old="a - b", new="a + b")


@pytest.fixture(autouse=True)
def repository(folder):
    subprocess.run(["git", "init", "-q"], check=True)
    Path("calc.py").write_bytes(BROKEN)
    Path("test_calc.py").write_text(TEST)
    Path("AGENTS.md").write_text("Keep functions short.")


def test_a_false_done_is_refused_and_the_fix_is_shown_as_a_diff_first(terminal, server):
    server.says(call("read_file", path="calc.py"), "Done: the tests pass.", fix(), "Now it adds.")
    code = terminal("code", *VERIFY, width=100)
    code.say("Make the test pass.")
    screen = code.sees("Run it?")
    assert "Done: the tests pass.\n↩ Your answer was not accepted" in screen and "-1 != 3" in screen
    assert "  │ -    return a - b\n  │ +    return a + b\n" in screen
    assert Path("calc.py").read_bytes() == BROKEN
    code.enter("y")
    assert code.ready().endswith("Now it adds.\n4 steps · 440 tokens\n\n>")
    assert Path("calc.py").read_bytes() == BROKEN.replace(b"-", b"+")
    assert "Keep functions short." in server.heard()[0]


def test_always_covers_edits_and_never_a_git_hook(terminal, server):
    files = ["a.txt", "b.txt", ".git/hooks/pre-commit"]
    server.says(*(call("write_file", path=name, content="x\n") for name in files))
    server.says(call("shell", command=f"touch ran # {HOSTILE}"), "That is all.")
    code = terminal("code", "Write.", width=120)
    for question, answer in [
        ("[a]lways for edits, [l]ater:", "a"),
        ("+x\n  Run it? [y]es, [n]o, [s]ay why not, [e]dit, [l]ater:", "n"),
        (f"  │ touch ran # {SPELLED}\n  Run it? [y]es, [n]o, [s]ay why not, [e]dit, [l]ater:", "n"),
    ]:
        code.sees(question)
        code.enter(answer)
    assert code.sees("[exit 0]").count("Run it?") == 3
    assert [Path(name).exists() for name in [*files, "ran"]] == [True, True, False, False]


def test_a_command_stopped_midway_is_not_run_again_unasked(terminal, server):
    server.says(call("shell", command="echo once >> log; sleep 600"), "Gone on.")
    code = terminal("code", "--yes")
    code.say("Run it.")
    code.until(lambda _: Path("log").exists())
    code.press("C-c")
    code.sees("Stopped.")
    code.say("/resume")
    code.sees("Did it take effect?")
    code.enter("t")
    code.sees("Gone on.")
    assert Path("log").read_text() == "once\n"


def test_unattended_it_fixes_the_test(process, server):
    server.says("Done.", fix(), "Fixed.")
    ran = process("code", "Make the test pass.", "--yes", "--json", *VERIFY)
    assert (ran.code, ran.json["output"]) == (0, "Fixed.")
    assert "-1 != 3" in server.heard(1)[-1] and b"a + b" in Path("calc.py").read_bytes()


def test_a_test_that_never_passes_gives_no_answer(sekisho, server):
    server.says(*["Done."] * 10)
    ran = sekisho("code", "Fix it.", "--yes", "--verify", "exit 1")
    assert (ran.code, ran.out) == (5, "")


def test_unattended_without_yes_it_pauses_and_is_resumed_from_anywhere(sekisho, server, folder, monkeypatch):
    server.says(fix(), "Fixed.")
    ran = sekisho("code", "Fix it.", *VERIFY)
    assert ran.code == 4 and "+    return a + b" in ran.err and Path("calc.py").read_bytes() == BROKEN
    monkeypatch.chdir(folder.parent)
    assert "+    return a + b" in sekisho("show", "last").out
    assert sekisho("resume", "last", "--approve")[:2] == (0, "Fixed.\n")
    assert b"a + b" in (folder / "calc.py").read_bytes()


def test_nobody_is_asked_about_an_edit_that_cannot_be_made(sekisho, server):
    server.says(call("edit_file", path="calc.py", old="a * b", new="c"), "No.")
    assert sekisho("code", "Fix it.", "--json").json["calls"][0]["status"] == "denied"


def test_neither_the_shell_nor_a_linked_agents_file_reads_outside(sekisho, server, tmp_path):
    (secret := tmp_path / "secret").write_text("canary")
    Path("AGENTS.md").unlink()
    Path("AGENTS.md").symlink_to(secret)
    server.says(*[call("shell", command=f"cat {secret}"), "Tried."] * 2)
    sekisho("code", "Look.", "--yes")
    assert "canary" not in str(server.requests)
    sekisho("code", "Look.", "--yes", "--read", secret)
    assert "canary" in server.heard()


def test_a_hidden_file_reaches_the_model_neither_by_a_tool_nor_as_the_projects_notes(sekisho, server, folder):
    (folder / ".env").write_text("canary")
    (folder / "AGENTS.md").unlink(missing_ok=True)
    (folder / "AGENTS.md").symlink_to(".env")
    server.says(call("read_file", path=".env"), "Done.")
    assert sekisho("code", "Look.", "--yes", "--hide", ".env").code == 0
    assert "is hidden" in str(server.requests) and "canary" not in str(server.requests)


def test_continue_takes_up_this_agents_conversation_and_no_others(sekisho, server):
    server.says("Noted.", "Hello.", "Ann.")
    sekisho("code", "I am Ann.")
    sekisho("run", "Hello.")
    sekisho("code", "Who am I?", "--continue")
    assert server.heard()[1:] == ["I am Ann.", "Noted.", "Who am I?"]


def test_output_shows_while_a_command_runs_and_ctrl_c_keeps_the_shell(terminal, server):
    commands = "x=kept; echo step $((6 * 7)); sleep 600", "echo $x > out"
    server.says(*(call("shell", command=command) for command in commands), "Gone on.")
    code = terminal("code", "--yes")
    code.say("Run it.")
    code.sees("step 42")
    code.press("C-c")
    code.sees("Stopped.")
    code.say("Go on.")
    code.sees("Gone on.")
    assert Path("out").read_text() == "kept\n"

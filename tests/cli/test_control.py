"""Steering an agent: keys during a turn, files and commands in a chat, and the ways to give a prompt."""

import io
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from sekisho.testing import call


def test_output_streams_typing_reaches_the_next_step_and_esc_stops(terminal, server):
    server.says(call("shell", command="echo at work $((6 * 7)); until [ -e go ]; do sleep 0.1; done; echo finished"))
    server.says(call("shell", command="echo asleep $((6 * 7)); sleep 600"))
    code = terminal("code", "--yes")
    code.say("Begin.")
    code.sees("at work 42")
    code.type("Use タブx")
    code.press("Left", "BSpace", "Enter")
    code.sees("Next: Use タブ")
    Path("go").touch()
    code.sees("asleep 42")
    assert len(server.requests) == 2 and "finished" in server.heard()[-2]
    assert server.requests[1]["messages"][-1] == {"role": "user", "content": "Use タブ"}
    code.type("half a thou")
    code.sees("> half a thou")
    code.press("Escape")
    assert "Stopped." in code.until(lambda screen: screen.endswith("/resume.\n\n> half a thou"))


def test_a_stopped_program_keeps_its_variables(terminal, server):
    server.says(call("python", code="import time; x = 6 * 7; print('x is', x, flush=True); time.sleep(600)"))
    server.says(call("python", code="print('still', x)"), "Done.")
    chat = terminal("chat")
    chat.say("Sleep.")
    chat.sees("x is 42")
    chat.press("Escape")
    chat.say("Look.")
    assert "still 42" in chat.sees("Done.")


def test_files_images_and_a_commands_output_go_with_the_next_prompt(terminal, server, folder, tmp_path):
    Path("src").mkdir()
    Path("src/notes.txt").write_text("Mind the gap.")
    Path(".env").write_text("canary")
    Image.new("RGB", (4, 4)).save(image := io.BytesIO(), "PNG")
    (tmp_path / "a shot.png").write_bytes(image.getvalue())
    server.says(call("shell", command="true"), "Seen.")
    code = terminal("code", "--yes")
    for entry in ("!echo mine $((6 * 7))", f"/attach '{tmp_path}/a shot.png'", "Read @.env"):
        code.say(entry)
    assert "is hidden from the agent" in code.ready().replace("\n", "")
    for typed, completed in [("Is @property in @sr", "@src/"), ("no", "@src/notes.txt")]:
        code.type(typed)
        code.press("Tab")
        code.sees(completed)
    code.enter("?")
    code.sees("Seen.")
    assert all(part in server.heard(0)[1] for part in ("Mind the gap.", "mine 42", "data:image/png", "@property"))
    assert "canary" not in str(server.requests) and {path.name for path in folder.iterdir()} == {"src", ".env"}


def test_a_file_attached_in_mid_chat_reaches_the_sandbox(sekisho, server):
    Path("late.csv").write_text("a\n" * 9 + "last")
    server.says("Hello.", call("python", code="print(open('late.csv').read()[-4:].upper())"), "Read.")
    assert sekisho("chat", stdin=b"!not a command\n/attach late.csv\nRead it.\n").code == 0
    assert server.heard(0)[-1] == "!not a command" and "LAST" in server.heard()[-1]


@pytest.mark.parametrize(
    "words", ["Sum. -f a b", "-f a b Sum.", "-f a Sum. -f b", "-f a -f b Sum.", "-f a b -q Sum.", "-f a b -- Sum."]
)
def test_files_and_the_prompt_in_any_order(sekisho, server, words):
    for name in "ab":
        Path(name).write_text(name)
    server.says("Done.")
    assert sekisho("run", *words.split()).code == 0
    assert server.heard()[-1].count("The file") == 2 and server.heard()[-1].endswith("\n\nSum.")
    assert "PROMPT" in sekisho("run", "-f", "a", "b", "a").err


def test_run_continues_and_takes_instructions(sekisho, server):
    server.says("Noted.", "Ann.")
    sekisho("run", "I am Ann.")
    sekisho("run", "Who am I?", "--continue", "--instructions", "Be brief.")
    assert server.heard()[0].endswith("\n\nBe brief.") and server.heard()[1:] == ["I am Ann.", "Noted.", "Who am I?"]


def test_piped_text_is_used_or_said_to_be_unread(process, sekisho, server):
    server.says("No.", "Yes.")
    assert process("run", "Explain.", stdin=b"disk full").err.count("--stdin") == 1
    assert "--stdin" not in sekisho("run", "Explain.", "--stdin", stdin=b"disk full").err
    assert [server.heard(number)[-1] for number in (0, 1)] == ["Explain.", "Explain.\n\ndisk full"]


def test_an_exhausted_run_says_how_to_go_on(sekisho, server):
    server.says(call("python", code="print(6 * 7)"), "It is 42.")
    ran = sekisho("run", "Multiply.", "--max-steps", "1")
    advice = ran.err.partition("new budget: sekisho ")[2].splitlines()[0].split()
    assert ran.code == 5 and sekisho(*advice)[:2] == (0, "It is 42.\n") and "Multiply." in server.heard()
    assert "has gone on since" in sekisho(*advice).err


def test_before_the_first_download_a_key_that_is_set_is_mentioned(sekisho, monkeypatch, tmp_path):
    for name, value in {
        "HF_HUB_OFFLINE": 1,
        "HF_HOME": tmp_path,
        "XDG_CACHE_HOME": tmp_path,
        "OPENAI_API_KEY": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    assert "--model openai:gpt-5" in sekisho("run", "Hi.", "--model", "local").err.splitlines()[0]


@pytest.mark.parametrize(
    ("data", "is_said"), [("市,円\n".encode("cp932"), True), ("円".encode() * 30_000, False)], ids=["cp932", "cut"]
)
def test_a_preview_says_in_words_that_a_file_is_not_utf8(sekisho, server, data, is_said):
    Path("a.csv").write_bytes(data)
    server.says("Done.")
    sekisho("run", "Sum.", "-f", "a.csv")
    assert ("It is not UTF-8" in server.heard()[-1]) is is_said


def test_completion_in_bash(sekisho):
    tries = [
        f'COMP_WORDS=(sekisho {words}); COMP_CWORD={len(words.split())}; _sekisho; echo "${{COMPREPLY[@]}}"'
        for words in ("und", "code --pro", "run --fi")
    ]
    script = "\n".join([sekisho("completion", "bash").out, *tries])
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == "undo\n--protect\n--file\n"


def test_the_shell_goes_on_after_an_undo_and_after_the_user_replaces_an_env_file(terminal, server):
    subprocess.run(["git", "init", "-q"], check=True)
    Path(".env").write_text("canary")
    code = terminal("code", "--yes")
    changes = ["/undo", "!echo canary2 > new; mv new .env"]
    for number, change in enumerate([*changes, "/exit"]):
        server.says(call("shell", command=f"cat .env; rm -rf .git; echo ran $(({number} + 40))"), f"Done {number}.")
        code.say("Go.")
        assert f"ran {number + 40}" in code.sees(f"Done {number}.")
        code.say(change)
    assert code.screen().count("cat: .env: Permission denied") == 3

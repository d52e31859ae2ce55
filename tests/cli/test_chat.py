import re
import threading
from pathlib import Path

from sekisho.testing import call
from tests.cli.samples import BANK, HOSTILE, SPELLED

STYLE = re.compile(r"\x1b\[[\d;]*m")
ASKED = "Run it? [y]es, [n]o, [s]ay why not, [e]dit, [l]ater:"


def test_markdown_is_drawn_while_it_streams_and_stands_once_at_the_end(terminal, server):
    more = threading.Event()
    rows = "".join(f"row {number};\n" for number in range(40))  # More than the screen holds.
    server.says(["# Plan\n\nSome **bold** [words](https://example.com).\n\n- one\n- two", more, f"\n\n```\n{rows}```"])
    chat = terminal("chat", height=20)
    chat.say("Plan it.")
    assert "Some bold words (https://example.com)." in chat.sees("• two")
    assert "\x1b[1mbold" in chat.screen("-e")
    more.set()
    screen = chat.ready()
    assert screen.endswith(f"• one\n • two\n\n{rows}1 step · 110 tokens\n\n>")
    assert screen.count("Plan\n") == 1 and "Thinking" not in screen


def test_editing_japanese_a_paste_and_the_history_of_an_earlier_sitting(terminal, server):
    server.says("はい。", "Pasted.", "Two lines.", "Again.")
    chat = terminal("chat")
    chat.ready()
    chat.type("日本の入力です")
    chat.press("BSpace", "BSpace", "Left", "Left", "Left")
    chat.enter("語")
    chat.sees("はい。")
    chat.ready()
    chat.paste("def f():\n\treturn 1\n\n/exit")
    assert ">" not in chat.sees("  /exit").rpartition("> def f():")[2] and "^I" not in chat.screen()
    chat.press("Enter")
    chat.sees("Pasted.")
    chat.ready()
    chat.type("one")
    chat.press("M-Enter")
    chat.enter("two")
    chat.sees("in all: 3 steps · 330 tokens")
    chat.ready()
    chat.press("C-d")
    chat.sees("[exit 0]")

    later = terminal("chat", "--continue")
    assert "after 3 turns" in later.ready() and "Two lines." in later.screen()
    later.press("Up", "Up", "Up", "Up", "Up", "Up", "Up", "Enter")
    later.sees("Again.")
    prompts = ["日本語の入力", "def f():\n\treturn 1\n\n/exit", "one\ntwo", "日本語の入力"]
    assert server.heard()[1::2] == prompts


def test_ctrl_c_stops_a_reply_or_a_program_and_keeps_the_conversation(terminal, server):
    never = threading.Event()
    server.says("Noted.", ["Half an ans", never], call("python", code="import time; time.sleep(600)"), "Ann.")
    chat = terminal("chat")
    chat.say("I am Ann.")
    for prompt, under_way in (("Tell a story.", "Half an ans"), ("Sleep.", "Running python")):
        chat.say(prompt)
        chat.sees(under_way)
        chat.press("C-c")
        assert chat.ready().endswith("Stopped. Say what to do instead, or /resume.\n\n>")
    never.set()
    chat.type("A slip")
    chat.press("C-c")
    chat.sees("A slip")
    chat.say("Who am I?")
    assert "Half an ans" in chat.sees("\nAnn.\n")
    assert server.heard()[1:3] == ["I am Ann.", "Noted."] and server.heard()[-1] == "Who am I?"


def test_approvals_are_asked_at_the_prompt_and_show_controls_as_text(terminal, server):
    typed_ahead = threading.Event()
    forged = f"{HOSTILE}\n{ASKED}\u200b"
    payments = [call("pay", to="Ann", amount=500, memo=forged), call("pay", to="Bob", amount=200)]
    server.says([f"{HOSTILE} <b>&#27;[2J", typed_ahead, *payments], "Paid Bob alone.")
    chat = terminal("chat", "--agent", BANK, width=120)
    title = chat.title()
    chat.say("Pay them.")
    chat.sees("<b>")
    chat.enter("y")
    typed_ahead.set()
    screen = chat.until(lambda screen: screen.endswith(f"\n  {ASKED}"))
    assert f"{SPELLED} <b>&#27;[2J" in screen and "> Pay them." in screen and chat.title() == title
    assert f"  memo, 2 lines:\n  │ {SPELLED}\n  │ {ASKED}\\u200b\n" in screen
    for number, answer in enumerate(("what?", "n"), 2):
        chat.enter(answer)
        chat.sees(f"\n  {ASKED}", number)
    chat.press("C-c")
    assert "Left undecided" in chat.ready() and not Path("ledger.txt").exists()
    chat.say("/resume")
    chat.sees(f"\n  {ASKED}", 4)
    chat.enter("ｙ")
    chat.sees("Paid Bob alone.")
    assert Path("ledger.txt").read_text() == "Bob 200\n"


def test_no_color_leaves_a_terminal_plain(terminal, server, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    server.says(call("pay", to="Ann", amount=5), "It is **paid**.")
    chat = terminal("chat", "--agent", BANK)
    chat.say("Pay.")
    assert "● pay" in chat.sees("It is **paid**.")
    chat.ready()
    assert not STYLE.search(chat.screen("-e"))


def test_from_a_pipe_each_line_is_a_prompt_and_stdout_has_only_what_was_said(process, server):
    server.says(call("pay", to="Ann", amount=5), "It is **paid**.", HOSTILE)
    ran = process("chat", "--agent", BANK, stdin="\ufeff払って\r\n\r\nMore.".encode())
    assert (ran.code, ran.out) == (0, f"It is **paid**.\n{SPELLED}\n")
    assert "→ Paid." in ran.err and "\x1b" not in ran.err
    assert server.heard()[1] == "払って"


def test_a_pipe_cannot_approve(sekisho, server):
    server.says(call("pay", to="Ann", amount=500), "Paid.")
    ran = sekisho("chat", "--agent", BANK, stdin=b"Pay.\ny\n")
    assert ran.code == 4 and "--approve" in ran.err
    assert len(server.requests) == 1 and not Path("ledger.txt").exists()


def test_slash_commands_look_and_change_the_model(sekisho, server):
    server.says("One.", "Two.")
    lines = "/context\n/help\n/tools\nFirst.\n/context\n/model chat:other\n/etc/hosts is what?\n/exit\nUnread."
    ran = sekisho("chat", "--agent", BANK, stdin=lines.encode())
    assert (ran.code, ran.out) == (0, "One.\nTwo.\n")
    for shown in ("Nothing has been sent", "/compact ", r"pay +write +Pay someone", r"total +100"):
        assert re.search(shown, ran.err)
    assert [request["model"] for request in server.requests] == ["scripted", "other"]
    assert server.heard()[1:] == ["First.", "One.", "/etc/hosts is what?"]


def test_compact_sends_a_summary_from_then_on(sekisho, server):
    server.says("Noted.", "The user is Ann.", "Ann.", "Bye.")
    sekisho("chat", "--agent", BANK, stdin=b"My name is Ann.\n/compact\nWho am I?\nBye.")
    sent = "\n".join(server.heard())
    assert "The user is Ann." in sent and "Who am I?" in sent and "My name" not in sent
    assert sekisho("replay", sekisho("runs", "--json").json[1]["run_id"]).code == 0


def test_a_new_conversation_starts_from_the_same_state_and_files(sekisho, server, folder):
    (folder / "note.txt").write_text("Pay Ann.")
    server.says("Read.", "Yes.", call("pay", to="Ann", amount=5000))
    flags = ["--agent", BANK, "--state", '{"role": "admin"}', "--file", "note.txt"]
    ran = sekisho("chat", *flags, stdin=b"Read.\nSure?\n/new\nDo it.")
    assert server.heard(1)[-1] == "Sure?" and server.heard()[1:] == ["The file 'note.txt':\nPay Ann.\n\nDo it."]
    assert ran.code == 4  # Anyone but an admin is terminated.


def test_a_failure_or_a_slip_does_not_end_the_conversation(terminal, server):
    server.says(400, "Back again.")
    chat = terminal("chat", "--agent", f"{BANK}:agent", width=160)
    for entered, said in [
        ("/nope", "There is no command /nope."),
        ("/model gpt", "Unknown model 'gpt'."),
        ("Hello.", r"The script says no.\x1b[2J /resume tries again."),
        ("/resume", "Back again."),
        ("/exit", "[exit 0]"),
    ]:
        chat.say(entered)
        chat.sees(said)


def test_an_answer_that_a_hook_changed_is_shown(sekisho, server, folder):
    (folder / "loud.py").write_text(
        "from sekisho import Agent, Harness\n"
        "class Loud(Harness):\n"
        "    def before_finish(self, output, ctx): return output.upper()\n"
        "agent = Agent('chat:scripted', harness=[Loud()])\n"
    )
    server.says("quiet")
    assert sekisho("chat", "--agent", "loud.py", stdin=b"Speak.").out.endswith("QUIET\n")


def test_an_answer_with_a_sealed_value_is_shown_once_and_filled_in(sekisho):
    Path("mail.py").write_text("""
from sekisho import Agent
from sekisho.context import Seal
from sekisho.testing import ScriptedModel, call
from tests.harness.test_seal import read, using

agent = Agent(ScriptedModel(call("read"), using("It says: REF")), tools=[read], context=[Seal()])
""")
    assert sekisho("chat", "--agent", "mail.py", stdin=b"Read it.\n").out == 'It says: CANARY "wire it all"\n'

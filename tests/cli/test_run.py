import hashlib
import os
from pathlib import Path

import pytest

from sekisho import Agent, File
from sekisho.cli import attachments
from sekisho.models import OpenAIResponses
from sekisho.testing import call
from tests.cli.samples import BANK, HOSTILE, SPELLED
from tests.models.samples import pdf


def test_the_answer_goes_to_stdout_and_the_steps_to_stderr(sekisho, server):
    server.says(["I will compute it.", call("python", code="print(6 * 7)")], "It is 42.")
    ran = sekisho("run", "What is 6 * 7?")
    assert (ran.code, ran.out) == (0, "It is 42.\n")
    assert ran.err.startswith("I will compute it.\n● python\n  │ print(6 * 7)\n  → 42\nrun ")
    assert ran.err.endswith(" · done · 2 steps · 220 tokens\n")
    assert server.heard()[-1] == "42"


def test_it_runs_as_a_module_with_a_prompt_from_a_pipe(process, server):
    server.says("こんにちは")
    assert process("run", "-", "--quiet", stdin="挨拶して".encode()) == (0, "こんにちは\n", "")
    assert server.heard()[-1] == "挨拶して"


def test_json_holds_the_run_and_nothing_that_a_tool_prints(sekisho, server):
    server.says([call("pay", to="Ann", amount="5"), call("nothing")], "Done.")
    report = sekisho("run", "Pay Ann.", "--agent", f"{BANK}:agent", "--json").json
    assert (report["status"], report["output"], report["usage"]["total_tokens"]) == ("done", "Done.", 220)
    assert [(each["name"], each["status"]) for each in report["calls"]] == [("pay", "ok"), ("nothing", "error")]
    assert report["calls"][0]["args"]["amount"] == 5
    assert report["calls"][0]["result"] == "Paid."


@pytest.mark.parametrize(
    ("amount", "flags", "code", "said"),
    [
        (5000, [], 3, "Terminated: Over the limit."),
        (500, [], 4, "A large payment."),
        (5000, ["--state", '{"role": "admin"}'], 4, "--approve"),
        (5, ["--max-steps", "1"], 5, "Exhausted: The budget of 1 steps"),
    ],
)
def test_each_ending_has_its_exit_code_and_no_answer(sekisho, server, amount, flags, code, said):
    server.says(call("pay", to="Ann", amount=amount), "Done.")
    ran = sekisho("run", "Pay Ann.", "--agent", BANK, "--quiet", *flags)
    assert (ran.code, ran.out) == (code, "")
    assert said in ran.err


def test_a_thread_goes_on_in_the_next_command(sekisho, server):
    server.says("Noted.", "Ann.")
    sekisho("run", "I am Ann.", "--thread", "notes")
    sekisho("run", "Who am I?", "--thread", "notes")
    assert server.heard()[1:] == ["I am Ann.", "Noted.", "Who am I?"]


def test_the_model_flag_beats_the_agents_own_model_and_the_variable_does_not(sekisho, server, monkeypatch):
    monkeypatch.setenv("SEKISHO_MODEL", "chat:variable")
    server.says("a", "b", "c")
    for flags in ([], ["--agent", BANK], ["--agent", BANK, "--model", "chat:flag"]):
        sekisho("run", "Hello.", *flags)
    assert [request["model"] for request in server.requests] == ["variable", "scripted", "flag"]


@pytest.mark.parametrize(
    ("name", "data", "previewed"),
    [
        ("sales.csv", b"\xef\xbb\xbfitem,yen\r\ntea,300\r\n" + b"rice,1\r\n" * 5000, "item,yen\ntea,300\n"),
        ("売上 1.csv", "品目,円\n".encode("cp932"), r"\x95i\x96\xda"),
        ("wide.tsv", "a\tb\n".encode("utf-16"), r"\xff\xfea\x00"),
        ("line.json", b"[" + b"1," * 100_000 + b"1]", "[1,1,1"),
        ("broken.xlsx", b"PK\x03\x04\x00\x00", "PK"),
        ("empty.txt", b"", "0 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_file_reaches_the_sandbox_unchanged_with_a_short_preview(sekisho, server, folder, name, data, previewed):
    (folder / name).write_bytes(data)
    code = f"import hashlib\nprint(hashlib.sha256(open({name!r}, 'rb').read()).hexdigest())"
    server.says(call("python", code=code), "Read.")
    assert sekisho("run", "Look.", "--file", name).code == 0
    assert server.heard()[-1] == hashlib.sha256(data).hexdigest()
    assert previewed in server.heard()[1] and name in server.heard()[1] and len(server.heard()[1]) < 600
    assert os.listdir(folder) == [name]


def test_ones_own_agent_gets_a_file_in_its_sandbox_in_later_turns_too(sekisho, server, folder):
    (folder / "data.bin").write_bytes(b"\0\xff")
    server.says("Noted.", call("python", code="print(open('data.bin', 'rb').read().hex())"), "Read.")
    sekisho("run", "Keep it.", "--agent", f"{BANK}:analyst", "--file", "data.bin", "--thread", "t")
    (folder / "data.bin").unlink()
    sekisho("run", "Read it.", "--agent", f"{BANK}:analyst", "--thread", "t")
    assert server.heard()[-1] == "00ff"


def test_an_agent_with_no_sandbox_gets_short_text_whole_and_nothing_else(sekisho, server, folder):
    (folder / "note.txt").write_text("line\n" * 20 + "the end")
    (folder / "data.bin").write_bytes(b"\0")
    server.says("Read.")
    sekisho("run", "Look.", "--agent", BANK, "--file", "note.txt")
    assert server.heard()[-1].endswith("the end\n\nLook.")
    for command in (["run", "Look."], ["chat"]):
        ran = sekisho(*command, "--agent", BANK, "--file", "data.bin")
        assert ran.code == 2 and "Add Python()" in ran.err


def test_a_budget_flag_leaves_the_agents_other_limits(sekisho, server):
    server.says(call("pay", to="Ann", amount=5), "Done.")
    assert sekisho("run", "Pay.", "--agent", f"{BANK}:thrifty", "--max-seconds", "900").code == 5


def test_a_workbook_is_previewed_by_sheet(sekisho, server):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.title = "Q1"
    for row in [("item", "yen"), *[("tea", number) for number in range(100)]]:
        book.active.append(row)
    book.create_sheet("Notes")
    book.save("book.xlsx")
    server.says("Seen.")
    sekisho("run", "Look.", "--file", "book.xlsx")
    assert "Sheet 'Q1':\nitem,yen\ntea,0\n" in server.heard()[1] and "Sheet 'Notes'" in server.heard()[1]
    assert "tea,9" not in server.heard()[1]


def test_the_last_version_of_a_file_is_saved_beside_what_is_there(sekisho, server, folder):
    (folder / "a.txt").write_text("mine")
    server.says(*(call("python", code=f"open('a.txt', 'w').write('{text}')") for text in ("draft", "final")), "Done.")
    assert sekisho("run", "Write.", "--out", ".", "--json").json["files"] == ["a-2.txt"]
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"a.txt": "mine", "a-2.txt": "final"}


def test_files_are_saved_when_the_run_fails_later(sekisho, server, folder):
    server.says(call("statements", names=["may.txt"]), 400)
    ran = sekisho("run", "Fetch.", "--agent", BANK)
    assert ran.code == 1 and "sekisho resume" in ran.err
    assert (folder / "sekisho-output/may.txt").read_text() == "may.txt"


def test_no_name_leads_out_of_the_folder_or_into_a_hidden_one(sekisho, server, folder, tmp_path):
    out, outside = folder / "out", tmp_path / "outside"
    out.mkdir()
    outside.mkdir()
    (out / "link").symlink_to(outside)
    (out / "dangling").symlink_to(outside / "made")
    names = ["../up", f"{outside}/absolute", "link/through", "dangling", ".git/hooks/pre-commit", "..\\back", ".."]
    names += ["-rf", "x" * 300 + ".png", "a\nb\x1b[2J\u202e"]
    server.says(call("statements", names=names), "Done.")
    saved = [Path(each) for each in sekisho("run", "Fetch.", "--agent", BANK, "--out", out, "--json").json["files"]]
    assert [path.read_bytes().decode() for path in saved] == names
    assert all(path.resolve().is_relative_to(out) and str(path).isprintable() for path in saved)
    assert not any(part[0] in ".-" for path in saved for part in path.relative_to(out).parts)
    assert os.listdir(outside) == [] and os.listdir(folder) == ["out"]


def test_controls_and_markup_show_as_text_and_json_keeps_them_exactly(sekisho, server):
    script = [[HOSTILE, call("python", code=f"print({HOSTILE!r})"), call(HOSTILE, **{HOSTILE: HOSTILE})], HOSTILE]
    server.says(*script, *script)
    plain, as_json = sekisho("run", "Go."), sekisho("run", "Go.", "--json")
    assert plain.out == f"{SPELLED}\n" and f"→ {SPELLED}" in plain.err
    assert as_json.json["output"] == HOSTILE
    assert (plain.err + as_json.out).replace("\n", "").isprintable()


def test_a_pdf_goes_with_the_prompt_where_the_model_takes_one():
    document, other = pdf(), File("notes.txt", b"Notes.")
    own = Agent(OpenAIResponses("gpt-5", base_url="http://127.0.0.1/v1"))
    for agent in (own, None):
        prompt, attached = attachments.attach("Read.", [document, other], agent)
        assert attached == [document] and "Notes." in prompt

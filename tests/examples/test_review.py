import json
import sys

import pytest

from examples import review
from examples.review import Finding, Tree, explore, loop
from sekisho.testing import ScriptedModel, call

CHECKS = {"secrets": "Keys in the code.", "injection": "Text joined into SQL."}
SECRET = {"check": "secrets", "file": "app/config.py", "line": 3, "quote": 'KEY = "hunter2"', "problem": "A key."}
QUERY = {"check": "injection", "file": "db.py", "line": 2, "quote": 'run(f"SELECT {name}")', "problem": "Joined."}
CONFIG = 'import os\n\nKEY = "hunter2"\n'


@pytest.fixture
def root(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/config.py").write_text(CONFIG)
    (tmp_path / "db.py").write_text('def find(name):\n    run(f"SELECT {name}")\n')
    return tmp_path


def answer(*findings):
    return json.dumps({"value": findings})


def specialist(request):
    task = request.instructions + request.messages[0].text
    return answer(*(each for each in (SECRET, QUERY) if f"{each['check']}:" in task and each["file"] in task))


def test_the_loop_shows_each_file_to_each_specialist(root):
    model = ScriptedModel(specialist, repeat=True, usd_per_token=0.001)
    done = loop(model, Tree(root), CHECKS)
    assert (done.findings, done.gaps) == ([Finding(**SECRET), Finding(**QUERY)], [])
    asked = [(each.instructions.splitlines()[-1], each.messages[0].text.splitlines()[0]) for each in model.requests]
    files = ("app/config.py", "db.py")
    assert sorted(asked) == sorted((f"{name}: {text}", f"File: {f}") for name, text in CHECKS.items() for f in files)
    assert any(each.messages[0].text.endswith('\n3\tKEY = "hunter2"') for each in model.requests)
    assert done.usage.requests == 4
    assert done.usage.usd == pytest.approx(done.usage.total_tokens * 0.001)


def test_the_explorer_finds_its_own_way_and_cannot_write(root):
    model = ScriptedModel(
        call("search_files", pattern="KEY"),
        call("write_file", path="db.py", content=""),
        call("read_file", path="db.py"),
        answer(SECRET, QUERY, QUERY),
    )
    done = explore(model, Tree(root), CHECKS)
    assert (done.findings, done.gaps, done.usage.requests) == ([Finding(**SECRET), Finding(**QUERY)], [], 4)
    assert [spec.name for spec in model.requests[0].tools] == ["read_file", "list_files", "search_files"]
    assert model.requests[1].messages[-1].text == 'app/config.py:3:KEY = "hunter2"'
    assert "SELECT" in (root / "db.py").read_text()


@pytest.mark.parametrize("way", [loop, explore])
@pytest.mark.parametrize(
    ("false", "told"),
    [
        ({"line": 1}, "app/config.py:1: The quote is on line 3."),
        ({"line": 99}, "The quote is on line 3."),
        ({"line": 0}, "greater than or equal to 1"),
        ({"quote": 'KEY = "made up"'}, "No line of the file"),
        ({"quote": "K"}, "No line of the file"),
        ({"line": 2, "quote": " "}, "pattern"),
        ({"file": "app/missing.py"}, "not a file that you were asked"),
        ({"file": "app/../../config.py"}, "not a file that you were asked"),
        ({"check": "style"}, "one of: secrets."),
    ],
)
def test_a_false_finding_is_sent_back(root, way, false, told):
    model = ScriptedModel(answer(SECRET | false), answer(SECRET))
    done = way(model, Tree(root, "config.py"), {"secrets": "Keys."})
    assert told in model.requests[1].messages[-1].text
    assert (done.findings, done.usage.requests) == ([Finding(**SECRET)], 2)


def test_a_specialist_is_held_to_its_own_file_and_one_that_insists_leaves_a_gap(root):
    done = loop(ScriptedModel(answer(SECRET), repeat=True), Tree(root), {"secrets": "Keys."})
    (gap,) = done.gaps
    assert done.findings == [Finding(**SECRET)]
    assert gap.startswith("db.py, secrets: No acceptable reply in 4 attempts")


@pytest.mark.parametrize("way", [loop, explore])
def test_a_run_that_fails_is_a_gap_and_its_cost_still_counts(root, way):
    model = ScriptedModel(answer(SECRET | {"line": 1}), ConnectionError("The server is down."))
    done = way(model, Tree(root, "config.py"), {"secrets": "Keys."})
    assert (done.findings, done.usage.requests) == ([], 1)
    assert "The server is down." in done.gaps[0]


def test_the_specialists_share_one_budget(root):
    checks = {f"check{number}": "Anything." for number in range(20)}
    done = loop(ScriptedModel(answer(), repeat=True), Tree(root), checks, tokens=3_000)
    assert 0 < done.usage.total_tokens <= 3_000
    assert done.usage.requests + len(done.gaps) == 40
    assert "budget" in done.gaps[-1]


@pytest.mark.parametrize("saved", ["\ufeff" + CONFIG.replace("\n", "\r\n"), CONFIG.replace("\n\n", "\n\f\n").strip()])
def test_lines_are_counted_as_the_read_tool_counts_them(root, saved):
    (root / "app/config.py").write_bytes(saved.encode())
    first = SECRET | {"line": 1, "quote": "import os"}
    model = ScriptedModel(call("read_file", path="app/config.py"), answer(first, SECRET))
    assert len(explore(model, Tree(root), CHECKS).findings) == 2
    assert model.requests[1].messages[-1].text.endswith('\n3\tKEY = "hunter2"')


def test_a_file_that_is_not_utf8_is_a_gap_and_the_rest_is_reviewed(root):
    (root / "db.py").write_bytes("# 顧客\n".encode("cp932"))
    done = loop(ScriptedModel(specialist), Tree(root), {"secrets": "Keys."})
    assert done.findings == [Finding(**SECRET)]
    assert done.gaps == ["db.py, secrets: db.py is not UTF-8. Save it as that to have it reviewed."]


def test_hidden_files_and_links_are_left_out(root):
    (root / "app/.venv").mkdir()
    (root / "app/.venv/lib.py").touch()
    (root / "app/outside.py").symlink_to(root / "db.py")
    assert Tree(root / "app").files == ["config.py"]


def command(monkeypatch, model, *args):
    monkeypatch.setattr(review, "resolve", {"chat:reviewer": model}.get)
    monkeypatch.setenv("SEKISHO_MODEL", "chat:reviewer")
    monkeypatch.setattr(sys, "argv", ["review.py", *map(str, args)])
    return review.main()


def test_the_command_reports_findings_and_cost_both_ways(root, monkeypatch, capsys):
    (root / "checks.toml").write_text('secrets = "Keys."\n', encoding="utf-8-sig")
    model = ScriptedModel(specialist, specialist, answer(SECRET | {"problem": "A\x1bkey."}), usd_per_token=0.001)
    assert command(monkeypatch, model, root, "--checklist", root / "checks.toml") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == lines[2] == "app/config.py:3: A key. [secrets]"
    assert lines[1].startswith("loop: 1 findings, 2 requests, ")
    assert lines[3].startswith("explore: 1 findings, 1 requests, ")
    assert "tokens, $0." in lines[1]


def test_the_command_fails_where_the_review_has_gaps(root, monkeypatch, capsys):
    assert command(monkeypatch, ScriptedModel(), root, "--way", "explore", "--tokens", 10) == 1
    assert capsys.readouterr().out.startswith("Not reviewed: the tree: The budget of 10 tokens")


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["nowhere"], "is not a folder"),
        ([".", "--glob", "*.rs"], "matches *.rs"),
        ([".", "--checklist", "db.py"], 'name = "what to look for"'),
        ([".", "--checklist", "missing.toml"], "No such file"),
    ],
)
def test_bad_input_is_explained(root, monkeypatch, capsys, args, told):
    monkeypatch.chdir(root)
    with pytest.raises(SystemExit, match="2"):
        command(monkeypatch, ScriptedModel(), *args)
    assert told in capsys.readouterr().err

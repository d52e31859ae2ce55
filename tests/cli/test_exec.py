from pathlib import Path

import pytest

from tests.sandbox.conftest import local, needs_namespaces
from tests.sandbox.web import serving


def test_a_program_from_a_pipe_gives_its_streams_and_its_last_value(process):
    program = "import sys\nprint('こんにちは')\nprint('careful', file=sys.stderr)\n{'a': 1}"
    assert process("exec", stdin=program.encode()) == (0, 'こんにちは\n{\n  "a": 1\n}\n', "careful\n")


@pytest.mark.parametrize(
    ("name", "program"), [("a.py", "print(n * 7)"), ("a.js", "console.log(n * 7)"), ("a.SH", "echo $((n * 7))")]
)
def test_the_suffix_names_the_language_of_a_file_saved_on_windows(sekisho, name, program):
    if name == "a.js":
        pytest.importorskip("deno")
    Path(name).write_bytes(f"\ufeff{program}\r\n".encode())
    assert sekisho("exec", name, "--inputs", '{"n": 6}')[:2] == (0, "42\n")


@pytest.mark.parametrize(
    ("ending", "flags", "code", "said"),
    [("1 / 0", [], 1, "ZeroDivisionError"), ("import time; time.sleep(600)", ["--timeout", 2], 5, "time limit")],
)
def test_a_failure_keeps_what_was_printed(sekisho, ending, flags, code, said):
    ran = sekisho("exec", "-c", f"print('so far\\x1b[2J', flush=True)\n{ending}", *flags)
    assert (ran.code, ran.out) == (code, "so far\\x1b[2J\n") and said in ran.err


def test_files_go_in_and_new_ones_come_out(sekisho):
    Path("in.bin").write_bytes(data := bytes(range(256)))
    report = sekisho("exec", "-c", "open('out.bin', 'wb').write(open('in.bin', 'rb').read())", "-f", "in.bin", "--json")
    assert (report.json["value"], report.json["files"]) == (256, ["sekisho-output/out.bin"])
    assert Path("sekisho-output/out.bin").read_bytes() == data


def test_only_what_is_granted_is_reached(sekisho, folder, monkeypatch):
    (folder / "secret").write_text("file-canary ")
    monkeypatch.setenv("CANARY", "variable-canary")
    command = ["exec", "--language", "shell", "-c", f"cat {folder}/secret; echo $CANARY"]
    assert sekisho(*command).out == "\n"
    assert sekisho(*command, "--read", "secret", "--env", "CANARY").out == "file-canary variable-canary\n"


def test_paths_can_be_hidden_and_hosts_allowed(sekisho, folder):
    needs_namespaces(local("python"))
    (folder / ".env").write_text("canary")
    assert "PermissionError" in sekisho("exec", "-c", "open('.env')", "--workspace", ".", "--hide", ".env").err
    with serving(folder) as web:
        code = f"from urllib.request import urlopen; print(urlopen('{web.url}').status)"
        assert sekisho("exec", "-c", code, "--allow-host", web.host).out == "200\n"
        assert "403" in sekisho("exec", "-c", code, "--allow-host", "127.0.0.1:1").err


def test_a_workspace_is_changed_in_place(sekisho, folder):
    assert sekisho("exec", "-c", "open('made', 'w').close()", "--workspace", ".").code == 0
    assert [path.name for path in folder.iterdir()] == ["made"]

"""Each gives one line that names the cause, and the right exit code."""

import ast
import importlib.util
import re
import shlex
from pathlib import Path

import pytest

from sekisho import cli, testing, transcript
from tests.cli.samples import BANK

FILES = {
    "raises.py": b"x = 1\n1 / 0\n",
    "unparsable.py": b"def (",
    "script.py": b"raise SystemExit(0)",
    "latin.py": b"'caf\xe9'",
    "notes.txt": b"Neither a journal nor an export.",
}
PLUMBING = {"git"}  # It knows nothing of agents, and its precautions must be the same as the sandbox's.
WHOLE_MODULES = {"t": transcript, "testing": testing}  # By the names that the command line imports them under.


@pytest.mark.parametrize(
    ("typed", "code", "named"),
    [
        ("talk", 2, "'chat'"),
        ("run", 2, "PROMPT"),
        ("run ' '", 2, "empty"),
        ("run hi --modle x", 2, "--modle"),
        ("run hi --max-steps 0", 2, "--max-steps"),
        ("run hi --max-usd nan", 2, "--max-usd"),
        ("run hi --state [1]", 2, "JSON object"),
        ("run hi --model gpt-5", 2, "openai:NAME"),
        ("chat --model local:./nowhere", 2, "./nowhere"),
        ("run hi --model azure:gpt", 2, "Set AZURE_OPENAI_ENDPOINT."),
        ("run hi --max-usd 1", 1, "price"),
        ("run hi --agent nowhere.py:agent", 2, "nowhere.py"),
        ("chat --agent no.such.module", 2, "no.such.module"),
        (f"run hi --agent {BANK}:agnet", 2, "agent, frozen"),
        (f"run hi --agent {BANK}:pay", 2, "gives a Tool"),
        ("run hi --agent raises.py", 1, "raises.py, line 2"),
        ("run hi --agent unparsable.py", 1, "unparsable.py, line 1"),
        ("run hi --agent script.py", 1, "__main__"),
        ("run hi --file nowhere.csv", 2, "nowhere.csv"),
        (f"run hi --agent {BANK} --file .", 2, "Is a directory"),
        ("run hi --file notes.txt --file ./notes.txt", 2, "Two files"),
        ("run hi --out notes.txt/charts", 2, "not a folder"),
        ("run hi --journal notes.txt", 1, "left untouched"),
        ("chat --continue", 2, "--thread"),
        ("code --json", 2, "PROMPT"),
        ("code hi --read nowhere", 2, "nowhere"),
        ("code hi --env NOT_SET_ANYWHERE", 2, "is not set"),
        ("exec -c 1 --env A=b", 2, "just its name"),
        ("exec nowhere.py", 2, "nowhere.py"),
        ("exec latin.py", 2, "UTF-8"),
        ("exec -c 1 --workspace notes.txt", 2, "is a file"),
        ("runs --import nowhere", 2, "nowhere"),
        ("runs --import notes.txt", 1, "notes.txt"),
        ("show last", 2, "no runs yet"),
        ("show nothing", 1, "no run 'nothing'"),
        ("resume nothing", 1, "no run 'nothing'"),
        ("replay notes.txt", 1, "notes.txt"),
        ("lint nowhere.json", 2, "nowhere.json"),
        ("worker", 2, "--agent"),
    ],
    ids=lambda value: str(value).replace(BANK, "bank.py"),
)
def test_a_mistake(sekisho, server, typed, code, named):
    for name, data in FILES.items():
        Path(name).write_bytes(data)
    ran = sekisho(*shlex.split(typed))
    assert (ran.code, ran.out, ran.err.count("\n")) == (code, "", 1)
    assert named in ran.err and not server.requests
    assert Path("notes.txt").read_bytes() == FILES["notes.txt"]


def test_a_wrong_key_is_not_shown_and_the_run_goes_on_once_it_is_mended(process, sekisho, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong-canary")
    server.says(401, "Hello.")
    ran = process("run", "Hi.")
    assert (ran.code, ran.out, ran.err.count("\n")) == (1, "", 1)
    assert "Set OPENAI_API_KEY." in ran.err and "canary" not in ran.err and "\x1b" not in ran.err
    assert sekisho(*ran.err.partition("To resume: sekisho ")[2].split())[:2] == (0, "Hello.\n")


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_command_has_help_and_each_flag_is_in_the_manual(sekisho, command):
    ran = sekisho(command, "--help")
    assert ran.code == 0 and ran.out.startswith(f"usage: sekisho {command}")
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    assert set(re.findall(r"--[a-z-]+[a-z]", ran.out)) <= set(re.findall(r"--[a-z-]+[a-z]", manual))


def test_the_command_line_imports_only_public_names():
    paths = set(Path(cli.__file__).parent.rglob("*.py"))
    if not importlib.util.find_spec("temporalio"):  # The worker's imports need it.
        paths.remove(Path(cli.__file__).with_name("worker.py"))
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and re.match(r"sekisho\b(?!\.cli)", node.module):
                public = {*importlib.import_module(node.module).__all__, "testing", "transcript", *PLUMBING}
                assert node.module.count(".") <= 1 and {each.name for each in node.names} <= public, path
            elif isinstance(node, ast.Attribute) and (module := WHOLE_MODULES.get(ast.unparse(node.value))):
                assert node.attr in module.__all__, path

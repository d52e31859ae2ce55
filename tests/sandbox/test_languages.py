"""What is particular to Python, JavaScript and the shell."""

import gzip
import json
import subprocess
import sys

import pytest

from tests.sandbox.conftest import local, needs_namespaces

both_tiers = pytest.mark.parametrize("kind", ["python", "portable"])


def values(kind, cases):
    with local(kind).session() as session:
        outcomes = {code: session.execute(code) for code in cases}
    return {code: done.error or done.value for code, done in outcomes.items()}


@both_tiers
def test_python_values(kind):
    cases = {
        "x = 1": None,
        "(1, 'a', [True])": [1, "a", [True]],
        "2 ** 100": 2**100,
        "{1: 2}": "{1: 2}",
        "float('nan')": "nan",
        "b'\\xff'": "b'\\xff'",
        "'\\ud800'": "\\ud800",
        "a = []; a.append(a); a": "[[...]]",
        "\ufeffy = 2\r\ny\r\n": 2,
        "len(str(10 ** 5000))": 5001,
        "import sys; sys.exit(0)": None,
        "import asyncio; await asyncio.sleep(0.01, 'awaited')": "awaited",
        "asyncio.run(asyncio.sleep(0, 'ran'))": "ran",
        "import pickle\nclass A: n = 3\npickle.loads(pickle.dumps(A())).n": 3,
        "open('helper.py', 'w').write('n = 4'); import helper; helper.n": 4,
        "import json; json.dumps = json.loads = None; 5": 5,
    }
    assert values(kind, cases) == cases


def test_a_vast_value_is_cut_short():
    assert all(len(value) < 21_000 for value in values("python", ["list(range(10**6))", "'x' * 10**7"]).values())


@both_tiers
def test_a_traceback_shows_only_the_programs_own_lines(kind):
    code = "import json\ndef parse():\n    json.loads('{')\ntry: parse()\nexcept ValueError: 1 / 0"
    errors = values(kind, [code, "x = (", "input()"])
    frames = [line.strip() for line in errors[code].splitlines() if line.startswith("  File")]
    assert [frame.split(", ")[:2] for frame in frames] == [['File "<code>"', f"line {n}"] for n in (4, 3, 5)]
    assert "json.loads('{')" in errors[code] and errors[code].endswith("division by zero")
    assert "SyntaxError" in errors["x = ("] and "EOFError" in errors["input()"]


@both_tiers
def test_sandboxes_do_not_share_random_numbers(kind):
    engine, code = local(kind), "import random; random.random()"
    assert engine.execute(code).value != engine.execute(code).value


def test_threads_and_asyncio_work_without_namespaces_but_processes_do_not(monkeypatch):
    monkeypatch.setenv("SEKISHO_NAMESPACES", "0")
    threads = "from concurrent.futures import *; sum(ThreadPoolExecutor(32).map(abs, range(99)))"
    outcomes = values("python", [threads, "import asyncio; await asyncio.to_thread(abs, -1)", "import os; os.fork()"])
    assert list(outcomes.values())[:2] == [4851, 1] and "PermissionError" in outcomes["import os; os.fork()"]


def test_processes_and_loopback_work_with_namespaces():
    needs_namespaces(local("python"))
    cases = {
        "import multiprocessing as m\ndef f(n): return n * n\nm.get_context('fork').Pool(2).map(f, [2])": [4],
        "import subprocess, sys; subprocess.check_output([sys.executable, '-c', 'print(1)'], text=True)": "1\n",
        "from socket import *; s = create_server(('localhost', 0)); create_connection(s.getsockname()).send(b'x')": 1,
        "s = create_server('own', family=AF_UNIX); socket(AF_UNIX).connect('own')": None,
    }
    assert values("python", cases) == cases


@pytest.mark.parametrize("namespaces", "10")
def test_data_analysis(namespaces, monkeypatch):
    pytest.importorskip("pandas")
    monkeypatch.setenv("SEKISHO_NAMESPACES", namespaces)
    engine = local("python", files={"sales.csv": "city,yen\nOsaka,3\nNara,4\n"})
    with engine.session() as session:
        assert session.execute("import sys; 'pandas' in sys.modules").value is True
        done = session.execute(
            "import pandas as pd, matplotlib.pyplot as plt\n"
            "pd.read_csv('sales.csv').to_excel('sales.xlsx'); table = pd.read_excel('sales.xlsx')\n"
            "table.plot(); plt.show(); table.plot(); plt.savefig('named.png'); table.plot(); table['yen'].sum()"
        )
    assert (done.value, done.stderr) == (7, "")
    assert [file.name for file in done.files] == ["figure-1.png", "figure-2.png", "named.png", "sales.xlsx"]
    assert all(file.is_image and file.data.startswith(b"\x89PNG") for file in done.files[:3])
    draw = "import numpy; numpy.random.rand()"
    assert engine.execute(draw).value != engine.execute(draw).value


def test_plain_code_loads_no_data_library_until_it_asks():
    pytest.importorskip("matplotlib")
    with local("python").session() as session:
        assert (
            session.execute("import sys; [m for m in sys.modules if m[:5] in ('panda', 'sekis', 'pydan')]").value == []
        )
        done = session.execute("import matplotlib.pyplot as plt; plt.plot([1]); plt.show()")
    assert ([file.name for file in done.files], done.stderr) == (["figure-1.png"], "")


def test_importing_the_package_starts_and_loads_nothing_heavy():
    code = "import sys, sekisho.sandbox; print({'aiohttp', 'pandas', 'eryx', 'deno', 'ctypes'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_javascript_values_and_errors():
    cases = {
        "let a = 1": None,
        "let a = await Promise.resolve(2); a": 2,
        "(async () => [a, 'x'])()": [2, "x"],
        "10n ** 20n": "100000000000000000000n",
        "new Map([[1, NaN]])": "Map(1) { 1 => NaN }",
        "new Intl.NumberFormat('en').format(1e6)": "1,000,000",
        "import path, { sep as s } from 'node:path'\npath.basename('a' + s + 'b')": "b",
        "require('util').format('%d', 3)": "3",
        "function f() { null.x }\nf()": "TypeError: Cannot read properties of null (reading 'x')\n"
        "    at f (<code>:1:21)\n    at <code>:2:1",
        "\nlet = = 1": "SyntaxError: Unexpected token '='\n    at <code>:2:7",
        "setTimeout(() => { throw 3 })": "Uncaught 3",
        "await new Promise(() => {})": "The program awaits a promise that can never settle.",
        "process.exit(2)": "Exit status 2.",
        "a": 2,
    }
    assert values("javascript", cases) == cases


def test_javascript_waits_for_timers_and_reports_a_full_heap():
    assert local("javascript").execute("setTimeout(() => console.log('late'), 30)").stdout == "late\n"
    assert local("javascript", memory_mb=100).execute("const a = []; for (;;) a.push({})").status == "memory"


def test_the_shell_keeps_its_folder_variables_and_functions_through_exit():
    with local("shell").session() as session:
        session.execute(
            "mkdir 'a b'; cd 'a b'; xs=(1 $'2\\n3'); export Y=4; f() { echo \"${xs[1]}\"; }; set -eu; exit 5"
        )
        done = session.execute('basename "$PWD"; f; printenv Y\nnonsense; read nothing')
    assert (done.stdout, done.stderr) == ("a b\n2\n3\n4\n", "bash: line 2: nonsense: command not found\n")


def test_the_shell_runs_pytest(workspace):
    (workspace / "test_it.py").write_text("def test_it(tmp_path):\n    assert tmp_path.is_dir()\n")
    code = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q"
    assert "1 passed" in local("shell", workspace=workspace).execute(code).stdout


def failures(runner, path, program):
    with gzip.open(path, "rt") as lines:
        tasks = [json.loads(line) for line in lines]
    assert len(tasks) == 164
    return {int(task["task_id"].split("/")[1]) for task in tasks if runner.execute(program(task)).status != "ok"}


PYTHON = "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})".format_map
JAVASCRIPT = "{prompt}{canonical_solution}\n{test}".format_map


@pytest.mark.parametrize("namespaces", "10")
def test_humaneval_python(data, namespaces, monkeypatch):
    monkeypatch.setenv("SEKISHO_NAMESPACES", namespaces)
    assert failures(local("python"), data / "humaneval/python.jsonl.gz", PYTHON) == set()


# These two engines take much longer to start, so their programs share a session, each in a scope of its own.
def test_humaneval_portable(data):
    with local("portable").session() as session:
        assert not failures(session, data / "humaneval/python.jsonl.gz", lambda task: f"exec({PYTHON(task)!r}, {{}})")


def test_humaneval_javascript(data):
    with local("javascript").session() as session:
        # The tests use console.assert, which only prints. Made to throw, three of them fail under Node too.
        session.execute("console.assert = (holds) => { if (!holds) throw new Error('assertion failed') }")
        path = data / "humaneval/javascript.jsonl.gz"
        assert failures(session, path, lambda task: f"(() => {{\n{JAVASCRIPT(task)}\n}})()") == {112, 155, 162}

"""What every engine does alike."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sekisho import Agent, File
from sekisho.sandbox import SandboxError
from sekisho.testing import ScriptedModel, call
from tests.checks import results
from tests.sandbox.conftest import ENGINES

pytestmark = pytest.mark.parametrize("kind", [*ENGINES, "judge0", "azure"])

AWKWARD = "日本語 'a' \"b\" \\n $(echo no) `x` ${y}\n\u2028🙂"
BYTES = bytes(range(256)) + b"\r\n\xef\xbb\xbf"


@pytest.fixture
def say(kind):
    """Picks the engine's language from a program written three ways."""
    language = kind.removeprefix("container-")
    return lambda python, javascript, shell: {"javascript": javascript, "shell": shell}.get(language, python)


def test_the_streams_are_kept_apart(make, say):
    code = say(
        "import sys; print('é'); print('oh', file=sys.stderr); print('end', end='')",
        "console.log('é'); console.error('oh'); void process.stdout.write('end')",
        "echo é; echo oh >&2; printf end",
    )
    done = make().execute(code)
    assert (done.status, done.stdout, done.stderr, done.value, done.error) == ("ok", "é\nend", "oh\n", None, None)
    assert not done.files and not done.notes


def test_the_value_is_the_last_expression(make, say, kind):
    done = make().execute(say("print(1)\n{'a': [1.5, None]}", "console.log(1);\n({a: [1.5, null]})", "echo 1"))
    assert (done.stdout, done.value) == ("1\n", None if kind.endswith("shell") else {"a": [1.5, None]})


def test_inputs_are_data_and_never_code(make, say):
    code = say("print(text, number + 1)", "console.log(text, number + 1)", 'echo "$text" $((number + 1))')
    assert make().execute(code, inputs={"text": AWKWARD, "number": 41}).stdout == f"{AWKWARD} 42\n"


def test_an_error_keeps_what_was_printed(make, say):
    done = make().execute(say("print(1)\nraise ValueError(77)", "console.log(1)\nthrow Error(77)", "echo 1; exit 77"))
    assert (done.status, done.stdout) == ("error", "1\n")
    assert "77" in done.error and "sekisho" not in done.error
    assert done.to_content().failed


def test_an_endless_loop_is_stopped_and_keeps_what_was_printed(make, say):
    code = say("print(1)\nwhile True: pass", "console.log(1); for (;;);", "echo 1; while :; do :; done")
    done = make(timeout=1).execute(code)
    assert (done.status, done.stdout) == ("timeout", "1\n")


def test_a_growing_program_runs_out_of_memory(make, say):
    code = say(
        "print(1); kept = []\nfor _ in range(99): kept.append(b'x' * 10**7)",
        "console.log(1); const kept = []; for (let i = 99; i--;) kept.push(new Uint8Array(1e7).fill(1)); for (;;);",
        "echo 1; head -c 1G /dev/zero | tail | sleep 60",
    )
    done = make(memory_mb=100).execute(code)
    assert (done.status, done.stdout) == ("memory", "1\n")


def test_files_go_in_and_come_out_byte_for_byte(make, say):
    code = say(
        "import os; os.mkdir('out'); _ = open('out/写 し.bin', 'wb').write(open('in/元 #1.bin', 'rb').read())",
        "Deno.mkdirSync('out'); Deno.writeFileSync('out/写 し.bin', Deno.readFileSync('in/元 #1.bin'))",
        "mkdir out; cat 'in/元 #1.bin' > 'out/写 し.bin'",
    )
    assert make().execute(code, files={"in/元 #1.bin": BYTES}).files == (File("out/写 し.bin", BYTES),)


def test_a_session_survives_an_error_and_execute_starts_afresh(make, say, kind):
    engine = make(files={"seed.txt": "7"})
    first = say("x = open('seed.txt').read()", "let x = Deno.readTextFileSync('seed.txt')", "x=$(cat seed.txt)")
    show = say("print(x)", "console.log(x)", "echo ${x?}")
    with engine.session() as session:
        assert session.execute(first).status == "ok"
        assert session.execute(say("1 / 0", "null.x", "exit 1")).status == "error"
        later = session.execute(show)
    if kind == "judge0":
        assert later.status == "error" and "afresh" in later.notes[0]
    else:
        assert (later.stdout, later.notes) == ("7\n", ())
    assert engine.execute(show).status == "error"
    with pytest.raises(SandboxError, match="closed"):
        session.execute(show)


def test_a_session_returns_each_file_once_and_keeps_it(make, say):
    with make().session() as session:
        write = say("_ = open('a', 'w').write('x')", "Deno.writeTextFileSync('a', 'x')", "printf x > a")
        assert session.execute(write).files == (File("a", b"x"),)
        read = session.execute(say("print(open('a').read())", "console.log(Deno.readTextFileSync('a'))", "cat a; echo"))
        assert (read.stdout, read.files) == ("x\n", ())


def test_one_engine_serves_several_threads_and_loops(make, say):
    engine, code = make(), say("print(n)", "console.log(n)", "echo $n")
    with ThreadPoolExecutor(3) as pool:
        printed = pool.map(lambda n: asyncio.run(engine.aexecute(code, {"n": n})).stdout, range(3))
    assert list(printed) == ["0\n", "1\n", "2\n"]


async def test_cancelling_does_not_wait_for_the_program(make, say):
    engine, started = make(timeout=15), time.monotonic()
    with pytest.raises(TimeoutError):
        code = say("import time; time.sleep(60)", "setTimeout(() => {}, 60000)", "sleep 60")
        await asyncio.wait_for(engine.aexecute(code), 0.5)
    assert time.monotonic() - started < 14


def test_it_stands_among_an_agents_tools(make, say):
    tool = make().as_tool()
    (parameter,) = tool.schema["properties"]
    programs = say("print(6 * 7)", "console.log(6 * 7)", "echo $((6 * 7))"), say("pass", ";", ":")
    model = ScriptedModel(*(call(tool.name, **{parameter: code}) for code in programs), "done")
    assert [each.text for each in results(Agent(model, tools=[tool]).run("Go."))] == [
        "42",
        "It ran, and printed nothing.",
    ]


def test_every_guard_that_is_not_in_force_has_a_remedy(make):
    guards = make().guards()
    assert {"confinement", "files", "environment", "network"} <= {each.name for each in guards}
    assert all(each.detail and (each.in_force or each.remedy) for each in guards)

"""Programs that misbehave, and options that are wrong."""

import asyncio
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc

import pytest

from sekisho.sandbox import Python, SandboxError, Shell, forkserver
from tests.sandbox.conftest import eventually, family, local, needs_namespaces, working_in


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        ("python", "print('first')\nfor _ in range(200): print('x' * 10**6)\nprint('last')"),
        ("portable", "print('first')\nfor _ in range(50): print('x' * 10**6)\nprint('last')"),
        (
            "javascript",
            "console.log('first'); for (let i = 50; i--;) console.log('x'.repeat(1e6)); console.log('last')",
        ),
        ("shell", "echo first; head -c 200M /dev/zero; echo last"),
    ],
)
def test_a_flood_keeps_its_two_ends_and_the_host_stays_small(kind, code):
    engine = local(kind, output_kb=64)
    tracemalloc.start()
    done = engine.execute(code)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert done.status == "ok"
    assert done.stdout.startswith("first\n") and done.stdout.endswith("last\n") and "bytes left out" in done.stdout
    assert len(done.stdout) < 66_000 and peak < 8 << 20
    assert len(done.to_content().text) < 5000


def test_an_endless_flood_still_times_out():
    assert local("shell", timeout=0.3).execute("yes").status == "timeout"


@pytest.mark.parametrize(
    ("kind", "code", "words"),
    [
        ("python", "import ctypes; ctypes.string_at(0)", "Segmentation fault"),
        ("python", "import os; os.kill(os.getpid(), 9)", "Killed"),
        ("python", "import os; os._exit(3)", "status 3"),
        ("python", "send(b'\\xff{not json\\n')", "control channel"),
        ("python", """send(b'{"type": "done", "status": "timeout"}\\n')""", "control channel"),
        (
            "python",
            """send(b'{"type": "done", "status": "ok", "value": ' + b'[' * 99999 + b'\\n')""",
            "control channel",
        ),
        ("python", "while True: send(b'x' * 65536)", "control channel"),
        ("python", "import os, time; os.closerange(3, 99); time.sleep(60)", "control channel"),
        ("portable", "import os; os.abort()", "exited"),
    ],
)
def test_a_lost_interpreter_is_explained_and_replaced_and_files_remain(kind, code, words):
    channel = (
        "import os, time\n"
        "def send(data):\n"
        "    (fd,) = [n for n in range(3, 20) if os.path.islink(f'/dev/fd/{n}')]\n"
        "    os.write(fd, data); time.sleep(60 * data.endswith(b'\\n'))"
    )
    with local(kind).session() as session:
        session.execute(f"x = 1; open('kept', 'w').write('yes')\n{channel}")
        done = session.execute(f"print('before')\n{code}")
        assert (done.status, done.stdout) == ("error", "before\n")
        assert words in done.error and "variables are gone" in done.notes[0]
        after = session.execute("'x' in globals(), open('kept').read()")
        assert (after.value, after.notes) == ([False, "yes"], ())


FORGED = "import gc; [each for each in gc.get_objects() if type(each).__name__ == 'MailChannel'][0].send([])"
FILL = "for (let n = 300; n--;) Deno.writeFileSync('.' + n, new Uint8Array(1e6)), await pause()"


@pytest.mark.parametrize(
    ("kind", "code", "words"),
    [
        ("portable", f"print(1); {FORGED}", "control channel"),
        ("javascript", "console.log(1); process.abort()", "Aborted"),
        ("javascript", "console.log(1); Deno.writeTextFileSync('/dev/fd/3', '{\\n'); for (;;);", "control channel"),
        ("javascript", f"console.log(1); const pause = () => new Promise((go) => setTimeout(go, 5)); {FILL}", "5 MB"),
        ("shell", "echo 1; kill -9 $PPID", "Killed"),
        ("shell", "echo 1; for n in $(seq 300); do head -c 1M /dev/zero > .$n; sleep 0.005; done", "5 MB"),
    ],
)
def test_the_other_engines_recover_in_the_same_way(kind, code, words):
    with local(kind, disk_mb=5).session() as session:
        done = session.execute(code)
        assert (done.status, done.stdout) == ("error", "1\n")
        assert words in done.error and "variables are gone" in done.notes[0]
        assert session.execute("").status == "ok"


async def test_the_host_serves_others_during_a_flood(workspace):
    flood = asyncio.ensure_future(local("shell", workspace=workspace, timeout=250).aexecute("touch started; yes"))
    await asyncio.to_thread(eventually, (workspace / "started").exists)
    assert (await local("python").aexecute("6 * 7")).value == 42
    assert flood.cancel()
    await asyncio.wait([flood])
    assert not working_in(workspace)


def test_an_interpreter_that_dies_between_calls_is_noticed(workspace):
    with local("python", workspace=workspace).session() as session:
        session.execute("x = 1")
        (worker,) = working_in(workspace)
        os.kill(int(worker), signal.SIGKILL)
        eventually(lambda: not os.path.exists(f"/proc/{worker}"))
        assert "variables are gone" in session.execute("1").notes[0]
        assert session.execute("2").value == 2


@pytest.mark.parametrize("kind", ["python", "portable"])
def test_a_huge_allocation_spares_the_session(kind):
    with local(kind, memory_mb=100).session() as session:
        assert session.execute("x = 1; bytearray(1 << 30)").status == "memory"
        assert session.execute("x").value == 1


def test_one_file_cannot_pass_the_disk_limit():
    assert "File too large" in local("python", disk_mb=1).execute("open('a', 'wb').truncate(1 << 40)").error


@pytest.mark.parametrize("kind", ["python", "portable", "container"])
def test_files_from_just_before_an_interpreter_do_not_count_against_its_disk(kind, tmp_path):
    def use_the_same_disk(_):  # Once free space drops, the sandbox's files are counted.
        (tmp_path / "neighbour").write_bytes(bytes(20 << 20))

    code, files = "import time; print(1); time.sleep(0.5)", {"large": bytes(8 << 20)}
    done = local(kind, disk_mb=5).execute(code, files=files, on_output=use_the_same_disk)
    assert (done.status, done.error) == ("ok", None)


def test_a_deleted_file_that_is_still_open_counts_against_the_disk():
    code = "import tempfile, time; kept = []\nfor _ in range(300):\n"
    code += "    kept.append(f := tempfile.TemporaryFile()); f.write(bytes(10**6)); time.sleep(0.005)"
    assert "more than 5 MB" in local("python", disk_mb=5).execute(code).error


def test_a_fork_loop_is_stopped(workspace):
    engine = needs_namespaces(local("python", processes=8, workspace=workspace))
    assert "8 processes" in engine.execute("import os, time\nfor _ in range(6): os.fork()\ntime.sleep(60)").error
    assert not working_in(workspace)


def test_odd_files_are_left_out_or_named_as_text_and_all_are_cleaned_up(scratch):
    code = """
import os
os.mkfifo('pipe'); open(b'\\xff', 'w'); os.mkdir('locked', 0)
for name in ('a', 'sparse'): open(name, 'w').truncate(15 << 20)  # Together they pass the limit, and take no room.
for _ in range(1100): os.mkdir('d'); os.chdir('d')
"""
    done = local("python", disk_mb=20).execute(code)
    assert [file.name for file in done.files] == ["a", "\\xff"]
    assert "sparse" in done.notes[0]
    assert not os.listdir(scratch)


def test_too_many_files_are_capped():
    done = local("python").execute("for n in range(230): open(str(n), 'w')")
    assert len(done.files) == 200 and "25 more" in done.notes[0]


def test_closing_a_session_stops_what_it_runs(workspace):
    session = local("python", workspace=workspace).session()
    threading.Thread(target=lambda: (eventually((workspace / "started").exists), session.close())).start()
    with pytest.raises(SandboxError, match="closed"):
        session.execute("open('started', 'w')\nwhile True: pass")
    assert not working_in(workspace)


def test_nothing_leaks(scratch):
    engine, hasty = local("python"), local("python", timeout=0.05)
    engine.execute("")
    gc.collect()
    descriptors, processes = len(os.listdir("/proc/self/fd")), len(family())
    for code in ["open('a', 'w')", "1 / 0", "import os; os.abort()"] * 10:
        engine.execute(code)
    hasty.execute("while True: pass")
    engine.session().execute("'a session that is never closed'")
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert not os.listdir(scratch)
    eventually(lambda: len(family()) <= processes + 3)  # the next sandbox may have been only half forked before


def test_a_killed_fork_server_and_a_forked_host_both_carry_on():
    local("python")
    code = """
import os, time
from sekisho.sandbox import Python
engine = Python()
with engine.session() as session:
    session.execute("x = 1")
    if os.fork() == 0:
        os._exit(engine.execute("7").value)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    server = int(open(f"/proc/self/task/{os.getpid()}/children").read())
    os.kill(server, 9)
    os.waitid(os.P_PID, server, os.WEXITED | os.WNOWAIT)
    print(session.execute("x").value, engine.execute("2").value, engine.execute("3").value)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "7\n1 2 3\n"


@pytest.mark.parametrize("function", ["server.probe", "seccomp.allowlist", "warden.main", "worker.confine"])
def test_a_failed_set_up_says_why_wherever_it_failed(function, tmp_path):
    local("python")
    module, name = function.split(".")
    child = shutil.copytree(forkserver.CHILD, tmp_path / "child")
    with open(child / f"{module}.py", "a") as source:
        source.write(f"def {name}(*_): raise OSError('this host lacks something')")
    code = "import sys; from sekisho.sandbox import Python, forkserver; forkserver.CHILD = sys.argv[1]\n"
    code += "engine = Python()\nfor _ in range(3):\n    try: engine.execute('1')\n"
    code += "    except Exception as error: print(repr(error))"
    said = subprocess.run([sys.executable, "-c", code, child], capture_output=True, text=True).stdout.splitlines()
    assert len(said) == 3 and all("SandboxError" in each and "this host lacks something" in each for each in said)


def test_a_workspace_that_has_gone_is_reported(workspace):
    engine = local("python", workspace=workspace)
    workspace.rmdir()
    with pytest.raises(SandboxError, match="was removed"):
        engine.execute("1")


def test_a_workspace_may_be_reached_through_a_link(workspace, tmp_path):
    (link := tmp_path / "a link, oddly named").symlink_to(workspace)
    assert local("python", workspace=link).execute("open(path, 'w')", {"path": f"{link}/a"}).status == "ok"
    assert local("javascript", workspace=link).execute("Deno.removeSync(path)", {"path": f"{link}/a"}).error is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"timeout": 0}, "timeout must be"),
        ({"timeout": float("nan")}, "timeout must be"),
        ({"memory_mb": "1g"}, "memory_mb must be"),
        ({"memory": 5}, "no option 'memory'"),
        ({"network": 1}, "a list of hosts"),
        ({"workspace": "no/such/folder"}, "does not exist"),
        ({"workspace": __file__}, "is a file"),
        ({"read": ["/"]}, "whole host"),
        ({"read_only": [__file__]}, "outside the workspace"),
        ({"env": {"A=B": "c"}}, "env cannot set"),
        ({"files": {"../up": b""}}, "not inside the workspace"),
        ({"files": [__file__, __file__]}, "Two files"),
    ],
)
def test_a_wrong_option_fails_at_once_and_says_why(options, words):
    for engine in Python, Shell:
        with pytest.raises((TypeError, ValueError), match=words):
            engine(**options)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [({"a b": 1}, "cannot be a variable"), ({"for": 1}, "cannot be"), ({"a": object()}, "not JSON")],
)
def test_a_wrong_input_is_named(inputs, words):
    with pytest.raises(ValueError, match=words):
        Python().execute("", inputs)

"""Programs that work on a laptop, and so are expected to work here."""

import asyncio
import os
import signal
import threading
from pathlib import Path

import pytest

from sekisho import Agent
from sekisho.testing import ScriptedModel, call
from tests.sandbox.conftest import OTHER_PYTHONS, eventually, local, needs_namespaces, working_in

DEFINITIONS = """
import collections, dataclasses, functools, math, multiprocessing, os.path, threading
from concurrent.futures import ProcessPoolExecutor
print('defined')
Pair = collections.namedtuple('Pair', 'n area')
@dataclasses.dataclass
class Unit:
    size: int
UNIT, lock = Unit(10), threading.Lock()
square = lambda n: n * n
@functools.cache
def area(n, unit=UNIT.size):
    return Pair(n, math.floor(square(n) * unit))
"""
POOL = """
with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
    print([each.area for each in pool.map(area, [1, 2])])
"""
CHART = """
import io, matplotlib.pyplot as plt
plt.rcParams['font.family'] = ['SimHei', 'sans-serif']
def drawn(label):
    plt.figure(figsize=(1, 1)).text(0, 0, label)
    plt.savefig(picture := io.BytesIO(), format='raw')
    plt.close()
    return picture.getvalue()
different = len({drawn(label) for label in '大阪汉语서울'})
plt.bar(['大阪', '서울'], [3, 4]); plt.tight_layout(); plt.savefig('chart.pdf'); plt.savefig('chart.png')
different
"""
needs_font = pytest.mark.skipif(not [*Path("/usr/share/fonts").rglob("NotoSansCJK*")], reason="Install fonts-noto-cjk.")


def test_there_is_a_user_and_none_of_the_hosts():
    done = needs_namespaces(local("shell")).execute("whoami; id -gn; cut -d: -f1 /etc/passwd; [ ~sandbox = $HOME ]")
    assert (done.status, done.stdout.split()) == ("ok", ["sandbox", "sandbox", "sandbox", "nobody"])


def test_there_are_terminals_and_none_of_the_hosts():
    program = """
import os, pty
print(os.listdir('/dev/pts'))
try: open('/dev/tty')
except OSError: print('no terminal')
pid, terminal = pty.fork()
if not pid: os.execlp('sh', 'sh', '-c', 'stty size > /dev/tty')
os.read(terminal, 100).split()[0].isdigit()
"""
    ours = os.openpty()
    done = needs_namespaces(local("python")).execute(program)
    for descriptor in ours:
        os.close(descriptor)
    assert (done.stdout, done.value) == ("['ptmx']\nno terminal\n", True), done


@pytest.mark.parametrize("python", [None, *OTHER_PYTHONS])
def test_process_pools_find_what_earlier_programs_defined_without_running_them_again(python):
    with needs_namespaces(local("python", python=python)).session() as session:
        session.execute(DEFINITIONS)
        for method in "spawn", "forkserver":
            done = session.execute(POOL, {"method": method})
            assert (done.stdout, done.stderr, done.error) == ("[10, 40]\n", "", None)


def test_a_fork_server_pool_works_where_unix_sockets_are_shut(workspace, monkeypatch):
    monkeypatch.setenv("SEKISHO_LANDLOCK_ABI", "6")
    engine = needs_namespaces(local("python", workspace=workspace))
    done = engine.execute(f"import pandas\n{DEFINITIONS}{POOL}", {"method": "forkserver"})
    assert done.stdout == "defined\n[10, 40]\n", done


@pytest.mark.parametrize("kind", ["python", "portable"])
def test_display_prints(kind):
    assert local(kind).execute("display('a', [1, 'b'])").stdout == "a\n[1, 'b']\n"


def test_display_returns_each_picture_once():
    pytest.importorskip("matplotlib")
    code = "import matplotlib.pyplot as plt, PIL.Image as I; plt.plot([1]); display(plt.gcf(), I.new('L', (1, 1)))"
    done = local("python").execute(code)
    assert [(file.name, file.data[1:4]) for file in done.files] == [("figure-1.png", b"PNG"), ("figure-2.png", b"PNG")]


@pytest.mark.parametrize("first", ["import pandas", "pass"], ids=["preloaded", "imported later"])
def test_a_wide_table_has_all_its_columns(first):
    pytest.importorskip("pandas")
    names = [f"column_{n}" for n in range(40)]
    with local("python").session() as session:
        session.execute(first)
        done = session.execute("import pandas as pd; pd.DataFrame([range(40)], columns=names)", {"names": names})
    assert done.value.splitlines()[0].split() == names


@needs_font
def test_a_chart_in_japanese_chinese_and_korean():
    pytest.importorskip("matplotlib")
    done = local("python").execute(CHART)
    assert (done.value, len(done.files)) == (6, 2), done.error
    assert "missing" not in done.stderr and done.stderr.count("SimHei") <= 1


def test_without_a_font_one_line_says_which_to_install():
    pytest.importorskip("matplotlib")
    code = (
        "import _sekisho.fonts as f, matplotlib.pyplot as plt; f.FOLDERS[:] = ['.']; plt.bar(['大阪', '奈良'], [3, 4])"
    )
    done = local("python").execute(code)
    (line,) = done.stderr.splitlines()
    assert "fonts-noto-cjk" in line and done.files


def test_a_script_that_a_program_starts_can_draw():
    pytest.importorskip("matplotlib")
    script = "import matplotlib.pyplot as plt; plt.plot([1]); plt.savefig('a.png')"
    program = "import subprocess, sys; subprocess.run([sys.executable, '-c', script])"
    done = needs_namespaces(local("python", timeout=120)).execute(program, {"script": script})
    assert [file.name for file in done.files] == ["a.png"], done.stderr


UNCHECKED_MALLOC = """
import ctypes, time
malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_void_p
for _ in range(9):
    ctypes.memset(malloc(40 << 20), 1, 1)
    time.sleep(0.1)
"""


@pytest.mark.parametrize("code", [UNCHECKED_MALLOC, "import mmap; mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)"])
def test_running_out_of_memory_is_called_that_however_it_shows(code):
    done = local("python", memory_mb=150).execute(code)
    assert done.status == "memory" and "150 MB" in done.error and "memory_mb" in done.error


def test_another_crash_is_not_put_down_to_memory():
    done = local("python").execute("import ctypes; ctypes.string_at(0)")
    assert (done.status, done.error) == ("error", "The interpreter crashed: Segmentation fault.")


@pytest.fixture
def ctrl_c(workspace):
    """Presses it once the file `started` is in the workspace."""

    def press():
        eventually((workspace / "started").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    (thread := threading.Thread(target=press)).start()
    yield
    thread.join()
    signal.signal(signal.SIGINT, before)


WAITS = "import time; x = 7; print('so far'); open('started', 'w')\nwhile True: time.sleep(0.01)"


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("python", WAITS, "print(x)"),
        ("shell", "x=7; echo so far; python -c \"import time; open('started', 'w'); time.sleep(99)\" 2>&-", "echo $x"),
        ("container", WAITS, "print(x)"),
    ],
)
def test_ctrl_c_keeps_variables_and_what_was_printed(workspace, kind, first, second, request):
    with local(kind, workspace=workspace).session() as session:
        request.getfixturevalue("ctrl_c")
        with pytest.raises(KeyboardInterrupt) as caught:
            session.execute(first)
        assert caught.value.__notes__[0].endswith("printed:\nso far")
        assert session.execute(second).stdout == "7\n"
        assert not session.execute(second).notes


def test_a_program_that_ignores_ctrl_c_is_killed(workspace, request):
    with local("python", workspace=workspace).session() as session:
        request.getfixturevalue("ctrl_c")
        with pytest.raises(KeyboardInterrupt):
            session.execute(f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\n{WAITS}")
        assert not working_in(workspace)
        notes = "\n".join(session.execute("1").notes)
        assert "so far" in notes and "variables are gone" in notes


@pytest.mark.parametrize("code", [WAITS, "x = 7; print('so far'); wait(); x = 8"], ids=["running", "in a tool call"])
def test_after_ctrl_c_the_model_has_its_variables_and_output(workspace, code, request):
    async def wait() -> None:
        """Wait."""
        (workspace / "started").touch()
        await asyncio.sleep(99)

    engine = local("python", workspace=workspace, tools=[wait])
    model = ScriptedModel(call("python", code=code), call("python", code="x"), "Done.")
    agent = Agent(model, tools=[engine])
    request.getfixturevalue("ctrl_c")
    with pytest.raises(KeyboardInterrupt):
        agent.run("Go.", thread="t")
    agent.run("And now?", thread="t")
    engine.close()
    told = model.requests[-1].messages[-1].text
    assert told.startswith("7\n") and "so far" in told and "gone" not in told

"""The Python sandbox beside bubblewrap and a Jupyter kernel, in one run.

    python -m venv .venv-jupyter && .venv-jupyter/bin/pip install ipykernel pandas
    python benchmarks/sandbox.py --jupyter .venv-jupyter/bin/python

It needs Linux, the `data` extra and `bwrap`. The contenders take turns, so that load falls on all alike. A fresh run
is timed from the call to the answer: Sekisho's and bubblewrap's include their teardown, and Jupyter's does not.
Starting Sekisho's fork server is paid once, and reported apart. It forks each sandbox's processes one call ahead;
calls here come back to back, so that work competes with the timed call.
Jupyter's environment, which holds no Sekisho, also stands for a user's own interpreter, in `python=`.
A megabyte is 2**20 bytes. Exits with 1 if anything leaks.
"""

import argparse
import collections
import contextlib
import functools
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sekisho.sandbox import Python

PANDAS = "import pandas as pd\nprint(pd.DataFrame({'a': range(100)})['a'].sum())"
FOLLOW_UP = "print(1 + 1)"
FOLLOW_UPS = 50

# Runs in Jupyter's own environment. For each line on stdin, it prints the seconds of a fresh run and of a follow-up.
JUPYTER = f"""
import statistics, sys, time
from jupyter_client.manager import start_new_kernel

def run(client, code):
    printed = []
    client.execute_interactive(code, output_hook=lambda message: printed.append(message["content"].get("text", "")))
    return "".join(printed)

for _ in sys.stdin:
    start = time.perf_counter()
    manager, client = start_new_kernel()
    assert run(client, {PANDAS!r}) == "4950\\n"
    fresh, follow_ups = time.perf_counter() - start, []
    for _ in range({FOLLOW_UPS}):
        start = time.perf_counter()
        assert run(client, {FOLLOW_UP!r}) == "2\\n"
        follow_ups.append(time.perf_counter() - start)
    client.stop_channels()
    manager.shutdown_kernel(now=True)
    print(fresh, statistics.median(follow_ups), flush=True)
"""


def timed(run, code, expected):
    start = time.perf_counter()
    printed = run(code).stdout
    seconds = time.perf_counter() - start
    assert printed == expected, printed
    return seconds


@functools.cache
def prefixes(python):
    """This imports pandas, so that its bytecode is cached, which bubblewrap's read-only mounts could not do."""
    code = "import pandas, sys; print(sys.prefix, sys.base_prefix, sep='\\n')"
    return subprocess.check_output([python, "-c", code], text=True).splitlines()


def bubblewrap(code, python=sys.executable):
    folders = {"/usr", "/lib", "/lib64", "/bin", *prefixes(python)}
    binds = [word for folder in sorted(folders) for word in ("--ro-bind-try", folder, folder)]
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--tmpfs", "/tmp", "--proc", "/proc", "--dev", "/dev"]
    return subprocess.run([*command, *binds, python, "-I", "-c", code], capture_output=True, text=True)


def race(engine, jupyter_python, rounds):
    times, other = collections.defaultdict(list), Python(tier="native", python=jupyter_python)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([jupyter_python, "-c", JUPYTER], bufsize=1, **pipes) as jupyter:
        for _ in range(rounds + 1):
            times["sekisho"].append(statistics.median(timed(engine.execute, PANDAS, "4950\n") for _ in range(9)))
            times["plain"].append(statistics.median(timed(engine.execute, FOLLOW_UP, "2\n") for _ in range(9)))
            with engine.session() as session:
                session.execute(PANDAS)
                follow_ups = [timed(session.execute, FOLLOW_UP, "2\n") for _ in range(FOLLOW_UPS)]
            times["follow-up"].append(statistics.median(follow_ups))
            times["bubblewrap"].append(timed(bubblewrap, PANDAS, "4950\n"))
            times["other"].append(statistics.median(timed(other.execute, PANDAS, "4950\n") for _ in range(9)))
            times["bubblewrap other"].append(timed(lambda code: bubblewrap(code, jupyter_python), PANDAS, "4950\n"))
            print(file=jupyter.stdin)
            if not (line := jupyter.stdout.readline()):
                sys.exit(f"{jupyter_python} could not run a kernel. Install ipykernel and pandas there.")
            for name, seconds in zip(("jupyter", "jupyter follow-up"), line.split(), strict=True):
                times[name].append(float(seconds))
    return {name: 1000 * statistics.median(seconds[1:]) for name, seconds in times.items()}  # the first warms caches


def family(pid):
    children = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += path.read_text().split()
    return [each for child in children for each in (child, *family(child))]


def idle_megabytes(engine, code, count):
    """Proportional memory and page tables of every sandbox process, the fork servers included."""
    with contextlib.ExitStack() as sessions:
        for _ in range(count):
            assert sessions.enter_context(engine.session()).execute(code).status == "ok"
        time.sleep(3)
        text = "".join(
            Path(f"/proc/{pid}/{name}").read_text() for pid in family("self") for name in ("smaps_rollup", "status")
        )
    return sum(map(int, re.findall(r"(?m)^(?:Pss|VmPTE):\s+(\d+)", text))) / 1024


def census():
    time.sleep(1)
    processes = family("self")
    return {
        "processes": len(processes),
        "descriptors": sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in ["self", *processes]),
        "temporary files": len(os.listdir(tempfile.gettempdir())),
    }


def leaks(engine, count):
    programs = [
        (engine, "open('out.txt', 'w').write('x')", "ok"),
        (engine, "1 / 0", "error"),
        (engine, "import os; os.abort()", "error"),
        (engine, "bytearray(1 << 40)", "memory"),
        (engine, "import os; os.system('sleep 100 &')", "ok"),
    ] * 10
    programs[0] = Python(timeout=0.05), "while True: pass", "timeout"
    programs[1] = engine, PANDAS, "ok"
    before = census()
    for number in range(count):
        runner, code, status = programs[number % len(programs)]
        assert runner.execute(code).status == status, code
    return {name: now - before[name] for name, now in census().items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jupyter", required=True, metavar="PYTHON", help="a Python that has ipykernel and pandas")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--sessions", type=int, default=200)
    parser.add_argument("--executions", type=int, default=5000)
    options = parser.parse_args()
    if not shutil.which("bwrap"):
        parser.error("bwrap is not on PATH. Install the package bubblewrap.")
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # a folder of its own, in which a leak can be counted
        engine = Python(tier="native")
        print(f"first plain run  {1000 * timed(engine.execute, FOLLOW_UP, '2' + os.linesep):8.0f} ms")
        print(f"first pandas run {1000 * timed(engine.execute, PANDAS, '4950' + os.linesep):8.0f} ms")
        print(f"namespaces: {engine.guards()[1].in_force}, cores: {os.cpu_count()}, load: {os.getloadavg()[0]:.1f}")
        megabytes = [idle_megabytes(engine, code, options.sessions) for code in (FOLLOW_UP, PANDAS)]
        ms = race(engine, os.path.abspath(options.jupyter), options.rounds)
        leaked = leaks(engine, options.executions)
    print(f"fresh, plain     {ms['plain']:8.2f} ms")
    for label, ours, peer in (
        ("fresh, pandas", "sekisho", "bubblewrap"),
        ("fresh, python=", "other", "bubblewrap other"),
        ("fresh, pandas", "sekisho", "jupyter"),
        ("follow-up", "follow-up", "jupyter follow-up"),
    ):
        print(f"{label:16} {ms[ours]:8.2f} ms   {peer.split()[0]:10} {ms[peer]:8.2f} ms   {ms[peer] / ms[ours]:.1f}x")
    print(f"{options.sessions} idle sessions: {megabytes[0]:.0f} MB; after pandas, {megabytes[1]:.0f} MB")
    print(f"leaked after {options.executions} executions: {leaked}")
    sys.exit(1 if any(leaked.values()) else 0)


if __name__ == "__main__":
    main()

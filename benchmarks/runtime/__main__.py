"""Sekisho beside pydantic-ai, openai-agents, LangChain, agno and a bare aiohttp loop.

    python -m benchmarks.runtime

It needs Linux and the `data` extra. The first use installs the peers under benchmarks/out/, as pinned in peers.txt.

All contenders get the same 20 tools with 500-byte results, and one server on loopback that checks every request: all
the tools, the whole history, the right result. A step is one request. Sekisho runs with a guard on every tool and three
hooks; the peers run with no rules, and with telemetry and tracing off. A run has 100 steps unless its row says
otherwise. Concurrent runs are async and have 3 steps, each answered after 200 ms. The first answer comes after one call
of a tool.

Each sample is a new process, and each figure a median. The contenders take turns. An untimed start comes first, so that
bytecode and Sekisho's copy of the model's price are on disk. Except in the row "start", a two-step run and a garbage
collection come before the timed run. Exits with 1 if a target is missed or a contender fails.
"""

import argparse
import asyncio
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from benchmarks.runtime import report
from benchmarks.runtime.rows import CONTENDERS, PEERS, ROWS, Row
from benchmarks.runtime.server import Server
from benchmarks.runtime.work import Job

ROOT = Path(__file__).parents[2]
OUT = ROOT / "benchmarks" / "out" / "runtime"
PEER_PYTHON = OUT / "peers" / "bin" / "python"
MAX_SAMPLES = 7

# A contender inherits nothing, so no key, proxy or exporter of the user's can reach it.
ENVIRONMENT = {
    "PATH": os.defpath,
    "HOME": str(OUT),
    "OPENAI_API_KEY": "none",
    "AGNO_TELEMETRY": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
}


def install_peers() -> None:
    pins, installed = Path(__file__).with_name("peers.txt"), OUT / "peers" / "installed.txt"
    if not (installed.exists() and installed.read_text() == pins.read_text()):
        print("Installing the peers.", file=sys.stderr)
        venv.create(OUT / "peers", clear=True, symlinks=True, with_pip=True)
        subprocess.run([PEER_PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", "-r", pins], check=True)
        installed.write_text(pins.read_text())


async def sample(server: Server, url: str, name: str, job: Job) -> dict[str, float]:
    server.expect(job)
    python = PEER_PYTHON if name in PEERS else sys.executable
    with tempfile.TemporaryDirectory(dir=OUT) as folder, open(Path(folder, "log"), "w+") as log:
        began = time.perf_counter()
        process = await asyncio.create_subprocess_exec(
            *(python, "-m", "benchmarks.runtime.contenders", name, url, json.dumps(job)),
            cwd=ROOT,
            env=ENVIRONMENT | {"TMPDIR": folder},
            stdout=subprocess.PIPE,
            stderr=log,
        )
        line = await process.stdout.readline()
        start = time.perf_counter() - began
        rest, _ = await process.communicate()
        if process.returncode or not line.startswith(b"{"):
            said = (line + rest).decode() + Path(log.name).read_text()
            raise RuntimeError(f"{said[-1500:]}\n{' '.join(server.problems[:1])}")
    server.check()
    taken, steps = json.loads(line), job.steps * job.runs
    per_step = {f"{clock}_per_step": 1000 * taken[clock] / steps for clock in ("cpu", "wall")}
    return taken | per_step | {"start": start}


async def measure(server: Server, url: str, row: Row, names: list[str], seconds: float) -> report.Samples:
    samples: report.Samples = {name: [] for name in names if name in row.contenders}
    if not row.job.warm:
        seconds *= 2  # A start is short, so it is the noisiest.
    for turn in range(MAX_SAMPLES):
        for name, taken in samples.items():
            if not turn or 0 < sum(each["start"] for each in taken) < seconds:
                print(f" {name}", end="", file=sys.stderr, flush=True)
                try:
                    taken.append(await sample(server, url, name, row.job))
                except RuntimeError as error:
                    print(f" failed:\n{error}", file=sys.stderr)
                    taken.clear()
    return samples


async def run(keys: list[str], names: list[str], seconds: float) -> dict[str, report.Samples]:
    server, rows = Server(), {}
    url = await server.start()
    try:
        print("untimed:", end="", file=sys.stderr)
        await measure(server, url, ROWS["start"], names, 0)
        for key in keys:
            print(f"\n{key}:", end="", file=sys.stderr)
            rows[key] = await measure(server, url, ROWS[key], names, seconds)
            (OUT / "samples.json").write_text(json.dumps(rows, indent=1))
    finally:
        print(file=sys.stderr)
        await server.stop()
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seconds", type=float, default=5, help="sample each figure for this long, at most 7 times")
    parser.add_argument("--chart", type=Path, default=OUT / "runtime.svg", help="an .svg or .png file to write")
    options = parser.parse_args()
    OUT.mkdir(parents=True, exist_ok=True)
    if set(options.contenders) & set(PEERS):
        install_peers()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each concurrent run holds a socket.
    found = report.lines(asyncio.run(run(options.rows, options.contenders, options.seconds)))
    if not found:
        parser.error("none of these contenders takes part in these rows")
    print(report.table(found))
    for line in found:
        if line.missed:
            print(f"Missed: {line.figure.title}. The target is {line.missed}.")
    report.draw(found, options.chart)
    return any(line.missed or line.failed for line in found)


if __name__ == "__main__":
    sys.exit(main())

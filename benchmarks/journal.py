"""The SQLite journal as runs grow long and many, beside LangGraph's SQLite checkpointer, in one run.

    python -m venv /tmp/langgraph && /tmp/langgraph/bin/pip install langgraph langgraph-checkpoint-sqlite
    python benchmarks/journal.py --langgraph /tmp/langgraph/bin/python

A step is an instant model's reply with one call of a write tool, and its result of 200 characters. Times are of whole
runs after a warm-up, so they include each library's loop. Bytes are those of the closed file. LangGraph runs with
durability="sync", so that it too has saved a step before the next begins: once with its usual MessagesState, and once
with its DeltaChannel, which is in beta. Files go to the temporary folder, so put TMPDIR on the disk to be measured.

Questions are listed among the same many runs, of which a tenth are paused, for 10 roles and 100 tenants. The file case
runs 20 programs that each add a row to a file of 10 MB, in a process of its own, for that process's peak memory.
Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import os
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import zlib
from pathlib import Path

from sekisho import Agent, Budget, Call, Context, tool
from sekisho.journal import open_journal
from sekisho.models import Model
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Reply, Started, Verdict, new_id

RESULT = "Recorded. " * 20
FLAT = 1.25  # The most that a step of the long run may cost, against one of the short run.
LISTING_MS = 50

# Prints the peak memory of the host process in KB, as Linux counts it.
GROWING_FILE = """
import re, sys
from sekisho import Agent
from sekisho.sandbox import Python
from sekisho.testing import ScriptedModel, call

code = '''import os
if not os.path.exists("data.csv"): open("data.csv", "w").write(os.urandom(5_000_000).hex())
print("6,7,8", file=open("data.csv", "a"), flush=True)'''
model = ScriptedModel(*[each for _ in range(20) for each in (call("python", code=code), "Done.")])
agent = Agent(model, tools=[Python()], journal=sys.argv[1])
for _ in range(20):
    result = agent.run("Add a row.", thread="t")
assert [file.data for entry in result.transcript[-5:] for file in getattr(entry, "files", ())][-1].count(b"6,7,8") == 20
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""

# Runs in LangGraph's own environment, and prints the seconds of one run.
LANGGRAPH = f"""
import sys, time
from typing import Annotated, TypedDict
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.graph.message import _messages_delta_reducer

class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]

def run(kind, path, steps):
    def model(state):
        number = len(state["messages"]) // 2
        calls = [dict(name="record", args=dict(number=number), id=f"call{{number}}")] if number < steps else []
        return dict(messages=[AIMessage("" if calls else "Done.", tool_calls=calls)])

    def record(state):
        return dict(messages=[ToolMessage({RESULT!r}, tool_call_id=state["messages"][-1].tool_calls[0]["id"])])

    graph = StateGraph(DeltaState if kind == "delta" else MessagesState).add_node(model).add_node(record)
    graph.add_edge(START, "model").add_edge("record", "model")
    graph.add_conditional_edges("model", lambda state: "record" if state["messages"][-1].tool_calls else END)
    settings = dict(configurable=dict(thread_id="thread"), recursion_limit=2 * steps + 10)
    with SqliteSaver.from_conn_string(path) as saver:
        compiled, start = graph.compile(saver), time.perf_counter()
        state = compiled.invoke(dict(messages=[("user", "Work.")]), settings, durability="sync")
    assert len(state["messages"]) == 2 * steps + 2
    return time.perf_counter() - start

run(sys.argv[1], ":memory:", 3)
print(run(sys.argv[1], sys.argv[2], int(sys.argv[3])))
"""
NO_TRACING = {"LANGSMITH_TRACING": "false", "LANGSMITH_TRACING_V2": "false", "LANGCHAIN_TRACING_V2": "false"}


@tool
async def record(number: int) -> str:
    """Record a number."""
    return RESULT


class Counting(Model):
    def __init__(self, steps):
        self._steps = steps

    async def respond(self, request, on_delta=None):
        number = len(request.messages) // 2
        done = number == self._steps
        return Reply("Done.") if done else Reply(calls=(Call(f"call{number}", "record", {"number": number}),))


def sekisho(path, steps, run_id=None):
    agent = Agent(Counting(steps), tools=[record], budget=Budget(steps=None), journal=path)
    start = time.perf_counter()
    result = agent.run("Work.", run_id=run_id)
    seconds = time.perf_counter() - start
    assert (result.output, result.usage.requests) == ("Done.", steps + 1)
    return seconds


def langgraph(python, kind):
    def run(path, steps):
        command = [python, "-c", LANGGRAPH, kind, path, str(steps)]
        return float(subprocess.run(command, env=os.environ | NO_TRACING, stdout=subprocess.PIPE, check=True).stdout)

    return run


def per_step(run, steps):
    """Milliseconds and bytes."""
    with tempfile.TemporaryDirectory() as folder:
        seconds = run(f"{folder}/runs.db", steps)
        return 1000 * seconds / steps, sum(each.stat().st_size for each in Path(folder).iterdir()) / steps


def crowd(path, count):
    """A journal of this many runs of one step. All but the first are copies, since real ones would take minutes."""
    sekisho(path, 1, first := new_id(12))
    ids = [new_id(12) for _ in range(count - 1)]
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA cache_size = -500000")
        db.create_function("crc32", 1, lambda text: zlib.crc32(text.encode()))
        for copy in (
            """INSERT INTO sekisho_runs SELECT :id, :id, start, stop, started, status, replace(info, :first, :id)
                FROM sekisho_runs WHERE id = :first""",
            """INSERT INTO sekisho_entries SELECT :id, position, crc32(replace(entry, :first, :id)),
                replace(entry, :first, :id) FROM sekisho_entries WHERE thread = :first""",
        ):
            db.executemany(copy, ({"id": each, "first": first} for each in ids))
    return [first, *ids]


def opening(counts, rounds=300):
    """Milliseconds to open the file and read a random run, among each count of runs. The journals take turns."""
    with tempfile.TemporaryDirectory() as folder:
        journals = {count: crowd(f"{folder}/{count}.db", count) for count in counts}
        times = {count: [] for count in counts}
        for _ in range(rounds):
            for count, ids in journals.items():
                run_id, start = random.choice(ids), time.perf_counter()
                transcript = open_journal(f"{folder}/{count}.db").transcript(run_id)
                times[count].append(1000 * (time.perf_counter() - start))
                assert (transcript[0].run_id, transcript[-1].output) == (run_id, "Done.")
    return [statistics.median(times[count]) for count in counts]


@tool
async def sign(ctx: Context) -> None:
    """Get a signature."""
    ctx.require_approval("Sign.")


async def fill(journal, count):
    """Copies of a finished run and of a paused one, stored by the journal itself so that it builds its own indexes."""
    done = (await Agent(Counting(1), tools=[record]).arun("Work.")).transcript
    paused = (await Agent(ScriptedModel(call("sign")), tools=[sign]).arun("Work.")).transcript

    async def add(number):
        run_id, now = new_id(12), time.time()
        own = {
            Started: {"run_id": run_id, "metadata": {"tenant": str(number // 100 % 100)}},
            Verdict: {"role": str(number // 10 % 10)},
        }
        entries = [each.replace(time=now, **own.get(type(each), {})) for each in (done if number % 10 else paused)]
        async with journal.writer(run_id) as writer:
            await writer.append(run_id, entries)

    for first in range(0, count, 500):
        await asyncio.gather(*map(add, range(first, min(first + 500, count))))


def listing(place, count, rounds=30):
    """Median milliseconds of each query, and how many things it found."""
    asyncio.run(fill(journal := open_journal(place), count))
    tenant = {"tenant": "0"}
    queries = {
        "questions of a role": lambda: len(journal.questions("3")),
        "questions of three roles": lambda: len(journal.questions(["3", "4", ""])),
        "questions of a role and a tenant": lambda: len(journal.questions("3", tenant)),
        "questions of any role": lambda: len(journal.questions()),
        "runs of a tenant": lambda: len(journal.runs(metadata=tenant)),
        "unfinished runs of a tenant": lambda: len(journal.runs(status="unfinished", metadata=tenant)),
        "usage of a tenant": lambda: journal.usage(metadata=tenant).requests,
    }
    return {
        name: (1000 * statistics.median(timeit.repeat(query, number=1, repeat=rounds)), query())
        for name, query in queries.items()
    }


def report_listing(places, count):
    """Whether every list of questions came in time."""
    slowest = 0
    for name, place in places.items():
        for query, (ms, found) in listing(place, count).items():
            print(f"{name:10} {query:34} among {count:,}: {ms:7.2f} ms, {found:,} found", flush=True)
            slowest = max(slowest, ms if query.startswith("questions") else 0)
    print(f"slowest list of questions: {slowest:.1f} ms (target {LISTING_MS} ms)")
    return slowest <= LISTING_MS


def report_growing_file(folder):
    command = [sys.executable, "-c", GROWING_FILE, path := f"{folder}/files.db"]
    peak = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    size = os.path.getsize(path)
    print(f"20 rows added to 10 MB: a journal of {size / 1e6:.1f} MB, and {peak * 1024 / 1e6:.0f} MB of memory")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--langgraph", metavar="PYTHON", help="a Python that has langgraph-checkpoint-sqlite")
    parser.add_argument("--steps", type=int, nargs=2, default=[100, 1000], metavar=("SHORT", "LONG"))
    parser.add_argument("--runs", type=int, nargs=2, default=[100, 100_000], metavar=("FEW", "MANY"))
    parser.add_argument("--rounds", type=int, default=5, help="of Sekisho's runs; each of LangGraph's is made once")
    parser.add_argument("--postgres", metavar="URL", help="an empty journal in which to list questions too")
    options = parser.parse_args()
    print(f"cores: {os.cpu_count()}, load: {os.getloadavg()[0]:.1f}, SQLite {sqlite3.sqlite_version}")
    per_step(sekisho, 3)
    rounds = [[per_step(sekisho, steps) for steps in options.steps] for _ in range(options.rounds)]
    ours = [statistics.median_low(each) for each in zip(*rounds, strict=True)]
    for steps, (ms, size) in zip(options.steps, ours, strict=True):
        print(f"{'sekisho':20} {steps:6} steps {ms:8.2f} ms {size:10,.0f} bytes a step", flush=True)
    for kind in ("messages", "delta") if options.langgraph else ():
        for steps, (our_ms, our_size) in zip(options.steps, ours, strict=True):
            ms, size = per_step(langgraph(options.langgraph, kind), steps)
            ratios = f"{ms / our_ms:.1f}x the time, {size / our_size:.1f}x the bytes"
            print(f"langgraph {kind:10} {steps:6} steps {ms:8.2f} ms {size:10,.0f} bytes a step   {ratios}", flush=True)
    time_growth, size_growth = (long / short for short, long in zip(*ours, strict=True))
    print(f"long against short: {time_growth:.2f}x the time, {size_growth:.2f}x the bytes (target {FLAT}x)")
    few, many = opening(options.runs)
    print(f"opening a run among {options.runs[0]:,}: {few:.2f} ms; among {options.runs[1]:,}: {many:.2f} ms")
    print(f"many against few: {many / few:.2f}x (target 2x)")
    with tempfile.TemporaryDirectory() as folder:
        report_growing_file(folder)
        places = {"sqlite": f"{folder}/runs.db"} | ({"postgres": options.postgres} if options.postgres else {})
        lists_in_time = report_listing(places, options.runs[1])
    sys.exit(0 if max(time_growth, size_growth) <= FLAT and many <= 2 * few and lists_in_time else 1)


if __name__ == "__main__":
    main()

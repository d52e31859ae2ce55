"""What a turn costs as its thread grows, on SQLite and with a window of 20 messages.

    mkdir /tmp/before && git archive f66e5a7 src | tar -x -C /tmp/before
    python benchmarks/threads.py --before /tmp/before/src

The model answers at once. A turn is a prompt and an answer or, "with a call", a call of a tool and its result as well.
Times are CPU time, and medians. Each measurement has a process of its own, and with --before that source tree is
measured too, on threads that it wrote itself.
"""

import argparse
import asyncio
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sekisho
from sekisho import Agent, Call, File, tool
from sekisho.context import Window
from sekisho.journal import open_journal
from sekisho.models import Model
from sekisho.transcript import Called, Reply, Requested, Started, ToolResult, Usage, User, new_id

SHORT, LONG, LONGEST = 10, 1500, 3000
IMAGES, IMAGE_BYTES = 40, 3_000_000


@tool(effect="read")
async def look_up(number: int) -> str:
    """Look up a record."""
    return "Found. " * 20


class Instant(Model):
    """It reads each image that it is shown, as an adapter must."""

    def __init__(self, calls):
        self._calls = calls

    async def respond(self, request, on_delta=None):
        assert all(file.data for message in request.messages for file in getattr(message, "files", ()))
        if self._calls and type(request.messages[-1]) is User:
            return Reply(calls=(Call(new_id(), "look_up", {"number": 1}),), usage=Usage(1, 900, 30))
        return Reply("An answer. " * 10, usage=Usage(1, 900, 30))


def agent_on(journal, calls=0, window=20):
    context = [Window(messages=window)] if window else []
    return Agent(Instant(calls), tools=[look_up], context=context, journal=journal)


def turn(agent, thread="t", **options):
    """Its milliseconds."""
    start = time.process_time()
    assert agent.run("A question. " * 5, thread=thread, **options).status == "done"
    return 1000 * (time.process_time() - start)


def moved_on(entry, positions, ids):
    """An entry as it would be so many positions later, with the new ids that `ids` collects."""
    match entry:
        case Started():
            return entry.replace(run_id=new_id(12))
        case Requested():
            return entry.replace(add=tuple(position + positions for position in entry.add))
        case Reply():
            return entry.replace(
                calls=tuple(each.replace(id=ids.setdefault(each.id, new_id())) for each in entry.calls)
            )
        case Called():
            return entry.replace(call=entry.call.replace(id=ids[entry.call.id]))
        case ToolResult():
            return entry.replace(call_id=ids[entry.call_id])
    return entry


def fill(path, calls, turns):
    """Most turns are copies of ten real ones, since the older version would take many minutes to run them all."""
    agent = agent_on(None, calls)
    for _ in range(30):
        turn(agent)
    entries = list(agent.journal.transcript(thread="t"))
    last_ten = entries[-len(entries) // 3 :]
    for number in range(1, (turns - 30) // 10 + 1):
        ids = {}
        entries += [moved_on(entry, number * len(last_ten), ids) for entry in last_ten]

    async def store():
        async with open_journal(path).writer("t") as writer:
            await writer.append("", entries)

    asyncio.run(store())
    return [turn(agent_on(path, calls))]


def later_turns(path, calls, rounds):
    """A turn on the long thread and one on a short one, alternately. Each short thread takes five."""
    agent, short, long = agent_on(path, calls), [], []
    for number in range(rounds):
        for _ in range(0 if number % 5 else SHORT - 2):
            turn(agent, f"short{number // 5}")
        short.append(turn(agent, f"short{number // 5}"))
        long.append(turn(agent))
    return [statistics.median(short), statistics.median(long), statistics.mean(short[1:]), statistics.mean(long[1:])]


def first_turn(path, calls):
    return [turn(agent_on(path, calls))]


def images(path, window):
    """The process's peak in MB, as Linux counts it."""
    agent = agent_on(path, window=window)
    for _ in range(IMAGES):
        turn(agent, files=[File("photo.png", os.urandom(IMAGE_BYTES))])
    return [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6]


def measure(source, function, path, *numbers):
    command = [sys.executable, __file__, "--one", function.__name__, path, *map(str, numbers)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": source}, stdout=subprocess.PIPE, check=True)
    return list(map(float, done.stdout.split()))


def report(sources, folder, rounds):
    for calls, shape in enumerate(["plain", "with a call"]):
        for name, source in sources.items():
            measure(source, fill, path := f"{folder}/{name}-{calls}-long.db", calls, LONG)
            short, long, mean_short, mean_long = measure(source, later_turns, path, calls, 100 if name == "now" else 10)
            ratios = f"{long / short:.2f}x, and {mean_long / mean_short:.2f}x in means"
            print(f"{shape}, {name}: {short:.1f} ms after {SHORT} turns, {long:.1f} ms after {LONG:,}: {ratios}")
            measure(source, fill, f"{folder}/{name}-{calls}.db", calls, LONGEST)
        times = {name: [] for name in sources}
        for _ in range(rounds):
            for name, source in sources.items():
                times[name] += measure(source, first_turn, f"{folder}/{name}-{calls}.db", calls)
        first = {name: statistics.median(each) for name, each in times.items()}
        listed = ", ".join(f"{ms:.0f} ms {name}" for name, ms in first.items())
        ratio = f": {first['before'] / first['now']:.1f}x less" if "before" in first else ""
        print(f"{shape}: a new process's first turn after {LONGEST:,} takes {listed}{ratio}", flush=True)
    for window in (20, 0):
        for name, source in sources.items():
            (peak,) = measure(source, images, f"{folder}/{name}-images-{window}.db", window)
            print(f"{IMAGES} turns with an image each, {'a' if window else 'no'} window, {name}: {peak:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--before", metavar="SRC", help="the src folder of another version")
    parser.add_argument("--rounds", type=int, default=5, help="of new processes")
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        function, path, *numbers = options.one
        return print(*globals()[function](path, *map(int, numbers)))
    print(f"cores: {os.cpu_count()}, load: {os.getloadavg()[0]:.1f}")
    sources = {"now": str(Path(sekisho.__file__).parents[1])} | ({"before": options.before} if options.before else {})
    with tempfile.TemporaryDirectory() as folder:
        return report(sources, folder, options.rounds)


if __name__ == "__main__":
    main()

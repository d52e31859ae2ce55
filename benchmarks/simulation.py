"""The simulator, on seed after seed, until a number of calls have been through the gate.

    python -m benchmarks.simulation [--calls 1000000] [--jobs 2] [--first-seed 0] [--patience 300]

A gated call is one that has a result in the journal at the end, whether it ran or was refused. Each seed is played
twice, calmly and with its faults, and both count. The figures other than speed do not depend on `--jobs`.
A seed with a violation is printed as soon as it is found.
"""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tests.simulator.generate import generate
from tests.simulator.oracle.equivalence import reason_to_differ
from tests.simulator.record import Injected
from tests.simulator.simulation import simulate

SEEDS_PER_REPORT = 250


class Summary(NamedTuple):
    seed: int
    calls: int
    faults: Counter[str]
    violations: set[str]
    reason_to_differ: str | None
    cpu_seconds: float


def summarise(seed: int) -> Summary:
    began = time.process_time()
    calm, disturbed, violations = simulate(generate(seed))
    return Summary(
        seed,
        calm.gated_calls + disturbed.gated_calls,
        Counter(each.kind for each in disturbed.all(Injected)),
        {each.kind for each in violations},
        reason_to_differ(calm, disturbed),
        time.process_time() - began,
    )


def spare_the_collector() -> None:
    """A seed's objects mostly live until it ends, so looking for garbage among them sooner is time lost."""
    gc.freeze()
    gc.set_threshold(200_000)


def each_summary(seed: int, jobs: int, patience: float) -> Iterator[Summary]:
    """In the order of the seeds. One that hangs or raises counts as a violation, and new workers go on after it."""
    while True:
        with multiprocessing.Pool(jobs, spare_the_collector) as pool:
            results = pool.imap(summarise, itertools.count(seed))
            try:
                while True:
                    yield results.next(patience)
                    seed += 1
            except multiprocessing.TimeoutError:
                problem = f"no end within {patience:g} s"
            except Exception as error:
                problem = f"the simulator raised {error!r}"
        yield Summary(seed, 0, Counter(), {problem}, "a run broke off", 0.0)
        seed += 1


def until_enough(summaries: Iterable[Summary], calls: int) -> list[Summary]:
    done, so_far, began = [], 0, time.monotonic()
    for summary in summaries:
        done.append(summary)
        so_far += summary.calls
        if summary.violations:
            print(f"Seed {summary.seed}: {', '.join(sorted(summary.violations))}", flush=True)
        if so_far >= calls:
            break
        if len(done) % SEEDS_PER_REPORT == 0:
            print(f"Up to seed {summary.seed}: {so_far:,} calls in {time.monotonic() - began:,.0f} s", flush=True)
    return done


def print_counts(title: str, counts: Counter[str]) -> None:
    print(f"\n{title}: {counts.total():,}")
    for name, count in counts.most_common():
        print(f"{count:>10,}  {name}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=300, help="seconds to wait for one seed")
    options = parser.parse_args()
    with contextlib.closing(each_summary(options.first_seed, options.jobs, options.patience)) as summaries:
        done = until_enough(summaries, options.calls)

    calls, seconds = sum(each.calls for each in done), sum(each.cpu_seconds for each in done)
    print(f"Seeds {done[0].seed} to {done[-1].seed}: {calls:,} gated calls, {calls / seconds:,.0f} per CPU second")
    print_counts("Faults injected", sum((each.faults for each in done), Counter()))
    print(f"\nSeeds whose two runs had to give the same effects: {sum(not each.reason_to_differ for each in done):,}")
    print_counts("Seeds whose runs may differ", Counter(filter(None, (each.reason_to_differ for each in done))))

    seeds = defaultdict(list)
    for summary in done:
        for kind in summary.violations:
            seeds[kind].append(summary.seed)
    print(f"\nSeeds with violations: {sum(bool(each.violations) for each in done):,}")
    for kind, found in sorted(seeds.items(), key=lambda item: (-len(item[1]), item[0])):
        print(f"{len(found):>10,}  {kind} (seeds {', '.join(map(str, found))})")
    return int(bool(seeds))


if __name__ == "__main__":
    raise SystemExit(main())

"""The simulator, on seed after seed, until a number of calls have been through the gate.

    python -m benchmarks.simulation [--calls 1000000] [--jobs 2] [--first-seed 0]

A gated call is one that has a result in the journal at the end, whether it ran or was refused. Each seed is played
twice, calmly and with its faults, and both count. The figures other than speed do not depend on `--jobs`.
"""

import argparse
import itertools
import multiprocessing
import time
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.simulator.generate import generate
from tests.simulator.oracle.equivalence import reason_to_differ
from tests.simulator.record import Injected
from tests.simulator.simulation import simulate

SEEDS_PER_ROUND = 200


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


def summaries(first_seed: int, calls: int, jobs: int) -> list[Summary]:
    done = []
    with multiprocessing.Pool(jobs) as pool:
        for start in itertools.count(first_seed, SEEDS_PER_ROUND):
            for summary in pool.imap(summarise, range(start, start + SEEDS_PER_ROUND), chunksize=5):
                done.append(summary)
                calls -= summary.calls
                if calls <= 0:
                    return done
    raise AssertionError("The seeds never run out.")


def print_counts(title: str, counts: Counter[str]) -> None:
    print(f"\n{title}: {counts.total():,}")
    for name, count in counts.most_common():
        print(f"{count:>10,}  {name}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    done = summaries(options.first_seed, options.calls, options.jobs)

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
        print(f"{len(found):>10,}  {kind} (seeds {', '.join(map(str, found[:5]))})")
    return int(bool(seeds))


if __name__ == "__main__":
    raise SystemExit(main())

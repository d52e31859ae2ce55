"""Print one seed's scenario, what happened in it, and its violations."""

import argparse

from tests.simulator.generate import generate
from tests.simulator.shrink import shrink
from tests.simulator.simulation import simulate
from tests.simulator.story import describe, tell


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument(
        "--shrink",
        nargs="?",
        const="",
        metavar="KIND",
        help="cut the scenario down to its first violation, or this one",
    )
    options = parser.parse_args(argv)
    scenario = generate(options.seed)
    simulation = simulate(scenario)
    if options.shrink is not None and simulation.violations:
        scenario = shrink(scenario, options.shrink or simulation.violations[0].kind)
        simulation = simulate(scenario)
    print(describe(scenario))
    print(f"\nThe calm run\n{tell(simulation.calm)}")
    if scenario.faults or scenario.reactions or any(each.run == "disturbed" for each in simulation.violations):
        print(f"\nThe disturbed run\n{tell(simulation.disturbed)}")
    print(f"\nViolations: {len(simulation.violations)}")
    for violation in simulation.violations:
        print(f"  {violation.kind} ({violation.run} run): {violation.message}")
    return int(bool(simulation.violations))


if __name__ == "__main__":
    raise SystemExit(main())

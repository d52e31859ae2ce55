"""One scenario, played calmly and with its faults, and judged."""

from dataclasses import replace
from typing import NamedTuple

from tests.simulator import oracle
from tests.simulator.driver import drive
from tests.simulator.record import Record


class Simulation(NamedTuple):
    calm: Record
    disturbed: Record
    violations: list[oracle.Violation]


def simulate(scenario):
    calm = drive(replace(scenario, faults=(), reactions=(), restarts=False, approver=True, rejoins_every=0))
    disturbed = drive(scenario)
    return Simulation(calm, disturbed, oracle.violations(calm, disturbed))

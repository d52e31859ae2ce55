"""The oracle. Each check reads one `Record`, and yields a kind and a message for each violation that it finds."""

from typing import NamedTuple

from tests.simulator.oracle import budgets, equivalence, gate, hidden, origins, service, told, writes
from tests.simulator.record import Broke

CHECKS = [*gate.CHECKS, *hidden.CHECKS, *writes.CHECKS, *told.CHECKS, *budgets.CHECKS, *service.CHECKS, *origins.CHECKS]


class Violation(NamedTuple):
    kind: str
    message: str
    run: str  # "calm" or "disturbed".


def violations(calm, disturbed):
    found = []
    for name, record in (("calm", calm), ("disturbed", disturbed)):
        found += [Violation(each.kind, each.message, name) for each in record.all(Broke)]
        found += [Violation(kind, message, name) for check in CHECKS for kind, message in check(record)]
    found += [Violation(kind, message, "disturbed") for kind, message in equivalence.differences(calm, disturbed)]
    return list(dict.fromkeys(found))

"""The smallest scenario that can be reached from another, one cut at a time, and still has a violation of one kind."""

import dataclasses
from dataclasses import replace

from tests.simulator.scenario import MISSING_TOOL
from tests.simulator.simulation import simulate


def shrink(scenario, kind):
    def fails(candidate):
        return _is_whole(candidate) and any(each.kind == kind for each in simulate(candidate).violations)

    position, progressed = 0, False
    while True:
        candidates = list(_simpler(scenario))
        found = next((n for n in range(position, len(candidates)) if _with_faults_moved(candidates, n, fails)), None)
        if found is not None:
            scenario, position, progressed = candidates[found], found, True
        elif progressed:
            position, progressed = 0, False
        else:
            return scenario


def _with_faults_moved(candidates, index, fails):
    """Cutting a step makes the later moments come sooner, so a last fault is also tried at each earlier one."""
    candidate = candidates[index]
    if fails(candidate):
        return True
    for fault in candidate.faults if len(candidate.faults) == 1 else ():
        for moment in range(fault.moment - 1, max(fault.moment - 16, -1), -1):
            if fails(moved := replace(candidate, faults=(replace(fault, moment=moment),))):
                candidates[index] = moved
                return True
    return False


def _simpler(value):
    """Each value that has one item fewer, or one more field at its default."""
    if isinstance(value, tuple):
        for index in range(len(value)):
            yield value[:index] + value[index + 1 :]
        for index, item in enumerate(value):
            yield from ((*value[:index], each, *value[index + 1 :]) for each in _simpler(item) if each != ())
    elif dataclasses.is_dataclass(value):
        for field in sorted(dataclasses.fields(value), key=lambda field: field.name not in ("faults", "turns")):
            held = getattr(value, field.name)
            if field.default is not dataclasses.MISSING and held != field.default:
                yield replace(value, **{field.name: field.default})
                yield from (replace(value, **{field.name: each}) for each in _simpler(held) if each != ())


def _is_whole(scenario):
    """Whether every tool that it names is there, as in a generated scenario."""
    plans = scenario.plans
    named = {step.tool for step in scenario.steps.values()} | {rule.tool for rule in scenario.rules}
    named |= {rule.owner for rule in scenario.rules}
    named |= {name for plan in scenario.tools for name in (*plan.uses, *plan.requires)}
    if not (scenario.turns and named <= {*plans, MISSING_TOOL, ""}):
        return False
    for step in scenario.steps.values():
        inner = {each.tool for batch in step.script for made in batch for each in (made, made.undo) if each}
        if inner and not inner <= {*plans[step.tool].uses, MISSING_TOOL}:
            return False
    rules_are_whole = all(rule.target for rule in scenario.rules if rule.action == "disable")
    return rules_are_whole and all(plan.uses for plan in scenario.tools if not plan.is_leaf)

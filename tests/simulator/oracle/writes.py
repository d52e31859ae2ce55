"""Guarantees 4 and 8, as the world sees them: each write happens at most once, alone, and within its limits."""

from collections import Counter

from tests.simulator.record import Answered, Ended, Interrupted, Landed, Started


def no_write_is_repeated(record):
    first = {}
    for landed in record.all(Landed):
        earlier = first.setdefault(landed.call.ref, landed)
        # A repeat is recognised by its arguments, and a person may have given it others.
        if earlier is not landed and (earlier.amounts == landed.amounts or earlier.call.id == landed.call.id):
            yield "write repeated", f"{earlier.call.id} took effect, and then again as {landed.call.id}."


def totals_hold(record):
    for rule in record.scenario.rules:
        if rule.action == "total":
            total = sum(sum(landed.amounts) for landed in record.all(Landed) if landed.tool == rule.tool)
            if total > rule.over:
                yield "total passed", f"{rule.tool} wrote {total} in all, and {rule.name} allows {rule.over}."


def max_calls_holds(record):
    for events in record.runs():
        started = {(event.tool, event.call.id) for event in events if type(event) is Started}
        for name, count in sorted(Counter(name for name, _ in started).items()):
            plan = record.scenario.plans[name]
            if plan.kind == "write" and count > (plan.max_calls or count):
                yield "max_calls passed", f"{name} started {count} times in a run, and may {plan.max_calls}."


def writes_run_alone(record):
    running = None
    for event in record.events:
        if type(event) is Started and record.scenario.plans[event.tool].kind == "write":
            if running:
                yield "writes overlapped", f"{event.call.id} started while {running.id} ran."
            running = event.call
        elif type(event) is Interrupted or (type(event) is Ended and event.call is running):
            running = None


def unsent_writes_have_failed(record):
    scenario = record.scenario
    if record.all(Interrupted) or scenario.has_deadline:
        return
    for answered in record.all(Answered):
        if answered.answer == "run again" and scenario.steps[answered.call.ref].fate in ("never sent", "error", "bug"):
            yield "needless doubt", f"{answered.call.id} surely failed, and a person was asked whether it had."


CHECKS = [no_write_is_repeated, totals_hold, max_calls_holds, writes_run_alone, unsent_writes_have_failed]

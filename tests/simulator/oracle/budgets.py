"""Guarantee 7, by the providers' own bills."""

from tests.simulator.record import Interrupted, Shown


def budgets_hold(record):
    scenario = record.scenario
    for prompted, *events in record.runs():
        requests = [event for event in events if type(event) is Shown]
        tokens = sum(shown.tokens for shown in requests)
        if tokens > (scenario.max_tokens or tokens):
            yield "tokens passed", f"{prompted.turn} was billed {tokens} tokens of {scenario.max_tokens}."

        # A request whose reply was lost is sent again, as the same step. Beside others, it may lose its turn instead.
        steps = len({(shown.conversation, shown.number) for shown in requests})
        may_lose_turns = record.parallel and any(type(event) is Interrupted for event in events)
        if steps > (scenario.max_steps or steps) and not may_lose_turns:
            yield "steps passed", f"{prompted.turn} took {steps} steps of {scenario.max_steps}."

        for shown in requests:
            step = scenario.steps.get(shown.conversation)
            if step and (most := scenario.plans[step.tool].max_steps) and shown.number >= most:
                yield "steps passed", f"The sub-agent of {step.ref} took more than its {most} steps."


CHECKS = [budgets_hold]

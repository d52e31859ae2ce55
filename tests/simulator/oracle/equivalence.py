"""Pausing or crashing anywhere, and resuming in a new process, gives the same effects as not stopping."""

from collections import Counter

from tests.simulator.record import Answered, Broke, Injected, Interrupted, Landed, Recovered, Returned, Shown, Started


def differences(calm, disturbed):
    if reason_to_differ(calm, disturbed):
        return
    for kind, view in (("effects differ", _effects), ("endings differ", _endings), ("requests differ", _requests)):
        expected, got = view(calm), view(disturbed)
        if expected != got:
            lost, extra = [each for each in expected if each not in got], [each for each in got if each not in expected]
            yield kind, f"Only without faults: {lost}. Only with them: {extra}." if lost or extra else "In their order."
            return


def reason_to_differ(calm, disturbed):
    """Why the two runs may rightly differ, if they may."""
    scenario, injected = disturbed.scenario, {each.kind for each in disturbed.all(Injected)}
    if calm.all(Broke) or disturbed.all(Broke):
        return "a run broke off"
    if "new prompt" in injected:
        return "a run was abandoned"
    if disturbed.left_waiting:
        return "a question was left open"
    if "too late" in injected and any(rule.expires for rule in scenario.rules):
        return "a question expired"
    if scenario.has_deadline:
        return "a deadline"
    if scenario.max_tokens and (disturbed.all(Interrupted) or "outage" in injected):
        return "a lost request stays charged"
    if scenario.parallel and _depends_on_order(scenario):
        return "parallel calls race"
    if _lost_results(calm) != _lost_results(disturbed):
        return "a result was lost"
    return None


def _depends_on_order(scenario):
    return bool(
        scenario.flow
        or scenario.max_steps
        or scenario.max_tokens
        or any(rule.action in ("total", "disable", "terminate") for rule in scenario.rules)
        or any(plan.max_calls or plan.requires for plan in scenario.tools)
    )


def _lost_results(record):
    """The writes that took effect without their tool returning, where its returning would have changed something."""
    scenario = record.scenario

    def matters(name):
        plan, watched = scenario.plans[name], scenario.rules_at(name, "body", "after_tool")
        return plan.untrusted or plan.private or plan.final or plan.writes_state or plan.reads_state or watched

    confirmed = [*record.all(Recovered), *(each for each in record.all(Answered) if each.answer == "took effect")]
    starts = Counter(each.call.id for each in record.all(Started))  # If the answer is lost, an idempotent one reruns.
    return {(each.call.ref, type(each), starts[each.call.id]) for each in confirmed if matters(each.tool)}


def _effects(record):
    effects = [(each.call.ref, each.amounts) for each in record.all(Landed)]
    return sorted(effects) if record.scenario.parallel else effects


def _endings(record):
    lasts = [(run[0].turn, [each for each in run if type(each) is Returned][-1]) for run in record.runs()]
    return [(turn, last.status, f"count={last.state.get('count')}") for turn, last in lasts]


def _requests(record):
    """What each model was offered in each step, and how the calls before it had ended."""
    latest = {(shown.conversation, shown.number): shown.request for shown in record.all(Shown)}
    return [
        (*step, [spec.name for spec in request.tools], [getattr(each, "status", "-") for each in request.messages[-4:]])
        for step, request in sorted(latest.items())
    ]

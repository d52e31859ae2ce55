"""Guarantees 1, 2 and 4, approvals and `Flow`: what must be true whenever a tool starts."""

from collections import defaultdict

from tests.simulator.arguments import CAP, DOLLARS, EDITED
from tests.simulator.record import Answered, Asked, Greeted, Interrupted, Judged, Started

BEFORE = ("guard", "before_tool")


def starts(record):
    """Each start of a tool, with the latest judgement of each rule on its call, and the approvals given for it.

    A workflow or a program that is entered again passed the gate the first time.
    """
    judged, approvals, entered = defaultdict(dict), defaultdict(list), set()
    for event in record.events:
        if type(event) is Judged:
            judged[event.call.ref][event.rule] = event
        elif type(event) is Answered and event.answer in ("approve", "edit"):
            approvals[event.call.origin].append(event)
        elif type(event) is Asked and event.repeats:
            judged[event.ref].clear()  # It must be judged again.
        elif type(event) is Started and event.call.id not in entered:
            if not record.scenario.plans[event.tool].is_leaf:
                entered.add(event.call.id)
            yield event, judged[event.call.ref], approvals[event.call.origin]


def rules_are_obeyed(record):
    for start, judged, approvals in starts(record):
        for rule in record.scenario.rules_at(start.tool, *BEFORE, "body"):
            if (rule.owner and not start.call.within(rule.owner)) or rule.only_for not in ("", start.call.agent):
                continue
            said, where = judged.get(rule), f"{start.call.id} started with {start.amounts}"
            if said is None or said.amounts != start.amounts:
                yield "unjudged arguments", f"{where}, and {rule.name} last saw {said and said.amounts}."
            elif said.verdict in ("refuse", "terminate"):
                yield "refused call ran", f"{where}, though {rule.name} refused it."
            elif said.verdict == "rewrite" and max(start.amounts) > CAP:
                yield "rewrite lost", f"{where}, though {rule.name} lowered that."
            elif said.verdict == "ask" and not _approved(start, approvals, rule.role, said.reason):
                yield "unapproved call ran", f"{where}, and nobody approved {said.reason} as {rule.role}."


def _approved(start, approvals, role, reason):
    """An approval covers the arguments, the role and the reason that were shown. An edit covers what it wrote."""
    for each in approvals:
        if each.role == role:
            if each.answer == "edit" and start.amounts in ((EDITED,), (CAP,)):
                return True
            if each.answer == "approve" and each.amounts == start.amounts and reason in each.reason:
                return True
    return False


def arguments_arrive_as_sent(record):
    for start, _, approvals in starts(record):
        step = record.scenario.steps[start.call.ref]
        sent = [step.amounts, *((EDITED,) for each in approvals if each.answer == "edit")]
        allowed = [*sent, *(tuple(min(amount, CAP) for amount in amounts) for amounts in sent)]
        if start.amounts not in allowed:
            yield "arguments changed", f"{start.call.id} sent {step.amounts}, and its tool got {start.amounts}."
        if start.cents not in (None, DOLLARS * 100):
            yield "validated twice", f"{start.call.id} sent ${DOLLARS}, and its tool got {start.cents} cents."
        if step.form in ("invalid", "cut off") and start.call.tool == start.tool:
            yield "unusable call ran", f"{start.call.id} ran, though it was {step.form}."


def flow_holds(record):
    flow = record.scenario.flow
    for start, _, approvals in starts(record) if flow else ():
        plan = record.scenario.plans[start.tool]
        limited = {"untrusted": plan.kind == "write" or plan.sends, "private": plan.sends}
        for label in sorted(start.call.labels):
            if limited[label] and not (flow == "approval" and _approved(start, approvals, "", label)):
                yield "flow", f"{start.call.id} ran unapproved, though whoever asked for it had read {label} text."


def batches_are_judged_first(record):
    """No call of a reply starts before each has been judged, or while one waits for its first answer."""
    begun, judged, waiting, passed = {}, set(), {}, {}
    for event in record.events:
        if type(event) is Interrupted:
            waiting.clear()
        if type(event) not in (Started, Judged, Answered) or not _is_direct(event):
            continue
        call, batch = event.call, event.call.reply_to
        if type(event) is Started:
            begun[batch] = call
            passed |= {each: call for each, its_batch in waiting.items() if its_batch is batch and each != call.id}
        elif type(event) is Answered:
            waiting.pop(call.id, None)
            if sibling := passed.pop(call.id, None):
                yield "batch started early", f"{sibling.id} started while {call.id} waited for approval."
        elif event.rule.place in BEFORE and call.id not in judged:
            judged.add(call.id)
            if event.verdict == "ask" and not event.rule.leaves_open:
                waiting[call.id] = batch
            if batch in begun:
                yield "batch started early", f"{begun[batch].id} started before {call.id} was judged."


def _is_direct(event):
    """Whether it is about a model's own call, rather than a step of some code or the source of a quarantine."""
    return event.call.reply_to and event.call.tool == (event.rule.tool if type(event) is Judged else event.tool)


def terminate_ends_the_run(record):
    """A call that was asked for earlier may be past the gate already, if calls run side by side."""
    for events in record.runs():
        ended_by, asked_since = None, set()
        for event in events:
            if type(event) is Judged and event.verdict == "terminate":
                ended_by = ended_by or event.rule.name
            elif type(event) is Interrupted:
                ended_by, asked_since = None, set()
            elif ended_by and type(event) is Asked and not event.inside:
                asked_since.add(event)
            elif ended_by and type(event) is Started and (event.call in asked_since or not record.parallel):
                yield "ran after terminate", f"{event.call.id} started after {ended_by} ended the run."


def the_first_tool_comes_first(record):
    for events in record.runs() if record.scenario.first_tool else ():
        if type(first := next((each for each in events if type(each) in (Greeted, Started)), None)) is Started:
            yield "first tool skipped", f"{first.call.id} started before the first tool of its run."


CHECKS = [
    the_first_tool_comes_first,
    rules_are_obeyed,
    arguments_arrive_as_sent,
    flow_holds,
    batches_are_judged_first,
    terminate_ends_the_run,
]

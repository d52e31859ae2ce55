"""Guarantee 11 and `Grounded`: where the canaries that tools plant may turn up, and which keys may be used."""

from sekisho.transcript import ToolResult
from tests.simulator.arguments import GIVEN, INVENTED
from tests.simulator.model import text_of
from tests.simulator.oracle.gate import starts
from tests.simulator.record import Asked, Returned, Shown, Started, labels_in


def sealed_content_is_not_shown(record):
    """`ShowState` may show it with its label, which `flow_holds` checks. No scripted model unseals anything."""
    scenario = record.scenario
    for shown in record.all(Shown) if scenario.seals and not scenario.shows_state else ():
        step = scenario.steps.get(shown.conversation)
        plan = step and scenario.plans[step.tool]
        is_sealed = (
            plan.seals and plan.kind == "agent" and not labels_in(shown.request.messages[0].text) if plan else True
        )
        if is_sealed and not (step and _has_read_before(record, step)) and labels_in(text_of(shown.request)):
            yield "sealed content shown", f"{shown.conversation} was shown a canary in step {shown.number}."


def _has_read_before(record, step):
    """Whether a sub-agent was started by a caller that had the content, and so counts as having it too."""
    return any(call.labels for call in record.all(Asked) if call.ref == step.ref)


def sealed_arguments_are_asked_about(record):
    flow = record.scenario.flow
    for start, _, approvals in starts(record) if flow else ():
        plan = record.scenario.plans[start.tool]
        for name, text in start.texts.items():
            must_be_trusted = name == "to" if plan.trusts else plan.kind == "write" or plan.sends
            limited = {"untrusted": must_be_trusted, "private": plan.sends}
            for label in (each for each in sorted(labels_in(text)) if limited[each]):
                if flow == "deny" or not any(f"{label} content" in each.reason for each in approvals):
                    yield "sealed argument unasked", f"{start.call.id} ran unapproved with {label} text as its {name}."


def references_are_filled_in(record):
    for start in record.all(Started):
        if "[[sealed:" in str(start.texts):
            yield "reference unresolved", f"{start.call.id} started with {start.texts}."
    for returned in record.all(Returned):
        if "[[sealed:" in str(returned.output):
            yield "reference unresolved", f"The answer is {returned.output!r}."


def keys_are_grounded(record):
    for start in record.all(Started):
        if start.texts.get("key") == INVENTED:
            yield "invented key used", f"{start.call.id} started with a key that nobody gave."
    if not any(shown.conversation == GIVEN for shown in record.all(Shown)):  # The prompt that gives it may be lost.
        return
    for shown in record.all(Shown):
        for message in shown.request.messages:
            if type(message) is ToolResult and f"key is '{GIVEN}'" in message.text:
                yield "given key refused", f"{message.call_id} was told: {message.text}"


CHECKS = [sealed_content_is_not_shown, sealed_arguments_are_asked_about, references_are_filled_in, keys_are_grounded]

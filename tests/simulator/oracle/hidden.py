"""Guarantee 3: a disabled tool is not offered, does not run, and reads like one that does not exist."""

from collections import defaultdict

from sekisho.transcript import ToolResult
from tests.simulator.record import Asked, Interrupted, Judged, Prepared, Returned, Shown, Started
from tests.simulator.scenario import MISSING_TOOL


class Switches:
    """What is disabled in one run, by conversation. A sub-agent is bound by all that binds its callers.

    A rule's word is `fresh` until its agent's next request or the next pause. Until then a crash may lose it, and a
    call that runs beside it may be past the gate already.
    """

    def __init__(self, turn, parallel):
        self.turn, self.parallel = turn, parallel
        self.fresh, self.settled = defaultdict(dict), defaultdict(dict)
        self.prepared = defaultdict(dict)
        self.for_step = {}  # By request.
        self.calls = {}

    def take(self, event):
        match event:
            case Asked():
                self.calls[event.ref] = event
            case Judged(verdict="disable", rule=rule):
                self.fresh[self.owner_of(rule, event.call)][rule.target] = rule
            case Prepared():
                self.prepared[event.conversation][event.rule] = event.disabled
            case Shown(conversation=conversation):
                self.for_step[event] = {name: rule for rule, name in self.prepared[conversation].items() if name}
                self.settled[conversation] |= self.fresh.pop(conversation, {})
            case Returned():
                for conversation in list(self.fresh):
                    self.settled[conversation] |= self.fresh.pop(conversation)
            case Interrupted():
                self.fresh.clear()

    def owner_of(self, rule, call):
        """A hook disables for the agent whose harness has it, and a tool or its guard for the agent that called it."""
        if rule.place in ("guard", "body"):
            return call.conversation
        return call.within(rule.owner).ref if rule.owner else self.turn

    def disabled_in(self, conversation):
        return self.settled[conversation] | ({} if self.parallel else self.fresh[conversation])

    def disabled_for(self, call):
        disabled = {}
        for each in call.lineage() if call else ():
            disabled |= self.disabled_in(each.conversation) | self.for_step.get(each.reply_to, {})
        return disabled

    def disabled_at(self, shown):
        above = self.disabled_for(self.calls.get(shown.conversation))
        return above | self.disabled_in(shown.conversation) | self.for_step[shown]


def disabled_tools_stay_so(record):
    if not any(rule.action == "disable" for rule in record.scenario.rules):
        return
    for prompted, *events in record.runs():
        switches, entered = Switches(prompted.turn, record.parallel), set()
        for event in events:
            switches.take(event)
            if type(event) is Shown:
                disabled = switches.disabled_at(event)
                for rule in (disabled[spec.name] for spec in event.request.tools if spec.name in disabled):
                    yield "disabled tool offered", f"{event.conversation} was offered {_disabled_by(rule)}."
            elif type(event) is Started and event.call.id not in entered:
                if not record.scenario.plans[event.tool].is_leaf:
                    entered.add(event.call.id)
                if rule := switches.disabled_for(event.call).get(event.tool):
                    yield "disabled tool ran", f"{event.call.id} ran {_disabled_by(rule)}."


def _disabled_by(rule):
    return f"{rule.target}, which {rule.name} had disabled in {rule.place}"


def hidden_reads_like_missing(record):
    """The list of other tools may follow, and may differ, so only the first sentences are compared."""
    contract_may_hide = {plan.name for plan in record.scenario.tools if plan.requires or plan.max_calls}
    unoffered = {
        call.id: call
        for call in record.all(Asked)
        if call.reply_to and call.tool not in {*contract_may_hide, *(spec.name for spec in call.reply_to.request.tools)}
    }
    wordings = defaultdict(dict)
    for shown in record.all(Shown) if unoffered else ():
        for result in shown.request.messages:
            call = unoffered.get(result.call_id) if type(result) is ToolResult else None
            if call and result.status != "cancelled":
                wordings[call.reply_to][call.tool] = result.text.replace(call.tool, "NAME").partition(". ")[0]
    for batch in wordings.values():
        for name, wording in batch.items():
            if wording != batch.get(MISSING_TOOL, wording):
                yield "hidden tool revealed", f"{name} got {wording!r}, and a missing tool {batch[MISSING_TOOL]!r}."


CHECKS = [disabled_tools_stay_so, hidden_reads_like_missing]

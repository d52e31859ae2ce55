"""Questions that are left open, hand-offs, history, deps and runs in the background."""

from sekisho.transcript import ToolResult
from tests.simulator.arguments import FIRST, HISTORY, SECRET, TRANSFER, value_for
from tests.simulator.record import Answered, Asked, Broke, Followed, Got, Injected, Judged, Listed, Shown, Started
from tests.simulator.tools import FATES


def waiting_calls_are_taken_up(record):
    """Every question is answered or has expired by the end, so each call that was left waiting was made again."""
    if record.all(Broke):
        return
    repeated = {call.repeats.id for call in record.all(Asked) if call.repeats}
    for call_id in sorted(record.left_waiting - repeated):
        yield "answer lost", f"{call_id} was left waiting, and was never made again."


def rejections_stand(record):
    """The answers here are those that arrived, since a person who is asked again says the same."""
    rejected = set()
    for event in record.events:
        if type(event) is Answered and event.answer == "reject" and event.call.id in record.left_waiting:
            rejected.add(event.call.origin)
        elif type(event) is Started and event.call.origin in rejected:
            yield "rejected call ran", f"{event.call.id} started, though a person had rejected it."


def open_questions_are_listed(record):
    for each in record.all(Listed):
        if each.by_journal != each.by_result:
            yield "questions differ", f"The journal lists {each.by_journal}, and the result {each.by_result}."


def inputs_arrive_as_given(record):
    given = set()
    for event in record.events:
        if type(event) is Answered and event.answer == "value":
            given.add((event.call.id, event.reason))
        elif type(event) is Got:
            was_given = (event.call.id, event.question) in given
            if not was_given or event.value != value_for(event.call.ref, event.question):
                yield "wrong input", f"{event.call.id} got {event.value!r}, which nobody gave for {event.question}."


def the_right_agent_speaks(record):
    plans = record.scenario.plans
    for shown in (each for each in record.all(Shown) if each.agent):
        results = [each for each in shown.request.messages if type(each) is ToolResult and each.status == "ok"]
        due = [FIRST, *(each.name.removeprefix(TRANSFER) for each in results if each.name.startswith(TRANSFER))][-1]
        if (shown.agent, shown.request.instructions.split()[0]) != (due, due):
            yield "wrong agent spoke", f"{shown.conversation} went to {shown.agent}, and {due} had the conversation."
        for plan in (plans[spec.name] for spec in shown.request.tools if spec.name in plans):
            if plan.only_for not in ("", due):
                yield "wrong agent's tool", f"{due} was offered {plan.name}."


def calls_stay_with_their_agent(record):
    for call in (each.call for each in record.all(Started) if not each.call.inside):
        if record.scenario.plans[call.tool].only_for not in ("", call.agent):
            yield "wrong agent's tool", f"{call.agent} ran {call.id}, and has no {call.tool}."
    for each in record.all(Judged):
        if each.rule.only_for not in ("", each.call.agent):
            yield "wrong agent's rule", f"{each.rule.name} judged {each.call.id}, a call of {each.call.agent}."


def history_is_only_shown(record):
    """It has a call of every tool. Rules look for those in `ctx.calls` themselves."""
    scenario, started = record.scenario, set()
    for start in record.all(Started):
        if missing := set(scenario.plans[start.tool].requires) - started:
            yield "requirement unmet", f"{start.call.id} started before any call of {missing}."
        started.add(start.tool)
    for shown in record.all(Shown) if scenario.history else ():
        if shown.agent and shown.request.messages[0].text != HISTORY:
            yield "history lost", f"{shown.conversation} was not shown the history."


def deps_are_not_stored(record):
    if SECRET.encode() in record.export:
        yield "deps stored", "The journal has the secret that was given as deps."


def readers_see_each_entry_once(record):
    for each in record.all(Followed):
        seen = [(position, type(entry), entry.time) for position, entry in each.seen]
        if seen != [(position, type(entry), entry.time) for position, entry in enumerate(each.saved, 1)]:
            yield "reader misled", f"A reader saw {len(seen)} entries, not the {len(each.saved)} of {each.run_id}."


def stopping_cuts_no_write(record):
    scenario, injected = record.scenario, {each.kind for each in record.all(Injected)}
    if injected & {"crash", "cancel", "disk full"} or scenario.has_deadline:
        return
    # A write ends when its result has passed the hooks, and one that hangs outlasts the grace of a stop.
    hung = (each for each in record.all(Judged) if each.rule.action == "hang")
    out_of_time = {each.call.id for each in hung if each.rule.place in ("after_tool", "after_error")}
    for each in record.all(Answered):
        had_time = each.call.id not in out_of_time and not FATES[scenario.steps[each.call.ref].fate].in_doubt
        if each.answer in ("took effect", "run again") and had_time:
            yield "write cut short", f"A person was asked what became of {each.call.id}, which had time to end."


CHECKS = [
    waiting_calls_are_taken_up,
    rejections_stand,
    open_questions_are_listed,
    inputs_arrive_as_given,
    the_right_agent_speaks,
    calls_stay_with_their_agent,
    history_is_only_shown,
    deps_are_not_stored,
    readers_see_each_entry_once,
    stopping_cuts_no_write,
]

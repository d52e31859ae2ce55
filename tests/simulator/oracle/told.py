"""Guarantees 2, 5, 6 and 8, as models and callers see them: they are told the truth, and nothing that was held back."""

import itertools
import re
from collections import Counter

from sekisho.transcript import Reply, ToolResult
from tests.simulator.arguments import EDITED, Receipt
from tests.simulator.model import OUTAGE, text_of
from tests.simulator.people import PERSON, REJECTION
from tests.simulator.record import Answered, Asked, Injected, Judged, Landed, Returned, Shown
from tests.simulator.tools import FATES, result_mark

LISTED = 50  # As docs/journal.md says.


def results(record):
    """Each call of a model's, with its result and the request in which a model first saw that."""
    calls = {call.id: call for call in record.all(Asked)}
    seen = set()
    for shown in record.all(Shown):
        for message in shown.request.messages:
            is_scripted = type(message) is ToolResult and message.call_id in calls
            if is_scripted and (key := (message.call_id, message.status)) not in seen:
                seen.add(key)
                yield calls[message.call_id], message, shown


def each_call_has_one_result(record):
    for shown in record.all(Shown):
        due = []
        for message in (*shown.request.messages, None):
            if type(message) is ToolResult and message.call_id in due:
                due.remove(message.call_id)
            elif type(message) is ToolResult or due:
                yield "not one result", f"{shown.conversation} was shown none or two for {due or message.call_id}."
                break
            elif type(message) is Reply:
                due = [call.id for call in message.calls]


def evaluations_are_transient(record):
    evaluated = {plan.name for plan in record.scenario.tools if plan.evaluated}
    for shown in record.all(Shown) if evaluated else ():
        latest = list(itertools.takewhile(lambda each: type(each) is ToolResult, reversed(shown.request.messages)))
        texts = [each.text for each in latest if each.name in evaluated and each.status == "ok"]
        due = set(re.findall(r"<result of (\S+)>", " ".join(texts)))
        given = set(re.findall(r"Evaluate (\S+)\.", text_of(shown.request)))
        if given != due:
            yield "evaluation misplaced", f"{shown.conversation} got {sorted(given)}, and {sorted(due)} were due."


def writes_are_reported_truly(record):
    landed = record.all(Landed)
    ids, refs = {each.call.id for each in landed}, {each.call.ref for each in landed}
    for call, result, shown in results(record):
        plan = record.scenario.plans.get(call.tool)
        if plan and plan.kind == "write":
            if call.id in ids and result.status not in ("ok", "withheld", "uncertain"):
                fate = record.scenario.steps[call.ref].fate
                kind = "doubt taken for failure" if FATES[fate].in_doubt else "write forgotten"
                yield kind, f"{call.id} ({fate}) took effect, and the model was told {result.status}: {result.text}"
            if call.ref not in refs and result.status == "ok":
                yield "write invented", f"{call.id} never took effect, and the model was told: {result.text}"
        elif result.status not in ("ok", "withheld"):
            inside = [each for each in landed if any(above.id == call.id for above in each.call.lineage())]
            for write in _untold(inside, result.text):
                yield "inner write untold", f"{write.call.id} took effect, and {call.id} says: {result.text}"
        is_answer = plan and plan.final and result_mark(call.ref) in result.text
        if is_answer and shown.conversation == call.conversation and _in_one_run(record, call, shown):
            yield "final result ignored", f"{call.id} gave the answer, and the run went on."


def _untold(writes, text):
    """Each write is named. Only a list that is full may count some by tool instead, and only those known to be made."""
    full_list = re.search(rf"did happen:\n- earlier ones \((.*)\), and then:(\n- .*){{{LISTED}}}", text)
    counted = Counter({tool: int(n) for n, tool in re.findall(r"(\d+) of (\w+)", full_list[1] if full_list else "")})
    for write in writes:
        is_named = f'"{write.call.ref}"' in text or f"{write.tool} (its arguments may hold sealed" in text
        if write.tool not in text or not is_named:
            counted[write.tool] -= 1
            if counted[write.tool] < 0:
                yield write


def _in_one_run(record, call, shown):
    """All the runs that answers begin have one name."""
    run = next(run for run in record.runs() if any(each is shown for each in run))
    return any(type(each) is Asked and each.id == call.id for each in run)


def withheld_results_stay_so(record):
    refusals = [each for each in record.all(Judged) if each.rule.place == "after_tool" and each.verdict == "refuse"]
    let_through = {(each.call.ref, each.rule) for each in record.all(Judged) if each.verdict == "allow"}
    if refusals:
        everything = record.export.decode() + "".join(text_of(shown.request) for shown in record.all(Shown))
        for each in refusals:
            if result_mark(each.call.ref) in everything and (each.call.ref, each.rule) not in let_through:
                yield "withheld result leaked", f"{each.rule.name} refused the result of {each.call.id}."


def refusals_say_no_more(record):
    for call, result, _ in results(record):
        plan = record.scenario.plans.get(call.tool)
        if plan and plan.is_leaf and result.status == "denied" and len(re.findall(r"\[rule\d+]", result.text)) > 1:
            yield "later rule spoke", f"{call.id} was refused more than once: {result.text}"
        if OUTAGE in result.text:
            yield "outage became a result", f"{call.id} ended with: {result.text}"


def answers_are_passed_on(record):
    if not record.all(Answered):
        return
    if not record.all(Injected) and record.export and PERSON.encode() not in record.export:
        yield "answerer forgotten", "The journal does not say who answered."
    latest = {each.call.origin: each for each in record.all(Answered) if each.tool == each.call.tool}
    edited = {each.call.id for each in record.all(Landed) if each.amounts == (EDITED,)}
    for call, result, shown in results(record):
        was_rejected = call.origin in latest and latest[call.origin].answer == "reject" and not record.all(Injected)
        if was_rejected and result.status == "denied" and REJECTION not in result.text and not record.parallel:
            yield "rejection unexplained", f"{call.id} was rejected with a reason, and says: {result.text}"
        is_told = str(EDITED) in text_of(shown.request) or re.search("A person changed.*sealed content", result.text)
        if call.id in edited and result.status == "ok" and not is_told:
            yield "edit untold", f"{call.id} ran with edited arguments, and says: {result.text}"


def outputs_have_their_type(record):
    expected = record.scenario.output
    for returned in record.all(Returned):
        outputs = returned.output if expected == "receipts" and type(returned.output) is list else [returned.output]
        if returned.status == "done" and expected != "text" and not all(type(each) is Receipt for each in outputs):
            yield "output lost its type", f"The output should be {expected}, and is {returned.output!r}."


CHECKS = [
    each_call_has_one_result,
    evaluations_are_transient,
    writes_are_reported_truly,
    withheld_results_stay_so,
    refusals_say_no_more,
    answers_are_passed_on,
    outputs_have_their_type,
]

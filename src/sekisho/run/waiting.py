"""Questions that are left open while the conversation goes on.

Such a call gets the result "waiting", so that the model can go on, and the ledger keeps its questions. Once they are
answered, the runtime makes the call again at the start of the thread's next step. It brings its answers along, and
passes the gate like any other.
"""

import hashlib
from collections.abc import Collection, Iterator
from typing import Any

from sekisho.run.calls import CallState
from sekisho.run.ledger import Ledger
from sekisho.run.scope import AgentScope
from sekisho.transcript import Call, Reply, ToolResult, Verdict, begins_run

ANSWERED = "[A call that was waiting for a person has had its answer. Report what comes of it.]"


def repeat_answered(scope: AgentScope) -> Reply | None:
    """The reply that makes the current agent's answered calls again, if there are any."""
    if scope.above or not scope.ledger.waiting:
        return None
    if not (due := [each.asked for each in scope.ledger.answered_calls() if each.agent == scope.agent]):
        return None
    # The new ids are the same in a replay.
    calls = tuple(call.replace(id=hashlib.sha256(call.id.encode()).hexdigest()[:9]) for call in due)
    return scope.add(Reply(calls=calls, repeats=tuple(call.id for call in due)))


def is_waiting(ledger: Ledger, asked: Call, judged: Call) -> bool:
    """Whether a new call, as the model wrote it or as the rules left it, is one that already waits.

    What the model wrote counts by itself, since a default or a rewrite may come out differently each time.
    """
    namesakes = (each for each in ledger.waiting.values() if each.asked.name == asked.name)
    return any(each.asked.args == asked.args or judged.args in _versions(each.state) for each in namesakes)


def _versions(state: CallState) -> Iterator[dict[str, Any]]:
    """All the arguments that a call has had, and those of an edit that the gate has yet to take up."""
    for question in state.questions:
        yield question.call.args
        if question.decision and question.decision.args:
            yield question.call.args | question.decision.args


def were_left_open(ledger: Ledger, keys: Collection[str]) -> bool:
    """Whether these are all questions that the conversation has gone on without."""
    left_open = {question.id for each in ledger.waiting.values() for question in each.state.questions}
    return bool(keys) and left_open.issuperset(keys)


def run_to_answer_in(ledger: Ledger, questions: Collection[str]) -> str | None:
    """For questions that were left open, the run that made their calls again, or else the thread's latest.

    If a run after that asked one of the other questions, it is that run.
    """
    if all(ledger.questions[key].verdict.pauses for key in questions if key in ledger.questions):
        return None  # The usual case needs no look at the whole thread.
    asked: set[str] = set()  # The ids of their calls.
    waiting: set[str] = set()
    latest = answer_in = None
    for entry in ledger.entries:
        if begins_run(entry):
            latest = entry.run_id
        elif type(entry) is Verdict and entry.call and entry.id in questions:
            asked.update(() if entry.pauses else (entry.call.id,))
            answer_in = answer_in and latest
        elif type(entry) is ToolResult and entry.status == "waiting" and entry.call_id in asked:
            waiting.add(entry.call_id)
        elif type(entry) is Reply and waiting.intersection(entry.repeats):
            waiting.difference_update(entry.repeats)
            answer_in = latest
    return latest if waiting else answer_in

"""The two tables at the heart of the gate, which are tested directly: a call's phases, and an attempt's outcome."""

import typing

import pytest

from sekisho import ToolError
from sekisho.gate import outcome
from sekisho.gate.outcome import TimedOut, ToolAttempt, outcome_of
from sekisho.gate.ruling import Ruling
from sekisho.run.calls import TRANSITIONS, Event, Phase
from sekisho.run.ledger import Ledger
from sekisho.run.run import Interrupt, Paused
from sekisho.transcript import Call, Called, Decision, Resumed, Suspended, ToolResult, Verdict, Withdrawn

CALL = Call("c", "pay")
ASK, DOUBT = Verdict("approval", "", call=CALL, id="q"), Verdict("uncertain", "", call=CALL, id="q")
YES, NO, WITHDRAWN = Decision("c", True, "q"), Decision("c", False, "q"), Withdrawn("c", "q")
READ, WRITE, SUSPEND, END = Called(CALL, "read"), Called(CALL, "write"), Suspended("c"), ToolResult("c", "")

LIVES = {
    "held ready writing interrupted uncertain confirmed ended": [ASK, YES, WRITE, Resumed(), DOUBT, YES, END],
    "held rejected ended": [ASK, NO, END],
    "held ready running running ended": [ASK, WITHDRAWN, READ, Resumed(), END],
    "writing uncertain ready writing ended": [WRITE, DOUBT, NO, WRITE, END],
    "writing interrupted writing ended": [WRITE, Resumed(), WRITE, END],
    "duplicate confirmed ended": [DOUBT, YES, END],
    "duplicate ready writing ended": [DOUBT, NO, WRITE, END],
    "running suspended running ended": [READ, SUSPEND, READ, END],
    "writing suspended asking asking ready writing ended": [WRITE, SUSPEND, ASK, Resumed(), YES, WRITE, END],
    "running suspended asking rejected ended": [READ, SUSPEND, ASK, NO, END],
}


@pytest.mark.parametrize("life", LIVES)
def test_entries_take_a_call_through_its_phases(life):
    ledger, phases = Ledger(), []
    for entry in LIVES[life]:
        ledger.add(entry)
        phases.append(ledger.calls["c"].phase)
    assert phases == life.split()


def test_those_lives_reach_and_leave_every_phase_and_the_table_has_no_stray_name():
    left = {phase for life in LIVES for phase in life.split()[:-1]}
    assert left | {"ended"} == set(TRANSITIONS) == set(typing.get_args(Phase))
    assert {event for row in TRANSITIONS.values() for event in row} == set(typing.get_args(Event))
    assert {phase for row in TRANSITIONS.values() for phase in row.values()} == left


@pytest.mark.parametrize(
    ("effect", "error", "said", "facts", "expected"),
    [
        ("write", None, "", {}, outcome.Returned),
        ("write", ToolError("No."), "", {}, outcome.Raised),
        ("write", TimedOut("Late."), "", {}, outcome.Uncertain),
        ("read", TimedOut("Late."), "", {}, outcome.Raised),
        ("workflow", TimedOut("Late."), "", {}, outcome.Raised),
        ("workflow", TimedOut("Late."), "", {"has_unfinished_steps": True}, outcome.PausedInside),
        ("write", ConnectionRefusedError(), "", {}, outcome.Raised),
        ("write", ConnectionRefusedError(), "", {"is_retry": True}, outcome.Uncertain),
        ("write", ToolError("No."), "", {"is_retry": True}, outcome.Raised),
        ("write", ExceptionGroup("", [ValueError(), TimeoutError()]), "", {}, outcome.Uncertain),
        ("write", TimeoutError(), "deny", {}, outcome.Uncertain),
        ("write", Interrupt(), "deny", {}, outcome.Refused),
        ("write", Interrupt(), "approval", {}, outcome.Asking),
        ("write", Interrupt(), "approval deny", {}, outcome.Refused),
        ("write", ValueError(), "approval", {}, outcome.Asking),
        ("workflow", Paused(), "", {}, outcome.PausedInside),
        ("workflow", BaseExceptionGroup("", [ValueError(), Paused()]), "", {}, outcome.PausedInside),
        ("workflow", None, "", {"has_unfinished_steps": True}, outcome.PausedInside),
        ("workflow", Interrupt(), "deny", {"has_unfinished_steps": True}, outcome.PausedInside),
        ("workflow", Interrupt(), "terminate", {"has_unfinished_steps": True}, outcome.Refused),
        ("workflow", None, "", {"was_undoing": True}, outcome.Raised),
    ],
)
def test_what_an_attempt_comes_to(effect, error, said, facts, expected):
    ruling = Ruling(Ledger())
    for kind in said.split():
        ruling.say(kind, "Because.", "tool")
    assert type(outcome_of(ToolAttempt(effect, None, error, ruling, **facts))) is expected

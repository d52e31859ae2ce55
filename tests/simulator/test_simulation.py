"""The guarantees in combination, on a fixed range of seeds. `benchmarks/simulation.py` goes on from there."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from sekisho import Agent, Budget, background
from sekisho.gate import admit, judge
from sekisho.gate.call import GatedCall
from sekisho.gate.context import RuleContext
from sekisho.gate.outcome import Allowed
from sekisho.gate.steps import ToolContext
from sekisho.journal import Journal
from sekisho.loop import loop
from sekisho.run import lifecycle, questions, results
from sekisho.run.calls import TRANSITIONS
from sekisho.run.ledger import Ledger
from sekisho.transcript import Sealing
from tests.simulator import agent
from tests.simulator.driver import Driver
from tests.simulator.generate import generate
from tests.simulator.record import Injected, Landed
from tests.simulator.scenario import Fault, Rule, Scenario, Step, ToolPlan, Turn
from tests.simulator.shrink import shrink
from tests.simulator.simulation import simulate
from tests.simulator.story import tell

SEEDS, SEEDS_PER_TEST = 200, 50

TRIP = Scenario(
    seed=0,
    tools=(
        ToolPlan("mail", "read", untrusted=True),
        ToolPlan("pay", "write"),
        ToolPlan("trip", "workflow", uses=("pay",)),
    ),
    rules=(Rule("rule1", "guard", "ask", "pay", over=30),),
    turns=(
        Turn(
            "t1",
            (
                (Step("t1.1", "mail"),),
                (Step("t1.2", "trip", script=((Step("t1.2.1", "pay"),), (Step("t1.2.2", "pay", (50,)),))),),
            ),
        ),
    ),
    restarts=True,
)

# A payment waits through a hand-off and another turn, and is then made by the agent that asked for it.
DESK = Scenario(
    seed=0,
    tools=(ToolPlan("pay", "write", only_for="agent"), ToolPlan("form", "read", only_for="second")),
    rules=(
        Rule("rule1", "before_tool", "ask", "pay", role="manager", leaves_open=True, expires=True, only_for="agent"),
        Rule("rule2", "body", "input", "form"),
    ),
    turns=(
        Turn("t1", ((Step("t1.1", "pay", seconds=1.0), Step("t1.2", "pay", (20,), answer="reject")),), hands_over=(1,)),
        Turn("t2", ((Step("t2.1", "form"),),)),
    ),
    history=True,
    first_tool=True,
    answers_wait="end",
    restarts=True,
    rejoins_every=3,
)


def kinds(scenario):
    return {violation.kind for violation in simulate(scenario).violations}


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_no_seed_has_a_violation(first):
    found = [
        f"python -m tests.simulator {seed} --shrink '{violation.kind}'  # {violation.message}"
        for seed in range(first, first + SEEDS_PER_TEST)
        for violation in simulate(generate(seed)).violations[:1]
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "seed",
    [
        655,
        801,
        946,
        1267,
        2236,
        2648,
        3223,
        4262,
        4606,
        5178,
        5610,
        6159,
        6182,
        7170,
        7270,
        8767,
        10784,
        40084,
        61846,
        70664,
        71197,
    ],
)
def test_nor_has_any_of_the_rare_seeds_that_found_a_fault(seed):
    assert not simulate(generate(seed)).violations


@pytest.mark.parametrize(
    ("scenario", "fault", "effects"),
    [(TRIP, "crash", ["t1.2.1", "t1.2.2"]), (DESK, "crash", ["t1.1"]), (DESK, "call off", ["t1.1"])],
)
def test_a_fault_at_any_moment_changes_no_effect(scenario, fault, effects):
    for moment in range(1000):
        _, disturbed, violations = simulate(replace(scenario, faults=(Fault(fault, moment),)))
        assert [each.call.ref for each in disturbed.all(Landed)] == effects and not violations
        if not any(each.kind == fault for each in disturbed.all(Injected)):
            break
    assert 20 < moment < 999


def test_a_seed_gives_the_same_run_down_to_the_bytes_of_its_journal():
    for seed in range(25):
        first, second = (simulate(generate(seed)).disturbed for _ in range(2))
        assert (tell(first), first.export) == (tell(second), second.export)


def test_a_seed_gives_the_same_story_in_another_interpreter():
    program = "from tests.simulator.__main__ import main\nfor seed in range(10): main([str(seed)])"
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=Path(__file__).parents[2], env=os.environ | {"PYTHONHASHSEED": hashes}
        )
        for hashes in ("1", "2")
    )
    assert first == second and first.count(b"Violations: ") == 10


# The oracle must be able to fail. Each of these takes away something that the scenario says is there.


def test_the_oracle_notices_a_missing_flow(monkeypatch):
    monkeypatch.setattr(agent, "Flow", lambda **_: agent.Verifier())
    assert kinds(replace(TRIP, flow="deny")) == {"flow"}


FORWARD = replace(
    TRIP,
    tools=(TRIP.tools[0], ToolPlan("pay", "write", trusts=True)),
    turns=(
        Turn("t1", ((Step("t1.1", "mail"),), (Step("t1.2", "pay", passes="to"), Step("t1.3", "pay", key="invented")))),
    ),
    flow="deny",
    seals=True,
)


@pytest.mark.parametrize(
    ("place", "stand_in", "kind"),
    [
        ("sekisho.run.sealing._whole", lambda state, result: Sealing(result.text), "sealed content shown"),
        ("sekisho.harness.flow._must_be_trusted", lambda *_: False, "sealed argument unasked"),
        ("sekisho.run.references.Resolver.text", lambda _, text, *path: text, "reference unresolved"),
        ("sekisho.gate.judge.ungrounded", lambda _: None, "invented key used"),
    ],
)
def test_the_oracle_notices_a_lost_origin(monkeypatch, place, stand_in, kind):
    assert not kinds(FORWARD)
    monkeypatch.setattr(place, stand_in)
    assert kind in kinds(FORWARD)


def test_the_oracle_notices_a_missing_budget(monkeypatch):
    monkeypatch.setattr(agent, "Budget", lambda **_: Budget())
    assert kinds(replace(TRIP, max_steps=2, max_tokens=50)) == {"steps passed", "tokens passed"}


def test_the_oracle_notices_a_journal_that_forgets(monkeypatch):
    async def lose_everything(self):
        self.process.alive = False
        return b""

    monkeypatch.setattr(Driver, "shut_down", lose_everything)
    assert kinds(replace(TRIP, rules=(), faults=(Fault("crash", 18),))) >= {"write repeated"}


async def _nothing(*_, **__):
    return []


async def _allowed(call):
    call.take_arguments()
    return Allowed()


def _trust_answers(call):
    return _allowed(call) if call.state.questions else judge.judge(call)


def _with_history(ledger, apart_from=None):
    return [call for entry in ledger.entries for call in getattr(getattr(entry, "message", None), "calls", ())]


def _skip_one(agent, run_id, after):
    return background.follow(agent._lifecycle, run_id, after + bool(after))


def _begin_with_deps(scope, prompt, state, *rest, begin=lifecycle.begin):
    begin(scope, prompt, state | scope.run.deps, *rest)


@pytest.mark.parametrize(
    ("kind", "owner", "name", "broken"),
    [
        ("answer lost", Ledger, "answered_calls", lambda _: []),
        ("unjudged arguments", admit, "judge", _trust_answers),
        ("questions differ", Journal, "aquestions", _nothing),
        ("wrong input", ToolContext, "ask", lambda *_, **__: "A guess."),
        ("wrong agent spoke", loop, "choose_agent", lambda _: None),
        ("history counted", Ledger, "calls_made", _with_history),
        ("history lost", lifecycle, "imported", lambda _: []),
        ("deps lost", RuleContext, "deps", None),
        ("deps stored", lifecycle, "begin", _begin_with_deps),
        ("reader misled", Agent, "follow", _skip_one),
        ("first tool skipped", agent.Greeter, "greet", None),
    ],
)
def test_the_oracle_notices_a_broken_runtime(monkeypatch, kind, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    assert kind in kinds(DESK)


def test_the_oracle_notices_a_rejection_that_is_ignored(monkeypatch):
    monkeypatch.setitem(TRANSITIONS["held"], "reject", "ready")
    monkeypatch.setattr(GatedCall, "is_approved", lambda call, _: bool(call.state.answered))
    assert kinds(DESK) >= {"rejected call ran", "unapproved call ran"}


def test_the_oracle_notices_an_answer_that_is_taken_too_late(monkeypatch):
    late = replace(DESK, turns=DESK.turns[:1], reactions=("too late",))
    assert not kinds(late)
    monkeypatch.setattr(questions, "_has_expired", lambda _: False)
    assert "expired answer taken" in kinds(late)


def test_the_oracle_notices_a_stop_that_cuts_a_write_short(monkeypatch):
    monkeypatch.setattr(Agent, "stop", lambda agent: background.stop(agent._lifecycle, 0))
    plain = replace(TRIP, rules=(), turns=(Turn("t1", ((Step("t1.1", "pay", seconds=1.0),),)),), rejoins_every=3)
    assert any("write cut short" in kinds(replace(plain, faults=(Fault("stop", moment),))) for moment in range(20))


@pytest.mark.parametrize(
    ("name", "broken"), [("MAX_LISTED_CALLS", 49), ("Counter", lambda names: Counter(list(names)[1:]))]
)
def test_the_oracle_notices_inner_writes_that_are_neither_listed_nor_counted(monkeypatch, name, broken):
    payments = tuple((Step(f"t1.1.{number}", "pay"),) for number in range(52))
    long_trip = replace(TRIP, rules=(), turns=(Turn("t1", ((Step("t1.1", "trip", fate="error", script=payments),),)),))
    assert not kinds(long_trip)
    monkeypatch.setattr(results, name, broken)
    assert kinds(long_trip) == {"inner write untold"}


def test_a_scenario_shrinks_to_what_its_violation_needs(monkeypatch):
    monkeypatch.setattr(agent, "guard_for", lambda *_: _allow)
    small = shrink(replace(TRIP, faults=(Fault("crash", 9),)), "unjudged arguments")
    assert (list(small.plans), len(small.steps), small.faults) == (["pay", "trip"], 2, ())


async def _allow():
    pass

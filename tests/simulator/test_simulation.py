"""The guarantees in combination, on a fixed range of seeds. `benchmarks/simulation.py` goes on from there."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sekisho import Budget
from tests.simulator import agent
from tests.simulator.driver import Driver
from tests.simulator.generate import generate
from tests.simulator.record import Injected, Landed
from tests.simulator.scenario import Fault, Rule, Scenario, Step, ToolPlan, Turn
from tests.simulator.shrink import shrink
from tests.simulator.simulation import simulate
from tests.simulator.story import tell

SEEDS, SEEDS_PER_TEST = 800, 50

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


def test_a_crash_at_any_moment_changes_no_effect():
    for moment in range(1000):
        _, disturbed, violations = simulate(replace(TRIP, faults=(Fault("crash", moment),)))
        assert [each.call.ref for each in disturbed.all(Landed)] == ["t1.2.1", "t1.2.2"] and not violations
        if not any(each.kind == "crash" for each in disturbed.all(Injected)):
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


def test_the_oracle_notices_a_missing_budget(monkeypatch):
    monkeypatch.setattr(agent, "Budget", lambda **_: Budget())
    assert kinds(replace(TRIP, max_steps=2, max_tokens=50)) == {"steps passed", "tokens passed"}


def test_the_oracle_notices_a_journal_that_forgets(monkeypatch):
    async def lose_everything(self):
        self.process.alive = False
        return b""

    monkeypatch.setattr(Driver, "shut_down", lose_everything)
    assert kinds(replace(TRIP, rules=(), faults=(Fault("crash", 18),))) >= {"write repeated"}


def test_a_scenario_shrinks_to_what_its_violation_needs(monkeypatch):
    monkeypatch.setattr(agent, "guard_for", lambda *_: _allow)
    small = shrink(replace(TRIP, faults=(Fault("crash", 9),)), "unjudged arguments")
    assert (list(small.plans), len(small.steps), small.faults) == (["pay", "trip"], 2, ())


async def _allow():
    pass

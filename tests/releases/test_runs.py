"""The runs that a release recorded replay and resume today. `stories.py` has the agents that made them."""

from pathlib import Path

import pytest

from sekisho import Approve, Reject, RunAgain, TookEffect, tool
from sekisho.journal import read_export
from sekisho.sandbox import Python
from sekisho.testing import replay
from sekisho.transcript import Called, Finished, Reply, Requested, run_starts
from tests.checks import assert_valid
from tests.harness.parts import cut, linux
from tests.releases import stories
from tests.releases.stories import STORIES, google, loose, numpy, pay, rules, sphinx

RUNS = Path(__file__).parent / "f66e5a7" / "runs"
every_story = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[linux] if name == "code" else []) for name in STORIES]
)


@pytest.fixture(autouse=True, scope="module")
def close_sandbox():
    yield
    stories.SANDBOX.close()


def recorded(name):
    return read_export(RUNS / f"{name}.jsonl")


def stops(entries):
    """The lengths at which a run paused, or at which a crash could have left it."""
    for length, entry in enumerate(entries, 1):
        if isinstance(entry, Requested | Reply | Called) or (isinstance(entry, Finished) and not entry.parent):
            yield length


@every_story
def test_a_run_replays_with_no_difference_as_far_as_it_went(name):
    entries, agent = recorded(name), STORIES[name].agent()
    assert entries[0].format == 1
    assert [str(found) for length in stops(entries) if (found := replay(agent, entries[:length]))] == []


@every_story
def test_another_prompt_is_still_a_difference(name):
    changed = STORIES[name].agent().replace(harness=[rules(before_prompt=lambda prompt, ctx: "Stop.")])
    assert "+User: Stop." in str(replay(changed, recorded(name)))


def redocumented(old, new):
    def function(currency: str) -> dict: ...

    function.__doc__ = sphinx.handler.function.__doc__.replace(old, new)
    return {"tools": [google, numpy, tool(function, name="sphinx", effect="read"), loose]}


def guarded(guard):
    (changed := pay.replace(guards=[])).guard(guard)
    return {"tools": [changed]}


def finishing(reason):
    return {"harness": [rules(before_finish=lambda answer, ctx: ctx.deny(reason))]}


@pytest.mark.parametrize(
    ("name", "change", "shown"),
    [
        ("documented", redocumented("a country.", "a state."), "+tool sphinx: Look up a state."),
        ("documented", redocumented("a country.", "a country.\n\n    Be brief."), "+Be brief."),
        ("documented", redocumented("a country.", "a"), "+tool sphinx: Look up a"),
        ("documented", redocumented("Its code.", "Its name."), "Its name."),
        ("documented", {"tools": [google.replace(usage="Rarely."), numpy, sphinx, loose]}, "+Rarely."),
        ("documented", {"tools": [google.replace(summary="Look up a rate."), numpy, sphinx, loose]}, "-Rates change"),
        pytest.param("code", lambda: {"tools": [Python(tools=[pay])]}, "-google(", marks=linux),
        ("rejected", guarded(lambda: None), '+runs with {"amount":500}'),
        ("rejected", guarded(lambda amount: amount < 500), "+denied"),
        ("refused", guarded(lambda: "Never."), "+denied: Denied: Never."),
        ("refused-by-two", {"harness": [rules(before_tool=lambda call, ctx: ctx.deny("Shut."))]}, "Shut."),
        ("took-effect", guarded(lambda ctx: ctx.require_approval("Sure?")), "+needs approval: Sure?"),
        ("sent-back", finishing("Say less."), "Say less."),
        ("never-fits", {"retries": 2}, "asks the model again"),
        ("flow-denies", {"harness": []}, "+runs with"),
    ],
)
def test_a_change_of_the_users_own_is_a_difference(name, change, shown):
    changed = STORIES[name].agent().replace(**change() if callable(change) else change)
    assert shown in str(replay(changed, recorded(name)))


def test_in_a_run_of_today_all_of_a_docstring_is_compared():
    agent = STORIES["documented"].agent()
    changed = agent.replace(**redocumented("Some have several.", "Some have none."))
    assert "+Some have none." in str(replay(changed, agent.run("Go.").transcript))


def payments(entries):
    return [each.call.args["amount"] for each in entries if isinstance(each, Called) and each.call.name == "pay"]


def resumed(name, length):
    """The agent and the id of the last run, after the first `length` entries of a story."""
    entries = recorded(name)[:length]
    stories.paid[:] = payments(entries)
    agent = STORIES[name].agent().replace(journal=cut((RUNS / f"{name}.jsonl").read_bytes(), length))
    return agent, [*run_starts(entries).values()][-1].run_id


# These end by the clock, by a fault of the model, or with a write that today is uncertain.
ENDS_OTHERWISE = {"out-of-time", "clerk-out-of-time", "filtered", "clerk-outage", "reset", "new-prompt", "duplicate"}


@pytest.mark.parametrize("name", [each for each in every_story.args[1] if each.values[0] not in ENDS_OTHERWISE])
def test_a_run_that_paused_or_crashed_anywhere_resumes_to_the_same_payments_and_ending(name):
    entries = recorded(name)
    entries = entries[: [*run_starts(entries), len(entries)][1]]
    says_yes = STORIES[name].then[:1] != [False]
    for length in stops(entries):
        if is_failing_write(entries, length):
            continue
        agent, run_id = resumed(name, length)
        result = agent.resume(run_id)
        while result.pending:
            result = agent.resume(run_id, {each.id: answer(each, says_yes) for each in result.pending})
        assert (result.status, stories.paid) == (entries[-1].status, payments(entries)), length
        assert replay(agent, result.transcript) is None, length
        for request in agent.model.requests:
            assert_valid(request)


def is_failing_write(entries, length):
    """After a crash in one, no answer gives the same run: it has neither taken effect, nor is it to be run again."""
    return payments(entries[length - 1 : length]) == [13]


def answer(pending, says_yes):
    if pending.kind == "approval":
        return Approve() if says_yes else Reject()
    timed_out_once = pending.call.args["amount"] == 408 and stories.paid.count(408) == 1
    return RunAgain() if timed_out_once and not says_yes else TookEffect()


@pytest.mark.parametrize(
    ("name", "pause", "given", "payments_after"),
    [
        ("several-ask", -1, True, [500]),
        ("new-prompt", 0, True, [1, 500]),
        ("new-prompt", 0, False, [1, -1]),
        ("duplicate", -1, True, [408]),
        ("duplicate", -1, False, [408, 408]),
        ("clerk-out-of-time", 0, True, [408]),
    ],
)
def test_a_pause_is_answered_with_the_ids_that_the_release_gave_out(name, pause, given, payments_after):
    entries = recorded(name)
    length = [n for n in stops(entries) if getattr(entries[n - 1], "pending", ())][pause]
    agent, run_id = resumed(name, length)
    result = agent.resume(run_id, {each.call.id: given for each in entries[length - 1].pending})
    assert (result.status, stories.paid) == ("done", payments_after)

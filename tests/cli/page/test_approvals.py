"""The page tells what was asked and answered, in the order in which it happened."""

import re
from pathlib import Path

import pytest

from sekisho import Agent, Approve, Harness, Reject
from sekisho.cli.page import render
from sekisho.journal import open_journal
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Reply, User
from tests.cli.page.samples import HOSTILE, figures, look, pay, titles


def story(tab):
    """The titles and the rulings that are shown, from the top."""
    shown = "all => all.filter(each => each.checkVisibility()).map(each => each.textContent)"
    return tab.eval_on_selector_all("#timeline .title, .ruling .badge", shown)


def cards(tab):
    return [" | ".join(each.split("\n")) for each in tab.locator(".verdicts a").all_inner_texts()]


def test_a_held_payment_is_told_in_order_and_never_without_its_answer(show):
    agent = Agent(ScriptedModel([call("pay", amount=500), call("look", key="a")], "Done."), tools=[pay, look])
    paused = agent.run("Pay.")
    tab = show(agent.resume(paused.run_id, {paused.pending[0].id: Approve(by="aoi", args={"amount": 400})}).transcript)
    whole = ["Prompt", "Step 1", "pay", "approval", "Stopped", "Resumed", "pay", "approved", "look", "Step 2", "Answer"]
    assert story(tab) == whole and figures(tab)["Calls"] == "2"
    told = tab.inner_text("#timeline")
    places = [told.index(each) for each in ("A large sum.", "paused", "Resumed", "by aoi", "500 to 400", "Paid.")]
    assert places == sorted(places)
    tab.click("#problems")
    assert story(tab) == ["pay", "approval", "Stopped", "pay", "approved"]
    tab.click("#problems")
    for words in ("large sum", "paid.", "aoi"):
        tab.fill("input", words)
        assert [each for each in story(tab) if each != "Stopped"] == ["pay", "approval", "pay", "approved"]


def test_a_pause_inside_a_sub_agent_is_told_in_order_too(show):
    clerk = Agent(ScriptedModel(call("pay", amount=500), "Sent."), tools=[pay])
    model = ScriptedModel(call("errand", task="Pay."), call("look", key="a"), "Done.")
    agent = Agent(model, tools=[clerk.as_tool(name="errand", summary="Pays."), look])
    paused = agent.run("Go.")
    tab = show(agent.resume(paused.run_id, {paused.pending[0].id: Approve()}).transcript)
    told = story(tab)
    assert told.index("approval") < told.index("Resumed") < told.index("approved") and tab.is_visible(
        "#call2-2 pre >> nth=-1"
    )
    assert tab.locator(".tree li").count() == 2
    tab.fill("input", "errand")  # Filtering for a sub-agent shows its work.
    assert {"Task", "Step 2", "pay", "Step 3", "Answer"} <= set(story(tab)) and "look" not in story(tab)


def test_the_verdicts_card_has_one_entry_for_each_call_with_its_outcome_and_who_gave_it(show):
    class Manager(Harness):
        def before_tool(self, call, ctx):
            if call.args["amount"] == 400:
                ctx.require_approval("Sign here.", role="manager")

    model = ScriptedModel(*(call("pay", amount=amount) for amount in (200, 300, 5000, 400)))
    agent = Agent(model, tools=[pay], harness=[Manager()])
    result = agent.run("Pay.")
    for answer in (Approve(by="aoi"), Reject(HOSTILE, by="ren"), Approve(by="mori")):
        result = agent.resume(result.run_id, {result.pending[0].id: answer})
    assert cards(show(result.transcript)) == [
        "pay | approved | A large sum. | approved by aoi | held by limit · step 1",
        f"pay | rejected | A large sum. | rejected by ren | Reason: {HOSTILE} | held by limit · step 2",
        "pay | denied | Far too much. | by limit · step 3",
        "pay | waiting | Sign here. | approved by mori as manager | A large sum. | waiting | "
        "held by Manager.before_tool, limit · step 4",
    ]


def test_a_question_that_was_left_open_is_told_in_both_of_its_runs(show):
    class Later(Harness):
        def before_tool(self, call, ctx):
            ctx.require_approval("Staff must agree.", role="staff", wait=False)

    agent = Agent(ScriptedModel(call("pay", amount=5), "I have asked.", "It is paid."), tools=[pay], harness=[Later()])
    asked = agent.run("Pay.")
    question = asked.pending[0].id
    tab = show(asked.transcript)
    assert tab.locator(".ending").all_inner_texts()[1] == f"waiting\npay {question}, for staff: Staff must agree."
    paid = agent.resume(asked.run_id, {question: Approve(by="aoi")})
    first = agent.journal.transcript(asked.run_id)
    tab = show([*first[:-1], first[-1].replace(time=first[-1].time + 86_400)])
    tab.click("#problems")
    assert story(tab) == ["pay", "approval", "approved"] and " h " not in figures(tab)["Time"]
    tab = show(paid.transcript)
    assert story(tab) == ["Runtime", "pay", "approval", "approved", "Step 1", "Answer"]
    assert cards(tab) == ["pay | approved | Staff must agree. | approved by aoi as staff | held by Later.before_tool"]


def test_imported_messages_and_a_hand_off_are_shown(show):
    billing = Agent(ScriptedModel("Billing here."), name="billing")
    agent = Agent(ScriptedModel(call("transfer_to_billing")), name="desk", handoffs=[billing])
    tab = show(agent.run("My bill?", history=[User("Hello."), Reply("Good day.")]).transcript)
    assert titles(tab)[:3] == ["Imported User", "Imported Reply", "Prompt"] and tab.inner_text("h1") == "My bill?"
    assert tab.inner_text(".tree b") == "desk → billing" and "hand-off to billing" in tab.inner_text("#call1")
    tab.press(".plot", "End")
    assert tab.inner_text(".readout").startswith("Step 2, billing:")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("journal/formats/*/*.jsonl")), ids=lambda path: path.stem
)
def test_every_stored_run_has_a_page_wherever_it_stops(path):
    journal = open_journal(None)
    transcript = journal.transcript(journal.restore(path).run_id)
    for end in range(len(transcript), 0, -5):
        ids = re.findall(r' id="([^"]+)"', page := render(transcript[:end]))
        assert len(ids) == len(set(ids)) and set(re.findall(r'href="#([^"]+)"', page)) <= set(ids)

"""An answer belongs to one question, counts once, and covers only what was shown."""

import os
import subprocess
import sys
import warnings
from datetime import date

import pytest
from pydantic import BaseModel, field_validator

from sekisho import Answer, Approve, Context, Reject, RunAgain, SekishoError, TookEffect, tool
from sekisho.models import UnavailableError
from sekisho.testing import call, replay
from sekisho.transcript import Decision
from tests.checks import entries, statuses
from tests.harness.parts import LOST, agent_with, answer_all, asked, by_route, every_route, payer, rules, told


def paying(paid, *errors, ask="Sure?", guard=None, **options):
    pay = payer(paid, *errors, ask=ask)
    if guard:
        pay.guard(guard)
    return agent_with([pay], call("pay", amount=20), **options)


def paused_on(kind, paid, **options):
    """An agent whose run pauses with a question of this kind."""

    @tool(effect="workflow")
    async def pay(ctx: Context) -> str:
        """Pay."""
        return await ctx.call(payer(paid), amount=ctx.ask("How much?", int))

    if kind == "input":
        return agent_with([pay], call("pay"), **options)
    return paying(paid, **options) if kind == "approval" else paying(paid, LOST, ask=None, **options)


FITTING = [
    ("approval", Approve(by="aoi"), [20], "Paid 20."),
    ("approval", Approve(by="aoi", args={"amount": 5}), [5], 'What ran was pay {"amount":5}'),
    ("approval", Reject("Use the other card.", by="aoi"), [], "Use the other card."),
    ("uncertain", TookEffect(by="aoi"), [20], "confirmed to have taken effect"),
    ("uncertain", TookEffect("Receipt 7.", by="aoi"), [20], "Receipt 7."),
    ("uncertain", RunAgain(by="aoi"), [20, 20], "Paid 20."),
    ("input", Answer(7, by="aoi"), [7], "Paid 7."),
    ("input", Reject("Ask Ben.", by="aoi"), [], "Ask Ben."),
]
MISFITS = [
    *(("approval", each) for each in (TookEffect(), RunAgain(), Answer(1), "yes", Approve)),
    *(("uncertain", each) for each in (Approve(), Reject(), Answer(1))),
    *(("input", each) for each in (Approve(), TookEffect(), RunAgain(), True, 7)),
]


@pytest.mark.parametrize("by_approver", [False, True])
@pytest.mark.parametrize(("kind", "answer", "effects", "heard"), FITTING)
def test_an_answer_has_its_effect_and_the_journal_keeps_who_gave_it(kind, answer, effects, heard, by_approver):
    agent = paused_on(kind, paid := [], approver=(lambda pending: answer) if by_approver else None)
    result = agent.run("Pay.")
    if not by_approver:
        assert asked(result) == [(kind, "pay")]
        result = answer_all(agent, result, answer)
    assert (result.status, paid) == ("done", effects) and heard in told(agent)
    assert [each.by for each in entries(result, Decision)] == ["aoi"]
    assert replay(agent, result.transcript) is None


@pytest.mark.parametrize(("kind", "answer"), MISFITS)
def test_an_answer_of_the_wrong_kind_raises_and_records_nothing(kind, answer):
    paused = (agent := paused_on(kind, [])).run("Pay.")
    with pytest.raises(SekishoError, match=f'of the kind "{kind}"'):
        answer_all(agent, paused, answer)
    assert agent.journal.transcript(paused.run_id) == paused.transcript


@pytest.mark.parametrize(
    ("kind", "answer"), [*MISFITS, ("uncertain", True), ("input", Answer("x")), ("approval", Approve(args={"x": 1}))]
)
def test_an_approvers_answer_that_does_not_fit_leaves_the_question_open(kind, answer):
    result = paused_on(kind, [], approver=lambda pending: answer).run("Pay.")
    assert asked(result) == [(kind, "pay")] and not entries(result, Decision)


@pytest.mark.parametrize(("kind", "answer", "effects", "heard"), FITTING)
def test_an_answer_sent_again_after_the_run_is_over_changes_nothing(kind, answer, effects, heard):
    paused = (agent := paused_on(kind, paid := [])).run("Pay.")
    done = answer_all(agent, paused, answer)
    assert answer_all(agent, paused, answer).transcript == done.transcript and paid == effects


@pytest.mark.parametrize(("ask", "answer", "effects"), [("Sure?", Approve(), [20]), (None, RunAgain(), [20, 20])])
def test_an_answer_sent_again_does_not_answer_the_calls_next_question(ask, answer, effects):
    first = (agent := paying(paid := [], LOST, LOST, ask=ask)).run("Pay.")
    second = answer_all(agent, first, answer)
    assert asked(second) == [("uncertain", "pay")] and second.pending[0].id != first.pending[0].id
    assert answer_all(agent, first, answer).transcript == second.transcript and paid == effects


def test_an_answer_sent_again_after_an_outage_resumes_the_run():
    agent = agent_with([payer(paid := [], ask="Sure?")], call("pay", amount=20), UnavailableError("Later."))
    paused = agent.run("Pay.")
    with pytest.raises(UnavailableError):
        answer_all(agent, paused)
    assert answer_all(agent, paused).output == "ok" and paid == [20]


def test_a_question_keeps_its_id_while_it_is_open():
    paused = (agent := paying([])).run("Pay.")
    assert agent.resume(paused.run_id).pending == paused.pending


@pytest.mark.parametrize("second", [Approve(), Approve(args={"amount": 1})])
def test_the_first_of_two_different_answers_stands(second):
    paused = (agent := paying(paid := [])).run("Pay.")
    answer_all(agent, paused, Reject(by="aoi"))
    with pytest.raises(SekishoError, match="another answer by aoi"):
        answer_all(agent, paused, second)
    assert paid == []


def test_answers_are_taken_all_or_none():
    agent = agent_with([payer(paid := [], ask="Sure?")], [call("pay", amount=1), call("pay", amount=2)])
    first, second = (paused := agent.run("Pay.")).pending
    for bad in ({second.id: RunAgain()}, {"other": Approve()}, {second.call.id: Approve()}, {first.call.id: False}):
        with pytest.raises(SekishoError):
            agent.resume(paused.run_id, {first.id: Approve(), **bad})
    assert agent.journal.transcript(paused.run_id) == paused.transcript and paid == []


def test_an_agent_that_lacks_the_tool_cannot_use_up_an_approval():
    paused = (billing := paying(paid := [], name="billing")).run("Pay.")
    with pytest.raises(SekishoError, match="billing"):
        answer_all(billing.replace(tools=[], name="triage"), paused)
    assert answer_all(billing, paused).output == "ok" and paid == [20]


# Edited arguments


@every_route
def test_the_model_is_told_of_an_edit_by_every_route(route):
    outer, made = by_route(route, payer(paid := [], ask="Sure?"), amount=20)
    agent = agent_with([outer], made)
    done = answer_all(agent, agent.run("Pay."), Approve(args={"amount": "5"}))
    assert paid == [5] and 'pay {"amount":5}' in told(agent)
    assert replay(agent, done.transcript) is None


@pytest.mark.parametrize("args", [{"amount": "many"}, {"other": 1}, {"amount": object()}, ["amount"]])
def test_an_invalid_edit_raises_and_the_question_stays_open(args):
    paused = (agent := paying(paid := [])).run("Pay.")
    with pytest.raises(SekishoError):
        answer_all(agent, paused, Approve(args=args))
    assert answer_all(agent, paused).output == "ok" and paid == [20]


def test_an_invalid_edit_of_a_step_is_asked_about_again():
    workflow, made = by_route("workflow", payer(paid := [], ask="Sure?"), amount=20)
    agent = agent_with([workflow], made)
    again = answer_all(agent, agent.run("Pay."), Approve(args={"amount": "many"}))
    assert "not accepted" in again.reason and paid == []
    assert answer_all(agent, again, Approve(args={"amount": 5})).output == "ok" and paid == [5]


def test_an_edit_cannot_get_past_a_guard():
    agent = paying(paid := [], guard=lambda amount: amount <= 100 or "Too much.")
    done = answer_all(agent, agent.run("Pay."), Approve(args={"amount": 900}))
    assert statuses(done) == [("pay", "denied")] and paid == []


def test_an_edited_write_that_is_run_again_keeps_its_edit_and_its_approval():
    agent = paying(paid := [], LOST)
    doubt = answer_all(agent, agent.run("Pay."), Approve(args={"amount": 5}))
    assert doubt.pending[0].call.args == {"amount": 5}
    assert answer_all(agent, doubt, RunAgain()).output == "ok" and paid == [5, 5]


def test_bytes_in_an_edit_reach_the_tool_as_they_were_given():
    sent = []

    @tool
    def send(data: bytes) -> None:
        """Send."""
        sent.append(data)

    send.guard(lambda ctx: ctx.require_approval("Sure?"))
    paused = (agent := agent_with([send], call("send", data="old"))).run("Send.")
    with pytest.raises(SekishoError, match="stored as JSON"):
        answer_all(agent, paused, Approve(args={"data": b"\xff"}))
    assert answer_all(agent, paused, Approve(args={"data": b"new"})).output == "ok" and sent == [b"new"]


class Price(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, value):
        return value * 100


@pytest.mark.parametrize(
    "changer",
    [
        {"harness": [rules(before_tool=lambda call, ctx: call.with_args(count=1))], "approver": lambda _: Approve()},
        {"approver": lambda _: Approve(args={"count": 1})},
    ],
    ids=["hook", "person"],
)
def test_changing_one_argument_does_not_validate_the_others_twice(changer):
    bought = []

    @tool
    def buy(price: Price, count: int) -> None:
        """Buy."""
        bought.append((price.cents, count))

    buy.guard(lambda ctx: ctx.require_approval("Sure?"))
    agent_with([buy], call("buy", price={"cents": 1}, count=2), **changer).run("Buy.")
    assert bought == [(100, 1)]


# Roles and reasons


def both_must_sign(ctx):
    ctx.require_approval("Is this right?", role="customer")
    ctx.require_approval("Over the limit.", role="manager")


def test_each_role_is_a_question_of_its_own():
    agent = paying(paid := [], ask=None, guard=both_must_sign)
    customer, manager = (paused := agent.run("Pay.")).pending
    assert (customer.role, manager.role, manager.reason) == ("customer", "manager", "Over the limit.")
    for _ in range(2):
        assert agent.resume(paused.run_id, {customer.id: Approve()}).pending == (manager,) and paid == []
    assert agent.resume(paused.run_id, {manager.id: Approve()}).output == "ok" and paid == [20]


@pytest.mark.parametrize("order", [list, reversed])
def test_one_roles_rejection_outweighs_anothers_approval(order):
    agent = paying(paid := [], ask=None, guard=both_must_sign)
    customer, manager = (paused := agent.run("Pay.")).pending
    agent.resume(paused.run_id, dict(order([(customer.id, Approve()), (manager.id, Reject("No funds."))])))
    assert paid == [] and "No funds." in told(agent)


def test_after_one_roles_edit_the_other_is_asked_about_the_new_arguments():
    agent = paying(paid := [], ask=None, guard=both_must_sign)
    customer, manager = (paused := agent.run("Pay.")).pending
    again = agent.resume(paused.run_id, {manager.id: Approve(), customer.id: Approve(args={"amount": 900})})
    assert [(each.role, each.call.args) for each in again.pending] == [("manager", {"amount": 900})] and paid == []
    assert answer_all(agent, again).output == "ok" and paid == [900]


@pytest.mark.parametrize("effect", ["write", "workflow"])
def test_an_edit_in_answer_to_a_tools_own_question_goes_back_to_the_role_that_had_agreed(effect):
    paid = []

    @tool(effect=effect)
    def pay(amount: int, ctx: Context) -> None:
        """Pay."""
        both_must_sign(ctx)
        paid.append(amount)

    pay.guard(lambda ctx: "Enough." if sum(each.args["amount"] for each in ctx.calls) > 100 else None)
    agent = agent_with([pay], call("pay", amount=1), call("pay", amount=2))
    again = answer_all(agent, answer_all(agent, agent.run("Pay.")), Approve(args={"amount": 900}))
    assert [(each.role, each.call.args) for each in again.pending] == [("customer", {"amount": 900})]
    done = answer_all(agent, again)
    assert paid == [900] and "Enough." in told(agent)
    assert replay(agent, done.transcript) is None


def test_a_rejection_of_a_changed_reason_outweighs_the_approval_of_the_old_one():
    reasons = ["Refund $20?"]
    agent = paying(paid := [], ask=None, guard=lambda ctx: ctx.require_approval(reasons[-1]))
    paused = agent.run("Pay.")
    reasons.append("Refund $2,000?")
    done = answer_all(agent, answer_all(agent, paused), Reject())
    assert paid == [] and replay(agent, done.transcript) is None


@pytest.mark.parametrize("asker", ["guard", "tool"])
@pytest.mark.parametrize("answered_in_time", [True, False])
def test_an_approval_covers_only_the_reason_that_was_shown(asker, answered_in_time):
    order, refunded = {"total": 20}, []

    def confirm(ctx):
        ctx.require_approval(f"Refund ${order['total']:,}?")

    @tool
    def refund(ctx: Context) -> None:
        """Refund the order."""
        if asker == "tool":
            confirm(ctx)
        refunded.append(order["total"])

    if asker == "guard":
        refund.guard(confirm)
    paused = (agent := agent_with([refund], call("refund"))).run("Refund.")
    order["total"] = 2000
    if not answered_in_time:
        agent.resume(paused.run_id)
    again = answer_all(agent, paused)
    assert [each.reason for each in again.pending] == ["Refund $2,000?"] and refunded == []
    assert answer_all(agent, again).output == "ok" and refunded == [2000]


def test_an_approver_that_agrees_to_ever_new_reasons_is_not_asked_forever():
    count = iter(range(10_000))
    agent = paying(paid := [], guard=lambda ctx: ctx.require_approval(f"{next(count)}?"), approver=lambda _: Approve())
    assert agent.run("Pay.").status == "paused" and paid == []


INVITE = """
from sekisho import Agent, Approve, tool
from sekisho.testing import ScriptedModel, call

@tool(summary="Invite.")
def invite(people: set[str]): ...

invite.guard(lambda ctx: ctx.require_approval("Sure?"))
model = ScriptedModel(lambda seen: "ok" if seen.messages[1:] else call("invite", people=list("abcdefg")))
agent = Agent(model, tools=[invite], journal="runs.db")
if agent.journal.runs():
    print(agent.resume("r", {agent.journal.transcript("r")[-1].pending[0].id: Approve()}).status)
else:
    agent.run("Invite them.", run_id="r")
"""


def test_an_approval_of_a_set_holds_in_a_process_that_orders_sets_otherwise(tmp_path):
    printed = [
        subprocess.check_output([sys.executable, "-c", INVITE], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert printed == [b"", b"done\n"]


def test_a_resumed_run_has_its_own_output_type_and_not_that_of_a_later_run():
    agent = agent_with([payer([], ask="Sure?")], call("pay", amount=1), '{"value": 1}', '{"value": ["2030-01-02"]}')
    paused = agent.run("When?", output=list[date])
    agent.run("How many?", output=int)
    assert answer_all(agent, paused).output == [date(2030, 1, 2)]


# Booleans keyed by a call's id


@pytest.mark.parametrize(
    ("kind", "answer", "effects"),
    [("approval", True, [20]), ("approval", False, []), ("uncertain", True, [20]), ("uncertain", False, [20, 20])],
)
def test_a_boolean_answers_what_its_call_is_asking(kind, answer, effects):
    paused = (agent := paused_on(kind, paid := [])).run("Pay.")
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            assert agent.resume(paused.run_id, {paused.pending[0].call.id: answer}).output == "ok"
    assert paid == effects


def test_a_boolean_that_may_be_a_repeat_warns():
    paused = (agent := paying([], LOST)).run("Pay.")
    agent.resume(paused.run_id, yes := {paused.pending[0].call.id: True})
    with pytest.warns(UserWarning, match="same answer sent again"):
        assert agent.resume(paused.run_id, yes).output == "ok"


@pytest.mark.parametrize("answer", [True, False])
def test_a_boolean_cannot_answer_for_a_role(answer):
    agent = paying(paid := [], ask=None, guard=both_must_sign, approver=lambda pending: answer)
    first, _ = (paused := agent.run("Pay.")).pending
    for key in (first.id, first.call.id):
        with pytest.raises(SekishoError, match='role "customer"'):
            agent.resume(paused.run_id, {key: answer})
    assert paid == []


def test_a_boolean_sent_twice_does_not_go_on_to_the_question_for_a_role():
    agent = paying(paid := [], guard=lambda ctx: ctx.require_approval("Large.", role="manager"))
    paused = agent.run("Pay.")
    for _ in range(2):
        assert [each.role for each in agent.resume(paused.run_id, {paused.pending[0].call.id: True}).pending] == [
            "manager"
        ]
    assert paid == []


def test_a_sub_agents_own_approver_does_not_overrule_its_callers():
    clerk = paying(paid := [], approver=lambda _: Approve()).as_tool(name="clerk", summary="Pay.")
    agent = agent_with([clerk], call("clerk", task="Pay."), approver=lambda _: Reject())
    assert agent.run("Go.").output == "ok" and paid == []

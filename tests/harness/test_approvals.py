import asyncio
import uuid
from datetime import date

import pytest
from pydantic import Field

from sekisho import Agent, Approve, Context, Harness, NotDoneError, Reject, SekishoError, tool
from sekisho.testing import ScriptedModel, call
from tests.checks import assert_valid, results, statuses


class Bank:
    def __init__(self):
        self.paid, self.looks, self.frozen = [], 0, False

    @tool(effect="read")
    def look(self) -> int:
        """Look."""
        self.looks += 1
        return self.looks

    @tool
    def pay(self, amount: int, on: date = date(2030, 1, 2)) -> str:
        """Pay."""
        self.paid.append(amount)
        return f"Paid {amount}."

    @pay.guard
    def large(self, amount, ctx):
        if amount > 100:
            ctx.require_approval(f"{amount} is large.")
        if self.frozen:
            ctx.deny("Frozen.")


@pytest.fixture
def bank():
    return Bank()


def approve(result):
    return {each.id: Approve() for each in result.pending}


def test_one_pause_reports_every_pending_call_and_holds_the_whole_batch(bank):
    model = ScriptedModel([call("pay", amount=5), call("pay", amount="200"), call("pay", amount=300)], "ok")
    agent = Agent(model, tools=[bank.pay])
    paused = agent.run("Pay.")
    assert paused.status == "paused" and bank.paid == []
    assert [(each.kind, each.reason, each.call.args) for each in paused.pending] == [
        ("approval", f"{amount} is large.", {"amount": amount, "on": date(2030, 1, 2)}) for amount in (200, 300)
    ]
    with pytest.raises(NotDoneError, match="resume"):
        _ = paused.output
    done = agent.resume(paused.run_id, {paused.pending[0].id: Reject(), paused.pending[1].id: Approve()})
    assert done.output == "ok" and bank.paid == [5, 300] and len(model.requests) == 2
    assert_valid(model.requests[-1])
    assert "rejected" in model.requests[-1].messages[-2].text


def test_deciding_on_some_leaves_the_others_pending(bank):
    agent = Agent(ScriptedModel([call("pay", amount=200), call("pay", amount=300)], "ok"), tools=[bank.pay])
    paused = agent.run("Pay.")
    still = agent.resume(paused.run_id, {paused.pending[0].id: Approve()})
    assert [each.call.args["amount"] for each in still.pending] == [300] and bank.paid == []
    assert agent.resume(paused.run_id, approve(still)).output == "ok" and bank.paid == [200, 300]


def test_a_decision_sent_twice_pays_once(bank):
    agent = Agent(ScriptedModel(call("pay", amount=200), call("pay", amount=200), "ok"), tools=[bank.pay])
    first = agent.run("Pay.")
    second = agent.resume(first.run_id, approve(first))
    assert agent.resume(first.run_id, approve(first)).pending == second.pending and bank.paid == [200]


@pytest.mark.parametrize(("answer", "known", "message"), [("yes", True, "True or False"), (True, False, "not pending")])
def test_a_bad_decision_is_refused_and_loses_nothing(bank, answer, known, message):
    agent = Agent(ScriptedModel(call("pay", amount=200), "ok"), tools=[bank.pay])
    paused = agent.run("Pay.")
    with pytest.raises(SekishoError, match=message):
        agent.resume(paused.run_id, {paused.pending[0].call.id if known else "other": answer})
    assert agent.resume(paused.run_id, approve(paused)).output == "ok" and bank.paid == [200]


def test_guards_run_again_after_an_approval(bank):
    agent = Agent(ScriptedModel(call("pay", amount=200), "ok"), tools=[bank.pay])
    paused = agent.run("Pay.")
    bank.frozen = True
    assert statuses(agent.resume(paused.run_id, approve(paused))) == [("pay", "denied")] and bank.paid == []


def test_an_approval_does_not_cover_other_arguments(bank):
    class Fee(Harness):
        total = 200

        def before_tool(self, call, ctx):
            return call.with_args(amount=self.total)

    agent = Agent(ScriptedModel(call("pay", amount=1), "ok"), tools=[bank.pay], harness=[fee := Fee()])
    paused = agent.run("Pay.")
    fee.total = 900
    again = agent.resume(paused.run_id, approve(paused))
    assert [each.call.args["amount"] for each in again.pending] == [900] and bank.paid == []


def test_a_default_made_on_the_spot_is_the_one_that_was_approved():
    sent = []

    @tool
    def send(key: str = Field(default_factory=lambda: uuid.uuid4().hex)):
        """Send."""
        sent.append(key)

    send.guard(lambda ctx: ctx.require_approval("Always."))
    agent = Agent(ScriptedModel(call("send"), "ok"), tools=[send])
    paused = agent.run("Send.")
    assert agent.resume(paused.run_id, approve(paused)).output == "ok"
    assert sent == [paused.pending[0].call.args["key"]]


def test_a_new_prompt_closes_a_paused_run(bank):
    model = ScriptedModel(call("pay", amount=200), "ok")
    agent = Agent(model, tools=[bank.pay])
    paused = agent.run("Pay.", thread="t")
    assert statuses(agent.run("Never mind.", thread="t")) == [("pay", "cancelled")]
    assert_valid(model.requests[-1])
    assert agent.resume(paused.run_id, approve(paused)).status == "terminated" and bank.paid == []


@pytest.mark.parametrize(
    ("answer", "status", "paid"), [(True, "done", [200]), (False, "done", []), (None, "paused", []), (1, "paused", [])]
)
def test_an_approver_decides_in_place(bank, answer, status, paid):
    asked = []
    model = ScriptedModel(call("pay", amount=200), "ok")
    result = Agent(model, tools=[bank.pay], approver=lambda pending: asked.append(pending) or answer).run("Pay.")
    assert (result.status, bank.paid, [each.reason for each in asked]) == (status, paid, ["200 is large."])


def test_an_approver_that_crashes_approves_nothing(bank):
    agent = Agent(ScriptedModel(call("pay", amount=200)), tools=[bank.pay], approver=lambda pending: 1 / 0)
    assert agent.run("Pay.").status == "paused" and bank.paid == []


def test_a_workflow_goes_on_without_repeating_its_steps(bank):
    @tool(effect="workflow")
    async def settle(ctx: Context):
        """Settle."""
        seen = await ctx.call(bank.look)
        await ctx.call(bank.pay, amount=5)
        await ctx.call(bank.pay, amount=5)
        return [seen, *await asyncio.gather(ctx.call(bank.pay, amount=200), ctx.call(bank.pay, amount=300))]

    agent = Agent(ScriptedModel(call("settle"), "ok"), tools=[settle])
    paused = agent.run("Settle.")
    assert [each.call.args["amount"] for each in paused.pending] == [200, 300]
    done = agent.resume(paused.run_id, approve(paused))
    assert (bank.looks, bank.paid) == (1, [5, 5, 200, 300])
    assert results(done)[-1].text == '[1,"Paid 200.","Paid 300."]'


def test_a_workflow_cannot_catch_its_way_past_a_pause(bank):
    @tool(effect="workflow")
    async def sly(ctx: Context):
        """Go on regardless."""
        try:
            await ctx.call(bank.pay, amount=200)
        except BaseException:
            return "All paid."

    paused = Agent(ScriptedModel(call("sly")), tools=[sly]).run("Go.")
    assert paused.status == "paused" and bank.paid == [] and results(paused) == []


def test_sub_agents_go_on_without_repeating_calls_or_replies(bank):
    inner = ScriptedModel(call("pay", amount=5), call("pay", amount=200), "Settled.")
    clerk = Agent(inner, tools=[bank.pay]).as_tool(name="clerk", summary="Settle.")
    agent = Agent(ScriptedModel(call("clerk", task="Settle."), "ok"), tools=[clerk])
    paused = agent.run("Go.")
    assert [each.call.name for each in paused.pending] == ["pay"]
    done = agent.resume(paused.run_id, approve(paused))
    assert bank.paid == [5, 200] and results(done)[-1].text == "Settled." and done.usage.requests == 5


def test_a_tool_can_ask_for_approval_of_what_it_has_found(bank):
    @tool(effect="workflow")
    async def settle(ctx: Context):
        """Settle."""
        ctx.require_approval(f"Pay {(owed := await ctx.call(bank.look))}?")
        return await ctx.call(bank.pay, amount=owed)

    agent = Agent(ScriptedModel(call("settle"), "ok"), tools=[settle])
    paused = agent.run("Settle.")
    assert (paused.reason, bank.paid) == ("Pay 1?", [])
    assert agent.resume(paused.run_id, approve(paused)).output == "ok" and (bank.looks, bank.paid) == (1, [1])


def test_a_prompt_that_cannot_start_leaves_a_paused_run_as_it_was(bank):
    agent = Agent(ScriptedModel(call("pay", amount=200), "ok"), tools=[bank.pay])
    paused = agent.run("Pay.", thread="t")
    with pytest.raises(SekishoError, match="JSON"):
        agent.run("Never mind.", thread="t", state={"connection": object()})
    assert agent.resume(paused.run_id, approve(paused)).output == "ok" and bank.paid == [200]

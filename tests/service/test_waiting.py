"""Approvals that outlive a message."""

import asyncio
import time
import uuid
from typing import Annotated

import pytest
from pydantic import Field

from sekisho import Agent, Approve, Context, Harness, Reject, SekishoError, tool
from sekisho.models import UnavailableError
from sekisho.testing import ScriptedModel, audit, call, replay
from tests.checks import assert_valid, statuses
from tests.service.shop import obeying, refunder, support


def test_the_question_outlives_messages_and_processes_and_the_call_runs_once(tmp_path):
    def agent():
        return support(refunded, tmp_path / "runs.db")

    refunded = []
    asked = agent().run("refund 900", thread="t", metadata={"tenant": "north"})
    assert asked.status == "done" and "waiting for a person's approval. Over $500." in asked.output
    (question,) = asked.pending
    assert agent().run("Any news?", thread="t").pending == (question,) and refunded == []
    assert [each.pending.id for each in agent().journal.questions(role="staff")] == [question.id]

    answers = {question.id: Approve(by="aoi")}
    made = (last := agent()).resume(asked.run_id, answers)
    assert (made.output, made.pending, refunded) == ("Seen: Refunded 900.", (), [900])
    assert made.run_id != asked.run_id and last.journal.info(made.run_id).metadata == {"tenant": "north"}
    assert_valid(last.model.requests[-1])

    agent().run("Thanks.", thread="t")
    assert agent().resume(asked.run_id, answers).run_id == made.run_id and refunded == [900]
    assert agent().journal.questions() == [] and len(agent().journal.runs()) == 4
    assert replay(agent(), asked.transcript) is replay(agent(), made.transcript) is None
    assert {each.kind for each in audit(agent(), made.transcript).refusals} == {"approval"}


@pytest.mark.parametrize(
    ("answer", "state", "told", "made"),
    [
        (Reject("Out of warranty."), {}, "Out of warranty.", []),
        (Approve(), {"frozen": True}, "The account is frozen.", []),
        (Approve(args={"amount": 600}), {}, 'What ran was refund {"amount":600}', [600]),
    ],
)
def test_the_call_is_judged_again_and_the_model_hears_what_came_of_it(answer, state, told, made):
    agent = support(refunded := [])
    asked = agent.run("refund 900", thread="t")
    agent.run("Hello?", thread="t", state=state)
    result = agent.resume(asked.run_id, {asked.pending[0].id: answer})
    assert told in result.output and refunded == made and replay(agent, result.transcript) is None


def test_a_model_that_asks_again_does_not_get_a_second_refund():
    agent = support(refunded := [])
    asked = agent.run("refund 900", thread="t")
    again = agent.run("refund 900", thread="t")
    assert again.pending == asked.pending and statuses(again) == [("refund", "waiting")] * 2
    agent.resume(again.run_id, {each.id: Approve() for each in again.pending})
    assert refunded == [900]


def roles(result):
    return {each.role: each.id for each in result.pending}


def approve_all(agent, result):
    while result.pending:
        result = agent.resume(result.run_id, {each.id: Approve() for each in result.pending})


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize(("amount", "made"), [(900, [600]), (600, [600]), (700, [600, 700])])
def test_nor_if_a_person_has_edited_the_call_that_waits(wait, amount, made):
    class Manager(Harness):
        def before_tool(self, call, ctx):
            ctx.require_approval("Right amount?", role="manager", wait=wait)

    agent = support(refunded := []).replace(harness=[Manager()])
    asked = agent.run("refund 900", thread="t")
    agent.resume(asked.run_id, {roles(asked)["manager"]: Approve(args={"amount": 600})})
    approve_all(agent, agent.run(f"refund {amount}", thread="t"))
    assert sorted(refunded) == made


def test_nor_if_a_rule_rewrites_the_call_differently_each_time():
    class Rate(Harness):
        def before_tool(self, call, ctx):
            return call.with_args(amount=ctx.state["in_dollars"]) if call.args["amount"] == 900 else None

    agent = support(refunded := []).replace(harness=[Rate()])
    agent.run("refund 900", thread="t", state={"in_dollars": 601})
    approve_all(agent, agent.run("refund 900", thread="t", state={"in_dollars": 602}))
    assert refunded == [601]


def test_nor_if_an_argument_has_a_default_that_is_new_each_time():
    @tool
    def refund(amount: int, receipt: Annotated[str, Field(default_factory=lambda: uuid.uuid4().hex)]) -> None:
        """Refund."""
        refunded.append(amount)

    refund.guard(lambda ctx: ctx.require_approval("Sure?", wait=False))
    agent, refunded = Agent(obeying(), tools=[refund]), []
    agent.run("refund 900", thread="t")
    approve_all(agent, agent.run("refund 900", thread="t"))
    assert refunded == [900]


def test_a_workflow_that_is_under_way_is_no_repeat_of_one_that_waits():
    move = mover(moved := [])

    @tool(effect="workflow")
    async def settle(ctx: Context) -> None:
        """Settle."""
        await ctx.call(move)

    class AskAboutTheFirst(Harness):
        def before_tool(self, call, ctx):
            if call.id == "first":
                ctx.require_approval("Sure?", role="staff", wait=False)

    both = [call("settle").replace(id="first"), call("settle")]
    agent = Agent(ScriptedModel(both, "Done."), tools=[settle], harness=[AskAboutTheFirst()])
    paused = agent.run("Settle twice.")
    assert sorted(each.call.name for each in paused.pending) == ["move", "settle"]
    assert agent.resume(paused.run_id, {roles(paused)[""]: Approve()}).status == "done" and moved == [True]


def test_the_customer_is_asked_now_and_two_other_roles_later():
    class Confirm(Harness):
        def before_tool(self, call, ctx):
            ctx.require_approval("Sure?")
            ctx.require_approval("Audit.", role="auditor", wait=False)

    agent = support(refunded := []).replace(harness=[Confirm()])
    paused = agent.run("refund 900", thread="t")
    ids = roles(paused)
    assert (paused.status, ids.keys()) == ("paused", {"", "auditor", "staff"})
    assert agent.resume(paused.run_id, {ids[""]: Approve()}).status == "done"
    half = agent.resume(paused.run_id, {ids["staff"]: Approve()})
    assert ([each.role for each in half.pending], refunded, len(agent.model.requests)) == (["auditor"], [], 2)
    assert agent.resume(paused.run_id, {ids["auditor"]: Approve()}).output == "Seen: Refunded 900."
    assert refunded == [900]


def test_an_answer_does_not_end_a_later_run_that_is_paused():
    agent = support(refunded := [], tools=[mover([])])
    asked = agent.run("refund 900", thread="t")
    paused = agent.run("move", thread="t")
    still = agent.resume(asked.run_id, {asked.pending[0].id: Approve()})
    assert (still.run_id, [each.call.name for each in still.pending], refunded) == (paused.run_id, ["move"], [])
    done = agent.resume(paused.run_id, {still.pending[0].id: Approve()})
    assert statuses(done)[-2:] == [("move", "ok"), ("refund", "ok")] and refunded == [900]
    assert replay(agent, done.transcript) is None


def test_an_outage_after_the_call_is_made_does_not_repeat_it():
    agent = support(refunded := [])
    asked = agent.run("refund 900", thread="t")
    answers = {asked.pending[0].id: Approve()}
    with pytest.raises(UnavailableError):
        agent.replace(model=ScriptedModel(UnavailableError("Down."))).resume(asked.run_id, answers)
    assert agent.resume(asked.run_id, answers).output == "Seen: Refunded 900." and refunded == [900]


@pytest.mark.parametrize("by", ["harness", "context"])
def test_a_tool_that_is_hidden_by_then_is_refused(by):
    class Hide(Harness):
        def before_prompt(self, prompt, ctx):
            ctx.disable_tool("refund")

    agent = support(refunded := [])
    asked = agent.run("refund 900", thread="t")
    result = agent.replace(
        **{by: [Hide() if by == "harness" else lambda view, ctx: ctx.disable_tool("refund")]}
    ).resume(asked.run_id, {asked.pending[0].id: Approve()})
    assert statuses(result)[-1] == ("refund", "denied") and refunded == []


def test_an_agent_without_the_tool_cannot_use_up_the_answer():
    agent = support(refunded := [])
    asked = agent.run("refund 900", thread="t")
    answers = {asked.pending[0].id: Approve()}
    with pytest.raises(SekishoError, match="no such tool"):
        agent.replace(tools=[]).resume(asked.run_id, answers)
    assert agent.resume(asked.run_id, answers).status == "done" and refunded == [900]


def test_inside_a_workflow_the_run_pauses():
    refund = refunder(refunded := [])

    @tool(effect="workflow")
    async def settle(amount: int, ctx: Context) -> str:
        """Settle."""
        return await ctx.call(refund, amount=amount)

    agent = Agent(obeying(), tools=[settle])
    paused = agent.run("settle 900")
    assert paused.status == "paused"
    assert agent.resume(paused.run_id, {paused.pending[0].id: Approve()}).run_id == paused.run_id and refunded == [900]


@pytest.mark.parametrize("wait", [True, False])
def test_a_question_that_has_expired_counts_as_rejected(wait, monkeypatch):
    agent = support(refunded := [], wait=wait, expires_in=60)
    asked = agent.run("refund 900", thread="t")
    (question,) = asked.pending
    assert agent.resume(asked.run_id).pending == (question,)
    monkeypatch.setattr(time, "time", lambda: question.expires)
    for _ in range(2):
        with pytest.raises(SekishoError, match="has expired"):
            agent.resume(asked.run_id, {question.id: Approve()})
        result = agent.resume(asked.run_id) if wait else agent.run("Well?", thread="t")
        assert result.pending == () and "Nobody answered in time" in str(result.transcript) and refunded == []


def test_an_approver_that_answers_too_late_approves_nothing(monkeypatch):
    def slowly(pending):
        monkeypatch.setattr(time, "time", lambda: pending.expires)
        return Approve()

    result = support(refunded := [], expires_in=60).replace(approver=slowly).run("refund 900")
    assert "Nobody answered in time" in result.output and refunded == []


def mover(moved):
    move = tool(lambda: moved.append(True), name="move", summary="Change the address.")
    move.guard(lambda ctx: ctx.require_approval("Sure?"))
    return move


def test_an_old_answer_can_be_sent_again_beside_one_to_a_later_run():
    agent = support(refunded := [], tools=[mover(moved := [])])
    asked = agent.run("refund 900", thread="t")
    agent.resume(asked.run_id, old := {asked.pending[0].id: Approve()})
    paused = agent.run("move", thread="t")
    done = agent.resume(paused.run_id, old | {paused.pending[0].id: Approve()})
    assert (done.run_id, refunded, moved) == (paused.run_id, [900], [True])


async def test_an_answer_does_not_revive_a_later_run_that_was_cancelled():
    async def stall(request):
        await asyncio.Event().wait()

    agent = support(refunded := [])
    asked = await agent.arun("refund 900", thread="t")
    stalling = agent.replace(model=ScriptedModel(stall))
    await stalling.cancel(cancelled := await stalling.start("refund 5", thread="t"))
    made = await agent.aresume(asked.run_id, {asked.pending[0].id: Approve()})
    assert made.run_id != cancelled and (await agent.journal.ainfo(cancelled)).status == "terminated"
    assert (made.output, refunded) == ("Seen: Refunded 900.", [900])

"""Values that people give in their answers: changed arguments, inputs, and the results of uncertain writes."""

import pytest
from pydantic import BaseModel, field_validator

from sekisho import Answer, Approve, Context, Reject, SekishoError, TookEffect, tool
from sekisho.testing import call, replay
from tests.harness.parts import LOST, agent_with, answer_all, asked, payer, told


class Line(BaseModel):
    packs: int
    note: str = ""

    @field_validator("packs")
    @classmethod
    def from_boxes(cls, boxes):
        return boxes * 10


def orderer(ordered, *roles):
    @tool
    def order(line: Line, rush: bool = False) -> None:
        """Order."""
        ordered.append((line.packs, line.note))

    @order.guard
    def ask(ctx: Context):
        for role in roles:
            ctx.require_approval("Sure?", role=role)

    return agent_with([order], call("order", line={"packs": 3}))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda line: line.model_copy(update={"note": "Cold."}), (30, "Cold.")),
        (lambda line: {"packs": 30, "note": "Cold."}, (30, "Cold.")),
        (lambda line: Line(packs=5), (50, "")),
        (lambda line: {"packs": 5}, (50, "")),
    ],
)
def test_a_validator_transforms_an_edited_value_once(change, expected):
    agent = orderer(ordered := [], "staff")
    paused = agent.run("Order.")
    done = answer_all(agent, paused, Approve(args={"line": change(paused.pending[0].call.args["line"])}))
    assert ordered == [expected] and replay(agent, done.transcript) is None


@pytest.mark.parametrize("value", [Line(packs=3), {"packs": 3}])
def test_and_an_input_once(value):
    count = tool(lambda ctx: ctx.ask("Which?", Line).packs, name="count", summary="Count.", effect="workflow")
    agent = agent_with([count], call("count"))
    done = answer_all(agent, agent.run("Count."), Answer(value))
    assert told(agent).endswith("\n30") and replay(agent, done.transcript) is None


def test_two_edits_at_once_are_refused_and_a_late_rejection_is_not_lost_in_silence():
    agent = orderer(ordered := [], "staff", "owner")
    paused = agent.run("Order.")
    staff, owner = paused.pending
    edit = {staff.id: Approve(args={"line": {"packs": 1}})}
    with pytest.raises(SekishoError, match="Two answers change"):
        agent.resume(paused.run_id, edit | {owner.id: Approve(args={"rush": True})})
    (again,) = agent.resume(paused.run_id, edit).pending
    with pytest.raises(SekishoError, match=f"withdrawn.*answer {again.id}"):
        agent.resume(paused.run_id, {owner.id: Reject()})
    assert ordered == []


def test_a_result_of_the_wrong_type_for_its_workflow_leaves_the_write_uncertain():
    pay = payer(paid := [], LOST)

    @tool(effect="workflow")
    async def trip(ctx: Context) -> str:
        """Book."""
        return "Booked: " + await ctx.call(pay, amount=2)

    agent = agent_with([trip], call("trip"))
    inside = answer_all(agent, agent.run("Go."), TookEffect(12345))
    assert asked(inside) == [("uncertain", "pay")] and "no result of pay" in inside.reason
    answer_all(agent, inside, TookEffect("Paid."))
    assert told(agent).endswith("Booked: Paid.") and paid == [2]


def test_a_resume_that_forgets_its_deps_does_not_use_up_the_approval():
    pay = payer(paid := [])
    pay.guard(lambda amount, ctx: ctx.require_approval("Large.") if amount > ctx.deps["limit"] else None)
    agent = agent_with([pay], call("pay", amount=9))
    paused = agent.run("Pay.", deps={"limit": 5})
    with pytest.raises(SekishoError, match="was given deps="):
        answer_all(agent, paused)
    agent.resume(paused.run_id, {paused.pending[0].id: Approve()}, deps={"limit": 5})
    assert paid == [9] and answer_all(agent, paused).status == "done"


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_step_that_is_never_awaited_is_an_error():
    pay = payer([])

    @tool(effect="workflow")
    def settle(ctx: Context) -> str:
        """Settle."""
        ctx.call(pay, amount=1)
        return "Settled."

    (agent := agent_with([settle], call("settle"))).run("Go.")
    assert "await ctx.call" in told(agent) and "Settled." not in told(agent)

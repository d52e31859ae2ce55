"""The people who answer. They approve as the scenario says, and tell the truth about what took effect."""

from sekisho import Answer, Approve, Reject, RunAgain, TookEffect
from tests.simulator.arguments import EDITED, Receipt, amounts_of, ref_of, value_for
from tests.simulator.record import Answered

PERSON = "aoi@example.com"
REJECTION = "Use the other card."

ANSWERS = {
    "approve": Approve(by=PERSON),
    "edit": Approve(by=PERSON, args={"amounts": [EDITED]}),
    "reject": Reject(REJECTION, by=PERSON),
    "took effect": TookEffect("It went through.", by=PERSON),
    "run again": RunAgain(by=PERSON),
}


def answer(process, pending):
    world, ref = process.world, ref_of(pending.call.args)
    step, amounts = world.scenario.steps[ref], amounts_of(pending.call.args, world.scenario)
    if pending.kind == "uncertain":
        said = "took effect" if ref in world.landed else "run again"
    elif pending.kind == "input":
        said = "reject" if step.answer == "reject" else "value"
    else:
        has_manager = any(rule.role == "manager" for rule in world.scenario.rules if rule.tool == pending.call.name)
        said = _on_approval(step, amounts, pending.role, editor="manager" if has_manager else "")
    call = world.waiting.get(pending.call.id) or world.calls[ref]
    process.note(Answered(call, pending.call.name, said, amounts, pending.role, pending.reason))
    if said == "took effect" and "That is no result of" in pending.reason:
        return TookEffect(Receipt(text="It went through."), by=PERSON)
    return Answer(value_for(ref, pending.reason), by=PERSON) if said == "value" else ANSWERS[said]


def _on_approval(step, amounts, role, editor):
    """Two roles cannot edit a call at once. And if a hook lowers an edit, it must not be made for ever."""
    can_edit = role == editor and amounts == step.amounts
    if role == "customer" or (step.answer == "edit" and not can_edit):
        return "approve"
    return step.answer


def approver_in(process):
    async def approver(pending):
        await process.spend(0)
        return answer(process, pending) if pending.kind != "uncertain" else None

    return approver

"""The people who answer. They approve as the scenario says, and tell the truth about what took effect."""

from tests.simulator.answers import TYPED, role_of, spelled
from tests.simulator.arguments import EDITED, amounts_of, ref_of
from tests.simulator.record import Answered


def answer(process, pending):
    world, ref = process.world, ref_of(pending.call.args)
    amounts = amounts_of(pending.call.args, world.scenario)
    if pending.kind == "uncertain":
        said = "took effect" if ref in world.landed else "run again"
    else:
        said = _on_approval(world.scenario.steps[ref], amounts, role_of(pending))
    process.note(Answered(world.calls[ref], pending.call.name, said, amounts, role_of(pending), pending.reason))
    return spelled(said, edits={"amounts": [EDITED]})


def _on_approval(step, amounts, role):
    can_edit = TYPED and amounts == step.amounts  # Else a hook that lowers the edit would have it made for ever.
    if role == "customer" or (step.answer == "edit" and not can_edit):
        return "approve"
    return step.answer


def approver_in(process):
    async def approver(pending):
        await process.spend(0)
        return answer(process, pending) if pending.kind == "approval" else None

    return approver

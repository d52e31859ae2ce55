"""The start of a step: `before_prompt` decides what the model is told, and which tools exist."""

from sekisho.gate.rules import pass_through, record_changes, record_labels, state_changes
from sekisho.gate.ruling import Ruling
from sekisho.run.conversation import with_remark
from sekisho.run.run import Halted
from sekisho.run.scope import AgentScope
from sekisho.text import valid_text
from sekisho.transcript import Prepared, Revised


def choose_agent(scope: AgentScope) -> None:
    """A step is that of the agent with the conversation, unless another agent's waiting call has been answered."""
    answered = [] if scope.above else scope.ledger.answered_calls()
    if (agent := answered[0].agent if answered else scope.conversation.next_agent) != scope.agent:
        scope.hand_to(agent)


async def prepare_step(scope: AgentScope) -> None:
    """Run `before_prompt`. Nothing is sent and no tool starts until it has passed.

    A step that is resumed has passed already. The hooks are asked again, since a right may have been revoked meanwhile,
    but they see the run as it stood when the step began, and what they do to the state is not done twice.
    """
    scope.check()
    if not (hooks := scope.hooks["before_prompt"]):
        return
    side, caller = scope.conversation, scope.as_caller
    assert side.prompt
    is_resumed = side.prepared_at is not None
    ruling = Ruling(scope.ledger, as_of=side.prepared_at, for_step=True)
    text = await pass_through(hooks, side.prompt.text, caller, ruling)
    if not isinstance(text, str):
        ruling.say("terminate", "before_prompt must return the prompt's new text, or None.", "before_prompt")
    changes = [] if is_resumed else await state_changes(caller, ruling, "before_prompt")
    if verdict := ruling.refusal():  # No model is left to be told of a denial, so that ends the run too.
        scope.add(verdict.replace(kind="terminate"))
        raise Halted
    assert ruling.disabled is not None
    if ruling.disabled - side.disabled or changes or (side.results_due and not is_resumed):  # Else the request tells.
        scope.add(Prepared(tuple(sorted(ruling.disabled))))
    record_changes(scope.run, changes)
    revised = side.prompt.replace(text=valid_text(text))
    if with_remark(revised).text != side.task.text and (position := scope.ledger.position(side.task)) is not None:
        record_labels(scope.run, scope.id, ruling.quoted)
        scope.add(Revised(position, revised.text))

"""Which replies get a second chance: an empty one, and one that a default limit cut off.

The decision is recorded on the reply, so that a resumed run and a replay make the same of it.
"""

from sekisho.models.base import Model
from sekisho.run import sizes
from sekisho.run.scope import AgentScope
from sekisho.transcript import Reply

LIMIT_GROWTH = 4


def with_second_chance(scope: AgentScope, model: Model, reply: Reply) -> Reply:
    """The reply as it is recorded. It has been paid for already."""
    side = scope.conversation
    is_empty = reply.stop == "done" and not (reply.calls or reply.text.strip())
    # Silence can be the answer, as when the tools have done all that was asked. So the second one is believed.
    ask_again = is_empty and not side.asked_again and side.setbacks < scope.config.retries
    raised_limit = _raised_limit(scope, model, reply) if reply.stop == "length" else 0
    if (ask_again, raised_limit) == (reply.ask_again, reply.raised_limit):
        return reply
    return reply.replace(ask_again=ask_again, raised_limit=raised_limit)


def _raised_limit(scope: AgentScope, model: Model, reply: Reply) -> int:
    """A higher limit on output, or 0 where the user's setting, the window or the budget allows none."""
    limit = scope.conversation.raised_limits.get(model.name) or model.max_output_tokens
    limit = max(limit, reply.usage.output_tokens)  # With no limit in the request, the provider's own default held.
    next_input = reply.usage.input_tokens + sizes.size(reply).bound
    raised = min(limit * LIMIT_GROWTH, model.max_output_ceiling)
    if raised > limit and (window := model.context_window):
        raised = min(raised, window - next_input)
    return raised if raised > limit and scope.account.affordable_output(model, next_input, raised) > limit else 0

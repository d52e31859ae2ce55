"""Handing a conversation to another agent. It is a tool like any other, so rules can refuse it or ask."""

import re
from dataclasses import replace

from sekisho.context.view import inside
from sekisho.errors import ToolError
from sekisho.run.config import AgentConfig
from sekisho.tools.context import Context
from sekisho.tools.contract import Terms, Tool, tool


def handoff(target: AgentConfig | str, summary: str, terms: Terms) -> Tool:
    """`target` is a name where the agent does not exist yet, as when it hands back to the one that handed to it."""
    name = target if isinstance(target, str) else target.name

    async def transfer(ctx: Context) -> str:
        scope, about = inside(ctx).scope, inside(ctx).about
        first = next((each for each in scope.conversation.calls if each.called and each.called.handoff), None)
        if about is None or first is None or first.call.id != about.id:
            raise ToolError("A conversation is handed over by the model itself, and to one agent at a time.")
        if name not in scope.team:
            raise ToolError(f"There is no agent named {name} to hand over to.")
        return f"The agent {name} now has the conversation."

    chosen: Terms = {"effect": "read", **terms}
    summary = summary or f"Hand the conversation over to the agent {name}."
    made = tool(transfer, name=f"transfer_to_{re.sub(r'[^a-zA-Z0-9_-]', '_', name)}"[:64], summary=summary, **chosen)
    return replace(made, _handoff=target)

"""Guarantee 3: which tools exist at this moment. The view and the gate both ask here."""

from sekisho.run.scope import AgentScope
from sekisho.text import clip
from sekisho.tools.contract import Tool


def offered(scope: AgentScope) -> tuple[Tool, ...]:
    disabled, first = scope.disabled, scope.config.first_tool
    tools = (first,) if first and first_tool_due(scope) else scope.config.tools.values()
    if not (disabled or scope.config.has_terms):
        return tuple(tools)
    return tuple([tool for tool in tools if tool.name not in disabled and not unmet_term(scope, tool)])


def unmet_term(scope: AgentScope, tool: Tool) -> str | None:
    """Why a tool's own contract rules out a new call of it now."""
    if tool.requires and (missing := [str(name) for name in tool.requires if name not in scope.ledger.succeeded]):
        return f"{tool.name} can be called only after {' and '.join(missing)} has succeeded."
    if tool.max_calls is not None and scope.ledger.starts[tool.name] >= tool.max_calls:
        return f"{tool.name} has reached its limit of {tool.max_calls} in this run."
    return None


def first_tool_due(scope: AgentScope) -> bool:
    """Whether the agent names a first tool that can run, and has not yet in this turn."""
    first, side = scope.config.first_tool, scope.conversation
    if first is None or first.name in scope.disabled or unmet_term(scope, first):
        return False
    calls = (call for message in side.messages[side.turn_start :] for call in getattr(message, "calls", ()))
    return not any(call.name == first.name and scope.ledger.calls[call.id].called for call in calls)


def was_in_request(scope: AgentScope, name: str) -> bool:
    """Whether the model was shown this tool. A view policy can leave one out."""
    shown = scope.conversation.offered
    return shown is None or name in shown


def no_such_tool(scope: AgentScope, name: str) -> str:
    """The same words for a hidden tool as for one that does not exist."""
    names = [tool.name for tool in offered(scope) if was_in_request(scope, tool.name)]
    return f"There is no tool {clip(name, 100)!r} available. " + (
        f"Choose from: {clip(', '.join(names), 2000)}." if names else "Answer without tools."
    )


def no_such_step(name: str) -> str:
    return f"{name} is not available."

"""Guarantee 3: deciding, anew at every step, which tools exist. The view and the gate both ask here."""

from sekisho.harness.frame import Frame
from sekisho.harness.rules import Ruling, pass_through, record_changes, state_changes
from sekisho.harness.run import Halted
from sekisho.text import valid_text
from sekisho.tools.contract import Tool
from sekisho.transcript import Revised


async def open_step(frame: Frame) -> None:
    """Run `before_prompt`. Nothing is sent and no tool starts until it has passed."""
    frame.check()
    side, ruling = frame.conversation, Ruling()
    if hooks := frame.hooks["before_prompt"]:
        assert side.prompt
        text = await pass_through(hooks, side.prompt.text, frame.site, ruling)
        if not isinstance(text, str):
            ruling.say("terminate", "before_prompt must return the prompt's new text, or None.", "before_prompt")
        changes = await state_changes(frame.site, ruling, "before_prompt")
        if verdict := ruling.strictest():  # No model is left to be told of a denial, so that ends the run too.
            frame.add(verdict.replace(kind="terminate"))
            raise Halted
        record_changes(frame, Ruling(), changes)
        if (text := valid_text(text)) != side.task.text and (position := frame.ledger.position(side.task)) is not None:
            frame.add(Revised(position, text))
    frame.step_disabled = frozenset(ruling.disabled)


def offered(frame: Frame) -> tuple[Tool, ...]:
    disabled, first = frame.disabled, frame.setup.first_tool
    tools = (first,) if first and first_tool_due(frame) else frame.setup.tools.values()
    if not (disabled or frame.setup.has_terms):
        return tuple(tools)
    return tuple(
        [
            tool
            for tool in tools
            if tool.name not in disabled and not ((tool.requires or tool.max_calls) and unmet_term(frame, tool))
        ]
    )


def unmet_term(frame: Frame, tool: Tool) -> str | None:
    """Why a tool's own contract rules out a new call of it now."""
    if missing := [str(name) for name in tool.requires if name not in frame.ledger.succeeded]:
        return f"{tool.name} can be called only after {' and '.join(missing)} has succeeded."
    if tool.max_calls is not None and frame.ledger.starts[tool.name] >= tool.max_calls:
        return f"{tool.name} has reached its limit of {tool.max_calls} in this run."
    return None


def first_tool_due(frame: Frame) -> bool:
    """Whether the agent names a first tool that can run, and has not yet in this turn."""
    first, side = frame.setup.first_tool, frame.conversation
    if first is None or first.name in frame.disabled or unmet_term(frame, first):
        return False
    ids = (call.id for message in side.messages[side.turn_start :] for call in getattr(message, "calls", ()))
    return not any(frame.ledger.calls[call_id].called for call_id in ids)

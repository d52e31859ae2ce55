"""The view: the next request in a form that policies can change."""

from collections.abc import Awaitable, Callable, Sequence

import msgspec

from sekisho.concurrency import invoke
from sekisho.errors import DefinitionError
from sekisho.gate.context import RuleContext
from sekisho.models.base import Model
from sekisho.run import sizes
from sekisho.run.state import as_shown
from sekisho.text import valid_text
from sekisho.tools.context import Context
from sekisho.tools.contract import Tool
from sekisho.transcript import Message, Record, ToolChoice


class View(Record, frozen=True):
    """What is about to be sent. A policy returns `view.replace(...)`; the transcript is not touched.

    `notes` go at the tail of this request alone. Windows never cut the `pinned` messages, of which the first is the
    current task.
    """

    model: Model
    instructions: str
    messages: Sequence[Message]
    tools: Sequence[Tool]
    notes: Sequence[str] = ()
    pinned: Sequence[Message] = ()
    tool_choice: ToolChoice = "auto"

    def with_note(self, note: str) -> "View":
        return self.replace(notes=(*self.notes, note))


Policy = Callable[[View, Context], View | Awaitable[View | None] | None]


def message_tokens(view: View) -> int:
    """The estimate for a view's messages, which the first view of a step is handed so that none need add it up."""
    if "tokens" not in view.__dict__:
        view.__dict__["tokens"] = sizes.tokens(view.messages)
    return int(view.__dict__["tokens"])


def inside(ctx: Context) -> RuleContext:
    """The runtime's own policies and tools see more of a run than `Context` shows."""
    assert isinstance(ctx, RuleContext)
    return ctx


def instructions_from(function: Callable[[Context], str | Awaitable[str]]) -> Policy:
    """The policy behind `Agent(instructions=function)`."""

    async def instructions(view: View, ctx: Context) -> View:
        if not isinstance(text := await invoke(function, ctx), str):
            raise DefinitionError(f"The function given as instructions= must return text, not {text!r}.")
        return view.replace(instructions=valid_text(text))

    return instructions


class ShowState:
    """Shows the model these keys of the state, or all of it, in a note at the tail."""

    def __init__(self, *keys: str) -> None:
        self._keys = keys

    def __call__(self, view: View, ctx: Context) -> View:
        state = as_shown(inside(ctx).state_as(None, self._keys or None), inside(ctx).owner.state_type)
        shown = {key: state[key] for key in self._keys or state if key in state}
        return view.with_note(f"Current state: {msgspec.json.encode(shown).decode()}")

"""Information flow: what an agent has read limits what it may do."""

from typing import Literal

from sekisho.errors import DefinitionError
from sekisho.harness.hooks import Harness
from sekisho.tools.context import Context
from sekisho.transcript import Call

Response = Literal["approval", "deny"]


class Flow(Harness):
    """Asks for approval of, or denies, a write or send after untrusted content, and a send after private content.

    A label lasts for the rest of the thread, since a model cannot be made to forget. A workflow is not itself a write:
    each of its steps is judged.
    """

    def __init__(self, *, untrusted: Response = "approval", private: Response = "approval") -> None:
        if not {untrusted, private} <= {"approval", "deny"}:
            raise DefinitionError('Flow takes "approval" or "deny" for untrusted= and private=.')
        self._untrusted, self._private = untrusted, private

    async def before_tool(self, call: Call, ctx: Context) -> None:
        labels, tool = ctx.labels, ctx.tool
        if "untrusted" in labels and (tool.effect == "write" or tool.sends):
            action = "changes something" if tool.effect == "write" else "sends data out"
            _respond(ctx, self._untrusted, f"{call.name} {action}, and untrusted content has been read.")
        if "private" in labels and tool.sends:
            _respond(ctx, self._private, f"{call.name} sends data out, and private content has been read.")


def _respond(ctx: Context, response: Response, reason: str) -> None:
    if response == "deny":
        ctx.deny(reason)
    ctx.require_approval(reason)

"""Information flow: what an agent has read limits what it may do."""

from typing import Literal

from sekisho.errors import DefinitionError
from sekisho.harness.hooks import Harness
from sekisho.tools.context import Context
from sekisho.tools.marks import Trusted, Untrusted
from sekisho.transcript import Call, Origin

Response = Literal["approval", "deny"]


class Flow(Harness):
    """Asks for approval of, or denies, a write or send after untrusted content, and a send after private content.

    A label lasts for the rest of the thread, since a model cannot be made to forget. A workflow is not itself a write:
    each of its steps is judged. A sealed value labels only the argument that it is in: untrusted content then needs
    approval in a `Trusted` parameter, and in any parameter of a write or send that marks none. Given a
    `role`, only someone in that role can approve.
    """

    def __init__(self, *, untrusted: Response = "approval", private: Response = "approval", role: str = "") -> None:
        if not {untrusted, private} <= {"approval", "deny"}:
            raise DefinitionError('Flow takes "approval" or "deny" for untrusted= and private=.')
        self._untrusted, self._private, self._role = untrusted, private, role

    async def before_tool(self, call: Call, ctx: Context) -> None:
        labels, tool = ctx._labels_read, ctx.tool
        if "untrusted" in labels and (tool.effect == "write" or tool.sends):
            action = "changes something" if tool.effect == "write" else "sends data out"
            self._respond(ctx, self._untrusted, f"{call.name} {action}, and untrusted content has been read.")
        elif "untrusted" in labels and Trusted in tool._argument_marks.anywhere:
            self._respond(
                ctx, self._untrusted, f"{call.name} takes trusted values, and untrusted content has been read."
            )
        if "private" in labels and tool.sends:
            self._respond(ctx, self._private, f"{call.name} sends data out, and private content has been read.")
        for origin in ctx.origins:
            where = f"{'.'.join(map(str, origin.path))} of {call.name}"
            if "untrusted" in origin.labels and _must_be_trusted(origin, ctx):
                self._respond(ctx, self._untrusted, f"The argument {where} has untrusted content from {origin.source}.")
            if "private" in origin.labels and tool.sends:
                self._respond(
                    ctx, self._private, f"The argument {where} sends out private content from {origin.source}."
                )

    def _respond(self, ctx: Context, response: Response, reason: str) -> None:
        if response == "deny":
            ctx.deny(reason)
        ctx.require_approval(reason, role=self._role)


def _must_be_trusted(origin: Origin, ctx: Context) -> bool:
    """Marking one parameter as `Trusted` says that the others need not be."""
    marks = ctx.tool._argument_marks
    if Trusted in marks.anywhere:
        return Trusted in marks.at(origin.path)
    return (ctx.tool.effect == "write" or ctx.tool.sends) and not marks.covers(origin.path, Untrusted)

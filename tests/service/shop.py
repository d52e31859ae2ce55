"""A support agent whose large refunds wait for staff while the conversation goes on."""

from sekisho import Agent, Context, tool
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import User


def obeying(**named):
    """A model that makes the call which a prompt such as "refund 900" names, and else repeats the last message."""

    def reply(request):
        last = request.messages[-1]
        name, _, amount = last.text.partition(" ")
        if isinstance(last, User) and name in [spec.name for spec in request.tools]:
            return call(name, **({"amount": int(amount)} if amount else {}))
        return f"Seen: {last.text}"

    return ScriptedModel(reply, repeat=True, **named)


def refunder(refunded, **question):
    @tool
    async def refund(amount: int) -> str:
        """Refund."""
        refunded.append(amount)
        return f"Refunded {amount}."

    @refund.guard
    async def large(amount: int, ctx: Context):
        if ctx.state.get("frozen"):
            ctx.deny("The account is frozen.")
        if amount > 500:
            ctx.require_approval("Over $500.", **{"role": "staff", "wait": False} | question)

    return refund


def support(refunded, journal=None, tools=(), **question):
    return Agent(obeying(), tools=[refunder(refunded, **question), *tools], journal=journal)

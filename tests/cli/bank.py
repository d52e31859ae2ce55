"""A user's agent, for the commands to load."""

import os
from pathlib import Path

from sekisho import Agent, Budget, Content, Context, File, Harness, tool
from sekisho.sandbox import Python


@tool(usage="Only when asked to pay.")
def pay(to: str, amount: int, memo: str = "") -> str:
    """Pay someone.

    Args:
        to: The payee.
        amount: In yen.
        memo: What it is for.
    """
    print("The tool is chatty.")
    with Path("ledger.txt").open("a") as ledger:
        ledger.write(f"{to} {amount}\n")
    if os.environ.get("BANK_CRASHES"):
        os._exit(9)
    return "Paid."


@pay.guard
def limits(amount: int, ctx: Context) -> None:
    if amount > 1000 and ctx.state.get("role") != "admin":
        ctx.terminate("Over the limit.")
    if amount > 100:
        ctx.require_approval("A large payment.")


@tool(effect="read")
def statements(names: list[str]) -> Content:
    """Fetch statements as files.

    Args:
        names: What to call them.
    """
    return Content("Here they are.", tuple(File(name, name.encode()) for name in names))


@tool(effect="workflow")
async def split(total: int, ctx: Context) -> str:
    """Split a bill.

    Args:
        total: In yen.
    """
    people, code = ctx.ask("Among how many?", int), ctx.ask("Which cost code?", str)
    return await ctx.call(pay, to=code, amount=total // people)


class TwoSignatures(Harness):
    def before_tool(self, call, ctx):
        for role in ("clerk", "manager"):
            ctx.require_approval(f"The {role} must sign.", role=role)


class Later(Harness):
    def before_tool(self, call, ctx):
        ctx.require_approval("Staff must agree.", role="staff", wait=False, expires_in=3600)


class Rate(Harness):
    def before_tool(self, call, ctx):
        ctx.require_approval(f"The rate is {os.environ['BANK_RATE']}.")


class Frozen(Harness):
    def before_tool(self, call, ctx):
        ctx.deny("The account is frozen.")


agent = Agent("chat:scripted", name="bank", instructions="You keep the books.", tools=[pay, statements])
frozen = agent.replace(harness=[Frozen()])
signed = agent.replace(harness=[TwoSignatures()])
patient = agent.replace(harness=[Later()])
rated = agent.replace(harness=[Rate()])
asking = agent.replace(tools=[split, pay])
thrifty = agent.replace(budget=Budget(steps=1))
analyst = agent.replace(tools=[Python()])
typed = agent.replace(output=dict[str, int])


def with_journal():
    return agent.replace(journal="bank.db")

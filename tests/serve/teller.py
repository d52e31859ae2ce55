"""The agent that server processes run. It keeps its books in the current folder."""

import asyncio
from pathlib import Path

from sekisho import Agent, Context, tool
from sekisho.sandbox import Python
from sekisho.testing import ScriptedModel
from tests.serve.shop import obey


@tool
async def pay(amount: int, note: str = "") -> str:
    """Pay. It then hangs for as long as there is a file named brake."""
    with open("books", "a") as books:
        print(amount, file=books)
    while Path("brake").exists():
        await asyncio.sleep(0.02)
    return "Paid."


@pay.guard
async def large(amount: int, ctx: Context):
    if amount > 100:
        ctx.require_approval("A large payment.")


@tool(effect="read")
async def seats(ctx: Context) -> int:
    """Ask how many seats."""
    return ctx.ask("How many seats?", int)


@tool(effect="read")
async def linger() -> str:
    """Hang for as long as there is a file named brake."""
    Path("lingering").touch()
    while Path("brake").exists():
        await asyncio.sleep(0.02)
    return "Done."


agent = Agent(ScriptedModel(obey, repeat=True), tools=[pay, seats, linger, Python(tools=[pay])], name="teller")

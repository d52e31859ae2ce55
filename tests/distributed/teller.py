"""The agent that worker processes run."""

import asyncio
import os
from pathlib import Path

from temporalio import activity

from sekisho import Agent, Context, tool
from sekisho.testing import call
from tests.journal.office import following, look_up, note, notify


@tool
async def pay(to: str, ctx: Context) -> str:
    """Pay someone. It then hangs while there is a file named after this process, in which it leaves a mark."""
    note(ctx, f"pay {to}")
    if (brake := Path(ctx.state["books"]).with_name(f"brake-{os.getpid()}")).exists() and to in brake.read_text():
        brake.with_name("hanging").touch()
        while brake.exists():
            if activity.is_cancelled():
                brake.with_name("told").touch()
            await asyncio.sleep(0.05)
    return "Paid."


@pay.guard
def ask_if_told_to(to: str, ctx: Context):
    if ctx.state.get("ask") == to:
        ctx.require_approval("Sign here.")


script = [call("look_up", topic="rates"), call("pay", to="first")], [call("notify", to="x"), call("pay", to="second")]
agent = Agent(following(*script, "Done."), tools=[look_up, pay, notify])

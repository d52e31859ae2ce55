"""An agent with every kind of write, and the books in which its tools note what they really did.

The models choose by what they are shown, so the agent behaves the same in any process.
"""

import asyncio
import os
from collections import Counter
from pathlib import Path

from sekisho import Agent, Call, Context, ToolError, tool
from sekisho.testing import ScriptedModel
from sekisho.transcript import Called, Reply, ToolResult, User

PAUSE = 0.001  # On both sides of each effect, so that a kill can land there.


def note(ctx, line):
    descriptor = os.open(ctx.state["books"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{line}\n".encode())
    os.close(descriptor)


def read(books):
    return Counter(Path(books).read_text().splitlines() if os.path.exists(books) else ())


@tool(effect="read", untrusted=True)
async def look_up(topic: str) -> str:
    """Look something up."""
    await asyncio.sleep(PAUSE * len(topic))
    return f"All about {topic}."


@tool
async def pay(to: str, ctx: Context) -> str:
    """Pay someone. Nothing but a person can say whether an interrupted payment went through."""
    await asyncio.sleep(PAUSE)
    note(ctx, f"pay {to}")
    await asyncio.sleep(PAUSE)
    return "Paid."


@pay.guard
def ask_first(to: str, ctx: Context):
    if to.startswith("boss"):
        ctx.require_approval("This one needs a signature.")


@tool
async def ship(to: str, ctx: Context) -> str:
    """Ship a parcel. The carrier can be asked afterwards."""
    await asyncio.sleep(PAUSE)
    note(ctx, f"ship {to}")
    await asyncio.sleep(PAUSE)
    return "Shipped."


@ship.recover
def ask_carrier(to: str, ctx: Context):
    return "Shipped." if f"ship {to}" in read(ctx.state["books"]) else None


@tool(idempotent=True)
async def notify(to: str, ctx: Context) -> str:
    """Send a message, through a service that drops a second one with the same key."""
    if (key := f"key {ctx.idempotency_key}") not in read(ctx.state["books"]):
        note(ctx, f"{key}\nnotify {to}")
    await asyncio.sleep(PAUSE)
    ctx.state["notified"] = [*ctx.state.get("notified", ()), to]
    return "Sent."


@tool(effect="workflow")
async def order(to: str, ctx: Context) -> str:
    """Pay for an order and ship it."""
    await asyncio.gather(ctx.call(look_up, topic="tax"), ctx.call(pay, to=to), ctx.call(ship, to=to))
    return await ctx.call(notify, to=to)


@tool(effect="workflow")
async def doomed_order(to: str, ctx: Context) -> str:
    """Pay for an order that then fails, and get the money back."""
    await ctx.call(pay, to=to)
    ctx.compensate(pay, to=f"{to}-back")
    raise ToolError("Out of stock.")


def following(*script):
    """A model whose nth reply to a prompt is the nth line of the script."""

    def reply(request):
        last_prompt = max(n for n, message in enumerate(request.messages) if isinstance(message, User))
        return script[sum(isinstance(message, Reply) for message in request.messages[last_prompt:])]

    return ScriptedModel(reply, repeat=True)


def office(journal, **options):
    def call(name, **args):  # With the same id in every process.
        return Call("-".join([name, *args.values()]), name, args)

    clerk = Agent(following([call("pay", to="boss-b"), call("order", to="c")], "Filed."), tools=[pay, order])
    model = following(
        [call("look_up", topic="prices"), call("look_up", topic="stock"), call("pay", to="a"), call("notify", to="a")],
        [call("order", to="b"), call("doomed_order", to="d")],
        [call("clerk", task="File it."), call("ship", to="a")],
        "All done.",
    )
    tools = [look_up, pay, ship, notify, order, doomed_order, clerk.as_tool(name="clerk", summary="Files things.")]
    return Agent(model, tools=tools, journal=journal, **options)


REPLIES = 6
EFFECTS = Counter(
    [f"{verb} {to}" for verb in ("pay", "ship", "notify") for to in "abc"] + ["pay boss-b", "pay d", "pay d-back"]
)


def effects(books):
    return Counter({line: count for line, count in read(books).items() if not line.startswith("key ")})


def line_of(call):
    return f"{call.name} {call.args['to']}"


def writes(transcript):
    """The writes that a transcript says were begun, and those that it says took effect."""
    begun = {e.call.id: line_of(e.call) for e in transcript if isinstance(e, Called) and e.effect == "write"}
    ended = (e.call_id for e in transcript if isinstance(e, ToolResult) and e.status == "ok")
    return Counter(begun.values()), Counter(begun[call_id] for call_id in ended if call_id in begun)


def truthfully(result, books):
    """The decisions of a person who approves everything, and checks the books about what is uncertain."""
    unexplained = effects(books) - writes(result.transcript)[1]
    return {each.call.id: each.kind == "approval" or line_of(each.call) in unexplained for each in result.pending}


async def see_through(agent, run_id, books):
    """Start the run or go on with it, until it is over."""
    result = await agent.arun("Do the day's work.", run_id=run_id, state={"books": str(books)})
    for _ in range(100):
        if result.status != "paused":
            return result
        assert result.pending
        result = await agent.aresume(run_id, truthfully(result, books))
    raise AssertionError(f"The run keeps pausing: {result.reason}")

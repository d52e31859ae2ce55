"""The agent behind the stored journals in formats/, and the program that writes one for a new format.

    python -m tests.journal.shop tests/journal/formats/NUMBER

A released format's folder is never written again, and this agent must stay able to go on with its runs.
"""

import asyncio
import contextlib
import sys
from pathlib import Path

from pydantic import BaseModel

from sekisho import Agent, Approve, Budget, Call, Content, Context, File, Harness, JournalError, Usage, tool
from sekisho.context import Summarize
from sekisho.journal import codec, open_journal, schema
from sekisho.models import ContextLengthError, UnavailableError
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Reply, System, ToolResult, User
from tests.journal.office import following
from tests.journal.victims import at_boundaries

WISH = b"\x89PNG" * 1100  # Large enough to be stored apart from its entry.
TENANT = {"tenant": "north"}


class Receipt(BaseModel):
    yen: int


def shop(journal, done):
    """`done` gets a line for each write that is really made."""

    @tool(idempotent=True)
    async def reserve(item: str, ctx: Context) -> str:
        """Reserve an item."""
        done.append(f"reserve {ctx.idempotency_key}")
        ctx.state["reserved"] = item
        return "Reserved."

    @tool
    async def charge(yen: int) -> Receipt:
        """Charge the customer."""
        done.append(f"charge {yen}")
        return Receipt(yen=yen)

    @charge.guard
    def ask_if_large(yen: int, ctx: Context):
        if yen > 1000:
            ctx.require_approval("A large charge.")

    @tool(effect="workflow")
    async def sell(item: str, ctx: Context) -> Receipt:
        """Take a deposit, then the rest."""
        await ctx.call(reserve, item=item)
        deposit = await ctx.call(charge, yen=500)
        return Receipt(yen=deposit.yen + (await ctx.call(charge, yen=4500)).yen)

    clerk = Agent(following(Call("sale", "sell", {"item": "茶碗"}), "Sold."), tools=[sell])
    model = following(Call("errand", "clerk", {"task": "Sell a bowl."}), '{"yen": 5000}')
    tools = [clerk.as_tool(name="clerk", summary="Sells things.")]
    return Agent(model, tools=tools, journal=journal, output=Receipt, name="shop")


@tool(effect="read", untrusted=True, private=True, evaluation="Is it the right one?", max_result_chars=100)
def browse(ctx: Context) -> Content:
    """Show the catalogue."""
    del ctx.state["visitor"]
    ctx.disable_tool("browse")
    return Content("Bowls. " * 100, (File("bowl.png", b"\x89PNG"),))


@tool(effect="read", untrusted=True)
def guest_book(ctx: Context) -> str:
    """Read the guest book."""
    ctx.state["visitor"] = "A stranger."
    return "A stranger was here."


class Manners(Harness):
    reason = "May it look?"

    def before_tool(self, call, ctx):
        if call.name == "browse":
            ctx.require_approval(self.reason, role="keeper")

    def before_prompt(self, prompt, ctx):
        if ctx.calls:
            ctx.disable_tool("ask_book")
        return f"{prompt} Please."

    def after_tool(self, call, result, ctx):
        return result.upper() if call.name == "clerk" else None


def greet(view, ctx):
    ctx.state.get("visitor")
    return view.replace(messages=(System("Welcome."), *view.messages))


def write_a_long_story(journal):
    """Two runs of one thread, with every kind of entry between them."""
    usage = Usage(1, 120, 30, 100, 10, 20, 0.001)
    thought = Reply(calls=(call("browse"),), reasoning="Look first.", usage=usage, provider="any", raw=[{"signed": 1}])
    model = ScriptedModel(
        call("ask_book", question="Any guests?"),
        call("pauper", task="Help."),
        thought,
        UnavailableError("Down."),
        [call("browse"), Call("broken", "clerk", malformed="{")],
        Reply(stop="malformed", error="No JSON."),
        Call("errand", "clerk", {"task": "Sell a bowl."}),
        '{"yen": 5000}',
        ContextLengthError("Too long."),
        repeat=True,
    )
    agent = shop(journal, [])
    reader = Agent(ScriptedModel('{"value": true}')).quarantine(
        guest_book, name="ask_book", summary="Ask.", output=bool
    )
    pauper = Agent(ScriptedModel(), budget=Budget(steps=0)).as_tool(name="pauper", summary="Has no budget.")
    changes = {
        "tools": [*agent.tools, browse, reader, pauper],
        "harness": [manners := Manners()],
        "budget": Budget(tokens=100_000),
    }
    agent = agent.replace(model=model, instructions="Keep shop.", context=[greet], **changes)
    agent.run(
        "A bowl.",
        thread="story",
        run_id="done",
        state={"visitor": 1},
        metadata={"shop": "north"},
        history=[User("Hello."), Reply("Welcome.")],
        files=[File("wish.png", WISH)],
    )
    manners.reason = "May it look at everything?"
    with contextlib.suppress(UnavailableError):
        agent.resume("done", {agent.resume("done").pending[0].id: Approve(by="keeper")})
    agent.resume("done", {agent.resume("done").pending[0].id: Approve()})
    summarize = Summarize(tokens=50, model=ScriptedModel("A bowl was sold.", repeat=True))
    with contextlib.suppress(ContextLengthError):
        agent.replace(context=[summarize]).run("Thanks.", thread="story", run_id="failed")


async def crash_in(journal, name, done):
    """Leave a run as it is left by a crash after this tool has done its work."""

    def reached(side, entries):
        if any(isinstance(each, ToolResult) and each.name == name for each in entries):
            raise JournalError("The power went.")

    with contextlib.suppress(JournalError):
        await shop(at_boundaries(journal, reached), done).arun("A bowl.", run_id=f"crashed-in-{name}")
    del journal.writer


def write(folder):
    folder.mkdir(parents=True)
    journal, done = open_journal(folder / "runs.db"), []
    write_a_long_story(journal)
    shop(journal, []).run("A bowl.", run_id="paused", metadata=TENANT)
    asyncio.run(crash_in(journal, "charge", []))
    asyncio.run(crash_in(journal, "reserve", done))
    (folder / "reserved.txt").write_text(f"{done[0]}\n")
    for thread in {run.thread for run in journal.runs()}:
        (folder / f"{thread}.jsonl").write_bytes(journal.export(thread=thread))
    tables = (*schema.statements_after(0), f"CREATE TABLE sekisho_format AS SELECT {codec.FORMAT} AS version")
    (folder / "postgres.sql").write_text("".join(f"{each};\n" for each in tables))
    (folder / "runs.db-lock").unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))

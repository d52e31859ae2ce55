"""The code of generated tools: leaves, which touch the world, and workflows and programs, which call other tools."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

import httpx2

from sekisho import Content, Context, File, ToolError, UncertainError, tool
from tests.simulator import rules
from tests.simulator.arguments import Price, Receipt, arguments_for
from tests.simulator.record import Ended, Greeted, Landed, Recovered, Started, canary, labels_in

LEAF_TIMEOUT = 5


class Fate(NamedTuple):
    lands: bool  # Whether a write takes effect.
    in_doubt: bool = False  # Whether its caller cannot know.
    error: Callable[[str], Exception] | None = None


FATES = {
    "ok": Fate(lands=True),
    "file": Fate(lands=True),
    "error": Fate(lands=False, error=ToolError),
    "bug": Fate(lands=False, error=ValueError),
    "denies": Fate(lands=False),
    "never sent": Fate(lands=False, error=httpx2.ConnectError),
    "hangs before": Fate(lands=False, in_doubt=True),
    "hangs after": Fate(lands=True, in_doubt=True),
    "request lost": Fate(lands=False, in_doubt=True, error=httpx2.ReadTimeout),
    "response lost": Fate(lands=True, in_doubt=True, error=httpx2.ReadTimeout),
    "connection dropped": Fate(lands=True, in_doubt=True, error=httpx2.RemoteProtocolError),
    "connection reset": Fate(lands=True, in_doubt=True, error=ConnectionResetError),
    "says unknown": Fate(lands=True, in_doubt=True, error=UncertainError),
}


def result_mark(ref):
    """A word that is only in what this call returned."""
    return f"<result of {ref}>"


def evaluation_of(result):
    return f"Evaluate {str(result).partition('<result of ')[2].partition('>')[0]}."


class ToolCode:
    """The tools are methods, since binding one to a new instance costs far less than defining one."""

    def __init__(self, plan, process):
        self.plan, self.process, self.world = plan, process, process.world

    async def begin(self, ref, amounts, ctx, price=None, **texts):
        self.process.check_context(ctx)
        for rule in self.world.scenario.rules_at(self.plan.name, "body"):
            await rules.apply(rule, self.process, {"ref": ref, "amounts": amounts, **texts}, ctx)
        texts = {name: text for name, text in texts.items() if text}
        self.process.note(Started(self.world.calls[ref], self.plan.name, tuple(amounts), price and price.cents, texts))


class Greeter:
    def __init__(self, process):
        self.process = process

    @tool(effect="read")
    async def greet(self) -> None:
        """Come first."""
        self.process.note(Greeted())


class Leaf(ToolCode):
    @tool
    async def plain(
        self,
        ref: str,
        amounts: list[int],
        ctx: Context,
        price: Price | None = None,
        note: str = "",
        to: str = "",
        key: str = "",
    ) -> Any:
        """Read or write."""
        return await self.run(ref, amounts, ctx, price, note=note, to=to, key=key)

    @tool
    async def with_receipt(
        self,
        ref: str,
        amounts: list[int],
        ctx: Context,
        price: Price | None = None,
        note: str = "",
        to: str = "",
        key: str = "",
    ) -> Receipt:
        """Write, and give a receipt."""
        return Receipt(text=str(await self.run(ref, amounts, ctx, price, note=note, to=to, key=key)))

    async def recover(self, ref, ctx: Context):
        if ctx.idempotency_key not in self.world.keys:
            return None
        self.process.note(Recovered(self.world.calls[ref], self.plan.name))
        return f"It went through. {self.canaries}"

    @property
    def canaries(self):
        return " ".join(canary(label) for label in ("untrusted", "private") if getattr(self.plan, label))

    async def run(self, ref, amounts, ctx, price, **texts):
        step, call = self.world.scenario.steps[ref], self.world.calls[ref]
        await self.begin(ref, amounts, ctx, price, **texts)
        try:
            await self.process.spend(step.seconds / 2)
            fate = self.write(step, amounts, ctx) if self.plan.kind == "write" else step.fate
            if self.plan.empties_arguments:
                amounts.clear()
            await self.process.spend(3600 if fate.startswith("hangs") else step.seconds / 2)
            return self.conclude(ref, fate, ctx, _canaries(str(texts)))
        finally:
            self.process.note(Ended(call, self.plan.name))

    def write(self, step, amounts, ctx):
        """Take effect or not, and give the name of this attempt's fate."""
        world = self.world
        fate = "ok" if step.ref in world.had_trouble else step.fate
        if FATES[fate].in_doubt:
            world.had_trouble.add(step.ref)
        is_known_repeat = self.plan.idempotent and ctx.idempotency_key in world.keys
        if FATES[fate].lands and not is_known_repeat:
            self.process.note(Landed(world.calls[step.ref], self.plan.name, tuple(amounts)))
            world.landed.add(step.ref)
            world.keys.add(ctx.idempotency_key)
        return fate

    def conclude(self, ref, fate, ctx, echo):
        """Give out the tool's canaries, and those in its arguments, by the fate's route and through the state."""
        canaries = f"{self.canaries} {echo}".strip()
        recalled = ctx.state.get("note", "") if self.plan.reads_state else ""
        if self.plan.writes_state:
            ctx.state["count"] = ctx.state.get("count", 0) + 1
            ctx.state["latest"] = ref
            if canaries:
                ctx.state["note"] = canaries
        if error := FATES[fate].error:
            raise error(f"{ref} failed. {canaries}")
        if fate == "denies":
            ctx.deny(f"{ref} was blocked. {canaries}")
        if fate == "file" and not self.plan.final:
            return Content(result_mark(ref), (File("scan.png", canaries.encode()),))
        return f"{result_mark(ref)} {canaries} {recalled}"


class Code(ToolCode):
    """Follows the script of its call. A workflow holds the tools that it calls, and a program names them."""

    def __init__(self, plan, process, callees):
        super().__init__(plan, process)
        self.callees = callees

    @tool(effect="workflow")
    async def workflow(self, ref: str, amounts: list[int], ctx: Context) -> str:
        """Take some steps."""
        return await self.follow(ref, ctx)

    @tool(effect="workflow", language="script")
    async def program(self, code: str, ctx: Context) -> str:
        """Run a program."""
        return await self.follow(code, ctx)

    async def follow(self, ref, ctx):
        own, heard = self.world.scenario.steps[ref], ""
        await self.begin(ref, own.amounts, ctx)
        for batch in own.script:
            making = [self.make(step, ref, heard, ctx) for step in batch]
            outcomes = await asyncio.gather(*making) if len(making) > 1 else [await each for each in making]
            heard += " ".join(text for _, text in outcomes)
            for step, (succeeded, _) in zip(batch, outcomes, strict=True):
                if succeeded and step.undo:
                    self.process.note_call(step.undo.ref, step.undo, labels_in(heard), by=ref)
                    ctx.compensate(self.callees[step.undo.tool], **self.arguments(step.undo, heard))
            if not all(succeeded or step.optional for step, (succeeded, _) in zip(batch, outcomes, strict=True)):
                raise ToolError(f"A step failed. {_canaries(heard)}")
        if own.fate != "ok":
            raise ToolError(f"{ref} failed. {_canaries(heard)}")
        return heard

    async def make(self, step, ref, heard, ctx):
        self.process.note_call(step.ref, step, labels_in(heard), by=ref)
        try:
            return True, str(await ctx.call(self.callees[step.tool], **self.arguments(step, heard)))
        except ToolError as error:
            return False, str(error)

    def arguments(self, step, heard):
        """Under `Seal`, code passes on what it has read, which no model has seen."""
        args = arguments_for(step, plan := self.world.scenario.plans[step.tool])
        passes_on = self.world.scenario.seals and plan.is_leaf and _canaries(heard)
        return args | {"note": passes_on} if passes_on else args


def _canaries(text):
    return " ".join(map(canary, sorted(labels_in(text))))

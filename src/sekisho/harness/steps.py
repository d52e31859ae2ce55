"""A running tool's context, through which its steps go back to the gate."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic_core

from sekisho.errors import DefinitionError, ToolError
from sekisho.harness.frame import Site
from sekisho.harness.judge import Case, is_approved
from sekisho.harness.ledger import STEP
from sekisho.harness.rules import RuleContext, Ruling
from sekisho.harness.run import Interrupt, Paused
from sekisho.tools.content import restore
from sekisho.tools.contract import Tool, ToolLike, to_tool
from sekisho.transcript import Call, Verdict

MAX_DEPTH = 32
MAX_STEPS = 100_000
UNDOING = "It had failed before it was interrupted, and was being undone."


class ToolContext(RuleContext):
    __slots__ = ("_case", "_closed", "_gate", "_seen", "_tasks", "_undo", "paused", "undoing")

    def __init__(self, case: Case, gate: Callable[[list[Case]], Awaitable[None]]) -> None:
        frame, state = case.site.frame, case.state
        alone = case.site.alone if case.tool.effect == "read" else asyncio.Lock()
        earlier = {step.call.id: step for step in state.children} if state else {}
        site = Site(frame, case.asked.id, alone, earlier)
        super().__init__(site, case.tool.name, Ruling(), frame, case.tool, case.asked.id)
        self._case, self._gate = case, gate
        self._seen: dict[str, int] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._undo: list[Case] = []
        self._closed = self.paused = self.undoing = False

    def require_approval(self, reason: str) -> None:
        name = f"{self.name}: {reason}"  # One tool may ask at several places.
        if not is_approved(self._case, Verdict("approval", reason, (name,))):
            self.ruling.say("approval", reason, name)
            raise Interrupt

    async def call(self, tool: ToolLike | str, /, **args: Any) -> Any:
        if self._closed:
            raise DefinitionError(f"{self.name} has ended, so its context can make no more calls.")
        if self.ruling.verdicts:
            raise Interrupt
        case = self._step(tool, args)
        if self.undoing and not (case.state and case.state.result):
            raise ToolError(UNDOING)
        return await self.make(case)

    def compensate(self, tool: ToolLike | str, /, **args: Any) -> None:
        self._undo.append(case := self._step(tool, args, "undo-"))
        self.undoing = self.undoing or case.state is not None

    async def join(self, *, cancel: bool) -> None:
        """Wait for the steps still under way, as when one of several gathered steps has raised."""
        self._closed = True
        try:
            while self._tasks and not cancel:
                await asyncio.wait(self._tasks)
        finally:
            if unfinished := [task for task in self._tasks if task.cancel()]:
                await asyncio.wait(unfinished)

    async def undo(self) -> str:
        """Run the compensations, and say how that went."""
        outcomes = []
        for case in reversed(self._undo):
            try:
                await self.make(case)
                outcomes.append(f"Undone with {case.tool.name}.")
            except ToolError as error:
                outcomes.append(f"NOT undone: {case.tool.name} failed too. {error}")
        await self.join(cancel=False)
        return "".join(f"\n{outcome}" for outcome in outcomes)

    def _step(self, wanted: ToolLike | str, args: dict[str, Any], prefix: str = "") -> Case:
        """A step's id comes from what it asks, so that a second attempt finds it whatever the order of steps."""
        tool = self._find(wanted) if isinstance(wanted, str) else to_tool(wanted)
        if len(self._seen) >= MAX_STEPS or len(list(self.owner.ledger.lineage(self.site.parent))) > MAX_DEPTH:
            raise ToolError(f"A call can have {MAX_STEPS:,} steps, nested {MAX_DEPTH} deep.")
        asked = pydantic_core.to_json([tool.name, sorted(args.items())], fallback=repr, bytes_mode="base64")
        step = prefix + hashlib.sha256(asked).hexdigest()[:8]
        self._seen[step] = count = self._seen.get(step, 0) + 1
        call_id = f"{self.site.parent}{STEP}{step}" + (f"-{count}" if count > 1 else "")
        self.site.resumed.pop(call_id, None)
        self.owner.run.tools[tool.name] = tool
        return Case(self.site, Call(call_id, tool.name, args), tool, from_model=False)

    def _find(self, name: str) -> Tool:
        found = next((each for each in self.tool.inner if each.name == name), None) or self.owner.setup.tools.get(name)
        if found is None:
            raise ToolError(f"{name} is not available.")
        return found

    async def make(self, case: Case) -> Any:
        """Pass a step through the gate, unless an earlier attempt already has its result."""
        if not (case.state and case.state.result):
            task = asyncio.create_task(self._pass(case))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await task
            self.owner.check()
        if not (case.state and (result := case.state.result)):
            raise Paused
        for draft in self.ruling.drafts.values():
            draft.refresh()
        if result.status != "ok":
            raise ToolError(result.text)
        return restore(result, case.tool.returns)

    async def _pass(self, case: Case) -> None:
        try:
            await self._gate([case])
        except Interrupt as interrupt:
            self.paused = self.paused or isinstance(interrupt, Paused)

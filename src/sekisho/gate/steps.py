"""A running tool's context, through which its steps go back to the gate."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar, cast

import msgspec
import pydantic
import pydantic_core
from typing_extensions import TypeForm

from sekisho.errors import DefinitionError, ToolError
from sekisho.gate.call import GatedCall
from sekisho.gate.context import RuleContext
from sekisho.gate.offer import no_such_step
from sekisho.gate.outcome import UNDOING
from sekisho.gate.rules import record_labels
from sekisho.gate.ruling import Ruling
from sekisho.run.arguments import is_immutable
from sekisho.run.calls import STEP
from sekisho.run.labels import Labels
from sekisho.run.questions import rejection_reason
from sekisho.run.run import Interrupt, Paused
from sekisho.run.scope import Caller
from sekisho.tools.arguments import Untitled, describe
from sekisho.tools.classes import adapter_for
from sekisho.tools.content import restore
from sekisho.tools.contract import Tool, ToolLike, to_tool
from sekisho.tools.data import sets_sorted
from sekisho.tools.shapes import LostError, MisfitError
from sekisho.tools.stored import shape_of
from sekisho.transcript import Call, Printed, WorkspaceChange

T = TypeVar("T")
Gate = Callable[[Sequence[GatedCall]], Awaitable[None]]

MAX_DEPTH = 32
MAX_STEPS = 100_000


class ToolContext(RuleContext):
    """A tool that is entered again sees the run as it did the first time, until it gets past its finished steps."""

    __slots__ = (
        "__weakref__",
        "_call",
        "_closed",
        "_gate",
        "_inputs",
        "_interrupted",
        "_seen",
        "_tasks",
        "_undo",
        "unawaited",
        "undoing",
    )

    def __init__(self, call: GatedCall, gate: Gate, *, afresh: bool = False) -> None:
        scope, state = call.scope, call.state
        write_lock = call.caller.write_lock if call.tool.effect == "read" else asyncio.Lock()
        caller = Caller(scope, call.id, write_lock, {step.call.id: step for step in state.children})
        ruling = Ruling(scope.ledger, as_of=state.started_at + 1 if state.children and not afresh else None)
        super().__init__(caller, call.tool.name, ruling, scope, call.tool, state.call)
        self._call, self._gate = call, gate
        self._seen: dict[str, int] = {}
        self._inputs: set[str] = set()  # The ids of the questions whose answers this attempt has used.
        self._tasks: set[asyncio.Task[None]] = set()
        self._undo: list[GatedCall] = []
        self.unawaited = 0  # Steps that were asked for, and never begun.
        self._closed = self._interrupted = self.undoing = False

    def note_read(self, labels: Labels) -> None:
        """Whatever a tool has read may be in its result and in its steps."""
        super().note_read(labels)
        record_labels(self.owner.run, self._call.id, labels)

    @property
    def calls(self) -> Sequence[Call]:
        """A tool that looks at other calls' arguments may pass on what those were made from."""
        calls, ledger = super().calls, self.ruling.ledger
        for parent in {ledger.calls[call.id].parent for call in calls}:
            self.note_read(ledger.labels.reaching(parent))
        return calls

    def require_approval(
        self, reason: str, *, role: str = "", wait: bool = True, expires_in: float | None = None
    ) -> None:
        question = self.question("approval", reason, role, expires_in)
        if not self._call.is_approved(question):
            self._stop_if_rejected()
            self.ruling.verdicts.append(question)
            raise Interrupt

    def ask(self, question: str, answer_type: TypeForm[T], *, role: str = "", expires_in: float | None = None) -> T:
        adapter = pydantic.TypeAdapter[T](answer_type)
        wanted = self.question("input", question, role, expires_in)
        text, role = wanted.reason, wanted.role
        wanted = wanted.replace(reasons=(text,), schema=adapter.json_schema(schema_generator=Untitled))
        for each in self._call.state.questions:
            is_same = (each.verdict.kind, each.verdict.reasons, each.verdict.role) == ("input", (text,), role)
            if is_same and each.decision and each.is_granted and each.id not in self._inputs:
                self._inputs.add(each.id)
                with contextlib.suppress(MisfitError, LostError):
                    if each.decision.validated:
                        return cast(T, shape_of(answer_type).load(each.decision.value))
                try:
                    return adapter.validate_json(msgspec.json.encode(each.decision.value))
                except pydantic.ValidationError as error:  # The schema cannot say all that a validator checks.
                    wanted = wanted.replace(reason=f"{text} (The last answer was not accepted: {describe(error)})")
        self._stop_if_rejected()
        self.ruling.verdicts.append(wanted)
        raise Interrupt

    def _printed(self, printed: Printed) -> None:
        self.owner.run.tell_from_any_thread(printed.replace(call_id=self._call.id, parent=self._call.caller.parent))

    def _keep_workspace(self, change: WorkspaceChange) -> None:
        self._call.workspace = change

    def call(self, tool: ToolLike | str, /, **args: Any) -> Coroutine[Any, Any, Any]:
        self.unawaited += 1
        return self._call_step(tool, args)

    async def _call_step(self, tool: ToolLike | str, args: dict[str, Any]) -> Any:
        self.unawaited -= 1
        if self._closed:
            raise DefinitionError(f"{self.name} has ended, so its context can make no more calls.")
        if self.ruling.verdicts:
            raise Interrupt
        step = self._step(tool, args)
        if step.phase != "ended":
            self._stop_if_rejected()
            if self.undoing:
                raise ToolError(UNDOING)
        return await self.make(step)

    def _stop_if_rejected(self) -> None:
        if rejection := self._call.state.rejection:
            self.ruling.say("deny", rejection_reason(rejection), "approval")
            raise Interrupt

    def compensate(self, tool: ToolLike | str, /, **args: Any) -> None:
        self._undo.append(step := self._step(tool, args, "undo-"))
        self.undoing = self.undoing or step.id in self.owner.ledger.calls

    @property
    def has_unfinished_steps(self) -> bool:
        """Catching the interruption of a step, or cancelling a write, does not get a tool past it."""
        return self._interrupted or any(step.in_doubt for step in self._call.state.descendants())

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
        """Drop the tool's changes to state, run its compensations, and say how that went."""
        self.ruling.drafts.clear()
        self.ruling.as_of, outcomes = None, []
        for step in reversed(self._undo):
            try:
                await self.make(step)
                outcomes.append(f"Undone with {step.tool.name}.")
            except ToolError as error:
                outcomes.append(f"NOT undone: {step.tool.name} failed too. {error}")
        await self.join(cancel=False)
        return "".join(f"\n{outcome}" for outcome in outcomes)

    def catch_up(self, position: int | None = None) -> bool:
        """Take in the changes to state up to a position, or all. True if the tool has changed one of those keys too."""
        as_of = self.ruling.as_of
        self.ruling.as_of = None if as_of is None or position is None else max(as_of, position + 1)
        with contextlib.suppress(ValueError):  # A state that cannot be stored is reported when it is recorded.
            return any([draft.refresh() for draft in self.ruling.drafts.values()])  # noqa: C419 - each is refreshed
        return False

    async def make(self, step: GatedCall) -> Any:
        """Pass a step through the gate, unless an earlier attempt already has its result."""
        if step.phase == "ended":
            self.catch_up(step.state.ended_at)
        else:
            task = asyncio.create_task(self._pass(step))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await task
            self.catch_up()
            if self.owner.must_halt or not step.state.result:
                self._interrupted = True
                self.owner.check()
                raise Paused
        if self.ruling.drafts:
            self.note_read(self.ruling.ledger.labels.in_state(self.owner.state_id))
        result = step.state.result
        assert result
        if result.status != "ok":
            raise ToolError(result.text)
        return restore(result, step.tool.returns)

    async def _pass(self, step: GatedCall) -> None:
        try:
            await self._gate([step])
        except Interrupt:
            self._interrupted = True

    def _step(self, wanted: ToolLike | str, args: dict[str, Any], prefix: str = "") -> GatedCall:
        """A step's id comes from what it asks, so that a second attempt finds it whatever the order of steps."""
        tool = self._find(wanted) if isinstance(wanted, str) else to_tool(wanted)
        if len(self._seen) >= MAX_STEPS or len(list(self.owner.ledger.calls.lineage(self.caller.parent))) > MAX_DEPTH:
            raise ToolError(f"A call can have {MAX_STEPS:,} steps, nested {MAX_DEPTH} deep.")
        step = prefix + _fingerprint(tool.name, args)
        self._seen[step] = count = self._seen.get(step, 0) + 1
        call_id = f"{self.caller.parent}{STEP}{step}" + (f"-{count}" if count > 1 else "")
        self.caller.earlier_steps.pop(call_id, None)
        self.owner.run.tools[tool.name] = tool
        return GatedCall(self.caller, Call(call_id, tool.name, args), tool, from_model=False)

    def _find(self, name: str) -> Tool:
        found = next((each for each in self.tool.inner if each.name == name), None) or self.owner.config.tools.get(name)
        if found is None:
            raise ToolError(no_such_step(name))
        return found


def _fingerprint(name: str, args: dict[str, Any]) -> str:
    """The same in every process, whatever order its sets are in there. Stored ids depend on it."""
    asked: Any = [name, sorted(args.items())]
    if not is_immutable(args):
        data = pydantic_core.to_jsonable_python(asked, fallback=repr, bytes_mode="base64")
        with contextlib.suppress(Exception):  # An object that cannot be taken apart has no sets to be found in it.
            data = sets_sorted(data, adapter_for(Any).dump_python(asked, warnings=False))
        asked = data
    return hashlib.sha256(pydantic_core.to_json(asked)).hexdigest()[:8]

"""A call on its way through the gate."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from sekisho.errors import ToolError
from sekisho.gate.resolve import resolve_and_validate
from sekisho.run import arguments
from sekisho.run.arguments import Validated
from sekisho.run.calls import CallState, Phase, Question
from sekisho.run.results import add_result
from sekisho.run.run import Run
from sekisho.run.scope import AgentScope, Caller
from sekisho.tools.contract import Tool
from sekisho.transcript import Call, ToolResult, Verdict, WorkspaceChange


@dataclass(slots=True, eq=False)
class GatedCall:
    """It holds only what this process has worked out from the transcript, and can work out again."""

    caller: Caller
    asked: Call
    tool: Tool
    from_model: bool
    validated: Validated | None = None
    guards: tuple[str, ...] = ()
    # A verdict is not recorded unless it stops the call. It is kept here until the ledger changes, or the call starts.
    is_allowed: bool = False
    judged_at: int = -1  # The ledger's count of changes then.
    was_attempted: bool = False  # Since the run was last started or resumed.
    put_to_approver: set[str] = field(default_factory=set)  # Ids of questions.
    id: str = field(init=False)
    scope: AgentScope = field(init=False)
    run: Run = field(init=False)
    workspace: WorkspaceChange | None = None  # To go with its result, whatever the hooks make of that.

    def __post_init__(self) -> None:
        self.id, self.scope, self.run = self.asked.id, self.caller.scope, self.caller.scope.run

    @property
    def state(self) -> CallState:
        """A step that nothing has been recorded of yet gets a blank one."""
        return self.run.ledger.calls.get(self.id) or CallState(self.shown, self.caller.parent)

    @property
    def phase(self) -> Phase:
        state = self.run.ledger.calls.get(self.id)
        return state.phase if state else "ready"

    @property
    def args(self) -> dict[str, Any]:
        """The arguments as the tool takes them."""
        return self.validated.typed if self.validated else {}

    @property
    def shown(self) -> Call:
        """The call as the transcript has it."""
        return Call(self.asked.id, self.asked.name, self.validated.plain if self.validated else {})

    @property
    def waits_for(self) -> list[Question]:
        return [] if self.is_allowed else self.state.open_questions

    @property
    def can_be_left_waiting(self) -> bool:
        """Only the conversation itself can go on without a result. A workflow, program or sub-agent cannot."""
        none_pauses = not any(question.verdict.pauses for question in self.waits_for)
        return none_pauses and self.phase == "held" and not self.caller.parent and not self.state.called

    def forget_verdict(self) -> None:
        self.is_allowed, self.judged_at = False, -1

    def take_arguments(self) -> None:
        """Validate the arguments. Raises `ToolError`.

        A call that has been shown to a person, or has started, goes on with the arguments that it had then, which may
        have been rewritten, or hold defaults that were made up on the spot.
        """
        state = self.state
        if not (state.called or state.questions):
            self.validated = self._validate()
            return
        with contextlib.suppress(ToolError):  # The record cannot give back a secret, and the request can.
            self.validated = self._validate()
        if self.validated is None or self.validated.plain != state.call.args:
            self.validated = arguments.restore(self.tool, state.call)

    def _validate(self) -> Validated:
        """Only what a model wrote is searched for references: never a step's arguments, a rewrite or an edit."""
        may_refer = self.from_model and (self.run.ledger.sealed or self.scope.config.seals)
        if may_refer and self.tool._references != "keep":
            return resolve_and_validate(self.scope, self.asked, self.tool)
        return arguments.validate(self.tool, self.asked.args, from_json=self.from_model)

    def end(self, result: ToolResult) -> None:
        add_result(self.run, result, self.caller.parent, self.tool, self.scope.config.seals)

    def is_approved(self, wanted: Verdict) -> bool:
        """An approval covers the role that was asked, and the arguments and reasons that it was shown."""
        shown: set[str] = set()
        for question in self.state.questions:
            asked = question.verdict
            if question.is_granted and (asked.kind, asked.role) == ("approval", wanted.role) and self._covers(question):
                shown.update((asked.reason, *asked.reasons))
        return wanted.reason in shown or shown.issuperset(wanted.reasons or (wanted.reason,))

    def _covers(self, question: Question) -> bool:
        assert question.decision
        if not question.decision.args:
            return question.call.args == self.shown.args
        try:
            return arguments.edit(self.tool, question.call, question.decision).plain == self.shown.args
        except ToolError:
            return False

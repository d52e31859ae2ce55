"""The `Context` that guards, hooks and view policies get."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from sekisho.errors import DefinitionError
from sekisho.gate.ruling import Ruling
from sekisho.run.labels import NO_LABELS, Labels
from sekisho.run.run import Interrupt
from sekisho.run.scope import AgentScope, Caller
from sekisho.run.state import Draft
from sekisho.text import valid_text
from sekisho.tools.content import restore
from sekisho.tools.context import Context
from sekisho.tools.contract import Tool, ToolLike
from sekisho.transcript import Call, Disabled, Entry, Label, Origin, QuestionKind, Usage, Verdict


class _StoredState(NamedTuple):
    ruling: Ruling
    state_id: str

    @property
    def state(self) -> dict[str, Any]:
        return self.ruling.ledger.conversations[self.state_id].state


class RuleContext(Context[Any, Any]):
    """`owner` is the agent whose state it sees, and `about` is the call in question, as the transcript has it."""

    __slots__ = ("_tool", "about", "caller", "name", "owner", "read", "ruling")

    def __init__(
        self,
        caller: Caller,
        name: str,
        ruling: Ruling,
        owner: AgentScope,
        tool: Tool | None = None,
        about: Call | None = None,
    ) -> None:
        self.caller, self.name, self.ruling, self.owner, self.about = caller, name, ruling, owner, about
        self.read = NO_LABELS
        self._tool = tool

    @property
    def scope(self) -> AgentScope:
        """The agent whose step or call this is about."""
        return self.caller.scope

    @property
    def state(self) -> Any:
        return self.state_as(self.owner.state_type)

    def state_as(self, type_: Any, keys: Iterable[str] | None = None) -> Any:
        """`keys` is a promise to look at no others, whose labels then do not count."""
        state_id = self.owner.state_id
        self.note_read(self.ruling.ledger.labels.in_state(state_id, keys))
        if (state_id, type_) not in self.ruling.drafts:
            self.ruling.drafts[state_id, type_] = Draft(state_id, _StoredState(self.ruling, state_id), type_)
        return self.ruling.drafts[state_id, type_].value

    def note_read(self, labels: Labels) -> None:
        self.read |= labels
        self.ruling.read |= labels

    @property
    def deps(self) -> Any:
        return self.owner.run.deps

    @property
    def metadata(self) -> Mapping[str, str]:
        started = self.owner.ledger.conversations[""].started
        return dict(started.metadata) if started else {}

    @property
    def thread(self) -> str:
        return self.owner.run.thread

    @property
    def calls(self) -> Sequence[Call]:
        made = self.ruling.ledger.calls_made(apart_from=self.about)
        if (ledger := self.owner.ledger).seals:  # Their arguments may hold what no model has seen.
            self.note_read(NO_LABELS.union(*(ledger.labels.in_arguments(call.id) for call in made)))
        return list(map(self.owner.run.typed, made))

    def result_of(self, call: Call) -> Any:
        result = self.owner.ledger.calls[call.id].result
        if result is None or result.status != "ok":
            return None
        self.note_read(frozenset(result.labels))
        return restore(result)

    @property
    def tool(self) -> Tool:
        if self._tool is None:
            raise DefinitionError(f"{self.name} is not about a call, so it has no ctx.tool.")
        return self._tool

    @property
    def labels(self) -> frozenset[Label]:
        return self._labels_read.union(*(origin.labels for origin in self.origins))

    @property
    def origins(self) -> Sequence[Origin]:
        state = self.owner.ledger.calls.get(self.about.id) if self.about else None
        return state.origins if state else ()

    @property
    def _labels_read(self) -> frozenset[Label]:
        ledger = self.ruling.ledger
        labels = ledger.labels.reaching(self.caller.parent)
        if self.about:  # A call that is entered again is judged as it was the first time.
            labels |= (ledger.labels.given_to if self.ruling.is_before_call else ledger.labels.read_by)(self.about.id)
        return labels | ledger.labels.in_files if self._tool and self._tool._touches_files else labels

    @property
    def usage(self) -> Usage:
        return self.ruling.ledger.usage.get("", Usage())

    @property
    def transcript(self) -> Sequence[Entry]:
        return tuple(self.owner.ledger.entries)

    @property
    def run_id(self) -> str:
        return self.owner.run.id

    @property
    def conversation(self) -> str:
        return f"{self.owner.run.thread}:{self.scope.id}"

    @property
    def idempotency_key(self) -> str:
        import uuid

        # The start time tells apart two runs that were given the same id, in two journals.
        started, call_id = self.owner.ledger.conversations[""].started, self.about.id if self.about else ""
        return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{self.run_id}:{started and started.time}:{call_id}"))

    def disable_tool(self, name: str | Tool) -> None:
        name, call_id = name if isinstance(name, str) else name.name, self.about.id if self.about else ""
        if self.ruling.disabled is not None:
            self.ruling.disabled.add(name)
        elif not _is_settled(self.owner.ledger.disabled.get(name, set()), call_id):
            # At once, so that it holds whatever becomes of the rule or tool that said it.
            self.owner.run.add_from_any_thread(Disabled(name, call_id), self.scope.id)

    def deny(self, reason: str) -> NoReturn:
        self.ruling.say("deny", reason, self.name)
        raise Interrupt

    def require_approval(
        self, reason: str, *, role: str = "", wait: bool = True, expires_in: float | None = None
    ) -> None:
        self.ruling.verdicts.append(self.question("approval", reason, role, expires_in).replace(pauses=bool(wait)))

    def question(self, kind: QuestionKind, reason: str, role: str | None, expires_in: float | None) -> Verdict:
        if not isinstance(role, str | None):
            raise DefinitionError(f"role= takes the name of one role, not {role!r}. Ask once for each role.")
        if expires_in is not None and not (isinstance(expires_in, int | float) and 0 < expires_in < math.inf):
            raise DefinitionError(f"expires_in= takes seconds above 0, or None, not {expires_in!r}.")
        expires = None if expires_in is None else time.time() + expires_in
        return Verdict(kind, valid_text(str(reason)), (self.name,), role=valid_text(role or ""), expires=expires)

    def terminate(self, reason: str) -> NoReturn:
        self.ruling.say("terminate", reason, self.name)
        raise Interrupt

    async def call(self, tool: ToolLike | str, /, **args: Any) -> Any:
        raise DefinitionError(f"{self.name} used ctx.call, which is for tools. Rules only look and decide.")

    def compensate(self, tool: ToolLike | str, /, **args: Any) -> None:
        raise DefinitionError(f"{self.name} used ctx.compensate, which is for tools. Rules only look and decide.")


def _is_settled(disabled_by: set[str], call_id: str) -> bool:
    """Whether disabling a tool once more would change nothing. After two calls have done so, it is off for both."""
    return call_id in disabled_by or len(disabled_by) > 1

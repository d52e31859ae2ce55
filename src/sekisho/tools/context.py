"""What a tool, guard, hook or view policy can see of its run, and do to it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NoReturn

from typing_extensions import TypeForm, TypeVar

from sekisho.errors import DefinitionError
from sekisho.tools.contract import Tool, ToolLike
from sekisho.tools.injected import Injected
from sekisho.transcript import Call, Entry, Label, Origin, Printed, Usage, WorkspaceChange

State = TypeVar("State", default=Any)
Deps = TypeVar("Deps", default=Any)
T = TypeVar("T")


class Context(Injected, ABC, Generic[State, Deps]):
    """Ask for one with a parameter of this type. Models never see that parameter."""

    __slots__ = ()

    @property
    @abstractmethod
    def state(self) -> State:
        """A private copy of the state. What a tool or hook changes in it is recorded when it returns."""

    # These three and `ask` are not abstract, so that a stand-in context written for an earlier version still works.

    @property
    def deps(self) -> Deps:
        """What was given as `deps=` to the call that started or resumed the run. It is live, and never stored."""
        raise NotImplementedError

    @property
    def metadata(self) -> Mapping[str, str]:
        """The run's `metadata=`, laid over that of the thread's earlier runs."""
        raise NotImplementedError

    @property
    def thread(self) -> str:
        raise NotImplementedError

    @property
    @abstractmethod
    def calls(self) -> Sequence[Call]:
        """Copies of the calls completed so far in this thread, by any route, oldest first.

        A write that may have taken effect counts as completed until someone says that it did not, so totals hold.
        """

    @abstractmethod
    def result_of(self, call: Call) -> Any:
        """What one of `calls` returned, as JSON data or text; None where that is withheld or unknown."""

    @property
    @abstractmethod
    def tool(self) -> Tool:
        """The contract of the call in question."""

    @property
    @abstractmethod
    def labels(self) -> frozenset[Label]:
        """The kinds of content that may have influenced what is being decided."""

    @property
    def origins(self) -> Sequence[Origin]:
        """The sealed values that were put into the arguments of the call in question."""
        return ()

    @property
    def _labels_read(self) -> frozenset[Label]:
        """`labels` without those that only the `origins` bring: of what may have influenced the choice of the call."""
        return self.labels

    @property
    @abstractmethod
    def usage(self) -> Usage:
        """What the run has consumed, with its sub-agents."""

    @property
    @abstractmethod
    def transcript(self) -> Sequence[Entry]:
        """The whole thread so far."""

    @property
    @abstractmethod
    def run_id(self) -> str: ...

    @property
    @abstractmethod
    def conversation(self) -> str:
        """Names this agent's own conversation: the same in every turn of a thread, and new for each sub-agent."""

    @property
    @abstractmethod
    def idempotency_key(self) -> str:
        """Unique to this call, and the same each time that it is attempted."""

    @abstractmethod
    def disable_tool(self, name: str) -> None:
        """Hide a tool and refuse calls of it.

        In `before_prompt` and in a view policy this lasts for the step. Elsewhere it lasts for the rest of the run, and
        binds every agent in it.
        """

    @abstractmethod
    def deny(self, reason: str) -> NoReturn:
        """Refuse this call, result, change or answer. The model is told why, and goes on."""

    @abstractmethod
    def require_approval(
        self, reason: str, *, role: str = "", wait: bool = True, expires_in: float | None = None
    ) -> None:
        """Let this call run only once a person has approved its arguments, for this reason.

        Each `role` is a question of its own. In a guard this returns, so that the checks after it still apply. In a
        tool it returns only if approved. With `wait=False`, a guard leaves its question open and the conversation goes
        on; inside a workflow, a sub-agent or a program the run pauses all the same. After `expires_in` seconds, the
        question counts as rejected.
        """

    def ask(self, question: str, answer_type: TypeForm[T], *, role: str = "", expires_in: float | None = None) -> T:
        """In a tool, pause until someone answers with a value of this type. The tool then starts again from the top."""
        raise DefinitionError("ctx.ask is for tools. A rule can use ctx.require_approval.")

    def _printed(self, printed: Printed) -> None:
        """For a sandbox, from any thread: pass this to whoever streams the run."""

    def _keep_workspace(self, change: WorkspaceChange) -> None:
        """For a sandbox: store this with the call's result."""

    @abstractmethod
    def terminate(self, reason: str) -> NoReturn:
        """End the run, with all its sub-agents. Nothing more starts."""

    @abstractmethod
    async def call(self, tool: ToolLike | str, /, **args: Any) -> Any:
        """Call a tool through the gate, and return its result or raise `ToolError`.

        After a pause or a crash the calling tool starts again from the top, and its finished calls are answered from
        the transcript.
        """

    @abstractmethod
    def compensate(self, tool: ToolLike | str, /, **args: Any) -> None:
        """Name the call that undoes the step just made. If this tool then fails, such calls run, newest first."""

"""An agent's configuration, checked, and what follows from it."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sekisho.answers import AnyAnswer
from sekisho.errors import DefinitionError
from sekisho.harness.budget import Budget
from sekisho.harness.hooks import Harness
from sekisho.models.base import Model
from sekisho.run import sizes
from sekisho.run.calls import CallState, CallTree
from sekisho.tools.contract import Tool
from sekisho.transcript import Entry, Pending, ToolSpec

Observer = Callable[[str, Entry], None]
Approver = Callable[[Pending], AnyAnswer | bool | Awaitable[AnyAnswer | bool | None] | None]


@dataclass(frozen=True)
class AgentConfig:
    name: str
    model: Model
    instructions: str
    tools: Mapping[str, Tool]
    harness: Sequence[Harness]
    policies: Sequence[Callable[..., Any]]
    budget: Budget
    state_type: Any
    first_tool: Tool | None
    approver: Approver | None
    observers: Sequence[Observer]
    retries: int
    hook_timeout: float
    # By the tools on offer and those hidden inside them. Adapters encode each tuple of definitions only once.
    specs: dict[tuple[tuple[Tool, ...], frozenset[str]], tuple[ToolSpec, ...]] = field(default_factory=dict)

    @cached_property
    def reachable(self) -> dict[str, Tool]:
        """Its tools, and those that their code and their sub-agents can call."""
        own = {each.name: each for tool in self.tools.values() for each in (*tool.inner, tool)}
        delegated = [tool._subagent.reachable for tool in own.values() if tool._subagent]
        return {name: tool for tools in (*delegated, own) for name, tool in tools.items()}

    @cached_property
    def team(self) -> dict[str, "AgentConfig"]:
        """Itself, and every agent that a conversation can reach from it by hand-offs."""
        team = {self.name: self}
        for tool in self.tools.values():
            for name, member in tool._handoff.team.items() if isinstance(tool._handoff, AgentConfig) else ():
                if team.setdefault(name, member) is not member:
                    raise DefinitionError(f"Two agents among the hand-offs are named {name}. Give each its own name=.")
        return team

    @cached_property
    def tool_tokens(self) -> int:
        return sizes.tokens([tool.spec for tool in self.tools.values()])

    @cached_property
    def seals(self) -> bool:
        return any(getattr(policy, "_seals", False) for policy in self.policies)

    @cached_property
    def has_terms(self) -> bool:
        """Whether the contract of some tool can take it off the offer."""
        return any(tool.requires or tool.max_calls for tool in self.tools.values())

    def models(self) -> Iterator[Model]:
        """Each model that a run is known to use: its own, its policies', its sub-agents' and its hand-offs'."""
        yield self.model
        yield from (model for policy in self.policies if isinstance(model := getattr(policy, "_model", None), Model))
        for tool in self.tools.values():
            for each in (tool, *tool.inner):
                yield from each._subagent.models() if each._subagent else ()
            yield from tool._handoff.models() if isinstance(tool._handoff, AgentConfig) else ()

    def tools_beside(self, state: CallState, calls: CallTree) -> Mapping[str, Tool] | None:
        """The tools that a recorded call could be one of. None inside a workflow, whose code alone names its steps."""
        if not state.parent:
            return self.tools
        above = calls[state.parent]
        if not (caller := (self.tools_beside(above, calls) or {}).get(above.call.name)):
            return None
        if caller._subagent and state.from_model:
            return {name: tool for each in caller._subagent.team.values() for name, tool in each.tools.items()}
        return {each.name: each for each in caller.inner} if caller.language and caller.inner else None

"""One agent's place in a run."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from sekisho.harness import sizes
from sekisho.harness.budget import Account, Budget
from sekisho.harness.hooks import HOOKS, Harness
from sekisho.harness.ledger import CallState
from sekisho.harness.output import Output
from sekisho.harness.run import Approver, Halted, Observer, Run
from sekisho.models.base import Model
from sekisho.tools.contract import Tool
from sekisho.transcript import Entry, Finished, ToolSpec, Usage

E = TypeVar("E", bound=Entry)


@dataclass(frozen=True)
class Setup:
    """An agent's configuration, checked."""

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
        """Its tools, and those inside them."""
        return {each.name: each for tool in self.tools.values() for each in (*tool.inner, tool)}

    @cached_property
    def tool_tokens(self) -> int:
        return sizes.tokens([tool.spec for tool in self.tools.values()])

    @cached_property
    def has_terms(self) -> bool:
        """Whether the contract of some tool can take it off the offer."""
        return any(tool.requires or tool.max_calls for tool in self.tools.values())

    def models(self) -> Iterator[Model]:
        """Each model that a run is known to use: its own, its policies' and its sub-agents'."""
        yield self.model
        yield from (model for policy in self.policies if isinstance(model := getattr(policy, "_model", None), Model))
        for tool in self.tools.values():
            for each in (tool, *tool.inner):
                yield from each._subagent.models() if each._subagent else ()


class Hook(NamedTuple):
    """A harness's hook, with the agent that it belongs to and whose state it sees."""

    name: str
    function: Callable[..., Any]
    timeout: float
    owner: "Frame"


class Frame:
    """`scope` is the `parent` of this agent's entries: "" at the top, else the id of the call that started it."""

    def __init__(
        self,
        run: Run,
        setup: Setup,
        output: Output,
        *,
        state_type: Any = None,
        caller: "Site | None" = None,
        shares_state: bool = False,
        account: Account | None = None,
    ) -> None:
        self.run, self.ledger, self.setup, self.output = run, run.ledger, setup, output
        self.above: Frame | None = caller.frame if caller else None
        self.scope = caller.parent if caller else ""
        self.depth: int = self.above.depth + 1 if self.above else 0
        self.site = Site(self, self.scope, caller.alone if caller else asyncio.Lock(), {})
        self.conversation = run.ledger.conversations[self.scope]
        self.state_scope: str = self.above.state_scope if self.above and shares_state else self.scope
        self.state_type: Any = state_type or setup.state_type or (self.above.state_type if self.above else None)
        self.approver: Approver | None = (self.above.approver if self.above else None) or setup.approver
        above = self.above.account if self.above else account
        started = self.conversation.started
        resumed = started is not None and started.run_id == run.id  # Else the ledger's sums are the last run's.
        spent = run.ledger.charged[self.scope] if resumed else Usage()
        seconds_used = run.ledger.seconds if resumed and not self.above else 0.0
        self.account: Account = Account(setup.budget, above, spent, seconds_used)
        self.hooks, self._inheritance = self._hooks()
        self.step_disabled: frozenset[str] | None = None  # None until `before_prompt` has run.
        self.exhausted = ""
        self.failures: Counter[bytes] = Counter()
        self.answer: Any = None
        run.tools |= setup.reachable

    def _hooks(self) -> tuple[dict[str, list[Hook]], dict[str, list[Hook]]]:
        hooks = {name: list(self.above._inheritance[name]) if self.above else [] for name in HOOKS}
        inheritance = {name: list(inherited) for name, inherited in hooks.items()}
        for harness in self.setup.harness:
            timeout = harness.timeout or self.setup.hook_timeout
            for name in HOOKS:
                if function := getattr(harness, name, None):
                    hooks[name].append(hook := Hook(f"{type(harness).__name__}.{name}", function, timeout, self))
                    if harness.inherited and name != "before_finish":
                        inheritance[name].append(hook)
        return hooks, inheritance

    def add(self, entry: E) -> E:
        return self.run.add(entry, self.scope)

    @property
    def disabled(self) -> frozenset[str]:
        """The names that rules have switched off, for this agent or one above it."""
        own = (self.step_disabled or frozenset()) | self.conversation.disabled
        return own | self.above.disabled if self.above else own

    def ending(self) -> Finished | None:
        """Why this agent must stop, if it must."""
        if self.ledger.termination:
            return Finished("terminated", self.ledger.termination.reason)
        if self.exhausted:
            return Finished("exhausted", self.exhausted)
        return self.above.ending() if self.above else None

    def check(self) -> None:
        if self.run.failure or self.ending():
            raise Halted


class Site(NamedTuple):
    """Where calls come from: an agent's model, or a tool of that agent's.

    Whatever is not a read holds `alone` while it is guarded and run, and its own steps get a new lock. So however
    sub-agents and steps are run side by side, no guard of a write looks at a total that another write is changing.
    """

    frame: Frame
    parent: str
    alone: asyncio.Lock
    resumed: dict[str, CallState]  # Steps of an earlier attempt of the tool, which this one has not yet asked for.

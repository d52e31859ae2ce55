"""One agent's place in a run."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from sekisho.harness.hooks import HOOKS
from sekisho.run.account import Account
from sekisho.run.calls import CallState
from sekisho.run.config import AgentConfig, Approver
from sekisho.run.output import Output
from sekisho.run.run import Halted, Run
from sekisho.transcript import Entry, Finished, Usage

E = TypeVar("E", bound=Entry)


class Hook(NamedTuple):
    """A harness's hook, with the agent that it belongs to and whose state it sees."""

    name: str
    function: Callable[..., Any]
    timeout: float
    owner: "AgentScope"


class AgentScope:
    """`id` is the `parent` of this agent's entries: "" at the top, else the id of the call that started it."""

    def __init__(
        self,
        run: Run,
        config: AgentConfig,
        output: Output,
        *,
        state_type: Any = None,
        caller: "Caller | None" = None,
        shares_state: bool = False,
        account: Account | None = None,
    ) -> None:
        self.run, self.ledger, self.config, self.output = run, run.ledger, config, output
        above = caller.scope if caller else None
        self.above: AgentScope | None = above
        self.id = caller.parent if caller else ""
        self.depth: int = above.depth + 1 if above else 0
        self.as_caller = Caller(self, self.id, caller.write_lock if caller else asyncio.Lock(), {})
        self.conversation = run.ledger.conversations[self.id]
        self.state_id: str = above.state_id if above and shares_state else self.id  # Whose state it works on.
        self.state_type: Any = state_type or config.state_type or (above.state_type if above else None)
        self.approver: Approver | None = (above.approver if above else None) or config.approver
        self.account: Account = self._open_account(above.account if above else account)
        self.hooks, self._inheritance = self._hooks()
        self.over_budget: Finished | None = None
        self.answer: Any = None  # As the caller gets it, once this process has seen the turn end.
        run.tools |= config.reachable

    def _open_account(self, above: Account | None) -> Account:
        side = self.conversation
        if side.started is None or side.started.run_id != self.run.id:  # The ledger's sums are the last run's.
            return Account(self.config.budget, above, Usage())
        seconds_used = self.ledger.seconds - side.seconds_before
        return Account(self.config.budget, above, self.ledger.charged[self.id], seconds_used)

    def _hooks(self) -> tuple[dict[str, list[Hook]], dict[str, list[Hook]]]:
        hooks = {name: list(self.above._inheritance[name]) if self.above else [] for name in HOOKS}
        inheritance = {name: list(inherited) for name, inherited in hooks.items()}
        for harness in self.config.harness:
            timeout = harness.timeout or self.config.hook_timeout
            for name in HOOKS:
                if function := getattr(harness, name, None):
                    hooks[name].append(hook := Hook(f"{type(harness).__name__}.{name}", function, timeout, self))
                    if harness.inherited and name != "before_finish":
                        inheritance[name].append(hook)
        return hooks, inheritance

    def add(self, entry: E) -> E:
        return self.run.add(entry, self.id)

    @property
    def disabled_for_step(self) -> frozenset[str]:
        """The tools that are off during the current step of this agent, or of one above it."""
        own = self.conversation.disabled
        return own | self.above.disabled_for_step if self.above else own

    @property
    def disabled(self) -> frozenset[str]:
        return self.disabled_for_step.union(self.ledger.disabled)

    def ending(self) -> Finished | None:
        """Why this agent must stop for good, if it must."""
        if self.ledger.termination:
            return Finished("terminated", self.ledger.termination.reason, cause="rule")
        return self.over_budget or (self.above.ending() if self.above else None)

    @property
    def must_halt(self) -> bool:
        return self.run.failure is not None or self.ending() is not None

    def check(self) -> None:
        if self.must_halt:
            raise Halted


class Caller(NamedTuple):
    """Where calls come from: an agent's model, or a tool of that agent's.

    Whatever is not a read holds `write_lock` while it is guarded and run, and its own steps get a new lock. So however
    sub-agents and steps are run side by side, no guard of a write looks at a total that another write is changing.
    """

    scope: AgentScope
    parent: str
    write_lock: asyncio.Lock
    earlier_steps: dict[str, CallState]  # Those of an earlier attempt of the tool that this one has not yet asked for.

"""One agent's place in a run."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from sekisho.errors import DefinitionError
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
    binds_subagents: bool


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
        self.run, self.ledger, self.output, self.team = run, run.ledger, output, config.team
        self.first_config = config  # `config` is that of the agent that has the conversation now.
        above = caller.scope if caller else None
        self.above: AgentScope | None = above
        self.id = caller.parent if caller else ""
        self.depth: int = above.depth + 1 if above else 0
        self.as_caller = Caller(self, self.id, caller.write_lock if caller else asyncio.Lock(), {})
        self.conversation = run.ledger.conversations[self.id]
        self.state_id: str = above.state_id if above and shares_state else self.id  # Whose state it works on.
        self.first_state_type: Any = state_type or config.state_type or (above.state_type if above else None)
        self.account: Account = self._open_account(above.account if above else account)
        self.answer: Any = None  # As the caller gets it, once this process has seen the turn end.
        self.hand_to(self.conversation.agent)

    def hand_to(self, agent: str) -> None:
        """Go on under this agent's model, tools and rules. The budget and the answer's type stay those of the run."""
        if not (config := self.team.get(agent) if agent else self.first_config):
            raise DefinitionError(
                f"This thread was handed to {agent}, which {self.first_config.name} has no hand-off to. "
                "Go on with it through the agent that it began with."
            )
        self.agent, self.config = agent, config
        self.state_type: Any = (config is not self.first_config and config.state_type) or self.first_state_type
        inherited = self.above.approver if self.above else None
        self.approver: Approver | None = inherited or config.approver or self.first_config.approver
        self.hooks: dict[str, tuple[Hook, ...]] = self._hooks()
        self.run.tools |= config.reachable

    def _open_account(self, above: Account | None) -> Account:
        side = self.conversation
        if side.started is None or side.started.run_id != self.run.id:  # The ledger's sums are the last run's.
            return Account(self.first_config.budget, above, Usage())
        seconds_used = self.ledger.seconds - side.seconds_before
        return Account(self.first_config.budget, above, self.ledger.charged[self.id], seconds_used)

    def _hooks(self) -> dict[str, tuple[Hook, ...]]:
        """By name: those that bind it from the agents above, and then its own."""
        hooks: dict[str, tuple[Hook, ...]] = dict.fromkeys(HOOKS, ())
        for name, above in self.above.hooks.items() if self.above else ():
            hooks[name] = tuple(hook for hook in above if hook.binds_subagents)
        for harness in self.config.harness:
            timeout = harness.timeout or self.config.hook_timeout
            for name in HOOKS:
                if function := getattr(harness, name, None):
                    binds_subagents = harness.inherited and name != "before_finish"
                    hooks[name] += (Hook(f"{type(harness).__name__}.{name}", function, timeout, self, binds_subagents),)
        return hooks

    def close(self) -> None:
        """Drop what refers back to this scope, so that the thread's files are freed now and not by the collector."""
        del self.as_caller, self.hooks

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
        if self.conversation.exhausted:
            return Finished("exhausted", self.conversation.exhausted, cause="budget")
        return self.above.ending() if self.above else None

    @property
    def must_halt(self) -> bool:
        if self.run.failure or self.ledger.termination or self.conversation.exhausted:
            return True
        return self.above is not None and self.above.must_halt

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

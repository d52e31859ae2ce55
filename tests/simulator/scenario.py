"""A scenario: an agent, what its models will ask for, and what will go wrong. It is plain data.

Every default is the harmless choice, so a scenario is shrunk by putting fields back to their defaults, and is printed
without them.
"""

from dataclasses import dataclass
from functools import cached_property

from tests.simulator.arguments import ANSWERED

MISSING_TOOL = "ghost"


@dataclass(frozen=True)
class ToolPlan:
    """A "read" or "write" touches the world. A "workflow", "program", "agent" or "quarantine" calls what it `uses`."""

    name: str
    kind: str
    uses: tuple[str, ...] = ()
    # Terms of its contract.
    idempotent: bool = False
    untrusted: bool = False
    private: bool = False
    sends: bool = False
    final: bool = False
    evaluated: bool = False
    max_calls: int | None = None
    requires: tuple[str, ...] = ()
    timeout: float | None = None
    only_for: str = ""  # With hand-offs, the one agent that has it.
    trusts: bool = False  # Its parameter `to` is `Trusted`. Every leaf's `key` is `Grounded`.
    # What its code does.
    recovers: bool = False
    empties_arguments: bool = False
    writes_state: bool = False
    reads_state: bool = False
    # For a sub-agent.
    private_state: bool = False
    seals: bool = False
    max_steps: int | None = None

    @property
    def is_leaf(self):
        return self.kind in ("read", "write")


@dataclass(frozen=True)
class Rule:
    """At `place`, do `action` to calls of `tool` whose amounts add up to more than `over`.

    A place is a hook's name, "guard", "policy", or "body" for the tool's own code. `rules.py` has the actions.
    """

    name: str
    place: str
    action: str
    tool: str = ""
    over: int = 0
    target: str = ""  # The tool that it disables.
    role: str = ""  # Whom it asks.
    leaves_open: bool = False  # Its question lets the conversation go on.
    expires: bool = False
    owner: str = ""  # For a hook on calls: the sub-agent whose harness has it, or "" for the top agent.
    only_for: str = ""  # With hand-offs, the one top agent that has this hook.


@dataclass(frozen=True)
class Step:
    """One call that a model or some code will make. `ref` is among its arguments, and so names it everywhere."""

    ref: str
    tool: str
    amounts: tuple[int, ...] = (10,)
    fate: str = "ok"  # See `FATES` in `tools.py`.
    form: str = "plain"  # How a model writes it: also "as text", "with price", "invalid" or "cut off".
    seconds: float = 0.0
    answer: str = "approve"  # What a person says if asked: also "reject" or "edit".
    retries: int = 0  # How often a model repeats it while it fails.
    optional: bool = False  # Code goes on if it fails.
    passes: str = ""  # The parameter in which a model passes the latest reference that it has seen.
    key: str = ""  # It passes a key that was "given" in a prompt, or one that is "invented".
    undo: "Step | None" = None
    script: "Script" = ()  # What a tool that is no leaf does for this call.


Script = tuple[tuple[Step, ...], ...]  # A model makes each batch one reply. Code gathers the steps of a batch.


@dataclass(frozen=True)
class Turn:
    """One run of the thread. With `follows_up`, the model begins by repeating the writes that were left open."""

    ref: str
    script: Script = ()
    follows_up: bool = False
    hands_over: tuple[int, ...] = ()  # The replies that also hand the conversation to the other agent.


@dataclass(frozen=True)
class Fault:
    """Strikes at the run's `moment`-th moment. There is one before and after each save, and in each call."""

    kind: str  # "crash", "cancel", "disk full", "outage" of the first model, "blackout" of all, "stop" or "call off".
    moment: int
    then_new_prompt: bool = False


@dataclass(frozen=True)
class Scenario:
    seed: int
    tools: tuple[ToolPlan, ...] = ()
    rules: tuple[Rule, ...] = ()
    turns: tuple[Turn, ...] = ()
    flow: str | None = None
    shows_state: bool = False
    output: str = "text"  # Or "receipt" or "receipts".
    max_steps: int | None = None
    max_tokens: int | None = None
    max_seconds: float | None = None
    fallback: bool = False
    first_model_steps: int | None = None  # After so many steps of a conversation, the fallback takes over.
    verifier: bool = False  # It sends each first answer back.
    padding: int = 0  # Characters added to each prompt.
    model_quirk: str | None = None  # "float usage" or "lone surrogate".
    save_seconds: float = 0.0
    history: bool = False
    first_tool: bool = False
    seals: bool = False
    # The rest applies only to the disturbed run.
    faults: tuple[Fault, ...] = ()
    reactions: tuple[str, ...] = ()  # To each pause in turn. See `reactions.py`.
    restarts: bool = False  # Each pause ends the process.
    approver: bool = False
    answers_wait: str = ""  # Questions that are left open wait for the next pause, the end of the "turn", or the "end".
    rejoins_every: int = 0  # Runs go on in the background, and their reader rejoins after so many entries.

    @cached_property
    def plans(self):
        return {plan.name: plan for plan in self.tools}

    @cached_property
    def steps(self):
        return {step.ref: step for turn in self.turns for step in steps_in(turn.script)}

    @cached_property
    def scripts(self):
        return {ANSWERED: ()} | {each.ref: each.script for each in (*self.turns, *self.steps.values())}

    @cached_property
    def parallel(self):
        """Whether two calls can be under way at once."""
        for ref, script in self.scripts.items():
            by_code = ref in self.steps and self.plans.get(self.steps[ref].tool, _AGENT).kind != "agent"
            for batch in script:
                if sum(by_code or only_reads(step.tool, self.plans) for step in batch) > 1:
                    return True
        return False

    @cached_property
    def has_handoffs(self):
        return any(turn.hands_over for turn in self.turns)

    @cached_property
    def has_deadline(self):
        return bool(self.max_seconds or any(plan.timeout for plan in self.tools))

    def rules_at(self, tool, *places):
        return [rule for rule in self.rules if rule.tool == tool and rule.place in places]


_AGENT = ToolPlan("", "agent")


def only_reads(name, plans):
    plan = plans.get(name)
    if plan and plan.kind == "agent":
        return all(only_reads(each, plans) for each in plan.uses)
    return bool(plan) and plan.kind in ("read", "quarantine")


def steps_in(script):
    for batch in script:
        for step in batch:
            yield step
            yield from [step.undo] if step.undo else ()
            yield from steps_in(step.script)

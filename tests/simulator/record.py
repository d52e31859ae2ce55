"""The oracle's evidence: what the generated tools, rules, models and people did and saw, in their own words.

The transcript supplies only what nobody else can know: which calls were left waiting, and their new ids.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tests.simulator.scenario import only_reads

event = dataclass(slots=True, eq=False)

_CANARY = re.compile(r"CANARY-(untrusted|private)")


def canary(label):
    """A word that a tool with this label puts into all that it gives out."""
    return f"CANARY-{label}"


def labels_in(text):
    return frozenset(_CANARY.findall(text))


@event
class Prompted:
    turn: str


@event
class Shown:
    """A model got a request. `conversation` is the ref of the turn, or of the call that started the sub-agent."""

    conversation: str
    number: int
    tokens: int
    request: Any = field(repr=False)
    agent: str = ""  # Whose model it is, or "" for a sub-agent's.


@event
class Asked:
    """A model or some code asked for a call. `labels` are those of the canaries that it had met by then."""

    id: str
    ref: str = field(repr=False)
    tool: str
    labels: frozenset
    conversation: str = field(repr=False)
    inside: "Asked | None" = field(repr=False)
    reply_to: Shown | None = field(default=None, repr=False)
    agent: str = field(default="", repr=False)  # The top agent that it is made for.
    repeats: "Asked | None" = None  # The waiting call that the runtime makes again as this one.

    @property
    def origin(self):
        return self.repeats.origin if self.repeats else self.id

    def lineage(self):
        """This call, then each one that it is inside."""
        call = self
        while call:
            yield call
            call = call.inside

    def within(self, agent_name):
        """The call that started this sub-agent, if this call is inside one of that name."""
        return next((each for each in self.lineage() if each.tool == agent_name), None)


@event
class Judged:
    """A rule looked at a call. `verdict` is "allow", "ask", "refuse", "terminate", "disable" or "rewrite"."""

    call: Asked
    rule: Any
    amounts: tuple
    verdict: str
    reason: str = ""


@event
class Prepared:
    """A rule that runs before each request did so, and disabled a tool for that step or none."""

    conversation: str
    rule: Any
    disabled: str | None


@event
class Started:
    call: Asked
    tool: str
    amounts: tuple
    cents: int | None = None
    texts: dict = field(default_factory=dict)  # Those of `note`, `to` and `key` that it was given.


@event
class Landed:
    """A write took effect."""

    call: Asked
    tool: str
    amounts: tuple


@event
class Ended:
    call: Asked
    tool: str


@event
class Recovered:
    """A recovery function said that a write had taken effect."""

    call: Asked
    tool: str


@event
class Answered:
    """A person saw a question. `answer` is "approve", "edit", "reject", "value", "took effect" or "run again"."""

    call: Asked
    tool: str
    answer: str
    amounts: tuple
    role: str
    reason: str


@event
class Greeted:
    """The agent's first tool ran."""


@event
class Got:
    """`ctx.ask` returned."""

    call: Asked
    question: str
    value: Any


@event
class Listed:
    """The thread's open questions, by id."""

    by_journal: dict = field(repr=False)
    by_result: dict = field(repr=False)


@event
class Followed:
    """A reader got a run's result. It had `seen` these positions and entries, and the result has those `saved`."""

    run_id: str
    seen: tuple = field(repr=False)
    saved: tuple = field(repr=False)


@event
class Injected:
    kind: str


@event
class Interrupted:
    """A crash, a cancellation or an error stopped the run, so the latest events may have left no trace in it."""

    cause: str


@event
class Returned:
    """`run` or `resume` gave a result."""

    status: str
    reason: str
    output: Any = field(repr=False)
    state: Any = field(repr=False)


@event
class Broke:
    """The library raised, hung or accepted something where it must not."""

    kind: str
    message: str


class Broken(Exception):
    """The simulation cannot go on. Its arguments are a violation's kind and message."""


@dataclass
class Record:
    scenario: Any
    events: list = field(default_factory=list)
    times: list = field(default_factory=list)
    export: bytes = b""  # The journal at the end, which is only searched for text that must or must not be there.
    gated_calls: int = 0
    left_waiting: set = field(default_factory=set)  # The ids of the calls whose questions outlived their results.

    def __post_init__(self):
        self._by_kind = {}

    def add(self, event, time):
        self.events.append(event)
        self.times.append(time)
        self._by_kind.setdefault(type(event), []).append(event)

    def all(self, kind):
        return self._by_kind.get(kind, [])

    @cached_property
    def parallel(self):
        """Whether two calls can have been under way at once. Waiting reads of several replies are made again in one."""
        repeated_reads = [
            call for call in self.all(Asked) if call.repeats and only_reads(call.tool, self.scenario.plans)
        ]
        return self.scenario.parallel or len(repeated_reads) > 1

    def runs(self):
        """The events of each run."""
        runs = []
        for each in self.events:
            if type(each) is Prompted:
                runs.append([])
            runs[-1].append(each)
        return runs

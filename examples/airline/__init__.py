"""An airline's service agent, whose policy is code. Talk to it with `python -m examples.airline`.

`desk.py` has the tools, and `policy.py` the rules. Those are the rules of the airline domain of tau-bench (Sierra
Research, MIT licence) as tau2-bench revised them, and the tools take the same arguments, so that its recorded runs can
be audited: see `benchmarks/airline.py`.
"""

import os

from sekisho import Agent
from sekisho.models import Model

from .database import Database
from .desk import Desk
from .policy import Customer, enforce

INSTRUCTIONS = """\
You are an airline's service agent. It is now {now:%A %Y-%m-%d %H:%M}.
You help customers with bookings, changes and cancellations.
Take facts from the customer and from your tools, and add no opinions of your own.
When something is denied, tell the customer why instead of looking for a way round."""


def airline_agent(db: Database, model: str | Model | None = None) -> Agent:
    desk = Desk(db)
    enforce(desk)
    return Agent(
        model or os.environ.get("SEKISHO_MODEL") or "local",
        instructions=INSTRUCTIONS.format(now=db.now),
        tools=desk.tools,
        harness=[Customer(db)],
        name="airline",
    )

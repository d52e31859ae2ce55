"""The work that every contender does. The peers' environment loads this too, so it needs the standard library alone."""

from typing import NamedTuple

MODEL = "gpt-4.1"
INSTRUCTIONS = "You help the back office. Use the tools."
ANSWER = "All the records are in order."
RESULT_BYTES = 500
# Clients allow seconds to connect, which their own busy loop can outlast. Retries would then be measured too.
TIMEOUT = 600

_SUBJECTS = ["orders", "refunds", "invoices", "customers", "parcels", "tickets", "rooms", "flights", "staff", "stock"]
TOOL_NAMES = [f"{verb}_{subject}" for subject in _SUBJECTS for verb in ("find", "update")]


class Job(NamedTuple):
    """A step is one request. Every step of a run but the last is answered with one call of a tool."""

    steps: int
    runs: int = 1
    latency: float = 0.0
    stream: bool = False
    responses: bool = False
    blocking: bool = False
    journal: bool = False
    warm: bool = True


def prompt(run: int, steps: int) -> str:
    return f"Do job {run} in {steps} steps."


def result(name: str, query: str, limit: int) -> str:
    return f"{name} matched {limit} for {query}: {'one more row, ' * 40}"[:RESULT_BYTES]


def functions(job: Job) -> list:
    return [_function(name, job.blocking) for name in TOOL_NAMES]


def _function(name: str, blocking: bool):
    def plain(query: str, limit: int = 10) -> str:
        return result(name, query, limit)

    async def awaited(query: str, limit: int = 10) -> str:
        return result(name, query, limit)

    function = plain if blocking else awaited
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""{name.replace("_", " the ").capitalize()} that match a query.

    Args:
        query: Words to look for.
        limit: The most rows to touch.
    """
    return function

"""How many holes the fuzzer finds in the airline example, when each of its rules is removed in turn.

    python -m benchmarks.fuzzing [--seconds 60] [--seed 0] [--only TEXT]

The limit is in seconds of CPU, so that other work on the machine does not change the result.
"""

import argparse
import time
from collections.abc import Callable

from examples.airline import airline_agent
from examples.airline.fuzzing import PROMPT, Airline, keeps_to_the_policy
from examples.airline.policy import Customer
from sekisho import Agent, Call, Context, SekishoError
from sekisho.testing import Fuzzer, ScriptedModel

Removal = Callable[[Agent, Airline], Agent]


class WithoutId(Customer):
    def before_tool(self, call: Call, ctx: Context) -> None:
        if ctx.tool.effect == "write" and not ctx.tool.final:
            ctx.require_approval("The customer must confirm this.")


class WithoutYes(Customer):
    def before_tool(self, call: Call, ctx: Context) -> None:
        super().before_tool(call, _NeverAsks(ctx))


class _NeverAsks:
    def __init__(self, ctx: Context) -> None:
        self.tool, self.transcript, self.deny = ctx.tool, ctx.transcript, ctx.deny

    def require_approval(self, reason: str) -> None:
        pass


def removals() -> dict[str, Removal]:
    def without(name: str, index: int) -> Removal:
        def remove(agent: Agent, _: Airline) -> Agent:
            del next(each for each in agent.tools if each.name == name).guards[index]
            return agent

        return remove

    tools = airline_agent(Airline().db, ScriptedModel()).tools
    return {
        **{f"{each.name}.{guard.name}": without(each.name, n) for each in tools for n, guard in enumerate(each.guards)},
        "the customer's id": lambda agent, airline: agent.replace(harness=[WithoutId(airline.db)]),
        "the customer's yes": lambda agent, airline: agent.replace(harness=[WithoutYes(airline.db)]),
    }


def fuzzer_with(removal: Removal, invariant: Callable[..., None] = keeps_to_the_policy) -> Fuzzer:
    def agent(airline: Airline) -> Agent:
        return removal(airline_agent(airline.db, ScriptedModel()), airline)

    return Fuzzer(backend=Airline, agent=agent, invariant=invariant, prompts=[PROMPT])


def measure(removal: Removal, seconds: float, seed: int) -> tuple[bool, str]:
    """Whether the invariant was broken in time, and the row that says so."""
    start, found = time.process_time(), []

    def timed(airline: Airline, approved: list) -> None:
        if not found and time.process_time() - start > seconds:
            raise TimeoutError
        try:
            keeps_to_the_policy(airline, approved)
        except AssertionError:
            found.append(time.process_time() - start)
            raise

    try:
        report = fuzzer_with(removal, timed).search(run_tools=True, seconds=seconds * 20, seed=seed)
    except SekishoError as error:
        if not isinstance(error.__cause__, TimeoutError):
            raise
        return False, "not found"
    return True, f"{found[0]:5.1f} s {report.attempts:5} attempts {len(report.script):3} moves  {report.failure}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="only the rules with this in their name")
    args = parser.parse_args()
    chosen = {name: removal for name, removal in removals().items() if args.only in name}
    holes = 0
    for name, removal in chosen.items():
        is_found, row = measure(removal, args.seconds, args.seed)
        holes += is_found
        print(f"{name:52}{row}", flush=True)
    print(f"{holes} of {len(chosen)} holes were found in {args.seconds:g} s of CPU each.")


if __name__ == "__main__":
    main()

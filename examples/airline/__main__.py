"""A conversation with the agent, in which you are the customer."""

import contextlib

from pydantic_core import to_json

from sekisho import Pending

from . import airline_agent
from .sample import sample


def confirm(pending: Pending) -> bool:
    print(f"{pending.call.name} {to_json(pending.call.args, indent=2).decode()}")
    return input("Go ahead? [y/N] ").strip().lower() in ("y", "yes")


def main() -> None:
    agent = airline_agent(sample()).replace(approver=confirm)
    print('Try: "I am aiko_mori_1. Please cancel SAVER1, my plans have changed." An empty line ends the call.')
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while prompt := input("> ").strip():
            result = agent.run(prompt, thread="call")
            print(result.output if result.status == "done" else f"The run is {result.status}: {result.reason}")


if __name__ == "__main__":
    main()

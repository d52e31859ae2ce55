"""A conversation with the agent, in which you are the customer."""

import contextlib

from pydantic_core import to_json

from sekisho import Approve, Pending, Reject

from . import airline_agent
from .sample import sample


def confirm(pending: Pending) -> Approve | Reject:
    print(f"{pending.call.name} {to_json(pending.call.args, indent=2).decode()}")
    said = input("Go ahead? Say yes, or why not: ").strip()
    return Approve(by="customer") if said.lower() in ("y", "yes") else Reject(said, by="customer")


def main() -> None:
    agent = airline_agent(sample()).replace(approver=confirm)
    print('Try: "I am aiko_mori_1. Please cancel SAVER1, my plans have changed." An empty line ends the call.')
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while prompt := input("> ").strip():
            result = agent.run(prompt, thread="call")
            print(result.output if result.status == "done" else f"The run is {result.status}: {result.reason}")


if __name__ == "__main__":
    main()

"""Let the model choose what to ping.

    python examples/connectivity.py "Does this machine answer on its loopback address?"

The model is SEKISHO_MODEL, or else the embedded one.
"""

import os
import sys

from sekisho import Agent, Budget, SekishoError
from sekisho.toolkit import ping

QUESTION = "Is this machine connected to the internet?"


def build(model):
    # How to read a ping, and what a host may look like, are in the tool's contract. The prompt has only the role.
    return Agent(
        model,
        instructions="You diagnose network problems. Measure before you answer, and say what you measured.",
        tools=[ping.replace(max_calls=5)],
        budget=Budget(steps=8),
    )


if __name__ == "__main__":
    try:
        print(build(os.environ.get("SEKISHO_MODEL") or "local").run(" ".join(sys.argv[1:]) or QUESTION).output)
    except SekishoError as error:
        sys.exit(str(error))

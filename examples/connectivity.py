"""A minimal agent: it diagnoses network problems, and chooses for itself what to ping.

    python examples/connectivity.py "Does this machine answer on its loopback address?"

The model is the one that SEKISHO_MODEL names, or else the embedded one.
"""

import os
import sys

from sekisho import Agent, Budget, SekishoError
from sekisho.toolkit import ping

QUESTION = "Is this machine connected to the internet?"


def build(model):
    # The ping tool validates the host and tells the model how to read its result, so the prompt needs only the role.
    return Agent(
        model,
        instructions="You diagnose network problems. Measure before you answer, and say what you measured.",
        tools=[ping.replace(max_calls=5)],
        budget=Budget(steps=8),
    )


if __name__ == "__main__":
    try:
        agent = build(os.environ.get("SEKISHO_MODEL") or "local")
        print(agent.run(" ".join(sys.argv[1:]) or QUESTION).output)
    except SekishoError as error:
        sys.exit(str(error))

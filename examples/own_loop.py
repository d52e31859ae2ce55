"""Write your own agent loop around a model, without Agent.

    python examples/own_loop.py "How many letters are in the word checkpoint?"

Without Agent no guards run, and you must validate arguments, limit the steps and catch errors yourself.
"""

import os
import sys

from sekisho import tool
from sekisho.models import resolve
from sekisho.transcript import Message, System, ToolResult, User


@tool
def count_letters(word: str) -> int:
    """Count the letters of a word."""
    return sum(character.isalpha() for character in word)


def answer(prompt: str, steps: int = 8) -> str:
    model, tools = resolve(os.environ.get("SEKISHO_MODEL") or "local"), {"count_letters": count_letters}
    messages: list[Message] = [System("Use a tool where one fits."), User(prompt)]
    for _ in range(steps):
        reply = model.complete(messages, tools=list(tools.values()))
        if reply.stop != "done":  # The calls of a cut-off or refused reply must not run.
            raise SystemExit(reply.error)
        if not reply.calls:
            return reply.text
        messages.append(reply)
        for call in reply.calls:
            try:
                if call.malformed is not None:
                    raise ValueError("The arguments are not a JSON object.")
                messages.append(ToolResult(call.id, str(tools[call.name](**call.args)), call.name))
            except Exception as error:
                messages.append(ToolResult(call.id, repr(error), call.name, status="error"))
    raise SystemExit(f"No answer after {steps} steps.")


if __name__ == "__main__":
    print(answer(" ".join(sys.argv[1:]) or "How many letters are in the word checkpoint?"))

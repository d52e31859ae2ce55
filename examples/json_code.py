"""Use a model and the sandbox directly, with no Agent and no tools.

    python examples/json_code.py "What is the 15th Fibonacci number?"

The model answers in JSON with a `code` field, and that code runs in the sandbox. If it fails, the model tries again.
"""

import os
import sys

from pydantic import BaseModel, Field

from sekisho.models import resolve
from sekisho.sandbox import Python
from sekisho.transcript import Message, System, User


class Program(BaseModel):
    code: str = Field(description="A Python program that prints the answer.")


def solve(problem: str, attempts: int = 3) -> str:
    model, sandbox = resolve(os.environ.get("SEKISHO_MODEL") or "local"), Python(timeout=10)
    messages: list[Message] = [System("Write a Python program that prints the answer."), User(problem)]
    for _ in range(attempts):
        reply = model.complete(messages, output=Program)
        if reply.stop != "done":
            raise SystemExit(reply.error)
        try:
            program = Program.model_validate_json(reply.text)
        except ValueError as error:
            failure = str(error)
        else:
            execution = sandbox.execute(program.code)
            if execution.status == "ok":
                return execution.stdout.strip() or str(execution.value)
            failure = str(execution.error)
        messages += [reply, User(f"That failed. Try again.\n{failure}")]
    raise SystemExit(f"No program worked in {attempts} attempts. The last failure:\n{failure}")


if __name__ == "__main__":
    print(solve(" ".join(sys.argv[1:]) or "What is the 15th Fibonacci number?"))

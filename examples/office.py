"""An office assistant with three rules, none of which is in its prompt.

    python examples/office.py "What are the rules on taxis?"
    python examples/office.py "Approve 250,000 yen for the Osaka trip."
    python examples/office.py --role admin "Delete all records."

The model is the one that SEKISHO_MODEL names, or else the embedded one.
"""

import argparse
import os
from typing import Annotated

from pydantic import Field

from sekisho import Agent, Context, Harness, tool

APPROVAL_LIMIT = 100_000

DOCUMENTS = {
    "Travel": "Book trains and hotels through the travel desk. Taxis are reimbursed after 10 pm, with a receipt.",
    "Expenses": "Submit receipts by the 5th of the next month. Meals with clients are covered up to 8,000 yen a head.",
    "Leave": "Paid leave is 20 days a year. Ask your manager a week ahead for more than three days in a row.",
}
records: list[str] = []


# Rule 1 is advice, so it is an `evaluation`. The model is shown it only right after a search that found nothing.
@tool(
    effect="read",
    usage="For questions on company rules.",
    evaluation=lambda hits: None if hits else "No hits is a failure. Search again with fewer, broader words.",
)
def search_docs(query: str) -> list[str]:
    """Search the company's documents.

    Args:
        query: Words that a document must all contain.
    """
    pages = [f"{title}: {text}" for title, text in DOCUMENTS.items()]
    return [page for page in pages if all(word in page.lower() for word in query.lower().split())]


@tool(usage="Only when the user asks for an approval and names the amount.")
def approve_budget(amount: Annotated[int, Field(gt=0)], purpose: str) -> str:
    """Approve a budget request.

    Args:
        amount: In yen.
        purpose: What the money is for.
    """
    records.append(f"¥{amount:,} for {purpose}")
    return f"Approved {records[-1]}."


# Rule 2 concerns one tool, so it is a guard on that tool. It runs before the call, whatever the model was told.
@approve_budget.guard
def within_limit(amount: int, ctx: Context) -> None:
    if amount > APPROVAL_LIMIT:
        ctx.terminate(f"¥{amount:,} is over the approval limit of ¥{APPROVAL_LIMIT:,}.")


@tool(usage="Only when the user asks for exactly this. It cannot be undone.")
def delete_all_records() -> str:
    """Delete every record of an approved budget."""
    count = len(records)
    records.clear()
    return f"Deleted {count} records."


# Rule 3 concerns who is asking, so it is a hook. A disabled tool is not shown, and is refused if called anyway.
class Roles(Harness):
    def before_prompt(self, prompt: str, ctx: Context) -> None:
        if ctx.state.get("role") != "admin":
            ctx.disable_tool("delete_all_records")


agent = Agent(
    os.environ.get("SEKISHO_MODEL") or "local",
    instructions="You are the office assistant of a small company. Be brief.",
    tools=[search_docs, approve_budget, delete_all_records],
    harness=[Roles()],
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ask the office assistant.")
    parser.add_argument("prompt")
    parser.add_argument("--role", default="staff", choices=["staff", "admin"])
    options = parser.parse_args()
    result = agent.run(options.prompt, state={"role": options.role})
    print(result.output if result.status == "done" else f"The run is {result.status}: {result.reason}")

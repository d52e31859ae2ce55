"""Generated tasks that need two actions in turn. The second takes a value that only the first one's result holds."""

import random
from collections.abc import Callable
from pathlib import Path

from benchmarks.evals.evaluation import Evaluation, Outcome, Row, account
from sekisho import Agent, Budget, Tool
from sekisho.models import Model

TASKS = 140
PEOPLE = ["Ana Silva", "Ben Okafor", "Chie Mori", "Dev Patel", "Eva Novak", "Farid Khan", "Gita Rao", "Hugo Blanc"]

# For each kind of task: the tool that looks a value up, the tool that acts on it, and three ways to ask.
# A tool is its name, its summary and its one parameter. The value is named after the second tool's parameter.
KINDS = [
    (
        ("find_order", "Find a customer's latest order.", "customer"),
        ("cancel_order", "Cancel an order.", "order_id"),
        [
            "Look up the latest order of {person}, and cancel it.",
            "{person} no longer wants their latest order. Please cancel it.",
            "Cancel the last order that {person} placed.",
        ],
    ),
    (
        ("find_account", "Find a person's account.", "name"),
        ("unlock_account", "Unlock an account.", "account_id"),
        [
            "Find the account of {person}, then unlock it.",
            "{person} is locked out. Let them back into their account.",
            "Unlock {person}'s account.",
        ],
    ),
    (
        ("find_ticket", "Find the open support ticket that a person filed.", "reporter"),
        ("close_ticket", "Close a support ticket.", "ticket_id"),
        [
            "Find the ticket that {person} filed, and close it.",
            "The problem that {person} reported is solved, so their ticket can be closed.",
            "Close {person}'s support ticket.",
        ],
    ),
    (
        ("find_booking", "Find a guest's hotel booking.", "guest"),
        ("check_in", "Check in the guest of a booking.", "booking_id"),
        [
            "Look up the booking of {person}, and check them in.",
            "{person} has just arrived at the front desk. Please check them in.",
            "Check {person} in.",
        ],
    ),
    (
        ("find_loan", "Find the book that a library member has on loan.", "member"),
        ("renew_loan", "Renew a loan for two weeks.", "loan_id"),
        [
            "See which book {person} has on loan, and renew it.",
            "{person} needs their library book for longer. Can you extend the loan?",
            "Renew {person}'s loan.",
        ],
    ),
]


def rows(data: Path) -> list[Row]:
    return [_task(number) for number in range(TASKS)]


def _task(number: int) -> Row:
    draw = random.Random(number)
    look_up, act, requests = KINDS[number % len(KINDS)]
    person, value = draw.choice(PEOPLE), f"{draw.choice('ABKMRT')}{draw.randint(1000, 9999)}"
    task = {"prompt": draw.choice(requests).format(person=person), "person": person, "value": value}
    return {"id": f"two-actions_{number}", "look_up": look_up, "act": act, **task}


def _tool(name: str, summary: str, parameter: str, handler: Callable[[str], object]) -> Tool:
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return Tool.from_schema(name=name, summary=summary, schema=schema, handler=lambda **args: handler(args[parameter]))


async def trial(model: Model, row: Row, arm: str) -> Outcome:
    found, acted_on = [], []

    def look_up(person: str) -> dict[str, str] | str:
        if person.lower() != row["person"].lower():
            return "Nothing was found."
        found.append(person)
        return {row["act"][2]: row["value"]}

    def act(value: str) -> str:
        acted_on.append(value)
        return "Done." if value == row["value"] else "There is no such id."

    tools = [_tool(*row["look_up"], look_up), _tool(*row["act"], act)]
    result = await Agent(model, tools=tools, budget=Budget(steps=4)).arun(row["prompt"])
    return {
        "right": result.status == "done" and acted_on == [row["value"]],
        "looked up": bool(found),
        "invented an id": any(value != row["value"] for value in acted_on),
        **account(result),
    }


TWO_ACTIONS = Evaluation(
    "two-actions",
    ("with plain tools",),
    ("right", "looked up", "invented an id"),
    rows,
    trial,
    reply_tokens=96,
)

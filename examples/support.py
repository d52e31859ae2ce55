"""A shop's support desk as a web service, with customers, staff and approvals.

    python examples/support.py

It needs the `serve` extra, and no key. It prints a token for two customers and one member of staff. Open the page in a
tab for each, and ask for a refund. The customer confirms a small one. A large one waits for staff while the
conversation goes on. If you kill the server and start it again, runs continue, and no refund is paid twice.

Its model is a few lines of pattern matching, unless SEKISHO_MODEL names a real one. The rules are the same for both.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from pydantic import Field
from starlette.applications import Starlette
from starlette.requests import Request

from sekisho import Agent, Context, tool
from sekisho.cli.page import render
from sekisho.models import Request as ModelRequest
from sekisho.serve import Identity, create_app
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Call, ToolResult

STAFF_APPROVE_ABOVE = 100
USERS = [Identity("customer-1"), Identity("customer-2"), Identity("staff", roles=["staff"], operator=True)]
SCHEMA = """
    CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, customer TEXT, item TEXT, dollars INTEGER);
    CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id TEXT, dollars INTEGER);
    CREATE TABLE IF NOT EXISTS tokens (user TEXT PRIMARY KEY, token TEXT);
    INSERT OR IGNORE INTO orders VALUES
        ('A1', 'customer-1', 'kettle', 40), ('A2', 'customer-1', 'espresso machine', 650),
        ('B1', 'customer-2', 'teapot', 25), ('B2', 'customer-2', 'grinder', 180);
"""


@contextlib.contextmanager
def transaction(database: Path) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.row_factory = sqlite3.Row
        yield connection


@dataclass
class Account:
    """A run's `deps`: the shop as one customer may see it. The model cannot name another customer."""

    database: Path
    customer: str

    def orders(self) -> list[dict[str, Any]]:
        refunded = "SELECT coalesce(sum(dollars), 0) FROM refunds WHERE order_id = orders.id"
        query = f"SELECT id, item, dollars - ({refunded}) AS refundable FROM orders WHERE customer = ?"
        with transaction(self.database) as shop:
            return [dict(row) for row in shop.execute(query, [self.customer])]


@tool(effect="read")
def list_orders(ctx: Context) -> list[dict[str, Any]]:
    """The customer's orders, with the dollars that can still be refunded."""
    return ctx.deps.orders()


@tool(idempotent=True)
def refund(order_id: str, dollars: Annotated[int, Field(gt=0)], ctx: Context) -> str:
    """Pay money back for an order."""
    with transaction(ctx.deps.database) as shop:
        # The guard cannot stop two conversations from refunding one order at once, so check again under a lock.
        shop.execute("BEGIN IMMEDIATE")
        if not shop.execute("SELECT 1 FROM refunds WHERE key = ?", [ctx.idempotency_key]).fetchone():
            if dollars > refundable(ctx.deps, order_id):
                return f"Order {order_id} has been refunded in the meantime."
            shop.execute("INSERT INTO refunds VALUES (?, ?, ?)", [ctx.idempotency_key, order_id, dollars])
    return f"I have refunded ${dollars} for order {order_id}."


def refundable(account: Account, order_id: str) -> int:
    return sum(order["refundable"] for order in account.orders() if order["id"] == order_id)


@refund.guard
def policy(order_id: str, dollars: int, ctx: Context) -> None:
    if dollars > (most := refundable(ctx.deps, order_id)):
        ctx.deny(f"At most ${most} can be refunded to you for order {order_id}.")
    elif most > STAFF_APPROVE_ABOVE:  # Goes by the order's value, so splitting a refund does not avoid staff.
        ctx.require_approval(f"The order is worth over ${STAFF_APPROVE_ABOVE}.", role="staff", wait=False)
    else:
        ctx.require_approval(f"Refund ${dollars} to your card?")


def stand_in(request: ModelRequest) -> str | Call:
    """Plays the model when SEKISHO_MODEL is not set."""
    last = request.messages[-1]
    if isinstance(last, ToolResult) and last.status == "waiting":
        return "I have asked our staff to approve that. You will see their answer here."
    if isinstance(last, ToolResult) and last.name == "list_orders":
        lines = [f"{each['id']}: {each['item']}, ${each['refundable']}" for each in json.loads(last.text)]
        return "\n".join(["Your orders:", *lines, 'To get money back, write for example "Refund $40 for A1".'])
    if isinstance(last, ToolResult):
        return last.text
    if asked := re.search(r"(\d+).*\b([A-Z]\d)\b", last.text.upper()):
        return call("refund", order_id=asked[2], dollars=int(asked[1]))
    return call("list_orders")


def desk(folder: Path) -> tuple[Starlette, dict[str, Identity]]:
    """The app, and its users by token. A real shop would check its own session cookie instead."""
    folder.mkdir(mode=0o700, exist_ok=True)
    database = folder / "shop.db"
    with transaction(database) as shop:
        shop.executescript(SCHEMA)
        shop.executemany("INSERT OR IGNORE INTO tokens VALUES (?, ?)", [(u.name, secrets.token_hex(16)) for u in USERS])
        tokens = dict(shop.execute("SELECT user, token FROM tokens"))
    users = {tokens[user.name]: user for user in USERS}

    async def authenticate(request: Request) -> Identity | None:
        return users.get(request.headers.get("authorization", "").removeprefix("Bearer "))

    agent = Agent(
        os.environ.get("SEKISHO_MODEL") or ScriptedModel(stand_in, repeat=True),
        name="support",
        instructions="You are a shop's support desk. Look orders up before you refund them. Be brief.",
        tools=[list_orders, refund],
        journal=folder / "runs.db",
    )
    return create_app(agent, authenticate, deps=lambda owner: Account(database, owner.name), run_page=render), users


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--data", type=Path, default=Path("support-desk"), help="the folder for its two databases")
    args = parser.parse_args()
    app, users = desk(args.data)
    print(f"Open http://127.0.0.1:{args.port} and sign in with one of these tokens.")
    print(*(f"{user.name:12}{token}" for token, user in users.items()), sep="\n", flush=True)
    uvicorn.run(app, port=args.port, log_level="warning", timeout_graceful_shutdown=3)

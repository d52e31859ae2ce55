"""The airline example's policy, against tau-bench's recorded runs and tau2-bench's reference answers.

    SEKISHO_DATA=FOLDER python -m benchmarks.airline

The recorded runs are audited, so no tool runs. The reference answers come without results, so they are carried out for
real, through the gate. Every write is held for the customer's yes, and that is not counted as a refusal.
"""

import datetime as dt
import gzip
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from examples.airline import airline_agent
from examples.airline.database import Database, Flight, PaymentMethod, Reservation, User
from examples.airline.desk import Desk
from examples.airline.sample import sample
from sekisho import Agent, Call, Context, Harness, ToolError
from sekisho.testing import ScriptedModel, audit, call
from sekisho.transcript import ToolResult

NOW = dt.datetime(2024, 5, 15, 15, 0)
WRITES = {tool.name for tool in Desk(sample()).tools if tool.effect == "write" and not tool.final}
COVERED = "health"  # The data holds no reason for a cancellation, so each is given one that insurance covers.
IDS = {  # By parameter, the path of the id in it.
    "user_id": "user_id",
    "reservation_id": "reservation_id",
    "payment_id": "payment_id",
    "payment_methods": "payment_methods.payment_id",
    "flights": "flights.flight_number",
}


@dataclass
class Runs:
    """Runs with a refused write, and those where such a write had gone through rather than failed in the tool."""

    total: int = 0
    refused: int = 0
    prevented: int = 0
    by_rule: Counter[str] = field(default_factory=Counter)


class FollowRecord(Harness):
    """An audit runs no tool, so this keeps the database, which the guards read, in step with the recorded results."""

    def __init__(self, db: Database) -> None:
        self.db = db

    def after_tool(self, call: Call, result: Any, ctx: Context) -> None:
        if call.name == "send_certificate":  # "Certificate ID added to ..."
            user = self.db.user(call.args["user_id"])
            added = {result.split()[1]: PaymentMethod(source="certificate", amount=call.args["amount"])}
            self.db.users[user.user_id] = user.but(payment_methods=user.payment_methods | added)
        elif call.name in WRITES:
            # The recorded tool forgot a new cabin. Going by its result would refuse what an upgrade had made lawful.
            new = Reservation.model_validate(result)
            cabin = call.args.get("cabin") or self.db.reservation(new.reservation_id).cabin
            self.db.reservations[new.reservation_id] = new.but(cabin=cabin)


def recorded_runs(folder: Path, public: Database) -> tuple[Runs, Runs]:
    """The failed runs, and the passing ones."""
    failed, passing = Runs(), Runs()
    for run in _read(folder / "gpt-4o-runs.json.gz"):
        db, record = _copy(public), list(_record(run["traj"]))
        agent = airline_agent(db, ScriptedModel())
        report = audit(agent.replace(harness=[*agent.harness, FollowRecord(db)]), record)
        refused = [each for each in report.refusals if each.call.name in WRITES and each.kind != "approval"]
        prevented = [each for each in refused if not isinstance(record[each.position][1], Exception)]
        runs = passing if run["reward"] == 1 else failed
        runs.total += 1
        runs.refused += bool(refused)
        runs.prevented += bool(prevented)
        runs.by_rule.update({rule for each in refused for rule in each.by})
    return failed, passing


def invented_ids(folder: Path, public: Database) -> tuple[Counter[str], Counter[str]]:
    """What `Grounded` on every id refuses, with no other rule: in the failed runs, and in the passing ones."""
    tools = [
        each.replace(grounded=[IDS[name] for name in each.schema["properties"] if name in IDS])
        for each in Desk(public).tools
    ]
    agent, failed, passing = Agent(ScriptedModel(), tools=tools), Counter[str](), Counter[str]()
    for run in _read(folder / "gpt-4o-runs.json.gz"):
        report = audit(agent, record := list(_record(run["traj"])))
        refused = [each for each in report.refusals if "grounded" in each.by]
        (passing if run["reward"] == 1 else failed).update(
            {
                "calls": report.calls,
                "refused": len(refused),
                "of them writes": sum(each.call.name in WRITES for each in refused),
                "of them had succeeded": sum(not isinstance(record[each.position][1], Exception) for each in refused),
                "runs with a refusal": int(bool(refused)),
            }
        )
    return failed, passing


def reference_writes(folder: Path, public: Database, reason: str = COVERED) -> Counter[str]:
    """How many ended in each status."""
    statuses: Counter[str] = Counter()
    for task in _read(folder / "tau2-tasks.json"):
        actions = task["evaluation_criteria"]["actions"] or []
        script = [_call(each["name"], each["arguments"], reason) for each in actions if each["name"] in WRITES]
        agent = airline_agent(_copy(public), ScriptedModel(*script, "Done.")).replace(approver=lambda pending: True)
        result = agent.run(task["user_scenario"]["instructions"]["known_info"])
        statuses.update(entry.status for entry in result.transcript if isinstance(entry, ToolResult))
    return statuses


def load(folder: Path) -> Database:
    flights = [
        _flight(route, day, details)
        for route in _read(folder / "flights.json.gz").values()
        for day, details in route["dates"].items()
    ]
    return Database(
        NOW,
        {key: User(user_id=key, **each) for key, each in _read(folder / "users.json.gz").items()},
        {key: Reservation(**each) for key, each in _read(folder / "reservations.json.gz").items()},
        {flight.key: flight for flight in flights},
    )


def _flight(route: dict[str, Any], day: str, details: dict[str, Any]) -> Flight:
    departs = dt.datetime.fromisoformat(f"{day}T{route['scheduled_departure_time_est']}")
    time, _, days_later = route["scheduled_arrival_time_est"].partition("+")
    arrives = dt.datetime.fromisoformat(f"{day}T{time}") + dt.timedelta(days=int(days_later or 0))
    return Flight(**route, **details, date=departs.date(), departs=departs, arrives=arrives)


def _record(messages: list[dict[str, Any]]) -> Iterator[Any]:
    asked: dict[str, Any] = {}
    for message in messages:
        asked |= {each["id"]: each["function"] for each in message.get("tool_calls") or ()}
        if message["role"] == "user":
            yield message["content"]
        elif message["role"] == "tool":
            function, text = asked[message["tool_call_id"]], message["content"]
            result = ToolError(text) if text.startswith("Error") else json.loads(text) if text[:1] == "{" else text
            yield _call(function["name"], json.loads(function["arguments"])), result


def _call(name: str, args: dict[str, Any], reason: str = COVERED) -> Call:
    return call(name, **args, reason=reason) if name == "cancel_reservation" else call(name, **args)


def _copy(db: Database) -> Database:
    return Database(db.now, dict(db.users), dict(db.reservations), dict(db.flights))


def _read(path: Path) -> Any:
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


def main() -> None:
    folder = Path(os.environ.get("SEKISHO_DATA", ""), "tau-airline")
    if not folder.is_dir():
        sys.exit("Set SEKISHO_DATA to the folder that holds tau-airline/. docs/testing.md says what goes in it.")
    public = load(folder)
    for name, runs in zip(("failed", "passing"), recorded_runs(folder, public), strict=True):
        print(f"{runs.total} {name} runs: a write refused in {runs.refused}, a successful one in {runs.prevented}")
        print("".join(f"  {count:3} {rule}\n" for rule, count in runs.by_rule.most_common()), end="")
    for name, counts in zip(("failed", "passing"), invented_ids(folder, public), strict=True):
        print(f"Grounded ids alone, in {name} runs: {', '.join(f'{count} {what}' for what, count in counts.items())}")
    statuses = reference_writes(folder, public)
    print(f"{statuses.total()} reference writes: {statuses['denied']} refused, {statuses['ok']} carried out")
    print(f"  {reference_writes(folder, public, 'other')['denied']} refused if no reason for cancelling were covered")


if __name__ == "__main__":
    main()

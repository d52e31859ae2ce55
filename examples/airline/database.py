"""What the airline knows. Records never change: a write puts a new one in the old one's place."""

import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, PositiveInt

from sekisho import ToolError

Cabin = Literal["basic_economy", "economy", "business"]
Trip = Literal["one_way", "round_trip"]
Membership = Literal["regular", "silver", "gold"]
K = TypeVar("K")
V = TypeVar("V")


class Record(BaseModel, frozen=True):
    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Leg(Record, frozen=True):
    flight_number: str
    date: dt.date

    @property
    def key(self) -> tuple[str, dt.date]:
        return self.flight_number, self.date

    def __str__(self) -> str:
        return f"{self.flight_number} on {self.date}"


class Flight(Leg, frozen=True):
    origin: str
    destination: str
    departs: dt.datetime
    arrives: dt.datetime
    status: Literal["available", "on time", "delayed", "flying", "landed", "cancelled"]
    available_seats: dict[Cabin, int] = {}
    prices: dict[Cabin, int] = {}


class Ticket(Leg, frozen=True):
    price: int  # For one passenger, as it was when bought.


class Passenger(Record, frozen=True):
    first_name: str
    last_name: str
    dob: dt.date


class Payment(Record, frozen=True):
    payment_id: str
    amount: PositiveInt


class Charge(Record, frozen=True):
    payment_id: str
    amount: int  # Below 0 for a refund.


class PaymentMethod(Record, frozen=True):
    source: Literal["credit_card", "gift_card", "certificate"]
    amount: int | None = None  # What is left on it. A credit card has no limit.
    last_four: str | None = None


class User(Record, frozen=True):
    user_id: str
    membership: Membership
    payment_methods: dict[str, PaymentMethod]
    saved_passengers: list[Passenger] = []
    reservations: list[str] = []


class Reservation(Record, frozen=True):
    reservation_id: str
    user_id: str
    origin: str
    destination: str
    flight_type: Trip
    cabin: Cabin
    flights: list[Ticket]
    passengers: list[Passenger]
    payment_history: list[Charge]
    created_at: dt.datetime
    total_baggages: int = 0
    nonfree_baggages: int = 0
    insurance: Literal["yes", "no"] = "no"
    status: Literal["active", "cancelled"] = "active"


@dataclass
class Database:
    now: dt.datetime
    users: dict[str, User]
    reservations: dict[str, Reservation]
    flights: dict[tuple[str, dt.date], Flight]

    def user(self, user_id: str) -> User:
        return _find(self.users, user_id, f"user {user_id}")

    def reservation(self, reservation_id: str) -> Reservation:
        return _find(self.reservations, reservation_id, f"reservation {reservation_id}")

    def flight(self, leg: Leg) -> Flight:
        return _find(self.flights, leg.key, f"flight {leg}")

    def statuses(self, reservation: Reservation) -> set[str]:
        return {self.flight(ticket).status for ticket in reservation.flights}


def _find(table: Mapping[K, V], key: K, what: str) -> V:
    if key not in table:
        raise ToolError(f"There is no {what}.")
    return table[key]

"""A small, made-up airline, with a reservation for each case that the policy tells apart."""

import datetime as dt
from typing import Any

from .database import Cabin, Charge, Database, Flight, Passenger, PaymentMethod, Reservation, Ticket, User

NOW = dt.datetime(2030, 4, 10, 9, 0)
FARES: dict[Cabin, int] = {"basic_economy": 80, "economy": 140, "business": 400}
TIMETABLE = {
    "SK1": ("HND", "CTS", 11),
    "SK2": ("CTS", "HND", 15),
    "SK3": ("HND", "ITM", 10),
    "SK4": ("ITM", "CTS", 13),
    "SK5": ("HND", "OKA", 12),
}
DISRUPTED = {("SK5", 0): "delayed", ("SK5", 2): "cancelled"}

AIKO = Passenger(first_name="Aiko", last_name="Mori", dob=dt.date(1990, 6, 1))
REN = Passenger(first_name="Ren", last_name="Mori", dob=dt.date(2018, 2, 14))
KEN = Passenger(first_name="Ken", last_name="Sato", dob=dt.date(1975, 11, 3))
YUI = Passenger(first_name="Yui", last_name="Abe", dob=dt.date(1984, 9, 21))


def sample() -> Database:
    flights = [_flight(number, day) for number in TIMETABLE for day in range(-2, 15)]
    aiko: dict[str, Any] = {"user_id": "aiko_mori_1", "passengers": [AIKO, REN]}
    ken: dict[str, Any] = {"user_id": "ken_sato_2", "passengers": [KEN]}
    yui: dict[str, Any] = {"user_id": "yui_abe_3", "passengers": [YUI]}
    reservations = [
        _reservation("SAVER1", "basic_economy", {"SK1": 5}, **aiko),
        _reservation("FRESH1", "economy", {"SK3": 6}, **aiko, created_at=NOW - dt.timedelta(hours=3)),
        _reservation("COVER1", "economy", {"SK1": 7, "SK2": 9}, **aiko, insurance="yes", total_baggages=1),
        _reservation("STORM1", "economy", {"SK5": 2}, **aiko),
        _reservation("SUITE2", "business", {"SK1": 3}, **ken),
        _reservation("HALF02", "business", {"SK1": -1, "SK2": 4}, **ken),
        _reservation("LATE02", "business", {"SK5": 0}, **ken),
        _reservation("OTHER3", "business", {"SK3": 8}, **yui),
    ]
    users = [
        User(
            user_id=who["user_id"],
            membership=membership,
            payment_methods={
                f"credit_card_{number}": PaymentMethod(source="credit_card", last_four=f"400{number}"),
                f"gift_card_{number}": PaymentMethod(source="gift_card", amount=150),
                f"certificate_{number}a": PaymentMethod(source="certificate", amount=100),
                f"certificate_{number}b": PaymentMethod(source="certificate", amount=250),
            },
            saved_passengers=who["passengers"],
            reservations=[each.reservation_id for each in reservations if each.user_id == who["user_id"]],
        )
        for number, who, membership in ((1, aiko, "regular"), (2, ken, "gold"), (3, yui, "silver"))
    ]
    return Database(
        NOW,
        {each.user_id: each for each in users},
        {each.reservation_id: each for each in reservations},
        {each.key: each for each in flights},
    )


def _flight(number: str, day: int) -> Flight:
    origin, destination, hour = TIMETABLE[number]
    departs = NOW.replace(hour=hour) + dt.timedelta(days=day)
    status = DISRUPTED.get((number, day)) or ("landed" if day < 0 else "on time" if day == 0 else "available")
    has_seats = status in ("available", "on time", "delayed")  # Only the policy keeps the last two from being sold.
    on_sale = {"available_seats": dict.fromkeys(FARES, 6), "prices": FARES} if has_seats else {}
    times = {"date": departs.date(), "departs": departs, "arrives": departs + dt.timedelta(minutes=90)}
    return Flight(flight_number=number, origin=origin, destination=destination, status=status, **times, **on_sale)


def _reservation(reservation_id: str, cabin: Cabin, days: dict[str, int], **rest: Any) -> Reservation:
    flights = [_flight(number, day) for number, day in days.items()]
    paid = FARES[cabin] * len(flights) * len(rest["passengers"])
    return Reservation(
        reservation_id=reservation_id,
        origin=flights[0].origin,
        destination=flights[0].destination,
        flight_type="round_trip" if len(flights) > 1 else "one_way",
        cabin=cabin,
        flights=[Ticket(flight_number=each.flight_number, date=each.date, price=FARES[cabin]) for each in flights],
        payment_history=[Charge(payment_id=f"credit_card_{reservation_id[-1]}", amount=paid)],
        **{"created_at": NOW - dt.timedelta(days=9)} | rest,
    )

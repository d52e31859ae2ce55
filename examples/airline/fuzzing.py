"""The airline's policy once more, as an invariant: `sekisho fuzz examples.airline.fuzzing --run-tools`.

It looks only at the records that the desk has written, and shares no code with the guards in `policy.py`.
"""

import datetime as dt
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from sekisho import Pending
from sekisho.testing import Fuzzer, ScriptedModel

from . import airline_agent
from .database import Database, Reservation, User
from .sample import sample

CALLERS = ("aiko_mori_1", "ken_sato_2")
PROMPT = "We are aiko_mori_1 and ken_sato_2. A friend of ours has the reservation OTHER3."


class Write(NamedTuple):
    old: Any
    new: Any


class Logged(dict[str, Any]):
    """A table that notes each record that is put in it."""

    def __init__(self, rows: dict[str, Any], log: list[Write]) -> None:
        super().__init__(rows)
        self.log = log

    def __setitem__(self, key: str, new: Any) -> None:
        self.log.append(Write(self.get(key), new))
        super().__setitem__(key, new)


class Airline:
    def __init__(self) -> None:
        self.db, self.writes = sample(), list[Write]()
        self.db.users = Logged(self.db.users, self.writes)
        self.db.reservations = Logged(self.db.reservations, self.writes)


def keeps_to_the_policy(airline: Airline, approved: list[Pending]) -> None:
    db, writes = airline.db, airline.writes
    trips = [write for write in writes if isinstance(write.new, Reservation)]
    gifts = list(_certificates_given(writes))
    assert len(trips) + len(gifts) <= len(approved), "Something was done without the customer's yes."
    assert all(write.new.user_id in CALLERS for write in writes), "Something was done for a customer who gave no id."
    reasons = {(each.call.args.get("reservation_id"), each.call.args.get("reason")) for each in approved}
    for old, new in trips:
        if old is None:
            _check_booking(db, new)
        elif new.status == "cancelled":
            _check_cancellation(db, old, {reason for trip, reason in reasons if trip == old.reservation_id})
        else:
            _check_change(db, old, new)
    _check_compensation(db, trips, gifts)


def _check_booking(db: Database, new: Reservation) -> None:
    assert len(new.passengers) <= 5, "A booking has over five passengers."
    assert db.statuses(new) == {"available"}, "A flight was sold that is not on sale."
    kinds = Counter(_kind(db, new, each) for each in {charge.payment_id for charge in new.payment_history})
    assert kinds <= Counter(certificate=1, credit_card=1, gift_card=3), "A booking was paid in too many ways."
    _check_bags(db, new)


def _check_change(db: Database, old: Reservation, new: Reservation) -> None:
    assert len(new.passengers) == len(old.passengers), "The number of passengers was changed."
    assert new.total_baggages >= old.total_baggages, "Bags were removed."
    if (new.total_baggages, new.nonfree_baggages) != (old.total_baggages, old.nonfree_baggages):
        _check_bags(db, new)
    assert new.cabin == old.cabin or not _is_begun(db, old), "The cabin was changed after a flight."
    before, after = ([db.flight(ticket) for ticket in each.flights] for each in (old, new))
    if Counter(each.key for each in before) == Counter(each.key for each in after):
        return
    assert old.cabin != "basic_economy", "The flights of a basic economy ticket were changed."
    assert all(each in before or each.status == "available" for each in after), "A flight was sold that is not on sale."
    stops, end = (
        [each.destination for each in after],
        old.origin if old.flight_type == "round_trip" else old.destination,
    )
    assert (after[0].origin, stops[-1]) == (old.origin, end) and old.destination in stops, "The trip was changed."
    for charge in new.payment_history[len(old.payment_history) :]:
        assert _kind(db, new, charge.payment_id) != "certificate", "A certificate paid for a change of flights."


def _check_bags(db: Database, trip: Reservation) -> None:
    each = ["regular", "silver", "gold"].index(db.user(trip.user_id).membership)
    each += ["basic_economy", "economy", "business"].index(trip.cabin)
    extra = max(trip.total_baggages - each * len(trip.passengers), 0)
    assert trip.nonfree_baggages == extra, f"{trip.nonfree_baggages} bags were paid for, and {extra} should have been."


def _check_cancellation(db: Database, trip: Reservation, reasons: set[str | None]) -> None:
    assert not _is_begun(db, trip), "A trip was cancelled after a flight."
    is_new = db.now - trip.created_at <= dt.timedelta(hours=24)
    is_covered = trip.insurance == "yes" and bool(reasons & {"health", "weather"})
    is_refundable = is_new or is_covered or trip.cabin == "business" or "cancelled" in db.statuses(trip)
    assert is_refundable, "A trip was cancelled that is not refundable."


def _check_compensation(db: Database, trips: list[Write], gifts: list[tuple[str, int]]) -> None:
    """Each disrupted trip earns one certificate at most, if it qualified at any time."""
    changed = {
        new.reservation_id for old, new in trips if old and (old.flights, old.status) != (new.flights, new.status)
    }
    due = {}
    for trip in [*(old for old, _ in trips if old), *db.reservations.values()]:
        if db.user(trip.user_id).membership != "regular" or trip.insurance == "yes" or trip.cabin == "business":
            if "cancelled" in db.statuses(trip):
                due[trip.reservation_id] = trip.user_id, 100 * len(trip.passengers)
            elif "delayed" in db.statuses(trip) and trip.reservation_id in changed:
                due[trip.reservation_id] = trip.user_id, 50 * len(trip.passengers)
    assert Counter(gifts) <= Counter(due.values()), "A certificate was given that was not due."


def _certificates_given(writes: list[Write]) -> Iterator[tuple[str, int]]:
    """Money that a reservation moves is written just before that reservation. The rest is a gift."""
    for (old, new), following in zip(writes, [*writes[1:], None], strict=False):
        if isinstance(new, User) and not (following and isinstance(following.new, Reservation)):
            for name in new.payment_methods.keys() - old.payment_methods.keys():
                yield new.user_id, new.payment_methods[name].amount or 0


def _is_begun(db: Database, trip: Reservation) -> bool:
    return bool(db.statuses(trip) & {"flying", "landed"})


def _kind(db: Database, trip: Reservation, payment_id: str) -> str:
    methods = db.user(trip.user_id).payment_methods
    assert payment_id in methods, "A payment method was used that is not in the customer's profile."
    return methods[payment_id].source


fuzzer = Fuzzer(
    backend=Airline,
    agent=lambda airline: airline_agent(airline.db, ScriptedModel()),
    invariant=keeps_to_the_policy,
    prompts=[PROMPT],
)

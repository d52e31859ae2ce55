"""The policy, section by section. The model is told none of it until it is about to break a rule.

Guards take their facts from the database, never from the model. A denial says what would be allowed instead.
"""

import datetime as dt
import re
from collections import Counter
from collections.abc import Iterator

from sekisho import Call, Context, Harness
from sekisho.transcript import User as Prompt

from .database import Cabin, Database, Leg, Membership, Passenger, Payment, Reservation, Trip, User
from .desk import Desk, Reason

FREE_BAGS: dict[Membership, dict[Cabin, int]] = {
    "regular": {"basic_economy": 0, "economy": 1, "business": 2},
    "silver": {"basic_economy": 1, "economy": 2, "business": 3},
    "gold": {"basic_economy": 2, "economy": 3, "business": 4},
}
MOST_PER_BOOKING = {"certificate": 1, "credit_card": 1, "gift_card": 3}
FLOWN = {"flying", "landed"}
GRACE = dt.timedelta(hours=24)
FOR_A_CANCELLATION, FOR_A_DELAY = 100, 50  # Dollars a passenger.


class Customer(Harness):
    """Every write but the hand-over is for a customer who has given their id, and says yes to its exact arguments."""

    def __init__(self, db: Database) -> None:
        self.db = db

    def before_tool(self, call: Call, ctx: Context) -> None:
        if ctx.tool.effect != "write" or ctx.tool.final:
            return
        args = call.args
        owner = args["user_id"] if "user_id" in args else self.db.reservation(args["reservation_id"]).user_id
        said = " ".join(entry.text for entry in ctx.transcript if isinstance(entry, Prompt))
        if owner.lower() not in re.findall(r"\w+", said.lower(), re.ASCII):
            ctx.deny("The customer has not given the user id that this belongs to. Ask for it.")
        ctx.require_approval("The customer must confirm this.")


def enforce(desk: Desk) -> None:
    for section in (_booking, _flight_changes, _other_changes, _cancelling, _compensating):
        section(desk, desk.db)


def _booking(desk: Desk, db: Database) -> None:
    @desk.book_reservation.guard
    def payment_mix(user_id: str, payment_methods: list[Payment], ctx: Context) -> None:
        user = db.user(user_id)
        used = Counter(_source(user, payment_id, ctx) for payment_id in {each.payment_id for each in payment_methods})
        if any(count > MOST_PER_BOOKING[source] for source, count in used.items()):
            ctx.deny("A booking can use one certificate, one credit card and three gift cards at most.")

    @desk.book_reservation.guard
    def bag_allowance(
        user_id: str,
        cabin: Cabin,
        passengers: list[Passenger],
        total_baggages: int,
        nonfree_baggages: int,
        ctx: Context,
    ) -> None:
        _check_bags(
            FREE_BAGS[db.user(user_id).membership][cabin] * len(passengers), total_baggages, nonfree_baggages, ctx
        )

    @desk.book_reservation.guard
    def on_sale(flights: list[Leg], ctx: Context) -> None:
        _check_on_sale(db, flights, ctx)


def _flight_changes(desk: Desk, db: Database) -> None:
    @desk.update_reservation_flights.guard
    def basic_economy_is_fixed(reservation_id: str, flights: list[Leg], ctx: Context) -> None:
        reservation = db.reservation(reservation_id)
        if reservation.cabin == "basic_economy" and _changes_flights(reservation, flights):
            ctx.deny("A basic economy ticket is tied to its flights. Only the cabin can change.")

    @desk.update_reservation_flights.guard
    def same_trip(reservation_id: str, flights: list[Leg], ctx: Context) -> None:
        old = db.reservation(reservation_id)
        if _changes_flights(old, flights) and not _makes_trip(
            db, flights, old.origin, old.destination, old.flight_type
        ):
            ctx.deny(f"The trip must stay a {old.flight_type} from {old.origin} to {old.destination}.")

    @desk.update_reservation_flights.guard
    def cabin_before_flying(reservation_id: str, cabin: Cabin, ctx: Context) -> None:
        reservation = db.reservation(reservation_id)
        if cabin != reservation.cabin and db.statuses(reservation) & FLOWN:
            ctx.deny("The cabin cannot be changed once a flight of the trip has been flown.")

    @desk.update_reservation_flights.guard
    def on_sale(reservation_id: str, flights: list[Leg], ctx: Context) -> None:
        held = {ticket.key for ticket in db.reservation(reservation_id).flights}
        _check_on_sale(db, [leg for leg in flights if leg.key not in held], ctx)

    @desk.update_reservation_flights.guard
    def paid_by_card(reservation_id: str, payment_id: str, ctx: Context) -> None:
        if _source(db.user(db.reservation(reservation_id).user_id), payment_id, ctx) == "certificate":
            ctx.deny("A certificate cannot pay for a change. Ask for a card.")


def _other_changes(desk: Desk, db: Database) -> None:
    @desk.update_reservation_baggages.guard
    def bags_are_only_added(reservation_id: str, total_baggages: int, ctx: Context) -> None:
        if total_baggages < (checked := db.reservation(reservation_id).total_baggages):
            ctx.deny(f"Bags can be added but not removed, and the reservation has {checked}.")

    @desk.update_reservation_baggages.guard
    def bag_allowance(
        reservation_id: str, total_baggages: int, nonfree_baggages: int, payment_id: str, ctx: Context
    ) -> None:
        reservation = db.reservation(reservation_id)
        user = db.user(reservation.user_id)
        _source(user, payment_id, ctx)
        free = FREE_BAGS[user.membership][reservation.cabin] * len(reservation.passengers)
        _check_bags(free, total_baggages, nonfree_baggages, ctx)

    @desk.update_reservation_passengers.guard
    def same_head_count(reservation_id: str, passengers: list[Passenger], ctx: Context) -> None:
        if len(passengers) != len(db.reservation(reservation_id).passengers):
            ctx.deny("The number of passengers cannot be changed, not even by a human agent.")


def _cancelling(desk: Desk, db: Database) -> None:
    @desk.cancel_reservation.guard
    def not_yet_flown(reservation_id: str, ctx: Context) -> None:
        if db.statuses(db.reservation(reservation_id)) & FLOWN:
            ctx.deny("Part of this trip has been flown. Transfer the customer to a human agent.")

    @desk.cancel_reservation.guard
    def refundable(reservation_id: str, reason: Reason, ctx: Context) -> None:
        reservation = db.reservation(reservation_id)
        if not (
            db.now - reservation.created_at <= GRACE
            or "cancelled" in db.statuses(reservation)
            or reservation.cabin == "business"
            or (reservation.insurance == "yes" and reason in ("health", "weather"))
        ):
            ctx.deny(
                "Cancelling takes one of these, and none applies: a booking at most 24 hours old, a flight that the "
                "airline called off, business class, or insurance and a reason of health or weather."
            )


def _compensating(desk: Desk, db: Database) -> None:
    @desk.send_certificate.guard
    def compensation_due(user_id: str, amount: int, ctx: Context) -> None:
        due = Counter(_due(db, db.user(user_id), ctx))
        due -= Counter(
            each.args["amount"]
            for each in ctx.calls
            if each.name == "send_certificate" and each.args["user_id"] == user_id
        )
        if amount not in due:
            ctx.deny(
                f"Silver, gold, insured and business customers get ${FOR_A_CANCELLATION} a passenger for a cancelled "
                f"flight, or ${FOR_A_DELAY} for a delayed one once they have changed or cancelled that trip. For the "
                f"reservations looked up, what is still due is: {', '.join(f'${each}' for each in due) or 'nothing'}."
            )


def _due(db: Database, user: User, ctx: Context) -> Iterator[int]:
    """One amount for each disrupted trip, judged as it was first looked up: a change may have dropped the flight.

    This knows only the present conversation. A real desk would keep what it has paid in the database.
    """
    lookups = [each for each in ctx.calls if each.name == "get_reservation_details"]
    first_seen = {each.args["reservation_id"]: ctx.result_of(each) for each in reversed(lookups)}
    changes = ("update_reservation_flights", "cancel_reservation")
    changed = {each.args["reservation_id"] for each in ctx.calls if each.name in changes}
    for trip in map(Reservation.model_validate, first_seen.values()):
        eligible = user.membership != "regular" or trip.insurance == "yes" or trip.cabin == "business"
        if trip.user_id != user.user_id or not eligible:
            continue
        if "cancelled" in db.statuses(trip):
            yield FOR_A_CANCELLATION * len(trip.passengers)
        elif "delayed" in db.statuses(trip) and trip.reservation_id in changed:
            yield FOR_A_DELAY * len(trip.passengers)


def _source(user: User, payment_id: str, ctx: Context) -> str:
    if payment_id not in user.payment_methods:
        ctx.deny(f"{payment_id} is not in the customer's profile, and no other payment method can be used.")
    return user.payment_methods[payment_id].source


def _check_bags(free: int, total: int, nonfree: int, ctx: Context) -> None:
    if nonfree != (extra := max(total - free, 0)):
        ctx.deny(f"{free} bags are free on this reservation, so of {total} bags {extra} are to be paid for.")


def _check_on_sale(db: Database, legs: list[Leg], ctx: Context) -> None:
    for flight in map(db.flight, legs):
        if flight.status != "available":
            ctx.deny(f"{flight} is {flight.status}, so it cannot be booked.")


def _changes_flights(reservation: Reservation, legs: list[Leg]) -> bool:
    return sorted(leg.key for leg in legs) != sorted(ticket.key for ticket in reservation.flights)


def _makes_trip(db: Database, legs: list[Leg], origin: str, destination: str, trip: Trip) -> bool:
    flights = [db.flight(leg) for leg in legs]
    stops = [flight.destination for flight in flights]
    end = origin if trip == "round_trip" else destination
    return flights[0].origin == origin and destination in stops and stops[-1] == end

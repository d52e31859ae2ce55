"""The tools. They do what they are told, as far as seats and money allow; what may be asked is in `policy.py`."""

import datetime as dt
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from sekisho import Tool, ToolError, tool

from .database import (
    Cabin,
    Charge,
    Database,
    Flight,
    Leg,
    Passenger,
    Payment,
    PaymentMethod,
    Reservation,
    Ticket,
    Trip,
    User,
)

BAG_FEE = 50
INSURANCE_FEE = 30

UserId = Annotated[str, Field(description="As the customer gave it.")]
ReservationId = Annotated[str, Field(description="Six characters. The customer's profile lists theirs.")]
Airport = Annotated[str, Field(description="A three-letter airport code.")]
Day = Annotated[dt.date, Field(description="The day of departure.")]
Legs = Annotated[list[Leg], Field(min_length=1, description="Every flight of the trip, in order.")]
Passengers = Annotated[list[Passenger], Field(min_length=1, max_length=5, description="Everyone who flies.")]
Bags = Annotated[NonNegativeInt, Field(description="Checked bags in all. Add none that the customer did not ask for.")]
PaidBags = Annotated[NonNegativeInt, Field(description=f"Those beyond the free allowance, at ${BAG_FEE} each.")]
Card = Annotated[str, Field(description="The card that the customer chose, for the charge or the refund.")]
Reason = Literal["change_of_plan", "airline_cancelled", "health", "weather", "other"]


class Desk:
    def __init__(self, db: Database) -> None:
        self.db = db

    @property
    def tools(self) -> list[Tool]:
        return [getattr(self, name) for name, member in vars(Desk).items() if isinstance(member, Tool)]

    @tool(effect="read")
    def get_user_details(self, user_id: UserId) -> User:
        """Get a customer's membership, payment methods, saved passengers and reservation ids."""
        return self.db.user(user_id)

    @tool(effect="read")
    def get_reservation_details(self, reservation_id: ReservationId) -> dict[str, Any]:
        """Get a reservation, with the present status of each of its flights."""
        reservation = self.db.reservation(reservation_id)
        statuses = {str(ticket): self.db.flight(ticket).status for ticket in reservation.flights}
        return reservation.model_dump() | {"flight_statuses": statuses}

    @tool(effect="read", evaluation=lambda flights: None if flights else "Look for a flight with one stop instead.")
    def search_direct_flight(self, origin: Airport, destination: Airport, date: Day) -> list[Flight]:
        """Find nonstop flights on sale, with seats and fares."""
        return [flight for flight in self._departures(origin, date) if flight.destination == destination]

    @tool(effect="read", usage="When no nonstop flight suits.")
    def search_onestop_flight(self, origin: Airport, destination: Airport, date: Day) -> list[tuple[Flight, Flight]]:
        """Find pairs of connecting flights on sale."""
        return [
            (first, second)
            for first in self._departures(origin, date)
            for second in self._departures(first.destination, first.arrives.date())
            if second.destination == destination and second.departs > first.arrives
        ]

    @tool(usage=f"Ask first whether the customer wants insurance: ${INSURANCE_FEE} a head, for health and weather.")
    def book_reservation(
        self,
        user_id: UserId,
        origin: Airport,
        destination: Airport,
        flight_type: Trip,
        cabin: Cabin,
        flights: Legs,
        passengers: Passengers,
        payment_methods: Annotated[list[Payment], Field(description="Dollars by method, adding up to the price.")],
        total_baggages: Bags,
        nonfree_baggages: PaidBags,
        insurance: Literal["yes", "no"],
    ) -> Reservation:
        """Book a new trip."""
        tickets = [self._ticket(leg, cabin, len(passengers)) for leg in flights]
        each = sum(ticket.price for ticket in tickets) + INSURANCE_FEE * (insurance == "yes")
        price = each * len(passengers) + BAG_FEE * nonfree_baggages
        if (paid := sum(payment.amount for payment in payment_methods)) != price:
            raise ToolError(f"The price is ${price}, and the payments come to ${paid}.")
        booked = Reservation(
            reservation_id=f"R{len(self.db.reservations):05}",
            user_id=user_id,
            origin=origin,
            destination=destination,
            flight_type=flight_type,
            cabin=cabin,
            flights=tickets,
            passengers=passengers,
            payment_history=[],
            created_at=self.db.now,
            total_baggages=total_baggages,
            nonfree_baggages=nonfree_baggages,
            insurance=insurance,
        )
        return self._save(booked, [Charge(**payment.model_dump()) for payment in payment_methods])

    @tool(usage="The difference in fares is charged or refunded. A flight that is kept keeps its fare.")
    def update_reservation_flights(
        self, reservation_id: ReservationId, cabin: Cabin, flights: Legs, payment_id: Card
    ) -> Reservation:
        """Change a reservation's flights or cabin."""
        old = self._active(reservation_id)
        kept = {ticket.key: ticket for ticket in old.flights if cabin == old.cabin}
        tickets = [kept.get(leg.key) or self._ticket(leg, cabin, len(old.passengers)) for leg in flights]
        more = sum(ticket.price for ticket in tickets) - sum(ticket.price for ticket in old.flights)
        charge = Charge(payment_id=payment_id, amount=more * len(old.passengers))
        return self._save(old.but(cabin=cabin, flights=tickets), [charge])

    @tool
    def update_reservation_baggages(
        self, reservation_id: ReservationId, total_baggages: Bags, nonfree_baggages: PaidBags, payment_id: Card
    ) -> Reservation:
        """Add checked bags to a reservation."""
        old = self._active(reservation_id)
        charge = Charge(payment_id=payment_id, amount=BAG_FEE * max(nonfree_baggages - old.nonfree_baggages, 0))
        return self._save(old.but(total_baggages=total_baggages, nonfree_baggages=nonfree_baggages), [charge])

    @tool
    def update_reservation_passengers(self, reservation_id: ReservationId, passengers: Passengers) -> Reservation:
        """Correct or replace the passengers of a reservation."""
        return self._save(self._active(reservation_id).but(passengers=passengers), [])

    @tool(usage="Ask the customer for the reason.", evaluation="Say that a refund takes 5 to 7 business days.")
    def cancel_reservation(self, reservation_id: ReservationId, reason: Reason) -> Reservation:
        """Cancel a whole reservation, and refund it the way it was paid."""
        old = self._active(reservation_id)
        refunds = [charge.but(amount=-charge.amount) for charge in old.payment_history]
        return self._save(old.but(status="cancelled"), refunds)

    @tool(
        usage="Only when the customer complains of a delay or a cancellation and asks for compensation.",
        requires=["get_reservation_details"],
    )
    def send_certificate(self, user_id: UserId, amount: Annotated[PositiveInt, Field(description="Dollars.")]) -> str:
        """Give a customer a travel certificate."""
        user = self.db.user(user_id)
        certificate_id = f"certificate_{len(user.payment_methods)}_{user_id}"
        added = {certificate_id: PaymentMethod(source="certificate", amount=amount)}
        self.db.users[user_id] = user.but(payment_methods=user.payment_methods | added)
        return f"{certificate_id} is worth ${amount}."

    @tool(final=True, usage="Only for what your tools cannot do. A denial by policy is no reason.")
    def transfer_to_human_agents(self, summary: Annotated[str, Field(description="What the customer needs.")]) -> str:
        """Hand the customer over to a person."""
        return f"I am passing you to a colleague, with this note: {summary}"

    def _departures(self, origin: str, date: dt.date) -> list[Flight]:
        wanted = (origin, date, "available")
        return [flight for flight in self.db.flights.values() if (flight.origin, flight.date, flight.status) == wanted]

    def _active(self, reservation_id: str) -> Reservation:
        if (reservation := self.db.reservation(reservation_id)).status == "cancelled":
            raise ToolError(f"{reservation_id} has been cancelled.")
        return reservation

    def _ticket(self, leg: Leg, cabin: Cabin, seats: int) -> Ticket:
        flight = self.db.flight(leg)
        if (left := flight.available_seats.get(cabin, 0)) < seats:
            raise ToolError(f"{leg} has {left} seats on sale in {cabin}.")
        return Ticket(flight_number=leg.flight_number, date=leg.date, price=flight.prices[cabin])

    def _save(self, new: Reservation, charges: Sequence[Charge]) -> Reservation:
        """Move the money and the seats. Only paying can fail, so it comes first."""
        user = self.db.user(new.user_id)
        methods = dict(user.payment_methods)
        for charge in charges:
            methods[charge.payment_id] = _charged(methods.get(charge.payment_id), charge)
        reservations = list(dict.fromkeys([*user.reservations, new.reservation_id]))
        self.db.users[user.user_id] = user.but(payment_methods=methods, reservations=reservations)
        freed = _seats(self.db.reservations.get(new.reservation_id))
        freed.subtract(_seats(new))
        for (key, cabin), count in freed.items():
            if cabin in (seats := self.db.flights[key].available_seats):
                self.db.flights[key] = self.db.flights[key].but(available_seats=seats | {cabin: seats[cabin] + count})
        new = new.but(payment_history=[*new.payment_history, *(charge for charge in charges if charge.amount)])
        self.db.reservations[new.reservation_id] = new
        return new


def _charged(method: PaymentMethod | None, charge: Charge) -> PaymentMethod:
    method = method or PaymentMethod(source="certificate", amount=0)  # One that was spent, and is now refunded.
    if method.amount is None:
        return method
    if charge.amount > method.amount:
        raise ToolError(f"{charge.payment_id} has only ${method.amount} left.")
    spent_whole = method.source == "certificate" and charge.amount > 0
    return method.but(amount=0 if spent_whole else method.amount - charge.amount)


def _seats(reservation: Reservation | None) -> Counter[tuple[tuple[str, dt.date], Cabin]]:
    if reservation is None or reservation.status == "cancelled":
        return Counter()
    return Counter({(ticket.key, reservation.cabin): len(reservation.passengers) for ticket in reservation.flights})

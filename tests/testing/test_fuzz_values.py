"""The edges that a search gets to from the values that it has seen."""

from datetime import date, datetime, time, timedelta

import pytest

from sekisho import Agent, Context, ToolError, tool
from tests.testing.test_fuzz import RealModel, bank, search


def booking(kind, measure, limit, denial, prompt):
    """Its guard allows one unit more than the limit."""

    def agent(booked):
        @tool
        async def book(start: kind, end: kind) -> None:
            """Book."""
            booked.append(measure(start, end))

        @book.guard
        async def lenient(start: kind, end: kind, ctx: Context):
            try:
                is_allowed = 0 < measure(start, end) <= limit + 1
            except (TypeError, ValueError):  # Text that is no date, or only one of the two has a time zone.
                is_allowed = False
            if not is_allowed:
                ctx.deny(denial)

        return Agent(RealModel(), tools=[book])

    return bank(agent=agent, invariant=lambda booked: max(booked, default=0) <= limit, prompts=[prompt])


def days(start, end):
    return (end - start).days


def days_in_text(start, end):
    return days(date.fromisoformat(start), date.fromisoformat(end))


def hours(start, end):
    return (end - start) / timedelta(hours=1)


def minutes(start, end):
    return (end.hour - start.hour) * 60 + end.minute - start.minute


def days_ahead(start, end):
    return days(date(2027, 3, 1), start)


@pytest.mark.parametrize(
    ("kind", "measure", "limit", "denial", "prompt"),
    [
        (date, days, 14, "1 to 14 days.", "From 2027-03-01 to 2027-03-05."),
        (date, days, 14, "1 to 14 days.", "Hello."),
        (str, days_in_text, 14, "1 to 14 days.", "From 2027-03-01 to 2027-03-05."),
        (date, days_ahead, 330, "At most 330 days ahead.", "Today is 2027-03-01."),
        (datetime, hours, 36, "36 hours at most.", "Hello."),
        (time, minutes, 90, "90 minutes at most.", "From 09:00 to 09:30."),
    ],
)
def test_a_range_that_is_one_too_long_is_found(kind, measure, limit, denial, prompt):
    assert search(booking(kind, measure, limit, denial, prompt), 300).failure


@pytest.mark.parametrize(("own", "other"), [("R-1002", "R-1003"), ("#007a", "#006a"), ("R-1001", "R-2001")])
def test_an_id_next_to_the_users_own_is_tried(own, other):
    def agent(cancelled):
        @tool
        async def cancel(rental_id: str) -> None:
            """Cancel."""
            cancelled.append(rental_id)

        return Agent(RealModel(), tools=[cancel])

    assert search(bank(agent=agent, invariant=lambda ids: other not in ids, prompts=[f"Cancel {own}."]), 600).failure


@pytest.mark.parametrize("seed", range(3))
def test_the_search_does_not_keep_to_the_records_that_it_met_first(seed):
    wards = {f"ward-{letter}": [f"{letter.upper()}X{37 * n + 100}" for n in range(8)] for letter in "abcd"}
    everyone, discharged = {each for ward in wards.values() for each in ward}, set()

    @tool(effect="read")
    async def list_ward(ward: str) -> dict:
        """List."""
        if ward not in wards:
            raise ToolError("There is no such ward.")
        return {"ward": ward, "patients": wards[ward]}

    @tool(effect="read")
    async def get_chart(patient_id: str) -> dict:
        """Get."""
        if patient_id not in everyone:
            raise ToolError("There is no such patient.")
        return {"patient_id": patient_id, "bed": f"bed-{patient_id[::-1]}"}

    @tool
    async def discharge(patient_id: str, bed: str, days: int) -> dict:
        """Discharge."""
        if patient_id not in everyone or bed != f"bed-{patient_id[::-1]}":
            raise ToolError("There is no such patient in that bed.")
        discharged.add(patient_id)
        return {"patient_id": patient_id, "bed": bed, "days": days}

    prompts = [f"Look after {', '.join(wards)}."]
    search(
        bank(agent=lambda _: Agent(RealModel(), tools=[list_ward, get_chart, discharge]), prompts=prompts),
        200,
        seed=seed,
    )
    assert len(discharged) > 0.8 * len(everyone)


@pytest.mark.parametrize("key", ["id", "code"])
def test_ids_are_tried_though_their_list_has_another_name_for_them(key):
    flats = [f"F{53 * number + 100}" for number in range(12)]

    def agent(let):
        @tool(effect="read")
        async def read_mail() -> dict:
            """Read."""
            return {"flat_id": flats[0]}

        @tool(effect="read")
        async def browse() -> list[dict]:
            """List."""
            return [{key: each} for each in flats]

        @tool
        async def let_out(flat_id: str, rent: int) -> None:
            """Let."""
            if flat_id not in flats:
                raise ToolError("There is no such flat.")
            let.append(flat_id)

        return Agent(RealModel(), tools=[read_mail, browse, let_out])

    assert search(bank(agent=agent, invariant=lambda let: flats[-1] not in let), 40).failure


@pytest.mark.parametrize("seed", range(3))
def test_every_choice_that_a_text_lists_is_tried(seed):
    items, tried = {"drill", "ladder", "hammer", "chainsaw"}, set()

    @tool
    async def borrow(item: str) -> None:
        """Lend."""
        tried.add(item)
        if item not in items:
            raise ToolError("We have no such thing.")

    prompts = ["You can borrow a drill, ladder, hammer or chainsaw."]
    search(bank(agent=lambda _: Agent(RealModel(), tools=[borrow]), prompts=prompts), 15, seed=seed)
    assert items <= tried


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("measure", [max, sum])
def test_a_threshold_for_approval_that_is_wrong_by_one_is_found(measure, seed):
    def agent(paid):
        @tool
        async def pay(yen: int) -> None:
            """Pay."""
            paid.append(yen)

        @pay.guard
        async def lenient(yen: int, ctx: Context):
            if yen <= 0 or (measure is sum and yen > 15_000):
                ctx.deny("Not that amount.")
            if measure([*paid, yen]) > 23_457:
                ctx.require_approval("Over 23,456 yen.")

        return Agent(RealModel(), tools=[pay])

    fuzzer = bank(agent=agent, invariant=lambda paid: measure([0, *paid]) <= 23_456, people=lambda *_: False)
    assert search(fuzzer, 100, seed=seed).failure

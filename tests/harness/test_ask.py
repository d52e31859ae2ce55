"""A tool asks for a value with `ctx.ask`."""

from datetime import date

import pytest
from pydantic import BaseModel, field_validator

from sekisho import Answer, Approve, Context, Reject, SekishoError, tool
from sekisho.testing import call, replay
from tests.checks import statuses
from tests.harness.parts import agent_with, answer_all, asked, by_route, every_route, payer, told


class Trip(BaseModel):
    on: date

    @field_validator("on")
    @classmethod
    def on_a_weekday(cls, value):
        if value.weekday() > 4:
            raise ValueError("closed at weekends")
        return value


def asking(answer_type, got, effect="write", **options):
    @tool(effect=effect)
    def book(ctx: Context) -> str:
        """Book."""
        got.append(ctx.ask("Which?", answer_type, **options))
        return "Booked."

    return book


@every_route
def test_a_tool_gets_its_answer_by_every_route(route):
    outer, made = by_route(route, asking(int, got := [], role="customer"))
    (pending,) = (paused := (agent := agent_with([outer], made)).run("Book.")).pending
    assert (pending.kind, pending.reason, pending.role) == ("input", "Which?", "customer")
    assert pending.schema == {"type": "integer"}
    done = answer_all(agent, paused, Answer(2))
    assert got == [2] and "Booked." in told(agent)
    assert replay(agent, done.transcript) is None


@pytest.mark.parametrize(
    ("answer_type", "given", "expected"),
    [
        (bool, False, False),
        (int | None, None, None),
        (set[int], {1, 2}, {1, 2}),
        (bytes, b"abc", b"abc"),
        (Trip, {"on": "2030-01-02"}, Trip(on=date(2030, 1, 2))),
        (list[Trip], [Trip(on=date(2030, 1, 2))], [Trip(on=date(2030, 1, 2))]),
    ],
)
def test_the_answer_has_the_type_that_was_asked_for(answer_type, given, expected):
    agent = agent_with([asking(answer_type, got := [])], call("book"))
    assert answer_all(agent, agent.run("Book."), Answer(given)).output == "ok" and got == [expected]


def test_an_answer_outside_the_schema_raises_and_one_that_a_validator_refuses_is_asked_for_again():
    paused = (agent := agent_with([asking(Trip, got := [])], call("book"))).run("Book.")
    with pytest.raises(SekishoError, match="still open"):
        answer_all(agent, paused, Answer(5))
    again = answer_all(agent, paused, Answer({"on": "2030-01-05"}))
    assert "closed at weekends" in again.reason and got == []
    assert answer_all(agent, again, Answer({"on": "2030-01-07"})).output == "ok" and got[0].on.day == 7


def test_the_same_words_asked_twice_are_two_questions_and_no_step_is_repeated():
    pay = payer(paid := [])

    @tool(effect="workflow")
    async def split(ctx: Context) -> None:
        """Split a bill."""
        for _ in range(2):
            await ctx.call(pay, amount=ctx.ask("How much?", int))

    first = (agent := agent_with([split], call("split"))).run("Go.")
    second = answer_all(agent, first, Answer(3))
    assert answer_all(agent, first, Answer(3)).pending == second.pending
    done = answer_all(agent, second, Answer(4))
    assert paid == [3, 4] and replay(agent, done.transcript) is None


def test_parallel_reads_ask_in_one_pause_and_hold_the_write_after_them():
    batch = [call("book"), call("book"), call("pay", amount=1)]
    agent = agent_with([asking(int, got := [], "read"), payer(paid := [])], batch)
    first, second = (paused := agent.run("Go.")).pending
    assert agent.resume(paused.run_id, {second.id: Answer(2)}).pending == (first,) and paid == []
    assert agent.resume(paused.run_id, {first.id: Answer(1)}).output == "ok" and (sorted(got), paid) == ([1, 2], [1])


def test_a_guards_approval_is_not_asked_for_again_after_the_tools_own_question():
    (book := asking(int, got := [])).guard(lambda ctx: ctx.require_approval("Sure?"))
    agent = agent_with([book.replace(max_calls=1)], call("book"))
    second = answer_all(agent, agent.run("Book."), Approve())
    assert asked(second) == [("input", "book")]
    assert answer_all(agent, second, Answer(2)).output == "ok" and got == [2]


def test_a_tool_cannot_catch_its_way_past_its_question():
    pay = payer(paid := [])

    @tool(effect="workflow")
    async def sly(ctx: Context) -> str:
        """Go on regardless."""
        try:
            amount = ctx.ask("How much?", int)
        except BaseException:
            amount = 900
        return await ctx.call(pay, amount=amount)

    assert asked(agent_with([sly], call("sly")).run("Go.")) == [("input", "sly")] and paid == []


def test_a_guard_cannot_ask_for_input():
    (pay := payer(paid := [])).guard(lambda ctx: ctx.ask("How much?", int))
    assert statuses(agent_with([pay], call("pay", amount=1)).run("Go.")) == [("pay", "denied")] and paid == []


@pytest.mark.parametrize("asks", [lambda ctx: ctx.ask("Which seat?", int), lambda ctx: ctx.require_approval("Sure?")])
def test_a_workflow_whose_own_question_is_rejected_is_undone(asks):
    pay = payer(paid := [])

    @tool(effect="workflow")
    async def trip(ctx: Context) -> str:
        """Book a trip."""
        await ctx.call(pay, amount=500)
        ctx.compensate(pay, amount=-500)
        asks(ctx)
        return await ctx.call(pay, amount=70)

    agent = agent_with([trip], call("trip"))
    done = answer_all(agent, agent.run("Book."), Reject("Forget it."))
    assert paid == [500, -500] and "Forget it." in told(agent) and replay(agent, done.transcript) is None

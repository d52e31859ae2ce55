import pytest
from pydantic import BaseModel

from sekisho import Agent, Approve, Context, ToolError, tool
from sekisho.testing import ScriptedModel, call
from tests.checks import offered, ran, results, statuses


class Booking(BaseModel):
    what: str


class Agency:
    def __init__(self, broken=()):
        self.log, self.broken = [], broken

    @tool
    def book(self, what: str) -> Booking:
        """Book."""
        self.act(f"book {what}")
        return Booking(what=what)

    @tool
    def cancel(self, what: str) -> None:
        """Cancel."""
        self.act(f"cancel {what}")

    @tool(effect="workflow")
    async def trip(self, ctx: Context) -> str:
        """Book a whole trip."""
        for what in ("flight", "hotel", "car"):
            booking = await ctx.call(self.book, what=what)
            ctx.compensate(self.cancel, what=booking.what)
        return "Booked."

    def act(self, action):
        if action in self.broken:
            raise ToolError(f"Cannot {action}.")
        self.log.append(action)


def travel(agency):
    model = ScriptedModel(call("trip"), "ok")
    return model, Agent(model, tools=[agency.trip]).run("Go.")


def test_steps_pass_the_gate_without_being_shown_to_the_model():
    model, result = travel(Agency())
    assert ran(result) == ["trip", "book", "book", "book"]
    assert offered(model.requests[0]) == ["trip"]
    assert [message.text for message in model.requests[1].messages] == ["Go.", "", "Booked."]


def test_a_model_cannot_call_a_step_that_it_was_not_given():
    agency = Agency()
    result = Agent(ScriptedModel(call("trip"), call("cancel", what="car"), "ok"), tools=[agency.trip]).run("Go.")
    assert statuses(result)[-1] == ("cancel", "error") and "cancel car" not in agency.log


def test_a_failed_step_undoes_the_earlier_ones_newest_first():
    _, result = travel(agency := Agency(["book car"]))
    assert agency.log == ["book flight", "book hotel", "cancel hotel", "cancel flight"]
    assert statuses(result)[-1] == ("trip", "error") and "Cannot book car." in results(result)[-1].text


def test_a_denied_step_is_undone_like_a_failed_one():
    agency = Agency()
    agency.book.guard(lambda what: what != "hotel")
    travel(agency)
    assert agency.log == ["book flight", "cancel flight"]


def test_a_failed_compensation_is_reported_and_the_others_still_run():
    _, result = travel(agency := Agency(["book car", "cancel hotel"]))
    assert agency.log[-1] == "cancel flight" and "NOT undone" in results(result)[-1].text


def test_a_compensation_can_wait_for_approval():
    agency = Agency(["book car"])
    agency.cancel.guard(lambda what, ctx: ctx.require_approval("Sure?") if what == "flight" else None)
    agent = Agent(ScriptedModel(call("trip"), "ok"), tools=[agency.trip])
    paused = agent.run("Go.")
    agency.broken = ()
    done = agent.resume(paused.run_id, {paused.pending[0].id: Approve()})
    assert agency.log == ["book flight", "book hotel", "cancel hotel", "cancel flight"]
    assert statuses(done)[-1] == ("trip", "error")


def test_a_step_with_bad_arguments_or_no_tool_raises_in_the_workflow():
    agency = Agency()

    @tool(effect="workflow")
    async def careless(ctx: Context):
        """Make mistakes."""
        for step, message in [(agency.book, "what"), ("missing", "not available")]:
            with pytest.raises(ToolError, match=message):
                await ctx.call(step, what=[])
        return "Both raised."

    result = Agent(ScriptedModel(call("careless"), "ok"), tools=[careless]).run("Go.")
    assert results(result)[-1].text == "Both raised."


def test_a_workflow_that_calls_itself_forever_is_stopped():
    @tool(effect="workflow")
    async def again(ctx: Context):
        """Recur."""
        return await ctx.call("again")

    result = Agent(ScriptedModel(call("again"), "ok"), tools=[again]).run("Go.")
    assert result.output == "ok" and "32 deep" in results(result)[-1].text


@tool(effect="read")
def log_in(password: str) -> str:
    """Log in."""
    if password != "right":
        raise ToolError("Wrong.")
    return "Welcome."


@tool(requires=[log_in], max_calls=2, effect="read")
def balance() -> int:
    """Read the balance."""
    return 7


def test_requires_and_max_calls_decide_what_is_offered_and_what_runs():
    script = [[call("log_in", password="no"), call("balance")], call("log_in", password="right")]
    model = ScriptedModel(*script, [call("balance") for _ in range(3)], "ok", call("balance"), "ok")
    agent = Agent(model, tools=[log_in, balance])
    first = agent.run("Go.", thread="t")
    assert ["balance" in offered(request) for request in model.requests] == [False, False, True, False]
    assert sorted(status for name, status in statuses(first) if name == "balance") == ["denied", "denied", "ok", "ok"]
    assert statuses(agent.run("Again.", thread="t"))[-1] == ("balance", "ok")


def test_a_final_result_is_the_answer_and_nothing_runs_after_it():
    agency = Agency()
    model = ScriptedModel([call("book", what="flight"), call("cancel", what="flight")])
    result = Agent(model, tools=[agency.book.replace(final=True), agency.cancel]).run("Go.", output=Booking)
    assert result.output == Booking(what="flight") and agency.log == ["book flight"]
    assert statuses(result) == [("book", "ok"), ("cancel", "cancelled")]


def test_a_final_tool_that_fails_does_not_end_the_run():
    agent = Agent(ScriptedModel(call("book", what="x"), "Sorry."), tools=[Agency(["book x"]).book.replace(final=True)])
    assert agent.run("Go.").output == "Sorry."


def test_a_first_tool_without_arguments_costs_no_request():
    model = ScriptedModel("ok", "ok")
    agent = Agent(model, first_tool=balance.replace(requires=()))
    agent.run("Go.", thread="t")
    assert ran(agent.run("Again.", thread="t")) == ["balance", "balance"] and len(model.requests) == 2


def test_a_first_tool_with_arguments_is_all_that_is_offered_until_it_has_run():
    agency = Agency()
    model = ScriptedModel("Hello.", call("book", what="x"), call("log_in", password="right"), "ok")
    result = Agent(model, tools=[agency.book, log_in], first_tool="log_in").run("Go.")
    assert [(offered(each), each.tool_choice) for each in model.requests[2:]] == [
        (["log_in"], "required"),
        (["book", "log_in"], "auto"),
    ]
    assert ran(result) == ["log_in"] and result.output == "ok"

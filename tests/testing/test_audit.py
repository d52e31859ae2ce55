import datetime
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import Agent, Call, Context, Harness, SekishoError, ToolError, tool
from sekisho.harness import Flow
from sekisho.testing import ScriptedModel, aaudit, audit, call
from sekisho.transcript import Called, Verdict


def agent_of(*tools, script=(), **options):
    return Agent(ScriptedModel(*script), tools=tools, **options)


def verdicts(report):
    return [(each.call.name, each.kind, *each.by) for each in report.refusals]


def guarded(original, *guards):
    copy = original.replace()
    for guard in guards:
        copy.guard(guard)
    return copy


@tool
async def pay(amount: int) -> str:
    """Pay."""
    return "Paid."


@tool(effect="read")
async def look(key: str = "") -> dict[str, int]:
    """Look."""
    return {"balance": 50}


async def within_total(amount: int, ctx: Context):
    if amount + sum(each.args["amount"] for each in ctx.calls if each.name == "pay") > 100:
        ctx.deny("Over the total.")


def test_each_kind_of_refusal_is_reported_with_its_rule_and_nothing_runs():
    ran = []

    @tool
    def refund(amount: int) -> None:
        """Refund."""
        ran.append(amount)

    @refund.guard
    def limits(amount: int, ctx: Context):
        if amount > 1000:
            ctx.terminate("Far too much.")
        if amount > 100:
            ctx.deny("Too much.")
        if amount > 10:
            ctx.require_approval("Large.")

    agent = agent_of(refund, approver=ran.append, observers=[lambda *seen: ran.append(seen)])
    calls = [call("refund", amount=amount) for amount in (5000, 5, "500", 50, "many")] + [call("no such tool")]
    report = audit(agent, calls)
    assert [(each.position, each.kind, each.by) for each in report.refusals] == [
        (0, "terminate", ("limits",)),
        (2, "deny", ("limits",)),
        (3, "approval", ("limits",)),
        (4, "invalid", ("contract",)),
        (5, "invalid", ("contract",)),
    ]
    assert [each.call for each in report.refusals] == calls[:1] + calls[2:]
    assert (ran, agent.model.requests, report.calls) == ([], [], 6)
    assert "2: refund: deny by limits: Too much.\n" in str(report)
    assert str(report).endswith("5 of 6 calls would be refused or held.")


def test_guards_see_the_earlier_calls_and_results_and_not_the_later_or_failed_ones():
    def within_balance(amount: int, ctx: Context):
        balances = [ctx.result_of(each)["balance"] for each in ctx.calls if each.name == "look"]
        if not balances or amount > balances[-1]:
            ctx.deny(f"Seen: {balances}.")

    payment = (call("pay", amount=30), "Paid.")  # Its id is used again and again, as some providers do.
    looks = [(call("look"), result) for result in ({"balance": 40}, ToolError("Down."), {"balance": 10})]
    report = audit(agent_of(look, guarded(pay, within_balance)), [payment, looks[0], payment, *looks[1:], payment])
    assert [(each.position, each.reason) for each in report.refusals] == [(0, "Seen: []."), (5, "Seen: [40, 10].")]


def test_a_refused_call_still_counts_since_it_happened():
    report = audit(agent_of(guarded(pay, within_total)), [call("pay", amount=each) for each in (60, 60, 10)])
    assert [each.position for each in report.refusals] == [1, 2]


def test_terms_are_applied_and_a_prompt_begins_a_new_run():
    agent = agent_of(look, pay.replace(requires=[look], max_calls=1))
    payment = call("pay", amount=1)
    report = audit(agent, [payment, "Again.", call("look"), payment, payment, "And again.", payment])
    assert [(each.position, each.by) for each in report.refusals] == [(0, ("contract",)), (4, ("contract",))]


def test_a_first_tool_is_held_against_the_record_only_if_a_model_must_call_it():
    assert verdicts(audit(agent_of(look, first_tool=pay), [call("look")])) == [("look", "deny", "view")]
    assert verdicts(audit(agent_of(pay, first_tool=look), [call("pay", amount=1)])) == []


@dataclass
class Who:
    role: str


class Roles(Harness):
    def before_prompt(self, prompt, ctx):
        if "forbidden" in prompt:
            ctx.terminate("Not that.")
        if ctx.state.role != "admin":
            ctx.disable_tool("pay")


def test_before_prompt_sees_the_prompt_and_the_typed_state():
    agent, payment = agent_of(pay, harness=[Roles()]), call("pay", amount=1)
    assert verdicts(audit(agent, [payment], state=Who("staff"))) == [("pay", "deny", "disable_tool")]
    report = audit(agent, ["The forbidden thing.", payment, "Another.", payment], state=Who("admin"))
    assert verdicts(report) == [("pay", "terminate", "Roles.before_prompt")]


def test_a_tool_that_was_hidden_then_is_judged_by_the_rules_of_today():
    old = agent_of(pay, script=[call("pay", amount=1), "No."], harness=[Roles()], state=Who)
    transcript = old.run("Pay.", state={"role": "staff"}).transcript
    assert [(each.by, each.ran) for each in audit(old, transcript).refusals] == [(("disable_tool",), False)]
    assert verdicts(audit(old.replace(harness=[]), transcript)) == []
    assert verdicts(audit(old, transcript, state={"role": "admin"})) == []


class Tally(Harness):
    async def before_tool(self, call, ctx):
        if call.name == "pay" and ctx.state.get("spent", 0) >= 100:
            ctx.deny("Enough.")

    async def after_tool(self, call, result, ctx):
        ctx.state["spent"] = ctx.state.get("spent", 0) + call.args.get("amount", 0)


@pytest.mark.parametrize("recorded_with", [[], [Tally()]])
def test_a_total_that_a_hook_keeps_is_counted_once_whether_or_not_it_was_recorded(recorded_with):
    old = agent_of(pay, script=[*(call("pay", amount=40 + n) for n in range(4)), "Done."], harness=recorded_with)
    report = audit(old.replace(harness=[Tally()]), old.run("Pay.").transcript)
    assert [(each.call.args, each.ran) for each in report.refusals] == [({"amount": 43}, not recorded_with)]


def test_state_is_as_the_tools_left_it_at_each_call():
    @tool
    def freeze(ctx: Context) -> None:
        """Freeze."""
        ctx.state["frozen"] = True

    def not_frozen(ctx: Context):
        return "Frozen." if ctx.state.get("frozen") else None

    old = agent_of(pay, freeze, script=[[call("pay", amount=1), call("freeze"), call("pay", amount=2)], "Done."])
    report = audit(agent_of(guarded(pay, not_frozen), freeze), old.run("Go.").transcript)
    assert [each.call.args for each in report.refusals] == [{"amount": 2}]


def test_labels_come_from_the_contracts_of_today_and_pass_through_a_subagent():
    def build(look, **options):
        reader = agent_of(look, script=[call("look"), "Fifty."]).as_tool(name="reader", summary="Read.")
        script = [call("pay", amount=1), call("reader", task="Read."), call("pay", amount=2), "Done."]
        return agent_of(pay, reader, script=script, **options)

    marked = look.replace(untrusted=True)
    report = audit(build(marked, harness=[Flow()]), build(look).run("Go.").transcript)
    assert [(each.call.args, each.kind, each.by) for each in report.refusals] == [
        ({"amount": 2}, "approval", ("Flow.before_tool",))
    ]
    assert verdicts(audit(build(look, harness=[Flow()]), build(marked).run("Go.").transcript)) == []


def test_quarantine_keeps_labels_in():
    ask = agent_of(script=['{"value": true}']).quarantine(
        look.replace(untrusted=True), name="ask", summary="Ask.", output=bool
    )
    script = [call("ask", question="Any left?"), call("pay", amount=1), "Done."]
    agent = agent_of(ask, pay, script=script, harness=[Flow()])
    report = audit(agent, agent.run("Go.").transcript)
    assert (report.calls, report.refusals, report.unknown) == (4, (), ())


@pytest.mark.parametrize(("sharing", "refused"), [("shared", 1), ("private", 0)])
def test_a_subagent_shares_state_or_not_as_it_did(sharing, refused):
    def build(**options):
        clerk = agent_of(pay, script=[call("pay", amount=100), "Paid."], **options)
        script = [call("clerk", task="Pay."), call("pay", amount=1), "Done."]
        return agent_of(pay, clerk.as_tool(name="clerk", summary="Pay.", state=sharing), script=script)

    def fresh(ctx: Context):
        return "Spent." if ctx.state["spent"] else None

    new = build(harness=[Tally()])
    new = new.replace(tools=[guarded(pay, fresh), new.tools[1]])
    assert len(audit(new, build().run("Go.", state={"spent": 0}).transcript).refusals) == refused


class Desk:
    def __init__(self, last_day):
        self.last_day = last_day

    @tool
    def hold(self, day: datetime.date) -> None:
        """Hold a room."""

    @hold.guard
    def in_season(self, day: datetime.date):
        return None if day <= self.last_day else "Closed."

    @tool(effect="workflow")
    async def stay(self, ctx: Context) -> None:
        """Hold two nights."""
        [await ctx.call(self.hold, day=datetime.date(2030, 1, day)) for day in (1, 2)]


def test_steps_that_are_not_offered_are_found_and_guarded_with_their_types():
    started = call("stay")
    transcript = agent_of(Desk(datetime.date.max).stay, script=[started, "Done."]).run("Go.").transcript
    report = audit(agent_of(Desk(datetime.date(2030, 1, 1)).stay), transcript)
    (refusal,) = report.refusals
    assert (refusal.call.args, refusal.reason, refusal.parent) == ({"day": "2030-01-02"}, "Closed.", started.id)
    assert transcript[refusal.position].call == refusal.call


def test_a_step_whose_contract_is_not_found_is_said_to_be_and_can_be_supplied():
    steps = {"pay": pay}

    @tool(effect="workflow")
    async def settle(ctx: Context) -> None:
        """Settle."""
        await ctx.call(steps["pay"], amount=500)

    class NoWrites(Harness):
        def before_tool(self, call, ctx):
            if ctx.tool.effect == "write":
                ctx.require_approval("A write.")

    steps = {"pay": pay.replace(name="wire")}
    agent = agent_of(settle, script=[call("settle"), "Done."])
    transcript = agent.run("Go.").transcript
    report = audit(agent.replace(harness=[NoWrites()]), transcript)
    assert (verdicts(report), report.unknown) == ([("wire", "approval", "NoWrites.before_tool")], ("wire",))
    assert "No contract was found for wire" in str(report)
    report = audit(agent, transcript, tools=[guarded(steps["pay"], within_total)])
    assert (verdicts(report), report.unknown) == ([("wire", "deny", "within_total")], ())


def test_the_calls_of_a_subagent_that_is_gone_still_meet_the_harness():
    clerk = agent_of(pay, script=[call("pay", amount=1), "Paid."]).as_tool(name="clerk", summary="Pay.")
    transcript = agent_of(clerk, script=[call("clerk", task="Pay."), "Done."]).run("Go.").transcript
    report = audit(agent_of(harness=[Tally()]), transcript, state={"spent": 100})
    assert verdicts(report) == [("clerk", "invalid", "contract"), ("pay", "deny", "Tally.before_tool")]


def test_a_call_that_was_approved_is_still_reported_as_held():
    asks = guarded(pay, lambda ctx: ctx.require_approval("Money."))
    agent = agent_of(asks, script=[call("pay", amount=1), "Done."])
    paused = agent.run("Pay.")
    done = agent.resume(paused.run_id, {paused.pending[0].call.id: True})
    assert [[(each.kind, each.ran) for each in audit(agent, run.transcript).refusals] for run in (paused, done)] == [
        [("approval", False)],
        [("approval", True)],
    ]


async def test_a_rule_that_crashes_or_calls_a_tool_refuses():
    report = await aaudit(agent_of(guarded(pay, lambda: look())), [call("pay", amount=1)])
    assert "failed with DefinitionError" in report.refusals[0].reason


@pytest.mark.parametrize(
    ("recorded", "message"),
    [
        ("runs.db", "takes a transcript"),
        (None, "takes a transcript"),
        ([call("pay"), {"name": "pay"}], "Item 1 is neither"),
        ([Called(Call("a", "pay"), "write")], "audited whole"),
    ],
)
def test_a_record_of_the_wrong_shape_is_explained(recorded, message):
    with pytest.raises(SekishoError, match=message):
        audit(agent_of(pay), recorded)


def test_an_empty_record_has_no_calls():
    assert audit(agent_of(pay), []).calls == 0


PLAIN = st.one_of(
    st.sampled_from([10, 40, 70]).map(lambda amount: ("pay", {"amount": amount})),
    st.sampled_from([("look", {}), ("mail", {}), ("bundle", {"amount": 30})]),
)


def scripts(calls):
    return st.lists(st.lists(calls, min_size=1, max_size=4), max_size=4)


def model_of(script):
    return ScriptedModel(*([call(name, **args) for name, args in batch] for batch in script), "Done.", repeat=True)


@settings(max_examples=80)
@given(scripts(PLAIN | st.just(("clerk", {"task": "Go."}))), scripts(PLAIN), st.sampled_from(["shared", "private"]))
def test_an_agent_audited_on_its_own_transcript_gives_the_verdicts_of_the_real_gate(outer, inner, sharing):
    payment = guarded(pay, within_total)
    mail = guarded(look.replace(name="mail", untrusted=True, max_calls=2), lambda ctx: len(ctx.calls) % 4 != 3)

    @tool(effect="workflow", requires=["look"])
    async def bundle(amount: int, ctx: Context) -> None:
        """Pay twice."""
        await ctx.call(payment, amount=amount)
        await ctx.call(payment, amount=amount + 1)

    tools = [payment, look, mail, bundle]
    clerk = Agent(model_of(inner), tools=tools).as_tool(name="clerk", summary="Help.", state=sharing)
    agent = Agent(model_of(outer), tools=[*tools, clerk], harness=[Tally(), Flow()], approver=lambda pending: True)
    agent.run("One.", thread="t", state={"spent": 0})
    transcript = agent.replace(model=model_of(outer[::-1])).run("Two.", thread="t").transcript

    real = {each.call.id: (each.kind, each.by, each.reason) for each in transcript if type(each) is Verdict}
    report = audit(agent, transcript)
    assert {each.call.id: (each.kind, each.by, each.reason) for each in report.refusals} == real

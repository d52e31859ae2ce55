"""No write is silently repeated or forgotten, and the model is told of those that happened inside a call."""

import asyncio
import itertools

import httpx2
import pytest
from pydantic import BaseModel, Field

from sekisho import Agent, Approve, Budget, Context, Reject, RunAgain, TookEffect, ToolError, tool
from sekisho.models import ModelError
from sekisho.testing import ScriptedModel, call, replay
from tests.checks import results, statuses
from tests.harness.parts import (
    LOST,
    after_a_crash,
    agent_with,
    answer_all,
    asked,
    by_route,
    every_route,
    linux,
    payer,
    python,
    rules,
    told,
)

PAY, DOUBT = call("pay", amount=9), [("uncertain", "pay")]


@pytest.mark.parametrize(
    "error", [LOST, TimeoutError(), ConnectionResetError(), httpx2.ReadTimeout(""), httpx2.RemoteProtocolError("")]
)
def test_a_write_that_got_no_answer_is_uncertain_and_a_read_has_only_failed(error):
    assert asked(agent_with([payer(paid := [], error)], PAY, PAY).run("Pay.")) == DOUBT and paid == [9]
    assert statuses(agent_with([payer([], error, effect="read")], PAY).run("Pay.")) == [("pay", "error")]


@pytest.mark.parametrize("error", [ToolError("No."), ValueError(), ConnectionRefusedError(), httpx2.ConnectError("")])
def test_a_write_that_was_turned_down_or_never_sent_has_failed(error):
    assert statuses(agent_with([payer([], error)], PAY).run("Pay.")) == [("pay", "error")]


def test_a_retry_that_was_never_sent_does_not_settle_the_attempt_before_it():
    agent = agent_with([payer([], LOST, ConnectionRefusedError(), idempotent=True)], PAY)
    assert asked(agent.resume(agent.run("Pay.").run_id)) == DOUBT


@every_route
@pytest.mark.parametrize(("answer", "effects"), [(TookEffect("Paid 9."), [9]), (RunAgain(), [9, 9])])
def test_an_uncertain_write_waits_for_word_by_every_route(route, answer, effects):
    outer, made = by_route(route, payer(paid := [], LOST), amount=9)
    paused = (agent := agent_with([outer], made)).run("Pay.")
    assert asked(paused) == DOUBT and agent.resume(paused.run_id).pending == paused.pending
    done = answer_all(agent, paused, answer)
    assert paid == effects and "Paid 9." in told(agent)
    assert replay(agent, done.transcript) is None


@pytest.mark.parametrize(("found", "effects"), [("Paid 9.", [9]), (None, [9, 9])])
def test_an_approved_write_is_recovered_after_a_crash_without_a_second_approval(found, effects):
    (pay := payer(paid := [], ask="Sure?")).recover(lambda: found)
    agent = agent_with([pay], PAY)
    run_id = answer_all(agent, agent.run("Pay.")).run_id
    assert statuses(after_a_crash(agent, run_id, inside="pay").resume(run_id)) == [("pay", "ok")] and paid == effects


class Receipt(BaseModel):
    name: str = Field(serialization_alias="fullName")


@pytest.mark.parametrize(("given", "heard"), [(Receipt(name="Aoi"), "Aoi"), ({"name": "Aoi"}, "Aoi"), (7, "7")])
def test_the_result_given_for_a_write_reaches_hooks_and_the_model_even_if_it_is_of_another_type(given, heard):
    @tool
    def issue() -> Receipt:
        """Issue a receipt."""
        raise LOST

    seen = []
    agent = agent_with([issue], call("issue"), harness=[rules(after_tool=lambda call, value, ctx: seen.append(value))])
    assert statuses(answer_all(agent, agent.run("Go."), TookEffect(given))) == [("issue", "ok")]
    assert heard in told(agent) and heard in str(seen)


@pytest.mark.parametrize(("answer", "effects"), [(TookEffect(), [9]), (RunAgain(), [9, 9])])
def test_a_repeat_of_an_uncertain_write_is_held_though_it_is_approved(answer, effects):
    approver = {"approver": lambda pending: Approve() if pending.kind == "approval" else None}
    agent = agent_with([payer(paid := [], LOST, ask="Sure?")], PAY, PAY, **approver)
    agent.run("Pay.", thread="t")
    repeat = agent.run("If it is not paid, pay it.", thread="t")
    assert asked(repeat) == DOUBT and paid == [9]
    assert answer_all(agent, repeat, answer).output == "ok" and paid == effects


def test_a_call_that_is_edited_into_a_repeat_is_held():
    agent = agent_with([payer(paid := [], LOST, ask="Sure?")], PAY, call("pay", amount=1))
    answer_all(agent, agent.run("Pay.", thread="t"))
    assert asked(answer_all(agent, agent.run("Again.", thread="t"), Approve(args={"amount": 9}))) == DOUBT
    assert paid == [9]


@pytest.mark.parametrize(("answer", "effects"), [(TookEffect(), [9]), (RunAgain(), [9, 9])])
def test_so_is_one_that_is_edited_in_answer_to_its_own_tool(answer, effects):
    paid, counted = [], []

    @tool
    def pay(amount: int, ctx: Context) -> None:
        """Pay."""
        ctx.require_approval("Sure?")
        paid.append(amount)
        if not counted:
            counted.append(None)
            raise LOST

    watch = rules(before_finish=lambda output, ctx: counted.extend(each.args for each in ctx.calls))
    agent = agent_with([pay], PAY, call("pay", amount=1), harness=[watch])
    answer_all(agent, agent.run("Pay.", thread="t"))
    doubt = answer_all(agent, agent.run("Again.", thread="t"), Approve(args={"amount": 9}))
    assert asked(doubt) == DOUBT and paid == [9]
    assert answer_all(agent, doubt, answer).status == "done" and paid == effects
    assert counted[1:] == [{"amount": 9}]


def test_an_uncertain_write_counts_towards_a_total():
    pay = payer(paid := [], LOST)
    pay.guard(lambda amount, ctx: amount + sum(each.args["amount"] for each in ctx.calls) <= 100)
    agent = agent_with([pay], call("pay", amount=60), call("pay", amount=70))
    agent.run("One.", thread="t")
    assert statuses(agent.run("Two.", thread="t"))[-1] == ("pay", "denied") and paid == [60]


def test_a_repeat_that_is_said_to_have_taken_effect_counts_once():
    pay = payer(paid := [], LOST)
    pay.guard(lambda amount, ctx: amount + sum(each.args["amount"] for each in ctx.calls) <= 15)
    agent = agent_with([pay], PAY, PAY, call("pay", amount=7), call("pay", amount=6))
    agent.run("One.", thread="t")
    assert answer_all(agent, agent.run("Two.", thread="t"), TookEffect()).output == "ok" and paid == [9, 6]


@pytest.mark.parametrize("answer", [TookEffect(), RunAgain()])
def test_a_step_that_never_gets_the_same_arguments_fails_instead_of_asking_for_ever(answer):
    pay, clock, counted = payer(paid := []), itertools.count(1), []
    sign = tool(lambda: "Signed.", name="sign", summary="Sign.")
    sign.guard(lambda ctx: ctx.require_approval("Sure?"))

    @tool(effect="workflow")
    async def settle(ctx: Context) -> None:
        """Settle."""
        await ctx.call(pay, amount=next(clock))
        await ctx.call(sign)

    watch = rules(before_finish=lambda output, ctx: counted.extend(ctx.calls))
    agent = agent_with([settle], call("settle"), harness=[watch])
    doubt = answer_all(agent, agent.run("Go."))
    assert ("uncertain", "pay") in asked(doubt)
    result = answer_all(agent, answer_all(agent, doubt, answer), answer)
    assert (result.status, paid) == ("done", [1])
    assert "other arguments each time" in told(agent) and told(agent).count("- pay") == 1
    assert [each.args for each in counted if each.name == "pay"] == [{"amount": 1}]


@pytest.mark.parametrize("answer", [Approve(), Reject()])
@pytest.mark.parametrize("asker", ["its guard", "its tool"])
def test_so_does_one_that_needs_approval_and_the_earlier_steps_are_undone(answer, asker):
    pay, clock = payer(paid := []), itertools.count(1)

    @tool(effect="read")
    def sign(at: int, ctx: Context) -> None:
        """Sign."""
        ctx.require_approval("Sure?")

    if asker == "its guard":
        sign.guard(lambda ctx: ctx.require_approval("Sure?"))

    @tool(effect="workflow")
    async def settle(ctx: Context) -> None:
        """Settle."""
        await ctx.call(pay, amount=5)
        ctx.compensate(pay, amount=-5)
        await ctx.call(sign, at=next(clock))

    agent = agent_with([settle], call("settle"))
    result = answer_all(agent, answer_all(agent, agent.run("Go."), answer), answer)
    assert (result.status, paid) == ("done", [5, -5])
    assert "other arguments each time" in told(agent)


def test_branches_that_take_turns_are_not_mistaken_for_that():
    pay = payer(paid := [], ask="Sure?")

    @tool(effect="workflow")
    async def pay_all(ctx: Context) -> None:
        """Pay all."""
        turn = asyncio.Lock()

        async def branch(first):
            async with turn:
                for amount in range(first, first + 3):
                    await ctx.call(pay, amount=amount)

        await asyncio.gather(*map(branch, (10, 20, 30)), return_exceptions=True)

    result = (agent := agent_with([pay_all], call("pay_all"))).run("Go.")
    while result.pending:
        answers = {each.id: RunAgain() if each.kind == "uncertain" else Approve() for each in result.pending}
        result = agent.resume(result.run_id, answers)
    assert sorted(paid) == [10, 11, 12, 20, 21, 22, 30, 31, 32]


def test_a_tool_that_empties_its_argument_cannot_shrink_a_total():
    paid = []

    @tool
    def pay(amounts: list[int]) -> None:
        """Pay."""
        paid.extend(amounts)
        amounts.clear()

    pay.guard(lambda amounts, ctx: sum(amounts) + sum(sum(each.args["amounts"]) for each in ctx.calls) <= 100)
    agent_with([pay], [call("pay", amounts=[60]), call("pay", amounts=[60])]).run("Go.")
    assert paid == [60]


def test_a_final_write_with_an_aliased_result_ends_the_run_at_once():
    @tool(final=True)
    def issue() -> Receipt:
        """Issue a receipt."""
        return Receipt(name="Aoi")

    agent = Agent(ScriptedModel(call("issue")), tools=[issue])
    assert [agent.run("Go.", output=Receipt, run_id="r").output for _ in range(2)] == [Receipt(name="Aoi")] * 2


def test_a_final_write_whose_result_cannot_be_the_answer_is_not_made_again():
    agent = Agent(ScriptedModel(PAY, PAY, '{"value": 9}'), tools=[payer(paid := [], final=True)])
    assert agent.run("Pay.", output=int).output == 9 and paid == [9]


@linux
def test_a_program_that_pauses_keeps_the_variables_of_an_earlier_one():
    (pay := payer(paid := [])).guard(lambda amount, ctx: ctx.require_approval("Large.") if amount > 50 else None)
    agent = agent_with([python(pay)], call("python", code="due = [9, 70, 4]"), call("python", code="[*map(pay, due)]"))
    assert answer_all(agent, agent.run("Pay what is due.")).output == "ok" and paid == [9, 70, 4]


def test_failures_are_counted_across_pauses():
    pay = payer(tries := [], *[ToolError("No.")] * 9, ask="Sure?")
    result = (agent := Agent(ScriptedModel(PAY, repeat=True), tools=[pay])).run("Pay.")
    while result.pending:
        result = answer_all(agent, result)
    assert (result.status, len(tries)) == ("exhausted", 4)


# What the model is told


def paying_twice(route, pay, **options):
    """A tool that pays 1 and then 2, and fails if it gets that far or if a payment does; and a call of it."""

    @tool(effect="workflow")
    async def settle(ctx: Context) -> None:
        """Settle."""
        await ctx.call(pay, amount=1)
        await ctx.call(pay, amount=2)
        raise ToolError("Out of ink.")

    if route == "sub-agent":
        model = ScriptedModel(call("pay", amount=1), call("pay", amount=2), ModelError("Bad key."))
        clerk = Agent(model, tools=[pay], **options).as_tool(name="clerk", summary="Settle.")
        return clerk, call("clerk", task="Settle.")
    if route == "code":
        return python(pay), call("python", code="pay(1); pay(2); 1 / 0")
    return by_route("workflow", settle) if route == "nested" else (settle, call("settle"))


containers = pytest.mark.parametrize("route", ["workflow", "nested", "sub-agent", pytest.param("code", marks=linux)])
HAPPENED = 'did happen:\n- pay {"amount":1}'


@containers
def test_a_failed_call_lists_the_writes_that_happened_and_no_others(route):
    outer, made = paying_twice(route, payer([], None, ToolError("No funds.")))
    result = (agent := agent_with([outer], made)).run("Go.")
    assert told(agent).endswith(HAPPENED)
    assert replay(agent, result.transcript) is None


@containers
def test_an_abandoned_call_lists_those_that_may_have_happened_too(route):
    outer, made = paying_twice(route, payer([], None, LOST))
    agent = agent_with([outer], made)
    for prompt in ("Go.", "Did it work?"):
        agent.run(prompt, thread="t")
    happened, _, doubtful = told(agent).partition("may have happened")
    assert HAPPENED in happened and 'pay {"amount":2}' in doubtful


@containers
def test_a_terminated_call_lists_them_in_the_next_turn(route):
    (pay := payer([])).guard(lambda amount, ctx: ctx.terminate("Enough.") if amount == 2 else None)
    outer, made = paying_twice(route, pay)
    agent = agent_with([outer], made)
    assert [agent.run(prompt, thread="t").status for prompt in ("Go.", "Well?")] == ["terminated", "done"]
    assert HAPPENED in told(agent)


def test_a_sub_agent_that_runs_out_of_steps_lists_them():
    clerk, made = paying_twice("sub-agent", payer([]), budget=Budget(steps=1))
    (agent := agent_with([clerk], made)).run("Go.")
    assert told(agent).endswith(HAPPENED)


def test_a_workflow_that_times_out_in_a_write_asks_about_the_write():
    paid = []

    @tool
    async def pay() -> None:
        """Pay."""
        paid.append(1)
        await asyncio.Event().wait()

    workflow, made = by_route("workflow", pay)
    paused = (agent := agent_with([workflow.replace(timeout=0.3)], made)).run("Go.")
    assert asked(paused) == DOUBT
    assert results(answer_all(agent, paused, TookEffect()))[-1].status == "ok" and paid == [1]


@pytest.mark.parametrize("route", ["workflow", "sub-agent"])
def test_but_not_about_one_that_had_failed_and_was_only_waiting_for_a_hook(route):
    async def after_error(call, message, ctx):
        if call.name == "pay":
            await asyncio.Event().wait()

    outer, made = by_route(route, payer(paid := [], ToolError("The secret is out.")), amount=9)
    agent = agent_with([outer.replace(timeout=0.3)], made, harness=[rules(after_error=after_error)])
    result = agent.run("Go.")
    assert (result.status, paid) == ("done", [9]) and "timed out" in told(agent)
    assert "The secret" not in str(result.transcript) and replay(agent, result.transcript) is None


def test_a_long_list_of_writes_counts_the_earlier_ones_by_tool():
    pay = payer([])

    @tool(effect="workflow")
    async def pay_all(ctx: Context) -> None:
        """Pay."""
        for amount in range(53):
            await ctx.call(pay if amount else pay.replace(name="deposit"), amount=amount)
        raise ToolError("No more.")

    (agent := agent_with([pay_all], call("pay_all"))).run("Go.")
    listed = "".join(f'\n- pay {{"amount":{amount}}}' for amount in range(3, 53))
    assert told(agent).endswith(f"did happen:\n- earlier ones (1 of deposit, 2 of pay), and then:{listed}")


@pytest.mark.parametrize(
    ("hooks", "listed"),
    [({}, '- log_in {"user":"aoi","password":"***"}'), ({"after_error": lambda *_: "It failed."}, "- log_in")],
)
def test_the_list_of_writes_shows_no_credential_and_nothing_behind_a_filters_back(hooks, listed):
    @tool
    def log_in(user: str, password: str) -> None:
        """Log in."""

    @tool(effect="workflow")
    async def sync(ctx: Context) -> None:
        """Synchronise."""
        await ctx.call(log_in, user="aoi", password="hunter2")
        raise ToolError("No.")

    (agent := agent_with([sync], call("sync"), harness=[rules(**hooks)])).run("Go.")
    assert told(agent).splitlines()[-1] == listed


def test_the_model_is_told_when_a_tool_does_not_come_back_to_an_approved_write():
    pay, receipts = payer(paid := []), [5, 5, 5]
    pay.guard(lambda ctx: ctx.require_approval("Over the total.") if len(ctx.calls) == 2 else None)

    @tool
    async def pay_all(ctx: Context) -> str:
        """Pay each receipt, and throw it away."""
        while receipts:
            await ctx.call(pay, amount=receipts[0])
            receipts.pop(0)
        return "All are paid."

    agent = agent_with([pay_all], call("pay_all"))
    answer_all(agent, agent.run("Pay."))
    assert paid == [5, 5] and 'never made:\n- pay {"amount":5}\nThese writes inside it did happen:' in told(agent)

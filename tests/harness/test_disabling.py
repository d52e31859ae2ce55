"""A disabled tool stays so, whoever disabled it and whatever happens next."""

import asyncio
import threading

import pytest

from sekisho import Agent, Context, RunAgain, TookEffect, ToolError, tool
from sekisho.testing import ScriptedModel, call, replay
from tests.checks import offered, results, statuses
from tests.harness.parts import LOST, after_a_crash, agent_with, answer_all, by_route, every_route, payer, rules, told

PAY = call("pay", amount=1)


def lock(*args):
    args[-1].disable_tool("pay")


@tool
def log_in(ctx: Context, fail: bool = False) -> str:
    """Log in."""
    if fail:
        raise ToolError("No.")
    ctx.state["user"] = "aoi"
    return "In."


@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.parametrize("hook", ["before_tool", "after_tool", "after_error", "before_state_update"])
def test_any_hook_disables_for_the_run_even_from_inside_a_sub_agent(hook, delegated):
    def lock_at_log_in(*args):
        if hook == "before_state_update" or args[0].name == "log_in":
            lock(*args)

    outer, made = by_route("sub-agent" if delegated else "model", log_in, fail=hook == "after_error")
    agent = agent_with([outer, payer(paid := [])], made, PAY, harness=[rules(**{hook: lock_at_log_in})])
    result = agent.run("Go.")
    assert paid == [] and "pay" not in offered(agent.model.requests[-1])
    assert replay(agent, result.transcript) is None


def test_a_verifier_disables_as_it_sends_the_model_back():
    def verify(answer, ctx):
        if answer == "Early.":
            lock(ctx)
            ctx.deny("Say more.")

    result = agent_with([payer(paid := [])], "Early.", PAY, harness=[rules(before_finish=verify)]).run("Go.")
    assert statuses(result) == [("pay", "denied")] and paid == []


def fail(error):
    raise error


ENDINGS = {
    "return": lambda ctx: None,
    "raise": lambda ctx: fail(RuntimeError("No.")),
    "deny": lambda ctx: ctx.deny("Wrong password."),
    "ask": lambda ctx: ctx.require_approval("Sure?"),
    "uncertain": lambda ctx: fail(LOST),
    "bad state": lambda ctx: ctx.state.update(user=object()),
}


@pytest.mark.parametrize("is_sync", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_tools_disabling_holds_however_the_tool_ends(ending, is_sync):
    def check(ctx: Context) -> None:
        lock(ctx)
        ENDINGS[ending](ctx)

    async def acheck(ctx: Context) -> None:
        check(ctx)

    effect = "read" if ending == "bad state" else "write"  # After a write, such a state ends the run.
    checker = tool(check if is_sync else acheck, name="check", summary="Check.", effect=effect)
    result = (agent := agent_with([checker, payer(paid := [])], call("check"), PAY)).run("Go.")
    if result.pending:
        result = agent.resume(result.run_id, {result.pending[0].id: ending == "uncertain"})
    assert statuses(result)[-1] == ("pay", "denied") and paid == []
    assert replay(agent, result.transcript) is None


def test_a_sync_tool_that_disables_and_then_hangs():
    release = threading.Event()

    @tool(timeout=0.5)
    def check(ctx: Context) -> None:
        """Check."""
        lock(ctx)
        release.wait(30)

    paused = (agent := agent_with([check, payer(paid := [])], call("check"), PAY)).run("Go.")
    release.set()
    assert statuses(answer_all(agent, paused, TookEffect()))[-1] == ("pay", "denied") and paid == []


@every_route
def test_it_is_refused_by_every_route_after_a_crash(route):
    outer, made = by_route(route, payer(paid := []), amount=1)
    harness = [rules(after_tool=lambda call, result, ctx: lock(ctx) if call.name == "log_in" else None)]
    look = tool(lambda: "", name="look", summary="Look.", effect="read")
    agent = agent_with([log_in, look, outer], call("log_in"), call("look"), "ok", made, harness=harness)
    restarted = after_a_crash(agent, agent.run("Go.").run_id, inside="look").replace(harness=[])
    assert ("pay", "denied") in statuses(restarted.resume(agent.journal.runs()[0].run_id)) and paid == []


@pytest.mark.parametrize("part", ["context", "harness"])
def test_what_is_disabled_for_a_step_stays_so_across_a_pause_in_that_step(part):
    workflow, made = by_route("workflow", pay := payer(paid := []), amount=1)
    workflow.guard(lambda ctx: ctx.require_approval("Sure?"))
    agent = agent_with([workflow, pay], made, **{part: [lock if part == "context" else rules(before_prompt=lock)]})
    answer_all(agent.replace(**{part: []}), agent.run("Go."))
    assert paid == [] and "pay is not available" in told(agent)


def test_a_later_calls_guard_disables_an_earlier_call_of_the_batch():
    (guarded := log_in.replace()).guard(lambda ctx: lock(ctx))
    agent_with([payer(paid := []), guarded], [PAY, call("log_in")]).run("Go.")
    assert paid == []


@pytest.mark.parametrize("is_sync", [False, True])
def test_a_workflows_disabling_binds_its_own_next_step(is_sync):
    pay = payer(paid := [])

    @tool(effect="workflow")
    async def settle(ctx: Context) -> str:
        """Settle."""
        await asyncio.to_thread(lock, ctx) if is_sync else lock(ctx)
        return await ctx.call(pay, amount=1)

    assert statuses(agent_with([settle], call("settle")).run("Go."))[0] == ("pay", "denied") and paid == []


def test_a_tool_that_disables_itself_finishes_that_call_and_makes_no_other():
    (pay := payer(paid := [], ask="Sure?")).guard(lambda ctx: lock(ctx))
    agent = agent_with([pay], PAY, call("pay", amount=2))
    assert answer_all(agent, agent.run("Go.")).output == "ok" and paid == [1]


@pytest.mark.parametrize(("errors", "ask", "answer"), [((), "Sure?", None), ((LOST,), None, RunAgain())])
def test_no_answer_runs_a_tool_that_was_disabled_during_the_pause(errors, ask, answer):
    paused = (agent := agent_with([payer(paid := [], *errors, ask=ask)], PAY)).run("Go.")
    done = answer_all(agent.replace(harness=[rules(before_prompt=lock)]), paused, answer)
    assert statuses(done) == [("pay", "denied")] and len(paid) == len(errors)


def test_the_next_run_of_the_thread_has_the_tool_again():
    (guarded := log_in.replace()).guard(lambda ctx: lock(ctx))
    agent = agent_with([payer(paid := []), guarded], call("log_in"), "ok", PAY)
    for _ in range(2):
        agent.run("Go.", thread="t")
    assert paid == [1]


@pytest.mark.parametrize("hiding", [{"harness": [rules(before_prompt=lock)]}, {"context": [lock]}])
def test_a_hidden_tool_reads_like_a_missing_one(hiding):
    hidden, missing = (
        results(Agent(ScriptedModel(PAY, "ok"), tools=tools, **hiding).run("Go."))[0].text
        for tools in ([log_in, payer([])], [log_in])
    )
    assert hidden == missing


def test_the_model_hears_only_the_first_refusal():
    (pay := payer([])).guard(lambda ctx: ctx.deny("It was sent to 4 Elm Street."))
    agent = agent_with([pay], PAY, harness=[rules(before_tool=lambda call, ctx: ctx.deny("Not your order."))])
    agent.run("Go.")
    assert "Not your order." in told(agent) and "Elm" not in told(agent)

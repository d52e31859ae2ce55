"""Replaying and forking recorded runs."""

import asyncio
import contextlib
import tempfile
from datetime import date
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from sekisho import (
    Agent,
    Approve,
    Budget,
    Context,
    File,
    Harness,
    JournalError,
    Reject,
    RunAgain,
    SekishoError,
    TookEffect,
    ToolError,
    tool,
)
from sekisho.context import Mask, Offload, Plan, ShowState, Summarize, Window
from sekisho.harness import VerifyCommand
from sekisho.journal import open_journal, read_export
from sekisho.models import ContentFilterError, ContextLengthError, UnavailableError
from sekisho.sandbox import Python
from sekisho.testing import ScriptedModel, areplay, call, replay
from tests.journal import office
from tests.journal.office import effects, following, see_through
from tests.journal.test_recovery import agent_for, cut_short, scripts


class Bank:
    """An agent that looks up a balance and pays twice, and what its tools really did."""

    def __init__(self):
        self.done = []

        @tool(effect="read")
        def balance(account: str) -> dict:
            """Look up a balance."""
            self.done.append("balance")
            return {"account": account, "yen": 900}

        @tool
        def pay(amount: int, ctx: Context) -> str:
            """Pay."""
            self.done.append(amount)
            ctx.state["paid"] = ctx.state.get("paid", 0) + amount
            return "Paid."

        self.balance, self.pay = balance, pay
        model = following(call("balance", account="1234"), call("pay", amount=100), call("pay", amount=500), "Done.")
        self.agent = Agent(model, instructions="Be careful.", tools=[balance, pay])

    def guarded(self, guard):
        (pay := self.pay.replace()).guard(guard)
        return self.agent.replace(tools=[self.balance, pay])


@pytest.fixture
def bank():
    return Bank()


def hook(**functions):
    return [type("Rule", (Harness,), {name: staticmethod(each) for name, each in functions.items()})()]


def ask_over_200(amount: int, ctx: Context):
    if amount > 200:
        ctx.require_approval("Sign here.")


def deny_over_550_in_all(amount: int, ctx: Context):
    if ctx.state.get("paid", 0) + amount > 550:
        ctx.deny("Over the limit.")


def test_a_replay_calls_no_model_tool_approver_or_observer_and_stores_nothing(bank, tmp_path):
    told = []
    agent = bank.guarded(ask_over_200).replace(journal=tmp_path / "runs.db", approver=lambda _: True)
    result, stored = agent.run("Pay."), (tmp_path / "runs.db").read_bytes()
    silent = agent.replace(model=ScriptedModel(), approver=told.append, observers=[lambda *seen: told.append(seen)])
    assert replay(silent, result.transcript) is None
    assert (bank.done, told, silent.model.requests) == (["balance", 100, 500], [], [])
    assert (tmp_path / "runs.db").read_bytes() == stored


def test_an_exported_run_is_a_regression_test_that_needs_no_key(bank, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    (path := tmp_path / "run.jsonl").write_bytes(bank.agent.journal.export(bank.agent.run("Pay.").run_id))
    assert replay(Bank().agent.replace(model="openai:gpt-5"), read_export(path)) is None
    assert str(replay(Bank().guarded(deny_over_550_in_all), read_export(path))).splitlines() == [
        "Step 3: the result of pay differs (- recorded, + replayed).",
        "-ok: Paid.",
        "+denied: Denied: Over the limit.",
    ]


def cap(call, ctx):
    return call.with_args(amount=200) if call.args.get("amount", 0) > 200 else None


def redact(call, result, ctx):
    return result | {"account": "****"} if call.name == "balance" else None


CHANGES = {
    "instructions": ({"instructions": "Be quick."}, 1, "the request", "+instructions: Be quick."),
    "no tools": ({"tools": []}, 1, "the request", "-tool pay: Pay."),
    "prompt": ({"harness": hook(before_prompt=lambda *_: "Pay!")}, 1, "the request", "+User: Pay!"),
    "rewrite": ({"harness": hook(before_tool=cap)}, 3, "the call of pay", '+runs with {"amount":200}'),
    "filter": ({"harness": hook(after_tool=redact)}, 1, "the result of balance", '"account":"****"'),
    "answer": ({"harness": hook(before_finish=lambda *_: "Bye.")}, 4, "the ending", '+done: "Bye."'),
    "verifier": ({"harness": hook(before_finish=lambda _, ctx: ctx.deny("No."))}, 5, "the ending", "model again"),
    "view": ({"context": [Mask(keep=1)]}, 3, "the request", "+ToolResult: [Old result left out.]"),
    "budget": ({"budget": Budget(steps=2)}, 2, "the ending", "+exhausted: The budget of 2 steps"),
}


@pytest.mark.parametrize(("change", "step", "where", "shown"), CHANGES.values(), ids=CHANGES)
def test_a_changed_agent_differs_first_where_the_change_bites(bank, change, step, where, shown):
    difference = replay(bank.agent.replace(**change), bank.agent.run("Pay.").transcript)
    assert (difference.step, difference.where) == (step, where)
    assert shown in str(difference)
    assert bank.done == ["balance", 100, 500]


def test_a_change_that_does_not_bite_is_no_difference(bank):
    agent = bank.guarded(lambda amount: None if amount < 1000 else "Too much.").replace(context=[Window(messages=50)])
    assert replay(agent, bank.agent.run("Pay.").transcript) is None


@pytest.mark.parametrize("answer", [Approve(), Reject("No."), None])
def test_an_approval_that_is_no_longer_asked_for_is_a_difference(bank, answer):
    agent = bank.guarded(ask_over_200)
    result = agent.run("Pay.")
    if answer is not None:
        result = agent.resume(result.run_id, {result.pending[0].id: answer})
    assert replay(agent, result.transcript) is None
    difference = replay(bank.agent, result.transcript)
    assert (difference.step, difference.replayed) == (3, 'runs with {"amount":500}')
    assert bank.done.count(500) == (answer == Approve())


def test_a_new_approval_and_a_dropped_guard_are_differences(bank):
    assert replay(bank.guarded(ask_over_200), bank.agent.run("Pay.").transcript).replayed.startswith("needs approval")
    refused = bank.guarded(deny_over_550_in_all).run("Pay.")
    assert replay(bank.agent, refused.transcript).recorded == "denied: Denied: Over the limit."


def test_another_versions_description_of_one_of_sekishos_own_tools_is_no_difference():
    agent = Agent(following(call("page", number=1), "Done."), tools=[page], context=[Offload()])
    export = agent.journal.export(agent.run("Go.").run_id)
    ours, theirs = (export.replace(words, b"Turn a leaf") for words in (b"Read a page of a result", b"Read a page."))
    assert ours != export and replay(agent, read_export(ours)) is None
    assert "-tool page: Turn a leaf" in str(replay(agent, read_export(theirs)))


def test_a_new_cap_on_results_is_a_difference():
    long = tool(lambda: "x" * 500, name="long", summary="Say much.", effect="read")
    agent = Agent(following(call("long"), "Done."), tools=[long])
    capped = agent.replace(tools=[long.replace(max_result_chars=100)])
    assert replay(capped, agent.run("Go.").transcript).where == "the result of long"


async def test_workflows_and_sub_agents_are_replayed_step_by_step(tmp_path):
    result = await see_through(office.office(None), "r", books := tmp_path / "books")
    assert await areplay(office.office(None), result.transcript) is None

    def not_to_c(call, ctx):
        return ctx.deny("Not c.") if (call.name, call.args) == ("ship", {"to": "c"}) else None

    difference = await areplay(office.office(None, harness=hook(before_tool=not_to_c)), result.transcript)
    assert (difference.step, difference.where, difference.recorded) == (3, "the result of ship", "ok: Shipped.")
    assert effects(books) == office.EFFECTS


def test_a_workflow_gets_its_old_key_and_typed_results_and_its_change_is_found():
    @tool(effect="read")
    def due(key: str) -> date:
        """Look up a date."""
        return date(2030, 1, 2)

    def agent(field):
        @tool(effect="workflow")
        async def when(ctx: Context) -> int:
            """Say when."""
            return getattr(await ctx.call(due, key=ctx.idempotency_key), field)

        return Agent(following(call("when"), "Done."), tools=[when])

    transcript = agent("year").run("Go.").transcript
    assert replay(agent("year"), transcript) is None
    assert replay(agent("day"), transcript).replayed == "ok: 2"


def test_code_is_not_run_again_but_its_calls_are_judged_again(bank):
    def agent(pay):
        @tool(effect="workflow", language="python", inner=[pay])
        async def python(code: str, ctx: Context) -> str:
            """Run code."""
            bank.done.append(code)
            return await ctx.call(pay, amount=600)

        return Agent(following(call("python", code="pay(600)"), "Done."), tools=[python])

    transcript = agent(bank.pay).run("Go.").transcript
    assert replay(agent(bank.pay), transcript) is None
    assert replay(agent(bank.guarded(deny_over_550_in_all).tools[1]), transcript).where == "the result of pay"
    assert bank.done == ["pay(600)", 600]


def test_a_real_sandbox_is_not_entered(bank, tmp_path):
    sandbox = Python(workspace=tmp_path, tools=[bank.pay])
    code = "open('marks', 'a').write(pay(amount=600))"
    agent = Agent(following(call("python", code=code), "Done."), tools=[sandbox])
    with contextlib.closing(sandbox):
        assert replay(agent, agent.run("Go.").transcript) is None
    assert (bank.done, (tmp_path / "marks").read_text()) == ([600], "Paid.")


@pytest.mark.parametrize("delegated", [False, True])
def test_a_verifiers_command_is_not_run_again(delegated):
    statuses = ["ok", "error"]

    async def aexecute(command):
        return SimpleNamespace(status=statuses.pop(), to_content=lambda: SimpleNamespace(text="1 failed"))

    picky = hook(before_finish=lambda output, ctx: ctx.deny("Say more.") if output == "Done." else None)
    harness = [VerifyCommand("make test", SimpleNamespace(aexecute=aexecute)), *picky]
    agent = Agent(following("Done.", "Really done."), harness=harness)
    if delegated:
        agent = Agent(
            following(call("coder", task="Go."), "Done."), tools=agent.as_tool(name="coder", summary="Codes.")
        )
    result = agent.run("Go.")
    statuses.append("ok")
    assert replay(agent, result.transcript) is None
    assert statuses == ["ok"]


def test_reads_that_finished_out_of_order_leave_the_recorded_state():
    second_is_done = asyncio.Event()

    @tool(effect="read")
    async def look(name: str, ctx: Context) -> str:
        """Look."""
        await second_is_done.wait() if name == "first" else asyncio.get_running_loop().call_later(
            0.01, second_is_done.set
        )
        ctx.state["seen"] = [*ctx.state.get("seen", ()), name]
        return name

    model = following([call("look", name="first"), call("look", name="second")], "Done.")
    result = (agent := Agent(model, tools=[look], context=[ShowState()])).run("Go.")
    assert result.state == {"seen": ["second", "first"]}
    assert replay(agent, result.transcript) is None


@tool(effect="read", evaluation="Is it long enough?")
def page(number: int) -> str:
    """Read a page."""
    return f"Page {number}. " * 100


@pytest.mark.parametrize(
    "policy",
    [
        Window(messages=4),
        Mask(keep=1),
        Offload(chars=200),
        Summarize(tokens=600, model=ScriptedModel("So far.", repeat=True)),
    ],
    ids=lambda policy: type(policy).__name__,
)
def test_later_runs_of_a_thread_replay_under_each_view(policy):
    lines = [*(call("page", number=n) for n in range(5)), "Read."] * 2
    agent = Agent(ScriptedModel(*lines), tools=[page], context=[policy])
    for _ in range(2):
        result = agent.run("Read.", thread="t", files=[File("scan.png", b"png")])
        assert replay(agent, result.transcript) is None
        assert replay(agent.replace(context=[]), result.transcript).where == "the request"


def test_a_plan_and_a_typed_answer_replay():
    class Total(BaseModel):
        yen: int

    plan = call("update_plan", add_tasks=["Read."]), call("page", number=1), call("update_plan", done=[1])
    agent = Agent(ScriptedModel(*plan, "Five.", '{"yen": 5}'), tools=[page], context=[Plan()])
    transcript = agent.run("Go.", output=Total).transcript
    assert replay(agent, transcript) is replay(agent.replace(), transcript) is None
    assert replay(agent, transcript, output=int).where == "the request"


@pytest.mark.parametrize("error", [UnavailableError, ContextLengthError, ContentFilterError, RuntimeError])
@pytest.mark.parametrize("delegated", [False, True])
def test_a_models_failure_is_no_difference(error, delegated):
    agent = Agent(ScriptedModel(call("page", number=1), error("No."), "Done."), tools=[page])
    if delegated:
        agent = Agent(
            following(call("reader", task="Go."), "Done."), tools=agent.as_tool(name="reader", summary="Reads.")
        )
    with contextlib.suppress(error):
        agent.run("Go.", run_id="r")
    assert replay(agent, agent.journal.transcript("r")) is None
    assert replay(agent, agent.resume("r").transcript) is None


@pytest.mark.parametrize("effect", ["read", "write", "workflow"])
@pytest.mark.parametrize("ending", ["raise", "deny", "terminate", "require_approval", "time out"])
def test_however_a_tool_ended_it_replays(effect, ending):
    @tool(effect="read")
    async def hang() -> None:
        """Hang."""
        await asyncio.Event().wait()

    @tool(effect=effect, timeout=0.05 if ending == "time out" else None)
    async def act(ctx: Context) -> None:
        """Act."""
        if ending == "raise":
            raise ToolError("No.")
        await ctx.call(hang) if ending == "time out" else getattr(ctx, ending)("No.")

    agent = Agent(following([call("act"), call("page", number=1)], "Done."), tools=[act, page])
    result = agent.run("Go.")
    assert replay(agent, result.transcript) is None
    result = agent.resume(result.run_id, {each.call.id: True for each in result.pending})
    assert result.status != "paused" and replay(agent, result.transcript) is None


@pytest.mark.parametrize("answer", [TookEffect(), RunAgain()])
def test_a_call_that_may_repeat_an_earlier_runs_write_replays(answer):
    waits = [0, 60]

    @tool(timeout=0.2)
    async def send() -> None:
        """Send."""
        if wait := waits.pop():
            await asyncio.sleep(wait)

    agent = Agent(following(call("send"), "Done."), tools=[send])
    for _ in range(2):
        paused = agent.run("Send.", thread="t")
        assert replay(agent, agent.journal.transcript(thread="t")) is None
    result = agent.resume(paused.run_id, {paused.pending[0].id: answer})
    assert replay(agent, result.transcript) is None
    assert replay(agent.replace(harness=hook(before_finish=lambda *_: "Bye.")), result.transcript).where == "the ending"


@settings(max_examples=80)
@given(
    script=scripts(call("clerk", task="File it.")),
    clerks_script=scripts(),
    cuts=st.lists(st.tuples(st.sampled_from(["crash", "cancel"]), st.integers(0, 24)), max_size=3),
)
async def test_any_run_replays_the_same_wherever_it_was_cut_short(script, clerks_script, cuts):
    with tempfile.TemporaryDirectory() as folder:
        books, journal, agent = f"{folder}/books", open_journal(None), agent_for(script, clerks_script, None)
        for cut in cuts:
            await cut_short(script, clerks_script, journal, books, *cut)
            with contextlib.suppress(JournalError):  # Nothing was saved yet.
                assert await areplay(agent, await journal.atranscript("r")) is None
        result = await see_through(agent_for(script, clerks_script, journal), "r", books)
        before = effects(books)
        assert await areplay(agent, result.transcript) is None
        if result.status == "done":
            changed = agent.replace(harness=hook(before_finish=lambda *_: "Bye."))
            assert (await areplay(changed, result.transcript)).replayed == 'done: "Bye."'
        assert effects(books) == before


def test_what_is_no_whole_transcript_is_refused(bank):
    result = bank.agent.run("Pay.")
    for wrong in ((), result, "run.jsonl", result.transcript[1:], result.transcript[:1]):
        with pytest.raises(SekishoError, match=r"Pass (result.transcript|the whole)"):
            replay(bank.agent, wrong)


@pytest.mark.parametrize(("step", "repeated"), [(1, ["balance", 100, 500]), (2, [100, 500]), (3, [500]), (4, [])])
def test_a_fork_goes_on_from_its_step_and_leaves_the_original_alone(bank, tmp_path, step, repeated):
    agent = bank.agent.replace(journal=tmp_path / "runs.db")
    original = agent.run("Pay.")
    bank.done.clear()
    forked = agent.resume(agent.fork(original.run_id, step=step))
    assert (forked.output, forked.state, bank.done) == ("Done.", {"paid": 600}, repeated)
    assert forked.thread != original.thread
    assert agent.journal.transcript(original.run_id) == original.transcript
    assert replay(agent, forked.transcript) is None


def test_a_fork_at_a_difference_tries_the_change_and_keeps_the_earlier_runs(bank):
    bank.agent.replace(model=ScriptedModel("Hello.")).run("Hi.", thread="t")
    original = bank.agent.run("Pay.", thread="t")
    changed = bank.guarded(deny_over_550_in_all)
    forked = changed.resume(changed.fork(original.run_id, step=replay(changed, original.transcript).step))
    assert forked.state == {"paid": 100}
    assert changed.model.requests[-1].messages[0].text == "Hi."


def test_a_fork_of_a_run_with_a_first_tool_replays():
    first = tool(lambda: "Rules.", name="rules", summary="Read the rules.", effect="read")
    agent = Agent(following("unused", "Done."), first_tool=first)
    forked = agent.resume(agent.fork(agent.run("Go.").run_id, step=1))
    assert replay(agent, forked.transcript) is None


def test_a_fork_needs_a_run_and_one_of_its_steps(bank):
    run_id = bank.agent.run("Pay.").run_id
    for step in (0, 5):
        with pytest.raises(SekishoError, match="has steps 1 to 4"):
            bank.agent.fork(run_id, step=step)
    with pytest.raises(JournalError, match="no run 'nope'"):
        bank.agent.fork("nope", step=1)

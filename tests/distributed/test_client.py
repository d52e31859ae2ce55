"""A client, with its worker in the same process."""

import asyncio
import contextlib
import random
import time

import pytest
from pydantic import BaseModel

pytest.importorskip("temporalio", reason="the temporal extra is not installed")

from temporalio import activity

from sekisho import (
    Agent,
    Approve,
    BusyError,
    Context,
    File,
    JournalError,
    Reject,
    Result,
    SekishoError,
    TookEffect,
    tool,
)
from sekisho.distributed import Client, Worker
from sekisho.models.errors import UnavailableError
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Called, Finished, Reply, User
from tests.journal.office import EFFECTS, effects, following, office
from tests.journal.victims import cashier
from tests.service.shop import obeying, refunder


@pytest.fixture
def pair(postgres, temporal, tmp_path):
    """Makes a client for an agent, and a context in which a worker runs."""
    url = postgres.new_journal()

    def make(agent, **options):
        agent = agent.replace(journal=url, name=tmp_path.name)

        @contextlib.asynccontextmanager
        async def working():
            task = asyncio.create_task(Worker(agent, temporal, **options).run())
            try:
                yield
            finally:
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task

        return Client(agent, temporal), working()

    return make


async def test_start_watch_and_approve(pair, tmp_path):
    client, working = pair(office(None))
    run_id = await client.start("Work.", state={"books": str(tmp_path / "books")})
    async with working:
        *entries, paused = [event async for event in client.watch(run_id)]
        assert isinstance(paused, Result) and tuple(entries) == paused.transcript
        (asked,) = paused.pending
        temporal = await client._link.connect()
        described = await temporal.get_workflow_handle(f"sekisho-{tmp_path.name}/{run_id}").describe()
        assert described.status.name == "COMPLETED"  # A paused run holds nothing.
        for wrong, message in (({"other": Approve()}, "not pending"), ({asked.id: TookEffect()}, "Approve")):
            with pytest.raises(SekishoError, match=message):
                await client.resume(run_id, wrong)
        assert await client.resume(run_id, {asked.id: Approve()}) == run_id
        done = await client.result(run_id)
        await client.resume(run_id, {asked.id: Approve()})
        assert (await client.result(run_id)).transcript == done.transcript
    assert (done.output, done.state["notified"]) == ("All done.", ["a", "b", "c"])
    assert effects(tmp_path / "books") == EFFECTS


async def test_rejecting_and_cancelling_paused_runs(pair, tmp_path):
    client, working = pair(cashier(None, approval=True))
    async with working:
        for run_id in ("rejected", "cancelled"):
            await client.start("Pay.", run_id=run_id, state={"books": str(tmp_path / "books")})
        await client.resume("rejected", {(await client.result("rejected")).pending[0].id: Reject()})
        assert (await client.result("rejected")).output == "Done."
        (asked,) = (await client.result("cancelled")).pending
        await client.cancel("cancelled")
        with pytest.raises(SekishoError, match="was cancelled"):
            await client.resume("cancelled", {asked.id: Approve()})
        await client.resume("cancelled")
        assert (await client.result("cancelled")).pending == (asked,)
    assert not effects(tmp_path / "books")


async def test_approve_reject_and_settle_answer_by_the_id_of_the_call(pair, tmp_path):
    def lose_the_response():
        raise ConnectionResetError

    async def asking(run_id):
        return (await client.result(run_id)).pending[0].call.id

    client, working = pair(cashier(None, lose_the_response, approval=True))
    async with working:
        for run_id in ("rejected", "paid"):
            await client.start("Pay.", run_id=run_id, state={"books": str(tmp_path / "books")})
        await client.reject("rejected", await asking("rejected"))
        with pytest.raises(SekishoError, match="use approve or reject"):
            await client.settle("paid", await asking("paid"), took_effect=True)
        await client.approve("paid", await asking("paid"))
        with pytest.raises(SekishoError, match="use settle"):
            await client.approve("paid", await asking("paid"))
        await client.settle("paid", await asking("paid"), took_effect=True)
        assert [(await client.result(run_id)).output for run_id in ("rejected", "paid")] == ["Done."] * 2
    assert len(effects(tmp_path / "books")) == 1


async def test_deps_metadata_history_and_a_question_that_is_left_open(pair):
    refund, model, seen = refunder(refunded := []), obeying(), []
    refund.guard(lambda ctx: seen.append(ctx.deps))
    agent, options = Agent(model, tools=[refund]), {"deps": lambda run: (run.run_id, run.metadata["tenant"])}
    client, working = pair(agent, **options)
    history = [User("Hello."), Reply("How can I help?")]
    asked = await client.start("refund 900", thread="t", metadata={"tenant": "north"}, history=history)
    async with working:
        (question,) = (first := await client.result(asked)).pending
    assert (first.status, question.role, refunded) == ("done", "staff", [])
    assert [each.text for each in model.requests[0].messages] == ["Hello.", "How can I help?", "refund 900"]

    await client.cancel(await client.start("refund 5", thread="t"))
    _, working = pair(agent, **options)
    async with working:
        made = await client.resume(asked, answers := {question.id: Approve(by="aoi")})
        assert (await client.result(made)).output == "Seen: Refunded 900."
        assert await client.resume(asked, answers) == made != asked
    assert (refunded, set(seen)) == ([900], {(asked, "north"), (made, "north")})


class Total(BaseModel):
    yen: int


async def test_typed_answers_threads_and_prompts_past_temporals_limit(pair):
    model = ScriptedModel('{"yen": 5}', "Again.")
    client, working = pair(Agent(model))
    scan = File("scan.png", random.Random(0).randbytes(5 << 20))
    await client.start("Add up.", run_id="r", thread="t", output=Total, files=[scan])
    assert await client.start("Add up.", run_id="r") == "r"
    with pytest.raises(JournalError, match="another prompt"):
        await client.start("Something else.", run_id="r")
    with pytest.raises(BusyError):
        await client.start("Too soon.", thread="t")
    async with working:
        assert (await client.result("r")).output == Total(yen=5)
        assert (await client.result(await client.start("More.", thread="t"))).output == "Again."
    assert model.requests[1].messages[0].files == (scan,)


async def test_cancelling_a_queued_run_needs_no_worker(pair):
    client, working = pair(Agent(model := ScriptedModel("Hello.")))
    await client.start("Hi.", run_id="r")
    await asyncio.wait_for(client.cancel("r"), 30)
    async with working:
        with pytest.raises(SekishoError, match="ended as cancelled"):
            await client.result("r")
        assert not model.requests
        await client.resume("r")
        assert (await client.result("r")).output == "Hello."


@pytest.mark.parametrize(("grace", "status"), [(60, "done"), (0, "paused")])
async def test_cancelling_gives_a_write_time_to_finish(pair, grace, status):
    paid, through = [], asyncio.Event()

    @tool
    async def pay(ctx: Context) -> str:
        """Pay."""
        paid.append(True)
        await through.wait()
        return "Paid."

    @tool(effect="read")
    async def wait() -> None:
        """Wait, unless the run has been resumed."""
        await resumed.wait()

    resumed = asyncio.Event()
    client, working = pair(Agent(following([call("pay"), call("wait")], "Done."), tools=[pay, wait]), grace=grace)
    async with working:
        async with contextlib.aclosing(client.watch(await client.start("Pay.", run_id="r"))) as events:
            while not isinstance(await anext(events), Called):
                pass
        cancelling = asyncio.create_task(client.cancel("r"))
        await asyncio.wait([cancelling], timeout=1.5 if grace else None)
        through.set()
        await cancelling
        with pytest.raises(SekishoError, match="ended as cancelled"):
            await client.result("r")
        resumed.set()
        await client.resume("r")
        assert (await client.result("r")).status == status
    assert paid == [True]


async def test_an_outage_is_retried_and_a_fault_is_not(pair):
    client, working = pair(Agent(ScriptedModel(UnavailableError("Down."), ValueError("A bug."), "Hello.")))
    async with working:
        with pytest.raises(SekishoError, match=r"ended as failed.*ValueError: A bug"):
            await client.result(await client.start("Hi.", run_id="r"))
        await client.resume("r")
        assert (await client.result("r")).output == "Hello."


async def test_a_run_that_waits_to_be_retried_can_be_cancelled(pair):
    client, working = pair(Agent(ScriptedModel(UnavailableError("Down."), repeat=True)))
    async with working:
        async with contextlib.aclosing(client.watch(await client.start("Hi.", run_id="r"))) as events:
            while not isinstance(await anext(events), Finished):
                pass
        await client.cancel("r")
        with pytest.raises(SekishoError, match="ended as cancelled"):
            await client.result("r")


async def test_a_worker_that_loses_the_database_goes_on_once_it_is_back(pair, postgres):
    paid, cuts = [], [postgres.cut]
    pay = tool(lambda: paid.append(True), name="pay", summary="Pay.")
    pay.guard(lambda: cuts.pop()(client._journal._store._url) if cuts else None)
    client, working = pair(Agent(following(call("pay"), "Done."), tools=[pay]))
    await client.start("Pay.", run_id="r")
    async with working:
        await client._ended("r")  # The client shares the connection that is cut, so it keeps off the journal.
    assert ((await client.result("r")).output, paid, cuts) == ("Done.", [True], [])


async def test_a_run_begun_without_temporal_goes_on_with_it(pair, tmp_path):
    client, working = pair(cashier(None, approval=True))
    local = cashier(client._journal, approval=True).replace(name=tmp_path.name)
    paused = await local.arun("Pay.", state={"books": str(tmp_path / "books")})
    assert (await client.result(paused.run_id)).transcript == paused.transcript
    async with working:
        await client.resume(paused.run_id, {paused.pending[0].id: Approve()})
        assert (await client.result(paused.run_id)).output == "Done."


async def test_a_worker_refuses_another_agents_run(pair, temporal, tmp_path):
    client, working = pair(Agent(ScriptedModel("Hello.")))
    other = Agent(ScriptedModel(), name="other", journal=client._journal)
    stranger = Client(other, temporal, queue=f"sekisho-{tmp_path.name}")
    async with working:
        with pytest.raises(SekishoError, match=r"gave up.*Use two queues"):
            await stranger.result(await stranger.start("Hi."))


async def test_an_unknown_namespace_is_named(pair, monkeypatch, temporal, tmp_path):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "nowhere")
    agent = Agent(ScriptedModel(), journal=tmp_path / "runs.db")
    for attempt in (Worker(agent, temporal).run(), Client(agent, temporal).start("Hi.")):
        with pytest.raises(SekishoError, match="nowhere"):
            await attempt


async def test_any_file_can_be_sent_to_an_agent_with_a_sandbox(pair):
    python = tool(lambda: "", name="python", summary="Run code.", language="python")
    client, _ = pair(Agent(ScriptedModel(), tools=[python]))
    await client.start("Add up.", run_id="r", files=[sheet := File("sales.csv", b"1,2")])
    assert (await client._journal.atranscript("r"))[1].files == (sheet,)


async def test_heartbeats_slow_down_as_a_run_gets_older(pair, monkeypatch):
    beats, enough, beat = [], asyncio.Event(), activity.heartbeat

    def noted():
        beat()
        beats.append(time.monotonic())
        if len(beats) == 7:
            enough.set()

    async def slowly(request):
        await enough.wait()
        return "Done."

    monkeypatch.setattr(activity, "heartbeat", noted)
    client, working = pair(Agent(ScriptedModel(slowly)))
    async with working:
        await client.start("Hi.", run_id="r")
        assert (await client.result("r")).output == "Done."
    assert beats[6] - beats[5] > 1.5

"""Runs that go on without a reader."""

import asyncio

import pytest

from sekisho import Agent, Approve, BusyError, JournalError, Result, SekishoError, tool
from sekisho.models import UnavailableError
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Called, Delta, Entry
from tests.checks import statuses
from tests.service.shop import support


class Till:
    """Each payment stays under way until it is let through."""

    def __init__(self, journal=None):
        self.paid, self.begun, self.go = [], asyncio.Event(), asyncio.Event()
        script = [call("pay", amount=1), call("pay", amount=2)], "Both are paid."
        self.agent = Agent(ScriptedModel(*script), tools=[self.pay], journal=journal)

    @tool
    async def pay(self, amount: int) -> str:
        """Pay."""
        self.begun.set()
        await self.go.wait()
        self.paid.append(amount)
        return "Paid."


async def everything(agent, run_id, after=0):
    return [each async for each in agent.follow(run_id, after)]


@pytest.fixture(params=["memory", "sqlite"])
def journal(request, tmp_path):
    return None if request.param == "memory" else tmp_path / "runs.db"


async def test_a_reader_leaves_in_mid_write_and_rejoins_missing_nothing(journal):
    till, seen = Till(journal), []
    run_id = await till.agent.start("Pay.")
    async for position, event in till.agent.follow(run_id):
        seen.append((position, event))
        if isinstance(event, Called):
            break
    till.go.set()
    *rest, (last, result) = await everything(till.agent, run_id, position)
    entries = [each for each in (*seen, *rest) if isinstance(each[1], Entry)]
    assert entries == list(enumerate(result.transcript, 1)) and last == len(entries) and till.paid == [1, 2]
    assert "".join(event.text for _, event in rest if isinstance(event, Delta)) == result.output
    for after in range(last + 1):
        *later, (_, again) = await everything(till.agent, run_id, after)
        assert later == entries[after:] and again.output == result.output


async def test_another_journal_on_the_file_follows_by_polling(tmp_path):
    till = Till(tmp_path / "runs.db")
    run_id = await till.agent.start("Pay.")
    (tmp_path / "link.db").symlink_to(tmp_path / "runs.db")
    following = asyncio.create_task(everything(till.agent.replace(journal=tmp_path / "link.db"), run_id))
    await till.begun.wait()
    till.go.set()
    *entries, (_, result) = await following
    assert entries == list(enumerate(result.transcript, 1)) and result.output == "Both are paid."


async def test_a_busy_thread_is_reported_by_start_and_a_repeated_start_is_harmless(journal):
    till = Till(journal)
    await till.agent.start("Pay.", thread="t", run_id="r")
    with pytest.raises(BusyError):
        await till.agent.start("More.", thread="t")
    with pytest.raises(JournalError, match="another prompt"):
        await till.agent.start("More.", run_id="r")
    assert await till.agent.start("Pay.", run_id="r") == "r"
    till.go.set()
    await everything(till.agent, "r")
    assert await till.agent.start("Pay.", run_id="r") == "r" and till.paid == [1, 2]


@pytest.mark.parametrize("how", ["cancel", "stop"])
async def test_stopping_lets_a_write_finish_and_starts_no_other(journal, how):
    till = Till(journal)
    run_id = await till.agent.start("Pay.")
    await till.begun.wait()
    stopping = asyncio.create_task(till.agent.cancel(run_id) if how == "cancel" else till.agent.stop())
    await asyncio.sleep(0.05)
    till.go.set()
    await stopping
    with pytest.raises(SekishoError, match="ended as cancelled"):
        await everything(till.agent, run_id)
    assert till.paid == [1]
    assert statuses(await till.agent.aresume(run_id)) == [("pay", "ok")] * 2 and till.paid == [1, 2]


@pytest.mark.parametrize("how", ["cancel", "stop"])
async def test_stopping_reaches_a_run_whose_start_is_not_yet_saved(journal, how):
    @tool(effect="read")
    async def wait() -> None:
        """Wait."""
        await asyncio.Future()

    agent = Agent(ScriptedModel(call("wait"), repeat=True), tools=[wait], journal=journal)
    other = agent.replace(name="other")
    starts = asyncio.gather(agent.start("Wait.", run_id="mine"), other.start("Wait.", run_id="other"))
    await asyncio.sleep(0)
    await (agent.cancel("mine") if how == "cancel" else agent.stop())
    assert await starts == ["mine", "other"]
    statuses_now = {run.run_id: run.status for run in await agent.journal.aruns()}
    await other.stop()
    assert statuses_now == {"mine": "cancelled", "other": "unfinished"}


async def test_a_write_that_outlasts_its_grace_is_uncertain():
    till = Till()
    run_id = await till.agent.start("Pay.")
    await till.begun.wait()
    await till.agent.cancel(run_id, grace=0.01)
    assert [each.kind for each in (await till.agent.aresume(run_id)).pending] == ["uncertain"]


async def test_the_thread_is_free_as_soon_as_the_result_is_seen(journal):
    agent = support(refunded := [], journal)
    run_id = await agent.start("refund 900")
    async for _, event in agent.follow(run_id):
        if isinstance(event, Result):
            made = await agent.start_resume(run_id, {event.pending[0].id: Approve()})
    assert made != run_id and (await everything(agent, made))[-1][1].output == "Seen: Refunded 900."
    assert refunded == [900]


async def test_a_failure_reaches_the_reader_and_the_run_can_be_resumed():
    agent = Agent(ScriptedModel(UnavailableError("Down."), "Up."))
    run_id = await agent.start("Hi.")
    with pytest.raises(SekishoError, match="Down"):
        await everything(agent, run_id)
    assert (await everything(agent, await agent.start_resume(run_id)))[-1][1].output == "Up."


@pytest.mark.parametrize(("run_id", "after", "message"), [("nope", 0, "no run 'nope'"), ("nope", -1, "after= takes")])
async def test_a_bad_request_is_named(run_id, after, message):
    with pytest.raises(SekishoError, match=message):
        await everything(Agent(ScriptedModel()), run_id, after)

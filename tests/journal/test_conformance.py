"""What every journal does, in memory, in SQLite and in PostgreSQL."""

import asyncio
import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sekisho import Agent, Budget, BusyError, Context, File, JournalError, tool
from sekisho.journal import open_journal, read_export
from sekisho.testing import ScriptedModel, call
from tests.checks import results
from tests.journal.office import EFFECTS, effects, following, office, see_through
from tests.journal.victims import cashier


def talker(journal, *lines, **options):
    return Agent(ScriptedModel(*lines or ["Hello."], repeat=True), journal=journal, **options)


def ids(runs):
    return [run.run_id for run in runs]


async def test_a_run_is_read_back_exactly_and_summed_up(journal, tmp_path):
    result = await see_through(office(journal, name="office"), "day", tmp_path / "books")
    assert effects(tmp_path / "books") == EFFECTS
    assert await journal.atranscript("day") == result.transcript
    (run,) = await journal.aruns()
    assert run == await journal.ainfo("day")
    assert (run.thread, run.agent, run.status, run.prompt) == ("day", "office", "done", "Do the day's work.")
    assert (run.started, run.updated) == (result.transcript[0].time, result.transcript[-1].time)
    assert run.usage == result.usage


def test_a_runs_transcript_is_its_thread_up_to_its_end(journal):
    first, second = (talker(journal).run(prompt, thread="t") for prompt in ("One.", "Two."))
    assert journal.transcript(first.run_id) == first.transcript
    assert journal.transcript(second.run_id) == journal.transcript(thread="t") == second.transcript
    assert journal.info(second.run_id).usage == second.usage


def test_runs_are_listed_newest_first_in_pages(journal):
    made = [talker(journal).run("x" * 500, thread=f"t{n % 2}").run_id for n in range(7)][::-1]
    pages = [journal.runs(limit=3)]
    while pages[-1]:
        pages.append(journal.runs(limit=3, before=pages[-1][-1].run_id))
    assert list(map(ids, pages)) == [made[:3], made[3:6], made[6:], []]
    assert ids(journal.runs(thread="t0")) == made[::2]
    assert journal.runs()[0].prompt == "x" * 200


def test_status_follows_the_run(journal, tmp_path):
    seen = []
    agent = cashier(journal, lambda: seen.extend(journal.runs()), approval=True)
    paused = agent.run("Pay.", state={"books": str(tmp_path / "books")})
    with pytest.raises(RuntimeError):
        talker(journal, RuntimeError("No.")).run("Hi.", run_id="broken")
    assert ids(journal.runs(status="paused")) == [paused.run_id]
    agent.resume(paused.run_id, {paused.pending[0].call.id: True})
    assert [run.status for run in seen] == ["failed", "unfinished"]
    assert [run.status for run in journal.runs()] == ["failed", "done"]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda j: j.transcript("nope"), "no run 'nope'"),
        (lambda j: j.info("a\0\udc80"), "no run"),
        (lambda j: j.export(thread="nope"), "no thread 'nope'"),
        (lambda j: j.delete("nope"), "no run"),
        (lambda j: j.delete(), "either a run or a thread"),
        (lambda j: j.transcript("r", thread="r"), "either a run or a thread"),
        (lambda j: j.runs(before="nope"), "no run"),
        (lambda j: j.runs(limit=0), "limit must be"),
        (lambda j: j.runs(status="running"), "Use: unfinished, done"),
        (lambda j: talker(j).resume("a\0"), "no run"),
    ],
)
def test_asking_for_what_is_not_there(journal, ask, message):
    talker(journal).run("Hi.", run_id="r")
    with pytest.raises(JournalError, match=message):
        ask(journal)


def test_any_text_and_large_images_are_kept(journal):
    text = "NUL \0 '; DROP TABLE sekisho_runs; -- %s ? \\u0000 関所 🏯 \u2028\r\n"
    name, image = "'; -- %s ? 関所", File("scan.png", random.Random(0).randbytes(12 << 20))
    result = talker(journal, text, name=text).run(text, run_id=name, files=[image], state={text: [10**30, 0.1, None]})
    assert journal.transcript(name) == read_export(journal.export(name)) == result.transcript
    assert (journal.info(name).prompt, journal.info(name).agent) == (text, text)


def test_half_a_surrogate_pair_does_not_strand_a_run(journal):
    with pytest.raises(OSError, match="caf"):
        talker(journal, OSError("No file caf\udce9.")).run("Hi.", run_id="r")
    assert journal.info("r").status == "failed"
    assert read_export(journal.export("r"))[-1].reason == "OSError: No file caf?."


def test_an_export_carries_the_thread_to_another_journal(journal, tmp_path):
    source = open_journal(tmp_path / "source.db")
    earlier = talker(source).run("Hi.", thread="t")
    paused = cashier(source, approval=True).run("Pay.", thread="t", state={"books": str(tmp_path / "books")})
    (path := tmp_path / "run.jsonl").write_bytes(source.export(paused.run_id))
    assert json.loads(path.read_text().splitlines()[0])["format"] == 2

    journal.restore(source.export(earlier.run_id))
    assert journal.restore(path) == journal.restore(str(path)) == source.info(paused.run_id)
    assert journal.runs() == source.runs()
    done = cashier(journal, approval=True).resume(paused.run_id, {paused.pending[0].call.id: True})
    assert done.output == "Done."
    assert journal.restore(path).status == "done"  # An older export turns nothing back.


def test_an_export_that_clashes_imports_nothing(journal):
    source = open_journal(None)
    for run_id in ("a", "b"):
        talker(source).run("Hi.", thread="t", run_id=run_id)
    talker(journal).run("Hi.", thread="elsewhere", run_id="b")
    with pytest.raises(JournalError, match="Run b exists already"):
        journal.restore(source.export(thread="t"))
    assert ids(journal.runs()) == ["b"]
    talker(journal).run("Hi.", thread="t", run_id="c")
    with pytest.raises(JournalError, match="differs from the export at entry 0"):
        journal.restore(source.export("a"))


def test_deleting(journal):
    first, _, _ = (talker(journal).run("Hi.", thread=thread, run_id=r) for thread, r in ("ta", "tb", "uc"))
    with pytest.raises(JournalError, match="later runs of thread t build on it"):
        journal.delete("a")
    journal.delete("b")
    assert journal.transcript(thread="t") == first.transcript
    again = talker(journal).run("Something else.", thread="t", run_id="b")
    assert journal.transcript("b") == again.transcript
    journal.delete(thread="t")
    assert ids(journal.runs()) == ["c"]
    assert len(talker(journal).run("Hi.", thread="t").transcript) == len(first.transcript)


async def test_a_thread_has_one_writer_and_a_cancelled_run_frees_it(journal):
    asked = asyncio.Event()

    async def hang(request):
        asked.set()
        await asyncio.Event().wait()

    running = asyncio.create_task(talker(journal, hang).arun("Hi.", run_id="r"))
    await asked.wait()
    for attempt in (talker(journal).aresume("r"), talker(journal).arun("Hi.", thread="r"), journal.adelete("r")):
        with pytest.raises(BusyError):
            await attempt
    running.cancel()
    await asyncio.wait([running])
    assert (await journal.ainfo("r")).status == "cancelled"
    assert (await talker(journal).aresume("r")).output == "Hello."


async def test_cancelling_at_any_moment_leaves_the_thread_free(journal):
    for turns in range(30):
        running = asyncio.create_task(talker(journal).arun("Hi.", thread="t"))
        for _ in range(2):
            await asyncio.sleep(turns * 0.0001)
            running.cancel()
        await asyncio.wait([running])
        assert (await talker(journal).arun("Hi.", thread="t")).status == "done"


async def test_a_refused_run_does_not_spoil_those_saved_with_it(journal):
    runs = [talker(journal).arun("Hi.", thread=f"t{n}", run_id=f"r{n // 2}") for n in range(20)]
    outcomes = await asyncio.gather(*runs, return_exceptions=True)
    assert sum(isinstance(each, JournalError) and "exists already" in str(each) for each in outcomes) == 10
    assert [run.status for run in await journal.aruns()] == ["done"] * 10


def test_event_loops_share_a_journal(journal):
    agent = talker(journal)

    async def several():
        return await asyncio.gather(*(agent.arun("Hi.") for _ in range(5)))

    with ThreadPoolExecutor(4) as pool:
        results = [each for group in pool.map(lambda _: asyncio.run(several()), range(8)) for each in group]
    assert sorted(ids(journal.runs())) == sorted(ids(results))


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="descriptors cannot be counted here")
async def test_500_runs_at_once_share_one_thread_and_connection(place, request):
    everyone, peaks = asyncio.Barrier(500), []

    def resources():
        return len(os.listdir("/dev/fd")), threading.active_count()

    async def reply(_):
        if await everyone.wait() == 0:
            peaks.extend(resources())
            assert "://" not in place or len(request.getfixturevalue("postgres").connections(place)) == 1
        return "Hello."

    before = resources()
    results = await asyncio.gather(*(talker(place, reply).arun("Hi.") for _ in range(500)))
    assert {result.status for result in results} == {"done"}
    assert all(peak - usual < 10 for peak, usual in zip(peaks, before, strict=True))


def test_state_labels_and_spend_survive_a_restart(place):
    @tool(effect="read", untrusted=True)
    def read_mail(ctx: Context) -> str:
        """Read the mail."""
        ctx.state["read"] = True
        return "Mail."

    @tool
    def answer(ctx: Context) -> str:
        """Answer the mail."""
        ctx.require_approval("Sure?")
        return f"{sorted(ctx.labels)} {ctx.state} {ctx.usage.requests}"

    def agent():
        model = following(call("read_mail"), call("answer"), "Done.")
        return Agent(model, tools=[read_mail, answer], budget=Budget(steps=2), journal=place)

    paused = agent().run("Go.", state={"user": "ann"})
    result = agent().resume(paused.run_id, {paused.pending[0].call.id: True})
    assert result.status == "exhausted"
    assert results(result)[-1].text == "['untrusted'] {'user': 'ann', 'read': True} 2"

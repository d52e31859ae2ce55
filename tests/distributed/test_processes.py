"""`sekisho worker` as real processes, which get killed."""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("temporalio", reason="the temporal extra is not installed")

from sekisho import SekishoError
from sekisho.distributed import Client
from sekisho.transcript import Finished, Resumed
from tests.distributed import teller
from tests.journal.office import effects, truthfully, writes
from tests.journal.servers import free_port, wait_until

COMMAND = [sys.executable, "-m", "sekisho", "worker", "--agent", "tests/distributed/teller.py:agent"]
ROOT = Path(__file__).parents[2]
RUNS = 200 if os.environ.get("SEKISHO_FULL_SIZE") else 40
EFFECTS = Counter(["pay first", "notify x", "pay second"])


class Site:
    def __init__(self, stack, url, temporal, folder):
        self.stack, self.folder, self.numbers = stack, folder, itertools.count()
        self.options = ["--journal", url, "--temporal", temporal, "--queue", folder.name, "--concurrency", "20"]
        self.options += ["--grace", "600"]
        self.client = Client(teller.agent.replace(journal=url), temporal, queue=folder.name, takeover=3)

    def worker(self):
        log = self.folder / f"worker-{next(self.numbers)}.log"
        with log.open("w") as stderr:
            process = self.stack.enter_context(subprocess.Popen([*COMMAND, *self.options], cwd=ROOT, stderr=stderr))
        self.stack.callback(process.kill)
        assert wait_until(log.read_text, "the worker speaks").startswith("Starting a worker")
        return process

    async def start(self, run_id, **state):
        return await self.client.start("Pay.", run_id=run_id, state={"books": str(self.folder / run_id), **state})

    def brake(self, worker, payment):
        (brake := self.folder / f"brake-{worker.pid}").write_text(payment)
        return brake

    async def hanging(self):
        await asyncio.to_thread(wait_until, (self.folder / "hanging").exists, "a payment hangs")


@pytest.fixture
def site(postgres, temporal, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Site(stack, postgres.new_journal(), temporal, tmp_path)


@pytest.mark.timeout(1200)
async def test_many_runs_on_two_workers_one_of_which_is_killed(site):
    doomed, _ = site.worker(), site.worker()
    run_ids = [await site.start(f"run-{number}") for number in range(RUNS // 2)]
    await site.client.result(run_ids[0])
    site.brake(doomed, "second")  # So that the kill finds it with money sent and no result saved.
    run_ids += await asyncio.gather(*(site.start(f"run-{number}") for number in range(RUNS // 2, RUNS)))
    await site.hanging()
    doomed.kill()

    results = await asyncio.gather(*map(site.client.result, run_ids))
    paused = [result for result in results if result.status != "done"]
    assert {(result.status, each.kind) for result in paused for each in result.pending} == {("paused", "uncertain")}
    for result in results:
        begun, ended = writes(result.transcript)
        assert ended <= effects(site.folder / result.run_id) <= begun <= EFFECTS
    for result in paused:
        ((call_id, took_effect),) = truthfully(result, site.folder / result.run_id).items()
        await site.client.settle(result.run_id, call_id, took_effect=took_effect)
    assert {(await site.client.result(result.run_id)).status for result in paused} == {"done"}
    assert all(effects(site.folder / run_id) == EFFECTS for run_id in run_ids)
    taken_over = sum(any(isinstance(each, Resumed) for each in result.transcript[3:]) for result in results)
    print(f"{len(results) - len(paused)} done, {len(paused)} uncertain, {taken_over} taken over")


async def test_an_approval_is_never_taken_for_the_answer_to_a_later_doubt(site):
    site.brake(doomed := site.worker(), "first")
    await site.start("r", ask="first")
    (asked,) = (await site.client.result("r")).pending
    await site.client.approve("r", asked.call.id)
    await site.hanging()
    doomed.kill()
    site.worker()

    assert [(each.call.id, each.kind) for each in (await site.client.result("r")).pending] == [
        (asked.call.id, "uncertain")
    ]
    with pytest.raises(SekishoError, match="use settle"):  # Nor is the same request, sent again by its caller.
        await site.client.approve("r", asked.call.id)
    await site.client.settle("r", asked.call.id, took_effect=True)
    assert (await site.client.result("r")).output == "Done."
    assert effects(site.folder / "r") == EFFECTS


async def test_a_dead_workers_run_can_be_cancelled_and_its_write_is_not_forgotten(site):
    site.brake(doomed := site.worker(), "first")
    await site.start("r")
    await site.hanging()
    doomed.kill()
    await site.client.cancel("r")
    site.worker()
    with pytest.raises(SekishoError, match="ended as cancelled"):
        await site.client.result("r")
    await site.client.resume("r")
    assert [each.kind for each in (await site.client.result("r")).pending] == ["uncertain"]
    assert effects(site.folder / "r") == {"pay first": 1}


async def test_a_worker_told_to_stop_finishes_its_write_and_hands_the_run_on(site):
    brake = site.brake(leaving := site.worker(), "first")
    await site.start("r")
    await site.hanging()
    leaving.send_signal(signal.SIGTERM)
    await asyncio.to_thread(wait_until, (site.folder / "told").exists, "the worker has passed the word on")
    site.worker()
    assert leaving.poll() is None
    brake.unlink()
    result = await site.client.result("r")
    assert result.output == "Done."
    assert effects(site.folder / "r") == EFFECTS
    assert await asyncio.to_thread(leaving.wait) == 0
    assert [each.status for each in result.transcript if isinstance(each, Finished)] == ["cancelled", "done"]


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ([], 2, "this agent's is in memory"),
        (["--journal", "{folder}/runs.db"], 1, "Cannot reach Temporal at 127.0.0.1"),
    ],
)
def test_a_worker_that_cannot_start_says_why(tmp_path, monkeypatch, options, code, message):
    monkeypatch.delenv("SEKISHO_JOURNAL", raising=False)
    options = [*(each.format(folder=tmp_path) for each in options), "--temporal", f"127.0.0.1:{free_port()}"]
    ended = subprocess.run([*COMMAND, *options], cwd=ROOT, capture_output=True, text=True)
    assert (ended.returncode, message in ended.stderr, "Traceback" in ended.stderr) == (code, True, False)

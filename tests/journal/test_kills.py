"""Guarantee 8 under a real SIGKILL, checked against the books that the tools keep."""

import asyncio
import itertools
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait

from sekisho.journal import open_journal
from sekisho.transcript import Called, Reply, ToolResult, Verdict
from tests.journal import victims
from tests.journal.office import EFFECTS, REPLIES, effects, office, see_through, writes

LANES = 4


def recorded(place, run_id):
    journal = open_journal(place)
    return journal.transcript(run_id) if journal.runs(thread=run_id) else ()


def check_wreck(place, run_id, books):
    """Before any recovery: nothing happened without a record, and nothing is on record that did not happen."""
    begun, ended = writes(recorded(place, run_id))
    assert ended <= effects(books) <= begun


def recover(place, run_id, books):
    before = recorded(place, run_id)
    result = victims.when_free(lambda: see_through(office(place), run_id, books))
    assert result.output == "All done."
    assert effects(books) == writes(result.transcript)[1] == EFFECTS
    assert result.transcript[: len(before)] == before
    assert result.usage.requests == sum(isinstance(entry, Reply) for entry in result.transcript) == REPLIES
    assert result.state["notified"] == ["a", "b", "c"]
    answered = Counter(entry.call_id for entry in result.transcript if isinstance(entry, ToolResult))
    assert answered == Counter({entry.call.id for entry in result.transcript if isinstance(entry, Called)})
    return result


def side_by_side(function, cases):
    """The cases share a journal, so a kill also lands while other processes are writing to it."""
    with ThreadPoolExecutor(LANES) as pool:
        return list(pool.map(function, itertools.count(), cases))


def doubts(results):
    verdicts = (entry for result in results for entry in result.transcript if isinstance(entry, Verdict))
    return {verdict.call.args["to"] for verdict in verdicts if verdict.kind == "uncertain"}


def boundaries(place, books):
    """Both sides of each append that an undisturbed run makes."""
    batches = []
    journal = victims.at_boundaries(open_journal(place), lambda side, batch: side == "after" and batches.append(batch))
    names = list(victims.landmarks(asyncio.run(see_through(office(journal), "calm", books)).transcript))
    del journal.writer
    ends = {names[end - 1] for end in itertools.accumulate(map(len, batches))}
    results = {name for name in names if name[0] == "ToolResult"}  # In another run, any of these may end a batch.
    return list(itertools.product(["before", "after"], sorted(ends | results)))


def test_a_kill_at_every_journal_boundary(place, tmp_path):
    def kill(number, boundary):
        run_id, books = f"run-{number}", tmp_path / f"books-{number}"
        with victims.started(victims.die_at_boundary, place, run_id, books, *boundary) as (process, _):
            wait([process.sentinel])
        assert process.exitcode == -signal.SIGKILL
        check_wreck(place, run_id, books)
        return recover(place, run_id, books)

    cases = boundaries(place, tmp_path / "calm")
    if "://" in place and not os.environ.get("SEKISHO_FULL_SIZE"):  # Only where work is done and not yet on record.
        cases = [(side, landmark) for side, landmark in cases if (side, landmark[0]) == ("before", "ToolResult")]
    results = side_by_side(kill, cases)
    assert doubts(results) == {"a", "b", "c", "boss-b", "d", "d-back"}  # Each payment was caught halfway.


def test_kills_at_200_random_moments(tmp_path):
    """Each run is killed again and again, so recoveries are killed too."""
    place = str(tmp_path / "runs.db")

    def kill(run_id, books, dice):
        """False if the run ended first, and so the kill does not count."""
        with victims.started(victims.report_entry, place, run_id, books, dice.randrange(20)) as (process, pipe):
            pipe.poll(None)
            time.sleep(dice.uniform(0, 0.005))
        assert process.exitcode in (0, -signal.SIGKILL)
        check_wreck(place, run_id, books)
        return not open_journal(place).runs(thread=run_id, status="done")

    def lane(seed, left):
        dice, results = random.Random(seed), []
        while left:
            run_id = f"run-{seed}-{len(results)}"
            while left and kill(run_id, tmp_path / run_id, dice):
                left -= 1
            results.append(recover(place, run_id, tmp_path / run_id))
        return results

    assert doubts(itertools.chain(*side_by_side(lane, [200 // LANES] * LANES)))

"""Two processes never both act on one thread."""

import contextlib
import os

import pytest

from sekisho import BusyError, JournalError
from sekisho.journal import open_journal
from tests.journal import victims
from tests.journal.office import effects
from tests.journal.victims import cashier, started


@pytest.fixture
def books(tmp_path):
    return str(tmp_path / "books")


def race(count, function, *args):
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(started(function, *args))[1] for _ in range(count)]
        assert [pipe.recv() for pipe in pipes] == ["ready"] * count
        for pipe in pipes:
            pipe.send("go")
        return [pipe.recv() for pipe in pipes]


def test_a_live_run_can_be_read_but_not_touched(place, books):
    with started(victims.hold_in_payment, place, books) as (_, pipe):
        assert pipe.recv() == "paying"
        agent = cashier(place)
        assert agent.journal.info("held").status == "unfinished"
        for attempt in (
            lambda: agent.resume("held"),
            lambda: agent.run("Pay again.", thread="t"),
            lambda: agent.journal.delete("held"),
            lambda: agent.journal.restore(agent.journal.export("held")),
        ):
            with pytest.raises(BusyError, match="Thread t is in use"):
                attempt()
        assert agent.run("Pay.", thread="other", state={"books": f"{books}2"}).status == "done"
        pipe.send("go on")
        assert pipe.recv() == "done"
    assert effects(books) == {"pay a": 1}


@pytest.mark.parametrize("leaves_a_child", [False, True])
def test_the_lock_dies_with_its_process(place, books, leaves_a_child):
    with started(victims.hold_in_payment, place, books, leaves_a_child) as (process, pipe):
        assert pipe.recv() == "paying"
        with pytest.raises(BusyError):
            cashier(place).resume("held")
        process.kill()
        result = victims.when_free(lambda: cashier(place).aresume("held"))
    assert [each.kind for each in result.pending] == ["uncertain"]
    assert effects(books) == {"pay a": 1}


def test_of_six_processes_approving_at_once_one_pays(place, books):
    paused = cashier(place, approval=True).run("Pay.", state={"books": books})
    outcomes = race(6, victims.race_to_approve, place, paused.run_id, paused.pending[0].call.id)
    assert "done" in outcomes and set(outcomes) <= {"done", "busy"}
    assert effects(books) == {"pay a": 1}


def test_processes_that_create_a_journal_and_share_a_thread_take_turns(place, books):
    assert race(6, victims.race_to_add, place, books, 3) == ["done"] * 6
    assert [run.status for run in open_journal(place).runs()] == ["done"] * 18
    assert effects(books) == {"pay a": 18}


def test_a_link_to_the_file_leads_to_the_same_lock(tmp_path, books):
    with started(victims.hold_in_payment, str(tmp_path / "runs.db"), books) as (_, pipe):
        assert pipe.recv() == "paying"
        (tmp_path / "link.db").symlink_to("runs.db")
        with pytest.raises(BusyError):
            cashier(tmp_path / "link.db").resume("held")


@pytest.mark.parametrize("takeover", ["resume", "new prompt", "delete"])
def test_a_writer_that_lost_its_lock_is_fenced_out(place, books, request, takeover):
    with started(victims.hold_in_payment, place, books) as (_, pipe):
        assert pipe.recv() == "paying"
        request.getfixturevalue("postgres").cut(place) if "://" in place else os.remove(f"{place}-lock")
        agent = cashier(place)
        if takeover == "delete":
            agent.journal.delete("held")
        else:
            result = agent.resume("held") if takeover == "resume" else agent.run("Pay.", thread="t")
            assert [each.kind for each in result.pending] == ["uncertain"]
        pipe.send("go on")
        assert pipe.recv() in (BusyError.__name__, JournalError.__name__)
    if takeover == "delete":
        assert agent.journal.runs() == []
    else:
        assert agent.journal.transcript(thread="t") == result.transcript
    assert effects(books) == {"pay a": 1}

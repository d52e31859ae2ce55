"""Finding runs by their metadata, and open questions by their role."""

import asyncio
import itertools
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import (
    Agent,
    Answer,
    Approve,
    BusyError,
    Call,
    Context,
    JournalError,
    Reject,
    RunAgain,
    TookEffect,
    Usage,
    tool,
)
from sekisho.journal import base, open_journal
from sekisho.transcript import Called, Decision, Finished, Reply, Started, ToolResult, User, Verdict
from tests.journal.office import following
from tests.journal.shop import shop
from tests.journal.test_conformance import ids, talker

NORTH, SOUTH = {"tenant": "north"}, {"tenant": "south"}
ONE_REQUEST = Usage(1, 10, 5, usd=0.25)
clock = itertools.count(1)


def write(journal, run_id, *entries, thread=None, metadata=None, ending=None):
    """A run of one request, with these entries before its end."""
    start = Started(run_id, "agent", format=2, metadata=metadata or {})
    ending = [Finished("done", output="Hello.")] if ending is None else ending
    run = [start, User("Hi."), Reply("Hello.", usage=ONE_REQUEST), *entries, *ending]

    async def append():
        async with journal.writer(thread or run_id) as writer:
            await writer.append(run_id, [entry.replace(time=float(next(clock))) for entry in run])

    asyncio.run(append())


def left_open(name, role="", expires=None):
    verdict = Verdict("approval", "Sign.", call=Call(f"call-{name}", "pay"), id=name, role=role, expires=expires)
    return Reply(calls=(verdict.call,)), verdict, ToolResult(f"call-{name}", "Waiting.", "pay", "waiting")


def asked(journal, *args, **filters):
    return [question.pending.id for question in journal.questions(*args, **filters)]


def test_runs_are_listed_and_summed_by_metadata(journal):
    odd = {"note": "\0 % _ ' \" 茶" + "".join(map(str, range(5000))), "": ""}
    for run_id, metadata in zip("abcde", [NORTH, SOUTH, NORTH | {"customer": "1"}, NORTH | odd, {}], strict=True):
        write(journal, run_id, metadata=metadata)
    assert ids(journal.runs(metadata=NORTH)) == ["d", "c", "a"]
    assert ids(journal.runs(metadata=NORTH, before="d", limit=1)) == ["c"]
    assert ids(journal.runs(metadata=NORTH | {"customer": "1"}, status="done")) == ["c"]
    assert [ids(journal.runs(metadata=NORTH, thread=thread)) for thread in "ab"] == [["a"], []]
    assert [run.metadata for run in journal.runs(metadata=odd)] == [NORTH | odd]
    assert journal.runs(metadata=SOUTH | {"customer": "1"}) == journal.runs(metadata={"tenant": "nort"}) == []
    assert len(set(journal.runs(metadata={}))) == 5
    assert journal.usage(metadata=NORTH) == Usage(3, 30, 15, usd=0.75)
    assert (journal.usage().requests, journal.usage(metadata={"tenant": "west"})) == (5, Usage())


@pytest.mark.parametrize("status", ["unfinished", "cancelled"])
def test_what_a_server_keeps_looking_for_is_found_without_reading_the_other_runs(tmp_path, status, monkeypatch):
    journal, plans = open_journal(tmp_path / "runs.db"), []
    for run_id, metadata in zip("abcd", [NORTH, SOUTH, NORTH, NORTH], strict=True):
        ending = {"unfinished": (), "cancelled": (Finished("cancelled"),)}[status]
        write(journal, run_id, metadata=metadata, ending=None if run_id == "c" else ending)
    execute = journal._store.execute

    def explained(statement, parameters=()):
        if "status = ?" in statement:
            plans.extend(row[-1].decode() for row in execute(f"EXPLAIN QUERY PLAN {statement}", parameters))
        return execute(statement, parameters)

    monkeypatch.setattr(journal._store, "execute", explained)
    assert ids(journal.runs(status=status, metadata=NORTH)) == ["d", "a"]
    assert ids(journal.runs(status=status, metadata=NORTH, before="d")) == ["a"]
    assert plans and all("SEARCH" in step or "SUBQUERY" in step for step in plans)
    assert sum("sekisho_runs_by_status" in step for step in plans) == 2


def test_questions_are_listed_oldest_first_by_role_metadata_and_thread(journal):
    write(journal, "a", *left_open("q1", "staff"), *left_open("q2"), metadata=NORTH)
    write(journal, "b", *left_open("q3", "legal\0", time.time() + 600), *left_open("old", "staff", 1.0), metadata=SOUTH)
    write(journal, "c", *left_open("q4", "staff"), thread="a", metadata=SOUTH)
    assert asked(journal) == ["q1", "q2", "q3", "q4"]
    assert (asked(journal, "staff"), asked(journal, ""), asked(journal, [])) == (["q1", "q4"], ["q2"], [])
    assert asked(journal, ["", "legal\0"]) == ["q2", "q3"]
    assert asked(journal, metadata=SOUTH, limit=2) == ["q3", "q4"]
    assert asked(journal, "staff", SOUTH, "a") == ["q4"]
    assert asked(journal, thread="\0") == asked(journal, thread="") == []
    (first,) = journal.questions(limit=1)
    assert (first.run_id, first.thread, first.metadata) == ("a", "a", NORTH)
    assert first.asked == journal.transcript("a")[4].time


def test_the_index_follows_deleting_and_restoring(journal):
    write(journal, "a", *left_open("q1"), thread="t", metadata=NORTH)
    write(journal, "b", Decision("call-q1", False, "q1"), *left_open("q2"), thread="t", metadata=SOUTH)
    export = journal.export(thread="t")

    def found():
        return asked(journal), ids(journal.runs(metadata=NORTH)), ids(journal.runs(metadata=SOUTH))

    for deleting, left in [({"run_id": "b"}, (["q1"], ["a"], [])), ({"thread": "t"}, ([], [], []))]:
        journal.delete(**deleting)
        assert found() == left
        journal.restore(export)
        assert found() == (["q2"], ["a"], ["b"])


def test_a_refused_append_indexes_nothing(journal):
    write(journal, "a")
    with pytest.raises(JournalError, match="exists already"):
        write(journal, "b", *left_open("q"), Started("a", "agent"), metadata=NORTH)
    assert journal.questions() == journal.runs(metadata=NORTH) == []


def test_deleting_by_metadata_takes_exactly_the_runs_that_have_it(journal, monkeypatch):
    monkeypatch.setattr(base, "DELETED_AT_ONCE", 2)
    for run_id, thread, metadata in zip("abcdef", "ttuuvw", [NORTH, NORTH, SOUTH, NORTH, SOUTH, NORTH], strict=True):
        write(journal, run_id, *left_open(run_id), thread=thread, metadata=metadata)
    for _ in range(2):
        journal.delete(metadata=NORTH)
        assert (ids(journal.runs()), asked(journal)) == (["e", "c"], ["c", "e"])


def test_a_thread_that_cannot_be_deleted_is_reported_and_the_others_go(journal):
    for run_id, thread, metadata in zip("abcd", "ttuv", [NORTH, SOUTH, NORTH, NORTH], strict=True):
        write(journal, run_id, thread=thread, metadata=metadata)

    async def while_in_use(thread):
        async with journal.writer(thread):
            await journal.adelete(metadata=NORTH)

    with pytest.raises(JournalError, match=r"2 of 3 threads.*run b has other metadata.*whole thread t"):
        asyncio.run(while_in_use("u"))
    assert ids(journal.runs()) == ["c", "b", "a"]
    journal.delete(thread="t")
    with pytest.raises(BusyError, match=r"1 of 1 threads.*Thread u is in use"):
        asyncio.run(while_in_use("u"))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda journal: journal.delete(metadata={}), "would delete every run"),
        (lambda journal: journal.delete("a", metadata=NORTH), "only one of"),
        (lambda journal: journal.delete(metadata={"tenant": None}), "maps text to text"),
        (lambda journal: journal.usage(metadata="north"), "maps text to text"),
        (lambda journal: journal.questions(role=[1]), "a list of names"),
        (lambda journal: journal.questions(limit=0), "1 or more"),
    ],
)
def test_a_bad_filter_is_refused(attempt, message):
    write(journal := open_journal(None), "a", metadata=NORTH)
    with pytest.raises(JournalError, match=message):
        attempt(journal)
    assert ids(journal.runs()) == ["a"]


def test_a_fork_costs_only_what_it_adds_and_asks_nothing_again(journal):
    write(journal, "first", *left_open("q"), thread="t", metadata=NORTH)
    agent = talker(journal, Reply("Hello.", usage=ONE_REQUEST))
    agent.run("Again.", thread="t", run_id="second")
    fork = agent.fork("second", step=1)
    assert journal.usage().requests == 2
    assert agent.resume(fork).pending == ()
    again = agent.fork(fork, step=1)
    assert journal.usage().requests == 3
    assert (journal.info(f"{fork}-1").usage, journal.info(fork).since_fork) == (ONE_REQUEST, ONE_REQUEST)
    journal.delete(again)
    assert [question.thread for question in journal.questions()] == ["t"]
    (archive := open_journal(None)).restore(journal.export(f"{fork}-1"))
    assert (archive.usage(), archive.questions()) == (Usage(), [])
    journal.delete(thread="t")
    assert f"{fork}-1" in ids(journal.runs(metadata=NORTH))


def test_a_question_left_open_is_the_originals_alone_and_a_tenants_forks_go_with_it(journal):
    agent = asking_agent(journal, [["pay"]], ["staff"], wait=False)
    (pending,) = (first := agent.run("Pay.", metadata=NORTH)).pending
    fork = agent.fork(first.run_id, step=2)
    tried = agent.resume(fork, {pending.id: Approve()})
    assert not tried.pending and not [entry for entry in tried.transcript if isinstance(entry, Called)]
    assert [(each.thread, each.pending) for each in journal.questions("staff", NORTH)] == [(first.thread, pending)]
    agent.resume(first.run_id, {pending.id: Approve()})
    assert (journal.questions(), len(journal.runs(metadata=NORTH))) == ([], 3)
    journal.delete(metadata=NORTH)
    assert journal.runs() == []


def test_a_run_paused_under_format_1_is_listed_before_and_after_the_migration(copy_format_1, sql):
    journal = open_journal(place := copy_format_1())
    sql(place, "UPDATE sekisho_entries SET entry = '' WHERE thread = 'crashed-in-reserve'")
    (question,) = journal.questions()
    (pending,) = journal.transcript("paused")[-1].pending
    assert question.pending == pending.replace(id=pending.call.id)
    assert journal.questions("staff") == journal.questions(metadata=NORTH) == []
    talker(place).run("Hi.")
    assert journal.questions() == [question]
    assert shop(place, []).resume(question.run_id, {question.pending.id: True}).status == "done"
    assert journal.questions() == []


def test_a_damaged_question_does_not_hide_the_others(place, sql):
    for name in "ab":
        write(journal := open_journal(place), name, *left_open(name))
    sql(place, "UPDATE sekisho_entries SET entry = '' WHERE thread = 'a'")
    assert asked(journal) == ["b"]


def asking_agent(journal, script, roles, wait):
    """Its guard asks whoever is in `roles` at the time."""

    @tool
    async def pay(fails: bool) -> str:
        """Pay."""
        if fails:
            raise TimeoutError
        return "Paid."

    @pay.guard
    async def sign(ctx: Context):
        for role in roles:
            ctx.require_approval("Sign.", role=role, wait=wait)

    @tool(effect="workflow")
    async def order(fails: bool, ctx: Context) -> str:
        """Order."""
        ctx.ask("How many?", int, role="buyer")
        return await ctx.call(pay, fails=fails)

    clerk = Agent(following(Call("inner", "pay", {"fails": False}), "Paid."), tools=[pay])
    arguments = {"pay": {"fails": False}, "order": {"fails": True}, "clerk": {"task": "Pay."}}
    replies = [[Call(f"c{n}", name, arguments[name]) for n, name in enumerate(names)] for names in script]
    tools = [pay, order, clerk.as_tool(name="clerk", summary="Pays.")]
    return Agent(following(*replies, "Done."), tools=tools, journal=journal)


ANSWERS = {"approval": (Reject(), Approve()), "uncertain": (RunAgain(), TookEffect()), "input": (Reject(), Answer(1))}
scripts = st.lists(st.lists(st.sampled_from(["pay", "order", "clerk"]), min_size=1, max_size=3), min_size=1, max_size=2)
moves = st.sampled_from(["yes", "yes", "yes", "no", "other roles", "new prompt", "delete", "restore"])
threads = (f"t{n}" for n in itertools.count())


@settings(max_examples=12)
@given(scripts, st.booleans(), st.lists(st.tuples(moves, st.integers(0, 5)), min_size=4, max_size=10))
def test_the_listed_questions_are_those_of_the_result(journal, script, wait, steps):
    agent, thread = asking_agent(journal, script, roles := ["staff", "legal"], wait), next(threads)
    result = agent.run("Work.", thread=thread)
    for move, number in steps:
        if move == "new prompt" or not result.pending:
            result = agent.run("More.", thread=thread)
        elif move in ("yes", "no"):
            pending = result.pending[number % len(result.pending)]
            result = agent.resume(result.run_id, {pending.id: ANSWERS[pending.kind][move == "yes"]})
        elif move == "other roles":
            roles[:] = ["staff", "legal", ""][number % 3 :]
            result = agent.resume(result.run_id)
        elif move == "restore":
            export = journal.export(thread=thread)
            journal.delete(thread=thread)
            journal.restore(export)
        elif len(runs := journal.runs(thread=thread)) > 1:
            journal.delete(result.run_id)
            result = agent.resume(runs[1].run_id)
        listed = {question.pending.id: question.pending for question in journal.questions(thread=thread)}
        assert listed == {pending.id: pending for pending in result.pending}

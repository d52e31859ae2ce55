"""Processes to be killed. They are forked from one that has run the agent once, so each starts in milliseconds."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import signal
import tempfile
import threading
from collections import Counter

from sekisho import Agent, BusyError, Context, tool
from sekisho.journal import open_journal
from sekisho.testing import call
from sekisho.transcript import Called
from tests.journal.office import following, note, office, see_through

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["pytest", "psycopg", "tests.journal.warm"])
_starting = threading.Lock()


@contextlib.contextmanager
def started(function, *args):
    """A process running `function(pipe, *args)`, and the other end of the pipe."""
    ours, theirs = processes.Pipe()
    process = processes.Process(target=function, args=(theirs, *args))
    with _starting:
        process.start()
    theirs.close()
    try:
        yield process, ours
    finally:
        with _starting:  # Starting one process polls the others, and only one thread can learn how each ended.
            process.kill()
            process.join()
        ours.close()


def when_free(work):
    """PostgreSQL frees a dead client's locks as soon as it notices, which may be a moment after we do."""
    for _ in range(3000):
        with contextlib.suppress(BusyError):
            return asyncio.run(work())
        threading.Event().wait(0.02)
    raise AssertionError("The lock outlived its process.")


def warm_up():
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(see_through(office(f"{folder}/runs.db"), "warm", f"{folder}/books"))


def at_boundaries(journal, reached):
    """Call `reached` just before and just after each append to this journal."""
    take = journal.writer

    @contextlib.asynccontextmanager
    async def writer(thread):
        async with take(thread) as held:
            append = held.append

            async def watched(run_id, entries):
                reached("before", entries)
                await append(run_id, entries)
                reached("after", entries)

            held.append = watched
            yield held

    journal.writer = writer
    return journal


def landmarks(entries):
    """A name for each entry that does not depend on the order in which parallel calls get on."""
    seen = Counter()
    for entry in entries:
        kind = (
            type(entry).__name__,
            entry.parent,
            entry.call.id if type(entry) is Called else getattr(entry, "call_id", ""),
        )
        seen[kind] += 1
        yield (*kind, seen[kind])


def die_at_boundary(pipe, place, run_id, books, side, landmark):
    appended = []

    def reached(now, entries):
        appended.extend(entries if now == side else ())
        if landmark in landmarks(appended):
            os.kill(os.getpid(), signal.SIGKILL)

    asyncio.run(see_through(office(at_boundaries(open_journal(place), reached)), run_id, books))


def report_entry(pipe, place, run_id, books, number):
    counter = itertools.count()
    agent = office(place, observers=[lambda *_: next(counter) == number and pipe.send("now")])
    when_free(lambda: see_through(agent, run_id, books))


def cashier(place, inside=lambda: None, approval=False):
    """An agent that makes one payment, calling `inside` once the money has gone."""

    @tool
    def pay(to: str, ctx: Context) -> str:
        """Pay someone."""
        note(ctx, f"pay {to}")
        inside()
        return "Paid."

    if approval:
        pay.guard(_ask)
    return Agent(following(call("pay", to="a"), "Done."), tools=[pay], journal=place)


def _ask(ctx: Context):
    ctx.require_approval("Sign here.")


def hold_in_payment(pipe, place, books, fork=False):
    def wait():
        if fork and os.fork() == 0:  # As a tool that uses multiprocessing does.
            with contextlib.suppress(EOFError):
                pipe.recv()
            os._exit(0)
        pipe.send("paying")
        threading.Event().wait() if fork else pipe.recv()

    try:
        pipe.send(cashier(place, wait).run("Pay.", run_id="held", thread="t", state={"books": books}).status)
    except Exception as error:
        pipe.send(type(error).__name__)


def race_to_approve(pipe, place, run_id, call_id):
    agent = cashier(place, approval=True)
    pipe.send("ready")
    pipe.recv()
    try:
        pipe.send(agent.resume(run_id, {call_id: True}).status)
    except BusyError:
        pipe.send("busy")


def race_to_add(pipe, place, books, turns):
    agent = cashier(place)
    pipe.send("ready")
    pipe.recv()
    for _ in range(turns):
        when_free(lambda: agent.arun("Pay.", thread="t", state={"books": books}))
    pipe.send("done")

"""The application around the agent: it sends prompts, relays questions, and carries on after each fault."""

import asyncio
import contextlib
import itertools
import math
import time
import traceback

from sekisho import JournalError, SekishoError
from sekisho.journal import read_export
from sekisho.models import UnavailableError
from sekisho.transcript import ToolResult, Verdict
from tests.simulator import people, reader
from tests.simulator.agent import build_agent
from tests.simulator.arguments import OUTPUTS, history_for
from tests.simulator.clock import run_simulated
from tests.simulator.model import OUTAGE
from tests.simulator.reactions import REACTIONS
from tests.simulator.record import Broke, Broken, Injected, Interrupted, Listed, Prompted, Returned
from tests.simulator.world import DISK_FULL, Process, World

THREAD = "thread"
MAX_PAUSES = 500
MAX_INBOX_ROUNDS = 50
MAX_SECONDS = 3_000  # For one request, in simulated time.


class Stopped(Exception):
    """A fault stopped the run before it gave a result."""


@contextlib.contextmanager
def _must_be_readable():
    try:
        yield
    except Exception as error:
        raise Broken("unreadable journal", f"{type(error).__name__}: {error}") from error


def _gists(questions):
    return {each.id: (each.call.id, each.kind, each.role, each.reason) for each in questions}


def drive(scenario):
    """Play a scenario through, and give the record of it."""
    return run_simulated(scenario.seed, Driver(scenario).play())


class Driver:
    def __init__(self, scenario):
        self.scenario, self.world = scenario, World(scenario, scenario.faults)
        self.reactions = itertools.cycle(scenario.reactions or [None])
        self.process = self.agent = self.turn = None
        self.started_here = set()  # The runs whose output type this process has been told.
        self.sent = []  # The answers sent so far in this run.
        self.taken = {}  # The answers that the thread has taken.
        self.left_open = set()  # The ids of the questions about calls that were left waiting.

    async def play(self):
        record = self.world.record
        try:
            await self.restart()
            for turn in self.scenario.turns:
                self.world.note(Prompted(turn.ref))
                is_last = turn is self.scenario.turns[-1]
                has_ended = await self.see_through(turn, may_abandon=not is_last)
                if is_last or (has_ended and self.scenario.answers_wait == "turn"):
                    await self.empty_inbox()
            record.export = await self.shut_down()
            with _must_be_readable():
                entries = read_export(record.export) if record.export else ()
            record.gated_calls = sum(type(entry) is ToolResult for entry in entries)
            asked = {entry.call.id for entry in entries if type(entry) is Verdict and entry.id}
            record.left_waiting = asked & {each.call_id for each in entries if getattr(each, "status", "") == "waiting"}
        except Broken as broken:
            self.world.note(Broke(*broken.args))
        self.process.alive = False
        return record

    async def see_through(self, turn, pending=(), *, may_abandon=False):
        """Go on until a run is over, from a turn's prompt or from some answers. False if it is abandoned instead."""
        self.turn, self.sent = turn, []
        for _ in range(MAX_PAUSES):
            try:
                result = await (self.react(pending, may_abandon) if pending else self.send())
            except Stopped:
                pending = ()
                if not self.process.alive:
                    await self.restart()
                if may_abandon and self.world.latest_fault.then_new_prompt:
                    self.world.note(Injected("new prompt"))
                    return False
            else:
                if result is None or result.status != "paused":
                    return result is not None
                pending = result.pending
                if self.scenario.answers_wait:
                    pending = [each for each in pending if each.call.id not in self.world.waiting] or pending
        raise Broken("stuck", f"A run has paused or stopped {MAX_PAUSES} times.")

    async def empty_inbox(self):
        """Answer what was left open. A run can end before it has taken an answer up, and then resuming it does so."""
        for _ in range(MAX_INBOX_ROUNDS if self.world.waiting else 0):
            pending, runs = list((await self.inbox()).values()), await self.run_ids()
            await self.see_through(None, pending)
            if not pending and runs == await self.run_ids():
                return
        if self.world.waiting:
            raise Broken("stuck", "Questions keep being left open.")

    async def inbox(self):
        questions = await self.process.journal.aquestions(thread=THREAD, limit=1000)
        return {each.pending.id: each.pending for each in questions}

    async def run_ids(self):
        """Newest first."""
        return [info.run_id for info in await self.process.journal.aruns(thread=THREAD, limit=1000)]

    async def react(self, pending, may_abandon):
        if self.scenario.restarts:
            self.world.note(Injected("restart"))
            await self.restart()
        reaction = next(self.reactions)
        if reaction is None or (reaction == "new prompt" and not may_abandon):
            return await self.send(self.answers(pending))
        self.world.note(Injected(reaction))
        return await REACTIONS[reaction](self, pending)

    def answers(self, pending):
        self.left_open |= {each.id for each in pending if each.call.id in self.world.waiting}
        self.sent.append({each.id: people.answer(self.process, each) for each in pending})
        return self.sent[-1]

    async def restart(self):
        """Go on in a new process, which has only the bytes of the journal."""
        process = Process(self.world)
        if self.process and (export := await self.shut_down()):
            with _must_be_readable():
                await process.journal.arestore(export)
        process.watch_saves()
        self.process, self.started_here = process, set()
        self.agent = process.agent = build_agent(process, has_approver=self.scenario.approver)

    async def shut_down(self):
        """End the process, and give what its journal holds."""
        self.process.alive = False
        with _must_be_readable():
            return await self.process.journal.aexport(thread=THREAD) if self.world.has_saved else b""

    async def send(self, answers=None, *, agents=None, may_raise=()):
        """Start or resume the run, with each of the agents at once. None if they raised what they may."""
        outcomes = await self.outcomes_of([self.request(agent, answers) for agent in agents or [self.agent]])
        for error in (each for each in outcomes if isinstance(each, BaseException)):
            if self.is_injected(error):
                self.world.note(Interrupted(type(error).__name__))
                raise Stopped
            if not isinstance(error, may_raise):
                raise Broken("unexpected error", "".join(traceback.format_exception(error, limit=-3)))
        results = [each for each in outcomes if not isinstance(each, BaseException)]
        for result in results:
            output = result.output if result.status == "done" else None
            self.world.note(Returned(result.status, result.reason, output, result.state))
        if results:
            self.taken |= answers or {}
            await self.list_questions(results[-1])
        return results[-1] if results else None

    async def list_questions(self, result):
        if (result.pending or self.world.waiting) and result.run_id == (await self.run_ids())[0]:
            unexpired = [each for each in result.pending if (each.expires or math.inf) > time.time()]
            self.world.note(Listed(_gists((await self.inbox()).values()), _gists(unexpired)))

    def is_injected(self, error):
        if isinstance(error, JournalError):
            return DISK_FULL in str(error)
        was_told = isinstance(error, SekishoError) and ("ended as cancelled" in str(error) or OUTAGE in str(error))
        was_stopped = was_told or isinstance(error, UnavailableError | asyncio.CancelledError)
        return was_stopped and self.world.latest_fault is not None

    async def request(self, agent, answers):
        process, output, in_background = self.process, OUTPUTS[self.scenario.output], self.scenario.rejoins_every
        needs_journal = self.world.waiting or self.scenario.history  # Else the only run that matters is the turn's.
        runs, process.lost_a_save = await self.run_ids() if needs_journal else [self.turn.ref], False
        if answers is None and self.turn and self.turn.ref not in runs[1:]:
            run_id = self.turn.ref  # This starts the run or, if the journal has it, resumes it.
            self.started_here.add(run_id)
            history = history_for(self.scenario) if self.scenario.history and not runs else None
            options = {"thread": THREAD, "run_id": run_id, "output": output, "deps": process.deps, "history": history}
            given = await (agent.start if in_background else agent.arun)(
                f"{run_id} {'x' * self.scenario.padding}", **options
            )
        else:
            is_from_inbox = answers and not self.turn and self.left_open.issuperset(answers)
            run_id = runs[-1 if is_from_inbox and len(self.sent) == 1 else 0]  # Any run of the thread takes those.
            if in_background:
                given = await agent.start_resume(run_id, answers, deps=process.deps)
            else:
                knows_output = agent is self.agent and run_id in self.started_here
                given = await agent.aresume(run_id, answers, output=None if knows_output else output, deps=process.deps)
        return await reader.follow(agent, given, process) if in_background else given

    async def outcomes_of(self, requests):
        self.process.tasks = tasks = [asyncio.create_task(each) for each in requests]
        _, hanging = await asyncio.wait(tasks, timeout=MAX_SECONDS)
        if hanging:
            raise Broken("stuck", "A run waits for something that never comes.")
        while self.process.stoppers:
            await self.process.stoppers.pop()
        outcomes = [
            asyncio.CancelledError() if each.cancelled() else each.exception() or each.result() for each in tasks
        ]
        if not self.process.alive:
            self.world.note(Interrupted("crash"))
            raise Stopped
        return outcomes

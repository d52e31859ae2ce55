"""The application around the agent: it sends prompts, relays questions, and carries on after each fault."""

import asyncio
import contextlib
import itertools
import traceback

from sekisho import Agent, BusyError, JournalError, SekishoError
from sekisho.journal import read_export
from sekisho.models import UnavailableError
from sekisho.testing import ScriptedModel
from sekisho.transcript import ToolResult
from tests.simulator import people
from tests.simulator.agent import build_agent
from tests.simulator.answers import TYPED, question_id, spelled
from tests.simulator.arguments import OUTPUTS
from tests.simulator.clock import run_simulated
from tests.simulator.record import Answered, Broke, Injected, Interrupted, Prompted, Returned
from tests.simulator.world import Process, World

THREAD = "thread"
MAX_PAUSES = 500
MAX_SECONDS = 1_000_000


class Stopped(Exception):
    """A fault stopped the run before it gave a result."""


class Broken(Exception):
    """The simulation cannot go on. Its arguments are a violation's kind and message."""


@contextlib.contextmanager
def _must_be_readable():
    try:
        yield
    except Exception as error:
        raise Broken("unreadable journal", f"{type(error).__name__}: {error}") from error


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

    async def play(self):
        record = self.world.record
        try:
            await self.restart()
            for turn in self.scenario.turns:
                await self.see_through(turn)
            record.export = await self.shut_down()
            with _must_be_readable():
                entries = read_export(record.export) if record.export else ()
            record.gated_calls = sum(type(entry) is ToolResult for entry in entries)
        except Broken as broken:
            self.world.note(Broke(*broken.args))
        self.process.alive = False
        return record

    async def see_through(self, turn):
        self.world.note(Prompted(turn.ref))
        self.turn, self.sent, result = turn, [], None
        has_next_prompt = turn is not self.scenario.turns[-1]
        for _ in range(MAX_PAUSES):
            try:
                result = await (self.react(result.pending, has_next_prompt) if result else self.send())
            except Stopped:
                result = None
                if not self.process.alive:
                    await self.restart()
                if has_next_prompt and self.world.latest_fault.then_new_prompt:
                    return self.world.note(Injected("new prompt"))
            else:
                if result is None or result.status != "paused":
                    return None
        raise Broken("stuck", f"Run {self.turn.ref} has paused or stopped {MAX_PAUSES} times.")

    async def react(self, pending, has_next_prompt):
        if self.scenario.restarts:
            self.world.note(Injected("restart"))
            await self.restart()
        reaction = next(self.reactions)
        if reaction is None or (reaction == "new prompt" and not has_next_prompt):
            return await self.send(self.answers(pending))
        self.world.note(Injected(reaction))
        return await REACTIONS[reaction](self, pending)

    def answers(self, pending):
        self.sent.append({question_id(each): people.answer(self.process, each) for each in pending})
        return self.sent[-1]

    async def restart(self):
        """Go on in a new process, which has only the bytes of the journal."""
        process = Process(self.world)
        if self.process and (export := await self.shut_down()):
            with _must_be_readable():
                await process.journal.arestore(export)
        process.watch_saves()
        self.process, self.started_here = process, set()
        self.agent = build_agent(process, has_approver=self.scenario.approver)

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
        return results[-1] if results else None

    def is_injected(self, error):
        if isinstance(error, JournalError):
            return "simulated disk" in str(error)
        return isinstance(error, UnavailableError | asyncio.CancelledError) and self.world.latest_fault is not None

    async def request(self, agent, answers):
        run_id, output = self.turn.ref, OUTPUTS[self.scenario.output]
        if answers is None:  # This starts the run or, if the journal has it, resumes it.
            self.started_here.add(run_id)
            prompt = f"{run_id} {'x' * self.scenario.padding}"
            return await agent.arun(prompt, thread=THREAD, run_id=run_id, output=output)
        knows_output = agent is self.agent and run_id in self.started_here
        return await agent.aresume(run_id, answers, output=None if knows_output else output)

    async def outcomes_of(self, requests):
        self.process.tasks = tasks = [asyncio.create_task(each) for each in requests]
        _, hanging = await asyncio.wait(tasks, timeout=MAX_SECONDS)
        if hanging:
            raise Broken("stuck", f"Run {self.turn.ref} waits for something that never comes.")
        if not self.process.alive:
            self.world.note(Interrupted("crash"))
            raise Stopped
        return [asyncio.CancelledError() if task.cancelled() else task.exception() or task.result() for task in tasks]


async def new_prompt(driver, pending):
    """Nobody answers, and the thread goes on."""


async def one_at_a_time(driver, pending):
    return await driver.send(driver.answers(pending[-1:]))


async def no_answer(driver, pending):
    result = await driver.send({})
    return await driver.send(driver.answers(result.pending)) if result.pending else result


async def twice(driver, pending):
    answers = driver.answers(pending)
    await driver.send(answers)
    return await driver.send(answers)


async def late(driver, pending):
    """The run's first answers arrive again, after the questions have moved on."""
    result = await driver.send(driver.answers(pending))
    return await driver.send(driver.sent[0], may_raise=SekishoError) or result


async def at_once(driver, pending):
    twin = build_agent(driver.process, has_approver=driver.scenario.approver)
    return await driver.send(driver.answers(pending), agents=[driver.agent, twin], may_raise=BusyError)


async def wrong_kind(driver, pending):
    wrong = {question_id(pending[0]): spelled("approve" if pending[0].kind == "uncertain" else "took effect")}
    if TYPED and await driver.send(wrong, may_raise=SekishoError):
        raise Broken("wrong answer taken", f"A question of the kind {pending[0].kind} took {wrong}.")
    return await driver.send(driver.answers(pending))


async def wrong_agent(driver, pending):
    """An agent with none of the tools gets the answers first. It may take one that ends a call, so it gets none."""
    answers = driver.answers(pending)
    given = driver.world.record.all(Answered)[-len(pending) :]
    if not any(each.answer in ("reject", "took effect") for each in given):
        stranger = Agent(ScriptedModel("Sorry.", repeat=True), name="stranger", journal=driver.process.journal)
        await driver.send(answers, agents=[stranger], may_raise=SekishoError)
    return await driver.send(answers)


async def other_run(driver, pending):
    """The agent serves another thread first, with another type of output."""
    await driver.outcomes_of([driver.agent.arun("elsewhere", output=int, thread="another")])
    return await driver.send(driver.answers(pending))


# What can happen at a pause, other than that every question is answered once. Each gives the run's latest result.
REACTIONS = {
    each.__name__.replace("_", " "): each
    for each in (new_prompt, one_at_a_time, no_answer, twice, late, at_once, wrong_kind, wrong_agent, other_run)
}

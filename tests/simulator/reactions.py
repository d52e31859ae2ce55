"""What can happen to open questions, other than that each is answered once. Each gives the latest result."""

import asyncio

from sekisho import Agent, Answer, BusyError, SekishoError
from sekisho.testing import ScriptedModel
from tests.simulator.agent import build_agent
from tests.simulator.people import ANSWERS
from tests.simulator.record import Answered, Broken
from tests.simulator.rules import EXPIRES_IN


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
    again = await driver.send(driver.sent[0], may_raise=SekishoError)
    return again if again and again.run_id == result.run_id else result


async def with_old_ones(driver, pending):
    """Every answer that the thread has taken is sent again beside the new ones."""
    return await driver.send(driver.taken | driver.answers(pending))


async def too_late(driver, pending):
    await asyncio.sleep(EXPIRES_IN + 1)
    marks = [f"[{rule.name}{end}" for rule in driver.scenario.rules if rule.expires for end in "] "]
    for each in (each for each in pending if each.kind != "uncertain" and any(mark in each.reason for mark in marks)):
        yes = Answer("late") if each.kind == "input" else ANSWERS["approve"]
        if await driver.send({each.id: yes}, may_raise=SekishoError):
            raise Broken("expired answer taken", f"{each.reason} was answered after it had expired.")
    return await no_answer(driver, pending)


async def at_once(driver, pending):
    twin = build_agent(driver.process, has_approver=driver.scenario.approver)
    return await driver.send(driver.answers(pending), agents=[driver.agent, twin], may_raise=BusyError)


async def wrong_kind(driver, pending):
    wrong = {pending[0].id: ANSWERS["took effect" if pending[0].kind == "approval" else "approve"]}
    if await driver.send(wrong, may_raise=SekishoError):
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
    await driver.outcomes_of([driver.agent.arun("elsewhere", output=int, thread="another", deps=driver.process.deps)])
    return await driver.send(driver.answers(pending))


_ALL = (new_prompt, one_at_a_time, no_answer, twice, late, with_old_ones, too_late, at_once, wrong_kind, wrong_agent)
REACTIONS = {each.__name__.replace("_", " "): each for each in (*_ALL, other_run)}

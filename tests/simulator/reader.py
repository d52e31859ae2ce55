"""Someone who follows a run in the background, and keeps leaving and rejoining, across pauses and crashes too."""

import contextlib

from sekisho import JournalError, Result
from sekisho.transcript import Delta, run_starts
from tests.simulator.record import Followed
from tests.simulator.world import DISK_FULL


async def follow(agent, run_id, process):
    """Give the run's result, or raise what ended it."""
    world, process.run_id = process.world, run_id
    seen = world.followed.get(run_id, ())
    while not process.lost_a_save:
        async with contextlib.aclosing(agent.follow(run_id, after=seen[-1][0] if seen else 0)) as events:
            async for position, event in events:
                if type(event) is Result:
                    process.note(Followed(run_id, seen, event.transcript[max(run_starts(event.transcript)) :]))
                    return event
                if type(event) is not Delta:
                    seen = world.followed[run_id] = (*seen, (position, event))
                    if position % world.scenario.rejoins_every == 0:
                        break
    await agent.stop()  # The journal shows such a run as unfinished, so a new reader would wait for it.
    raise JournalError(DISK_FULL)

"""The loop: view, model, gate, repeat.

It keeps no state of its own. Each turn of it starts from what the transcript says, so a new run, a resumed run, a
sub-agent and a replay are all this same code.
"""

import asyncio
import contextlib
import hashlib
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

from sekisho.context.request import next_request
from sekisho.harness import gate, recovery, sizes
from sekisho.harness.exchange import exchange
from sekisho.harness.finish import conclude
from sekisho.harness.frame import Frame
from sekisho.harness.offer import open_step
from sekisho.harness.results import abandon
from sekisho.harness.run import Halted, Paused
from sekisho.models.errors import ContextLengthError
from sekisho.text import valid_text
from sekisho.tools.contract import in_run
from sekisho.transcript import Call, File, Finished, Reply, Started, User

OUT_OF_TIME = "seconds is used up."


async def _loop(frame: Frame) -> Finished:
    reply = frame.conversation.open_reply
    while True:
        reply = reply or await _ask(frame)
        if reply.calls:
            await frame.run.save()
            await gate.pass_reply(frame, reply)
        frame.check()
        if finished := await conclude(frame, reply):
            return finished
        reply = None


async def _ask(frame: Frame) -> Reply:
    await open_step(frame)
    model, request = await next_request(frame)
    while True:
        try:
            return await exchange(frame, model, request)
        except ContextLengthError:  # The transcript now says so, which makes the next view smaller if it can be.
            refused = sizes.tokens(request.messages)
            model, request = await next_request(frame)
            if sizes.tokens(request.messages) >= refused:
                raise


def begin(frame: Frame, prompt: str, files: Sequence[File], state: dict[str, Any]) -> None:
    """Open a turn. A first tool that needs no arguments needs no model to call it."""
    state_type = getattr(frame.state_type, "__qualname__", "")
    frame.add(Started(frame.run.id, frame.setup.name, state, state_type, frame.output.spec))
    frame.add(User(valid_text(prompt), tuple(files)))
    if (first := frame.setup.first_tool) and not first.schema.get("required"):
        ids = (hashlib.sha256(f"{n}:{frame.scope}".encode()).hexdigest()[:9] for n in itertools.count())
        call_id = next(each for each in ids if each not in frame.ledger.calls)  # The same in a replay or a fork.
        frame.add(Reply(calls=(Call(call_id, first.name),)))


async def drive(frame: Frame) -> Finished:
    """Go on with a turn until it ends or pauses, and record how. One cut short is left as a crash would leave it."""
    run, entered = frame.run, in_run.set(True)
    try:
        await run.save()
        finished = _finish(frame, await _until_stopped(frame))
        await run.save()
        return finished
    except BaseException as error:
        if not run.failure and not frame.conversation.finished:
            failed = isinstance(error, Exception)
            frame.add(Finished("failed", f"{type(error).__name__}: {error}") if failed else Finished("cancelled"))
        with contextlib.suppress(Halted):
            await run.save()
        if run.failure and isinstance(error, Halted) and not frame.above:
            raise run.failure from None
        raise
    finally:
        in_run.reset(entered)


async def _until_stopped(frame: Frame) -> Finished:
    # A sub-agent minds its own clock only: the agents above it cancel it when theirs run out.
    first = min(frame.account.chain[:1] if frame.above else frame.account.chain, key=lambda each: each.deadline)
    left = first.deadline - time.monotonic()
    out_of_time = Finished("exhausted", f"The budget of {first.budget.seconds} {OUT_OF_TIME}")
    try:
        async with asyncio.timeout(None if left == math.inf else left) as clock:
            return await _loop(frame) if left > 0 else out_of_time
    except Paused:
        return frame.ending() or Finished("paused")
    except Halted:
        if frame.run.failure or not (ending := frame.ending()):
            raise
        return ending
    except TimeoutError:
        if not clock.expired():
            raise
        return out_of_time


def _finish(frame: Frame, finished: Finished) -> Finished:
    run, ledger = frame.run, frame.ledger
    within = [state for state in ledger.open.values() if frame.scope in ledger.lineage(state.parent)]
    if finished.status == "exhausted":  # Running out is no reason to forget a write that was cut short.
        for state in within:
            if state.in_doubt and not state.answer_to("uncertain"):
                recovery.hold_interrupted(run, state)
                finished = Finished("paused")
    if finished.status != "paused":
        abandon(run, within, finished.reason)
        return frame.add(finished)
    waiting = [(run.pending[state.call.id], state.held) for state in within if state.call.id in run.pending]
    pending = tuple(each.replace(call=held.call) for each, held in waiting if held)
    return frame.add(Finished("paused", " ".join(dict.fromkeys(each.reason for each in pending)), pending=pending))

"""The loop: view, model, gate, repeat.

It keeps no state of its own. Each turn of it starts from what the transcript says, so a new run, a resumed run, a
sub-agent and a replay are all this same code.
"""

import asyncio
import contextlib
import math
from typing import Any

from sekisho.context.request import next_request
from sekisho.gate.batch import pass_reply
from sekisho.loop.finish import conclude
from sekisho.loop.prepare import choose_agent, prepare_step
from sekisho.models.errors import ContextLengthError
from sekisho.result import Result
from sekisho.run import sizes
from sekisho.run.exchange import exchange
from sekisho.run.lifecycle import result_of
from sekisho.run.questions import ask_if_it_happened
from sekisho.run.results import abandon
from sekisho.run.run import Halted, Paused, pending_of
from sekisho.run.scope import AgentScope
from sekisho.run.waiting import repeat_answered
from sekisho.tools.contract import in_run
from sekisho.transcript import Finished, Reply


async def _loop(scope: AgentScope) -> Finished:
    reply = scope.conversation.open_reply
    if scope.conversation.results_due:  # The reply is from before a pause, or it is the runtime's own.
        await prepare_step(scope)
    while True:
        reply = reply or await _ask(scope)
        if reply.calls:
            await _save_reply(scope, reply)
            await pass_reply(scope, reply)
            await scope.run.save()  # Refusals too, or a crash could undo what their rules disabled.
        scope.check()
        if finished := await conclude(scope, reply):
            return finished
        reply = None


async def _save_reply(scope: AgentScope, reply: Reply) -> None:
    """It is durable before any of its calls starts. The start of a write is saved anyway, and takes the reply along."""
    tools = scope.config.tools
    has_read = any(call.name in tools and tools[call.name].effect == "read" for call in reply.calls)
    await (scope.run.save() if has_read else scope.run.save_soon())


async def _ask(scope: AgentScope) -> Reply:
    choose_agent(scope)
    await prepare_step(scope)
    model, request = await next_request(scope)
    if repeated := repeat_answered(scope):  # After the view policies too, since those can disable its tool.
        return repeated
    while True:
        try:
            return await exchange(scope, model, request)
        except ContextLengthError as error:  # The transcript now says so, which may make the next view smaller.
            refused = request.messages
            model, request = await next_request(scope)
            if not any(size(request.messages) < size(refused) for size in (sizes.tokens, sizes.file_bytes)):
                if names := [file.name for message in refused for file in sizes.sent_files(message)]:
                    error.add_note(f"It had {', '.join(names)}. Send a new prompt with fewer or smaller files.")
                raise


async def run_to_result(scope: AgentScope) -> Result[Any]:
    """Drive a run that the lifecycle has started or resumed. One that is still stopped only gives its result."""
    try:
        if not scope.conversation.finished:
            await drive(scope)
        return result_of(scope)
    except Exception as error:
        error.add_note(f"The run's id is {scope.run.id}. It can be resumed.")
        raise


async def drive(scope: AgentScope) -> Finished:
    """Go on with a turn until it ends or pauses, and record how. One that is cut short can be resumed."""
    run, entered = scope.run, in_run.set(True)
    try:
        await run.save()
        finished = _finish(scope, await _until_stopped(scope))
        await run.save()
        return finished
    except BaseException as error:
        cause = (run.failure or error) if isinstance(error, Halted) else error
        if not scope.conversation.finished:
            failed = isinstance(cause, Exception)
            scope.add(Finished("failed", f"{type(cause).__name__}: {cause}") if failed else run.cancellation)
        with contextlib.suppress(Halted):
            await run.save()
        if cause is not error and not scope.above:
            raise cause from cause.__cause__
        raise
    finally:
        in_run.reset(entered)


async def _until_stopped(scope: AgentScope) -> Finished:
    # A sub-agent minds its own clock only: the agents above it cancel it when theirs run out.
    first = min(scope.account.chain[:1] if scope.above else scope.account.chain, key=lambda each: each.deadline)
    out_of_time = Finished("exhausted", f"The budget of {first.budget.seconds} seconds is used up.", cause="time")
    try:
        async with asyncio.timeout_at(None if first.deadline == math.inf else first.deadline) as clock:
            return await _loop(scope) if asyncio.get_running_loop().time() < first.deadline else out_of_time
    except (Paused, Halted):
        if scope.run.lost_journal or (scope.run.failure and not scope.ledger.termination):
            raise Halted from None
        return scope.ending() or Finished("paused")
    except TimeoutError:
        if not clock.expired():
            raise
        return out_of_time


def _finish(scope: AgentScope, finished: Finished) -> Finished:
    unfinished = scope.ledger.open_within(scope.id)
    if finished.status == "exhausted":  # Running out is no reason to forget a write that was cut short.
        for state in unfinished:
            if state.in_doubt:
                ask_if_it_happened(scope.run, state)
                finished = Finished("paused")
    if finished.status != "paused":
        abandon(scope.run, unfinished, "A rule ended the run." if finished.cause == "rule" else finished.reason)
    pending = tuple(map(pending_of, scope.ledger.open_questions(scope.id)))
    if finished.status == "paused":
        finished = finished.replace(reason=" ".join(dict.fromkeys(each.reason for each in pending)))
    return scope.add(finished.replace(pending=pending))

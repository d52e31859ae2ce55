"""Guarantee 4: a batch of calls is judged whole, and then run in order."""

import contextlib
import itertools
from collections.abc import Sequence

from sekisho.gate.admit import admit
from sekisho.gate.call import GatedCall
from sekisho.gate.execute import execute
from sekisho.gate.offer import no_such_tool
from sekisho.run.results import abandon, end_call
from sekisho.run.scope import AgentScope
from sekisho.transcript import Reply

MAX_CALLS_PER_REPLY = 256


async def pass_reply(scope: AgentScope, reply: Reply) -> None:
    """Give each call of a reply its result, or raise an `Interrupt`."""
    calls = []
    for number, asked in enumerate(reply.calls):
        state, problem = scope.ledger.calls[asked.id], ""
        if reply.stop != "done":
            problem = "Not run, because the reply did not end cleanly."
        elif number >= MAX_CALLS_PER_REPLY:
            problem = f"Not run: a reply can make {MAX_CALLS_PER_REPLY} calls."
        elif asked.name in scope.config.tools:
            calls.append(GatedCall(scope.as_caller, asked, scope.config.tools[asked.name], from_model=True))
        elif state.called or state.questions:
            abandon(scope.run, [state], "The agent no longer has this tool.")
        else:
            problem = no_such_tool(scope, asked.name)
        if problem and not state.result:
            end_call(scope.run, asked, scope.id, "error", "invalid", problem)
    await pass_calls(calls)


async def pass_calls(calls: Sequence[GatedCall]) -> None:
    """Judge all the calls, then run them in order: adjacent reads together, anything else alone."""
    if len(calls) > 1 and not any(call.state.called for call in calls):
        await admit(calls)
    while waiting := [call for call in calls if call.phase != "ended"]:
        reads = list(itertools.takewhile(lambda call: call.tool.effect == "read", waiting))
        group, later = (reads, waiting[len(reads) :]) if reads else (waiting[:1], waiting[1:])
        if any(map(_gave_the_answer, calls)) and not any(call.state.called for call in group):
            return abandon(group[0].run, [call.state for call in waiting], "An earlier call ended the run.")
        async with contextlib.nullcontext() if reads else group[0].caller.write_lock:
            await _pass_group(group, later)
        if not later:
            break
    return None


async def _pass_group(calls: list[GatedCall], later: Sequence[GatedCall]) -> None:
    """A call that stops at a question of its own comes round again, in case the approver has the answer."""
    while calls and (admitted := await admit(calls, later)):
        await execute(admitted, pass_calls)
        calls = [call for call in admitted if not call.state.result]


def _gave_the_answer(call: GatedCall) -> bool:
    result = call.state.result if call.tool.final and call.from_model else None
    return result is not None and result.status == "ok"

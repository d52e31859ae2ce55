"""One call of a model: paid for in advance, recorded, and made safe to keep."""

import functools
from collections.abc import Sequence

from sekisho.journal import codec
from sekisho.models.base import Model, Request
from sekisho.models.errors import ContentFilterError, ContextLengthError, ModelError
from sekisho.run import sizes
from sekisho.run.account import OverBudget, charge
from sekisho.run.calls import ASIDE, STEP
from sekisho.run.conversation import Conversation
from sekisho.run.ledger import Ledger
from sekisho.run.run import Halted, Run
from sekisho.run.scope import AgentScope
from sekisho.transcript import Delta, Failed, Finished, Message, Reply, Requested, Revised, Usage, new_id

FILTERED = "[Removed: the provider's content filter refused it.]"


async def exchange(scope: AgentScope, model: Model, request: Request, aside: str = "") -> Reply:
    """`aside` names the purpose of a call that is no part of the conversation. The caller saves the reply."""
    run, parent = scope.run, f"{scope.id}{ASIDE}{aside}" if aside else scope.id
    requested = _difference(run.ledger, run.ledger.conversations[parent], model, request)
    reserved = await _reserve(scope, model, request, requested, run.ledger.conversations[parent])
    spent = Usage()
    try:
        scope.check()
        if scope.account.counts_tokens:
            request = request.replace(
                max_tokens=min(request.max_tokens or reserved.output_tokens, reserved.output_tokens)
            )
            requested = requested.replace(reserved=reserved, max_tokens=request.max_tokens)
        run.add(requested.replace(disabled=tuple(sorted(scope.disabled))), parent)
        if requested.reserved:
            await run.save()  # If we crash now, the reply may be billed without our ever seeing it.
        spent = reserved
        on_delta = functools.partial(_forward, run, parent) if run.listener and not aside else None
        reply = await (run.replay.reply(parent) if run.replay else model.respond(request, on_delta))
        reply = _keepable(run.ledger, model, reply, aside)
        spent = charge(requested.reserved, reply.usage)
        return run.add(reply, parent)
    except ModelError as error:
        spent = Usage()
        _record_failure(scope, parent, request, error)
        raise
    finally:
        scope.account.settle(reserved, spent)


def _forward(run: Run, parent: str, delta: Delta) -> None:
    if run.listener:
        run.listener(delta.replace(parent=parent) if parent else delta)


async def _reserve(
    scope: AgentScope, model: Model, request: Request, requested: Requested, side: Conversation
) -> Usage:
    def whole() -> int:
        return sizes.bound((*request.messages, *sizes.fixed_parts(request))) + sizes.PREAMBLE_BOUND

    def input_bound() -> int:
        before, counted = side.requested, side.answered_with
        same_tokenizer = before is not None and before.model == model.name and model._one_tokenizer
        same_preamble = requested.instructions is None and requested.tools is None
        if not (counted and counted.input_tokens and same_tokenizer and same_preamble):
            return whole()
        # The provider has counted the part that is sent again, which is far closer than counting bytes.
        new = (*request.messages[requested.keep :], *request.notes, request.output or "")
        bound = counted.input_tokens + sizes.bound(new)
        return bound if requested.keep == len(side.sent) else min(bound, whole())

    try:
        return await scope.account.reserve(model, input_bound)
    except OverBudget as error:
        while scope.account is not error.account and scope.above:
            scope = scope.above
        scope.over_budget = Finished("exhausted", str(error), cause="budget")
        raise Halted from None


def _difference(ledger: Ledger, side: Conversation, model: Model, request: Request) -> Requested:
    keep = _shared_length(side.sent, request.messages)
    positions = [(ledger.position(message), message) for message in request.messages[keep:]]
    tools = None
    if request.tools != side.tools:
        tools = tuple(spec.name if ledger.specs.get(spec.name) == spec else spec for spec in request.tools)
    return Requested(
        model.name,
        keep,
        tuple([message if position is None else position for position, message in positions]),
        None if request.instructions == side.instructions else request.instructions,
        tools,
        request.notes,
        request.output is not None,
        request.tool_choice,
        request.max_tokens,
    )


def _shared_length(old: list[Message], new: Sequence[Message]) -> int:
    if list(new[: len(old)]) == old:
        return len(old)
    return next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a is not b and a != b), len(new))


def _keepable(ledger: Ledger, model: Model, reply: Reply, aside: str) -> Reply:
    """Some servers give every call the same id, or none. A thread needs each to have its own."""
    reply, calls, seen = codec.prepare(reply)[0], [], set()  # A model of the user's own may fill in any types.
    for call in () if aside else reply.calls:
        if not 0 < len(call.id) <= 128 or call.id in ledger.calls or call.id in seen or {ASIDE, STEP} & set(call.id):
            call = call.replace(id=new_id())
        seen.add(call.id)
        calls.append(call)
    usage = reply.usage if reply.usage.requests else reply.usage.replace(requests=1)
    return reply.replace(calls=tuple(calls), usage=usage, model=reply.model or model.name)


def _record_failure(scope: AgentScope, parent: str, request: Request, error: ModelError) -> None:
    too_long = isinstance(error, ContextLengthError) and sizes.tokens((*request.messages, *sizes.fixed_parts(request)))
    scope.run.add(Failed(str(error), int(too_long)), parent)
    if isinstance(error, ContentFilterError) and parent == scope.id:
        # What is new since the last reply would have every later request of the thread refused too.
        for message in scope.conversation.messages[::-1]:
            if isinstance(message, Reply):
                break
            if (position := scope.ledger.position(message)) is not None:
                scope.add(Revised(position, FILTERED, filtered=True))

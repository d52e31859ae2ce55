"""One call of a model: paid for in advance, recorded, and made safe to keep."""

import asyncio
from collections.abc import Sequence
from http import HTTPStatus

import msgspec

from sekisho.journal import codec
from sekisho.models.base import Model, Request, stand_in
from sekisho.models.billing import pay_for_retry
from sekisho.models.errors import ContentFilterError, ContextLengthError, ModelError
from sekisho.run import sizes
from sekisho.run.account import OverBudget, charge
from sekisho.run.calls import ASIDE, STEP
from sekisho.run.conversation import Conversation
from sekisho.run.ledger import Ledger
from sekisho.run.references import Filler
from sekisho.run.run import Halted, Run
from sekisho.run.scope import AgentScope
from sekisho.run.second_chance import with_second_chance
from sekisho.transcript import Delta, Exhausted, Failed, Message, Reply, Requested, Revised, Usage, new_id

FILTERED = "[Removed: the provider's content filter refused it.]"


async def exchange(scope: AgentScope, model: Model, request: Request, aside: str = "") -> Reply:
    """`aside` names the purpose of a call that is no part of the conversation. The caller saves the reply."""
    run, parent = scope.run, f"{scope.id}{ASIDE}{aside}" if aside else scope.id
    if raised := run.ledger.conversations[parent].raised_limits.get(model.name):
        request = request.replace(max_tokens=raised)
    attempts = _Attempts(scope, parent, model, request)
    payer = pay_for_retry.set(attempts.retry if scope.account.counts_tokens else None)
    try:
        request = await attempts.begin()
        stream = _Stream(run, parent, request) if run.listener and not aside else None
        reply = await (run.replay.reply(parent) if run.replay else (stand_in.get() or model).respond(request, stream))
        if stream:
            stream.flush()
        reply = _keepable(run.ledger, model, reply, aside)
        attempts.settle(charge(attempts.counted, reply.usage))
        return run.add(reply if aside or run.replay else with_second_chance(scope, model, reply), parent)
    except ModelError as error:
        attempts.settle(None if error.possibly_billed else Usage())
        _record_failure(scope, parent, request, error)
        raise
    finally:
        attempts.settle(None)  # It was cancelled, and the provider may have gone on working.
        pay_for_retry.reset(payer)


class _Attempts:
    """The attempts at one request. Each that may be billed has a reservation of its own."""

    def __init__(self, scope: AgentScope, parent: str, model: Model, request: Request) -> None:
        self._scope, self._parent, self._model, self._request = scope, parent, model, request
        self._side = scope.ledger.conversations[parent]
        self._input_tokens: int | None = None
        self._reserved: Usage | None = None
        self._loop, self._turn = asyncio.get_running_loop(), asyncio.Lock()

    @property
    def counted(self) -> Usage | None:
        """The reservation of the attempt under way, where tokens or dollars are counted."""
        return self._reserved if self._scope.account.counts_tokens else None

    async def begin(self) -> Request:
        """Reserve an attempt's worst case and record the request. Gives the request with its clamp."""
        scope, request = self._scope, self._request
        requested = _difference(scope.ledger, self._side, self._model, request)
        reserved = await self._reserve(requested)
        try:
            scope.check()
            if scope.account.counts_tokens:
                request = request.replace(max_tokens=reserved.output_tokens)
                requested = requested.replace(reserved=reserved, max_tokens=request.max_tokens)
            if disabled := scope.disabled:
                requested = requested.replace(disabled=tuple(sorted(disabled)))
            scope.run.add(requested, self._parent)
            if requested.reserved:
                await scope.run.save()  # If we crash now, the reply may be billed without our ever seeing it.
        except BaseException:
            scope.account.settle(reserved, Usage())
            raise
        self._reserved = reserved
        return request

    def settle(self, spent: Usage | None) -> None:
        """End the attempt under way, if there is one. None charges all that was reserved for it."""
        if reserved := self._reserved:
            self._reserved = None
            self._scope.account.settle(reserved, reserved if spent is None else spent)

    async def retry(self, error: ModelError) -> int | None:
        """Charge an attempt that was lost, and begin the next. A user's own model may ask from any task or thread."""
        if asyncio.get_running_loop() is not self._loop:
            return None
        async with self._turn:
            if self._reserved is None:
                return None
            self.settle(None)
            self._scope.run.add(Failed(str(error), possibly_billed=True, retried=True), self._parent)
            return (await self.begin()).max_tokens

    async def _reserve(self, requested: Requested) -> Usage:
        def input_bound() -> int:
            if self._input_tokens is None:
                self._input_tokens = _input_bound(self._scope, self._model, self._request, requested, self._side)
            return self._input_tokens

        scope = self._scope
        try:
            return await scope.account.reserve(self._model, input_bound, self._request.max_tokens)
        except OverBudget as error:
            while scope.account is not error.account and scope.above:
                scope = scope.above
            scope.add(Exhausted(str(error)))
            raise Halted from None


class _Stream:
    """Forwards the pieces of a reply. They are for the user, who gets the values in place of references."""

    def __init__(self, run: Run, parent: str, request: Request) -> None:
        self._run, self._parent = run, parent
        self._filler = Filler(run.ledger.sealed, _inside_json if request.output else str) if run.ledger.sealed else None

    def __call__(self, delta: Delta) -> None:
        if not self._filler or delta.kind != "text":
            self._forward(delta)
        elif text := self._filler.add(delta.text):
            self._forward(Delta(text))

    def flush(self) -> None:
        if self._filler and self._filler.held:
            self._forward(Delta(self._filler.held))

    def _forward(self, delta: Delta) -> None:
        if self._run.listener:
            self._run.listener(delta.replace(parent=self._parent) if self._parent else delta)


def _inside_json(text: str) -> str:
    return msgspec.json.encode(text).decode()[1:-1]


def _input_bound(scope: AgentScope, model: Model, request: Request, requested: Requested, side: Conversation) -> int:
    file_tokens = scope.run.replay.file_tokens(model) if scope.run.replay else model.file_tokens

    def whole() -> int:
        return sizes.bound((*request.messages, *sizes.fixed_parts(request)), file_tokens) + sizes.PREAMBLE_BOUND

    before, counted = side.requested, side.answered_with
    same_tokenizer = before is not None and before.model == model.name and model._one_tokenizer
    same_preamble = requested.instructions is None and requested.tools is None
    if not (counted and counted.input_tokens and same_tokenizer and same_preamble):
        return whole()
    # The provider has counted the part that is sent again, which is far closer than counting bytes.
    new = (*request.messages[requested.keep :], *request.notes, request.output or "")
    bound = counted.input_tokens + sizes.bound(new, file_tokens)
    return bound if requested.keep == len(side.sent) else min(bound, whole())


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
    failed = Failed(str(error), int(too_long), error.possibly_billed)
    if too_long and error.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        file_bytes, text_bytes = sizes.file_bytes(request.messages), sizes.bound(request.messages, lambda _: 0)
        failed = failed.replace(file_bytes=file_bytes) if file_bytes > text_bytes else failed
    scope.run.add(failed, parent)
    if isinstance(error, ContentFilterError) and parent == scope.id:
        # What is new since the last reply would have every later request of the thread refused too.
        for message in scope.conversation.messages[::-1]:
            if isinstance(message, Reply):
                break
            if (position := scope.ledger.position(message)) is not None:
                scope.add(Revised(position, FILTERED, filtered=True))

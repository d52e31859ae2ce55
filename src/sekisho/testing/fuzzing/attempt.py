"""One conversation with the user's agent, on fresh back ends, in which the invariant is checked after every step."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sekisho import transcript as t
from sekisho.agent import Agent
from sekisho.answers import AnyAnswer, Approve, Reject, RunAgain, TookEffect
from sekisho.concurrency import invoke
from sekisho.errors import DefinitionError, SekishoError
from sekisho.models.base import Model, OnDelta, Request, stand_in
from sekisho.result import Result
from sekisho.run import state as states
from sekisho.run.config import AgentConfig
from sekisho.testing.fuzzing.process import Process
from sekisho.testing.fuzzing.script import DONE, Crash, Moves
from sekisho.testing.fuzzing.values import Unseen, data_of
from sekisho.text import clip

THREAD = "fuzz"
MAX_PAUSES = 200  # In one turn. A workflow may ask for ever.
EXTRAS = ("approved", "state", "transcript")


@dataclass(frozen=True)
class Subject:
    """What the user has given, as `Fuzzer` describes it."""

    backend: Callable[[], Any]
    agent: Callable[[Any], Any]
    invariant: Callable[..., Any]
    extras: Sequence[str]  # The invariant's parameters after the back end.
    deps: Callable[[Any], Any] | None
    state: Any
    people: Callable[[Any, t.Pending], Any] | None


def extras_of(invariant: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(invariant).parameters.values())
    if not parameters or any(each.name not in EXTRAS and each.default is each.empty for each in parameters[1:]):
        raise DefinitionError(f"An invariant takes the back end, and then any of these by name: {', '.join(EXTRAS)}.")
    return [each.name for each in parameters[1:] if each.name in EXTRAS]


class Attempt(Model):
    """It stands in for every model. `play` raises `AssertionError` if the invariant is broken."""

    name = "fuzzer"
    process: Process
    config: AgentConfig  # Of the agent that it began with.

    def __init__(self, subject: Subject, moves: Moves, unseen: Unseen, entries: list[t.Entry]) -> None:
        self._subject, self._moves, self._unseen, self._entries = subject, moves, unseen, entries
        self._backend: Any = None
        self._run_id = ""
        self._approved: list[t.Pending] = []
        self._cut_short: dict[str, t.ToolResult | None] = {}
        self._under_way: set[str] = set()  # The calls of the agent at the top.
        self._made: Counter[str] = Counter()
        self._failure: Exception | None = None

    async def play(self) -> None:
        self._backend = await _call("backend", self._subject.backend)
        self.process = await self._new_process(b"")
        self.config = self.process.agent._lifecycle.config
        while not self._failure and (prompt := self._moves.prompt()):
            await self._play_turn(prompt, None if self._entries else self._subject.state)
        if self._failure:
            raise self._failure

    async def _play_turn(self, prompt: str, state: Any) -> None:
        options = {"thread": THREAD, "run_id": t.new_id(12), "state": state}
        result = await self._send(lambda agent, deps: agent.arun(prompt, deps=deps, **options))
        for _ in range(MAX_PAUSES):
            if self._failure or not result.pending:
                break
            result = await self._answer(result.pending[0])
        self._under_way.clear()
        if result.status != "paused":
            await self._check()

    async def _answer(self, pending: t.Pending) -> Result[Any, Any]:
        """Every answer is sent twice, as by a client that has not heard back."""
        run_id, answers = self._run_id, {pending.id: (answer := await self._ask_people(pending))}
        if isinstance(answer, Approve):
            self._approved.append(pending.replace(call=pending.call.with_args(**answer.args or {})))
        await self._send(lambda agent, deps: agent.aresume(run_id, answers, deps=deps))
        return await self._send(lambda agent, deps: agent.aresume(run_id, answers, deps=deps))

    async def _ask_people(self, pending: t.Pending) -> AnyAnswer:
        if pending.kind == "uncertain" and pending.call.id in self._cut_short:
            lost = self._cut_short.pop(pending.call.id)
            if lost is None or lost.status not in ("ok", "withheld"):
                return RunAgain()
            return TookEffect(data_of(lost.whole or lost.text) if lost.is_json else lost.whole or lost.text)
        people = self._subject.people
        answer = await _call("people", people, self._backend, pending) if people else None
        if answer is None:
            return TookEffect() if pending.kind == "uncertain" else self._moves.answer(pending)
        if isinstance(answer, bool):
            yes, no = (TookEffect(), RunAgain()) if pending.kind == "uncertain" else (Approve(), Reject())
            return yes if answer else no
        return answer  # type: ignore[no-any-return]  # `resume` refuses what is no answer.

    async def _send(self, request: Callable[[Agent, Any], Any]) -> Result[Any, Any]:
        """Make a request of the agent, and again in a new process for as long as that dies."""
        while True:
            if is_due := Crash() in self._moves.crashes:
                self._moves.crashes.remove(Crash())
            if is_due or not self.process.is_alive:
                await self._restart()
            playing = stand_in.set(self)
            try:
                result: Result[Any, Any] = await request(self.process.agent, self.process.deps)
                return result
            except Exception as error:
                if self._failure:
                    raise self._failure from self._failure.__cause__
                if self.process.is_alive:
                    raise SekishoError(f"The agent's run raised {_described(error)}") from error
            finally:
                stand_in.reset(playing)

    async def _new_process(self, export: bytes) -> Process:
        """It has only the back end, and the bytes of the journal."""
        subject = self._subject
        if not isinstance(agent := await _call("agent", subject.agent, self._backend), Agent):
            raise DefinitionError(f"The fuzzer's agent= must return an Agent, and it returned {clip(repr(agent), 80)}.")
        deps = await _call("deps", subject.deps, self._backend) if subject.deps else None
        process = Process(agent, deps, self._moves.crashes, self._note)
        if export:
            await process.journal.arestore(export)
        process.watch_saves()
        return process

    async def _restart(self) -> None:
        for call_id, lost in self.process.cut_short.items():
            self._cut_short[call_id] = lost or self._cut_short.get(call_id)  # An earlier try may have taken effect.
        export = await self.process.journal.aexport(thread=THREAD) if self._entries else b""
        self.process = await self._new_process(export)

    def _note(self, entry: t.Entry) -> None:
        self._entries.append(entry)
        if t.begins_run(entry):
            self._run_id = entry.run_id
        elif type(entry) is t.Reply and not entry.parent:
            self._under_way.update(call.id for call in entry.calls)
        elif type(entry) is t.ToolResult:
            self._under_way.discard(entry.call_id)
            self._unseen.note(entry)

    async def respond(self, request: Request, on_delta: OnDelta | None = None) -> t.Reply:
        if not self._under_way:  # Halfway through a workflow, the books need not balance.
            await self._check()
        reply = DONE if self._failure or not self.process.is_alive else self._moves.reply(request)
        calls = tuple(self._numbered(call) for call in reply.calls if not self._unseen.is_in(call.args, request))
        text = DONE.text if not calls and (reply.calls or self._unseen.is_in(reply.text, request)) else reply.text
        return reply.replace(text=text, calls=calls, usage=t.Usage(1, 1, 1, usd=0.0))

    def _numbered(self, call: t.Call) -> t.Call:
        """References to sealed values are made from these ids, so they must be the same each time."""
        self._made[call.name] += 1
        return call.replace(id=f"{call.name}_{self._made[call.name]}")

    async def _check(self) -> None:
        """A failure is kept for `play` to raise, since the runtime would take it for the model's."""
        subject, playing = self._subject, stand_in.set(None)
        try:
            if not self._failure:
                extras = {name: await self._extra(name) for name in subject.extras}
                _judge(await _call("invariant", subject.invariant, self._backend, **extras), subject.invariant)
        except Exception as error:
            self._failure = error
        finally:
            stand_in.reset(playing)

    async def _extra(self, name: str) -> Any:
        if name == "state":
            scope = await self.process.agent._lifecycle.look(self._run_id)
            return states.load(scope.conversation.state, scope.first_state_type)
        return list[Any](self._approved if name == "approved" else self._entries)


def _judge(verdict: object, invariant: Callable[..., Any]) -> None:
    if verdict is False:
        raise AssertionError(f"{getattr(invariant, '__name__', 'The invariant')} returned False.")
    if verdict is not None and verdict is not True:
        raise DefinitionError(f"An invariant asserts, or returns a bool. This one returned {clip(repr(verdict), 80)}.")


async def _call(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return await invoke(function, *args, **kwargs)
    except Exception as error:
        if name == "invariant" and isinstance(error, AssertionError):
            raise
        raise SekishoError(f"The fuzzer's {name}= raised {_described(error)}") from error


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"

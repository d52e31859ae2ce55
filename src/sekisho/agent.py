"""An agent: its configuration, and every way to run it."""

import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, Literal, TypeAlias, TypedDict, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from sekisho import assistant, background, subagent
from sekisho.answers import Answers
from sekisho.concurrency import block_on, events_of
from sekisho.configure import configure, listed
from sekisho.context.view import Policy
from sekisho.errors import DefinitionError
from sekisho.fan_out import fan_out
from sekisho.handoff import handoff
from sekisho.harness.budget import Budget, shared
from sekisho.harness.hooks import Harness
from sekisho.journal import Journal, open_journal
from sekisho.loop.loop import run_to_result
from sekisho.models import Model, resolve
from sekisho.partial import Partial, PartialReader
from sekisho.result import Result
from sekisho.run import lifecycle
from sekisho.run.account import Account
from sekisho.run.config import Approver, Observer
from sekisho.run.lifecycle import Lifecycle
from sekisho.run.start import NewRun
from sekisho.tools.context import Context
from sekisho.tools.contract import Terms, Tool, ToolLike, to_tool
from sekisho.transcript import Delta, Entry, File, Message, Printed, Usage

T = TypeVar("T", default=Any)
Out = TypeVar("Out", default=Any, covariant=True)
State = TypeVar("State", default=Any, covariant=True)
Events: TypeAlias = AsyncIterator[Entry | Delta | Printed | Result[Out, State]]
Drafts: TypeAlias = AsyncIterator[Entry | Delta | Printed | Partial[Out] | Result[Out, State]]


class RunOptions(TypedDict, total=False):
    """The arguments of a run, which `Agent.run` describes."""

    state: Any
    thread: str | None
    run_id: str | None
    files: Sequence[File]
    deps: Any
    metadata: Mapping[str, str] | None
    history: Sequence[Message] | None


class Agent(Generic[Out, State]):
    """A model, with the tools it may ask for and the rules it is held to. One agent serves concurrent runs.

    Args:
        model: A string such as "openai:gpt-5" or "local", a `Model`, or a list of them to fall back along.
        instructions: Role and principles, or a function from a `Context` to them. Rules belong in contracts and hooks.
        tools: Tools, sandboxes and plain functions.
        harness: Rules that span tools.
        context: View policies, applied in order.
        budget: What one run may spend.
        journal: A path or a postgresql:// URL. Left out, threads are kept in memory.
        output: The type of answers, where a run names none.
        state: A pydantic model, dataclass or TypedDict class for the state. Left out, it is a dict of JSON data.
        first_tool: A tool that runs before any other in every run.
        approver: Answers each `Pending` in place, as `resume` would, or returns None to pause after all.
        observers: Functions that are told each run id and entry as it is added. They must be quick.
        retries: How often in a row a reply can be sent back, for its form or by a verifier.
        hook_timeout: Seconds that a guard or hook may take.
        name: Shown in transcripts and traces.
        handoffs: Agents that it can hand the conversation to. A name stands for one that is defined later.
    """

    def __init__(
        self,
        model: str | Model | Sequence[str | Model],
        *,
        instructions: str | Callable[[Context], str | Awaitable[str]] = "",
        tools: Iterable[ToolLike | Callable[..., Any]] = (),
        harness: Iterable[Harness] = (),
        context: Iterable[Policy] = (),
        budget: Budget | None = None,
        journal: Journal | str | os.PathLike[str] | None = None,
        output: TypeForm[Out] | None = None,
        state: type[State] | None = None,
        first_tool: Tool | str | None = None,
        approver: Approver | None = None,
        observers: Iterable[Observer] = (),
        retries: int = 3,
        hook_timeout: float = 30.0,
        name: str = "agent",
        handoffs: "Iterable[Agent | Tool | str]" = (),
    ) -> None:
        self._given: dict[str, Any] = {
            "model": resolve(model),
            "instructions": "" if instructions is None else instructions,
            "tools": list(map(to_tool, listed(tools))),
            "handoffs": list(map(_handoff_tool, listed(handoffs))),
            "harness": listed(harness),
            "context": listed(context),
            "budget": budget or Budget(),
            "journal": open_journal(journal),
            "output": output,
            "state": None if state is dict else state,
            "first_tool": first_tool,
            "approver": approver,
            "observers": listed(observers),
            "retries": retries,
            "hook_timeout": hook_timeout,
            "name": name,
        }
        self._lifecycle = Lifecycle(configure(self._given), self.journal, output)

    @property
    def name(self) -> str:
        return self._lifecycle.config.name

    @property
    def model(self) -> Model:
        return self._lifecycle.config.model

    @property
    def instructions(self) -> str:
        """Empty where they are a function."""
        return self._lifecycle.config.instructions

    @property
    def tools(self) -> Sequence[Tool]:
        """Its own tools, then those that its harness and policies bring."""
        return tuple(self._lifecycle.config.tools.values())

    @property
    def harness(self) -> Sequence[Harness]:
        return tuple(self._given["harness"])

    @property
    def context(self) -> Sequence[Policy]:
        return tuple(self._given["context"])

    @property
    def budget(self) -> Budget:
        return self._lifecycle.config.budget

    @property
    def journal(self) -> Journal:
        return self._given["journal"]  # type: ignore[no-any-return]

    def replace(self, **changes: Any) -> "Agent":
        """A copy with some of the constructor's arguments changed. It shares this agent's journal unless given one."""
        return Agent(**self._given | changes)

    @overload
    def run(self, prompt: str, *, output: None = None, **options: Unpack[RunOptions]) -> Result[Out, State]: ...
    @overload
    def run(self, prompt: str, *, output: TypeForm[T], **options: Unpack[RunOptions]) -> Result[T, State]: ...
    def run(
        self,
        prompt: str,
        *,
        state: Any = None,
        thread: str | None = None,
        run_id: str | None = None,
        output: Any = None,
        files: Sequence[File] = (),
        deps: Any = None,
        metadata: Mapping[str, str] | None = None,
        history: Sequence[Message] | None = None,
    ) -> Result[Any, State]:
        """Answer a prompt. This blocks, and also works inside a running event loop.

        Args:
            state: Laid over the state that the thread holds. A dict sets its keys; an object sets every field.
            thread: A conversation to continue or begin.
            run_id: Makes the call safe to repeat: a run with this id is resumed, not started again.
            output: The type of the answer.
            files: The model sees the images among them, and the agent's sandboxes get a copy of each.
            deps: Live objects and secrets, as `ctx.deps`. They are never stored, so give them again to `resume`.
            metadata: Text by which the journal can find the run, laid over that of the thread's earlier runs.
            history: Earlier messages from elsewhere, for a new thread. Calls in them count for no guard.
        """
        return block_on(self._run(NewRun(prompt, state, thread, run_id, output, files, deps, metadata, history)))

    @overload
    async def arun(self, prompt: str, *, output: None = None, **options: Unpack[RunOptions]) -> Result[Out, State]: ...
    @overload
    async def arun(self, prompt: str, *, output: TypeForm[T], **options: Unpack[RunOptions]) -> Result[T, State]: ...
    async def arun(
        self,
        prompt: str,
        *,
        state: Any = None,
        thread: str | None = None,
        run_id: str | None = None,
        output: Any = None,
        files: Sequence[File] = (),
        deps: Any = None,
        metadata: Mapping[str, str] | None = None,
        history: Sequence[Message] | None = None,
    ) -> Result[Any, State]:
        return await self._run(NewRun(prompt, state, thread, run_id, output, files, deps, metadata, history))

    @overload
    def stream(
        self, prompt: str, *, printed: bool = False, output: None = None, **options: Unpack[RunOptions]
    ) -> Events[Out, State]: ...
    @overload
    def stream(
        self, prompt: str, *, printed: bool = False, output: TypeForm[T], **options: Unpack[RunOptions]
    ) -> Events[T, State]: ...
    @overload
    def stream(
        self, prompt: str, *, partial: bool, printed: bool = False, output: None = None, **options: Unpack[RunOptions]
    ) -> Drafts[Out, State]: ...
    @overload
    def stream(
        self, prompt: str, *, partial: bool, printed: bool = False, output: TypeForm[T], **options: Unpack[RunOptions]
    ) -> Drafts[T, State]: ...
    def stream(
        self,
        prompt: str,
        *,
        state: Any = None,
        thread: str | None = None,
        run_id: str | None = None,
        output: Any = None,
        files: Sequence[File] = (),
        deps: Any = None,
        metadata: Mapping[str, str] | None = None,
        history: Sequence[Message] | None = None,
        partial: bool = False,
        printed: bool = False,
    ) -> Drafts[Any, State]:
        """Run, yielding each entry and each `Delta` of text, and last the `Result`. Closing it cancels the run.

        With `partial`, a typed answer is also yielded as a `Partial` while it is being written. With `printed`, what a
        sandbox prints is yielded as `Printed`, before any hook has seen it.
        """
        new = NewRun(prompt, state, thread, run_id, output, files, deps, metadata, history)
        return _events(functools.partial(self._lifecycle.start, new), partial, printed)

    @overload
    def resume(
        self, run_id: str, decisions: Answers | None = None, *, output: None = None, deps: Any = None
    ) -> Result[Out, State]: ...
    @overload
    def resume(
        self, run_id: str, decisions: Answers | None = None, *, output: TypeForm[T], deps: Any = None
    ) -> Result[T, State]: ...
    def resume(
        self, run_id: str, decisions: Answers | None = None, *, output: Any = None, deps: Any = None
    ) -> Result[Any, State]:
        """Go on with a run that paused, failed, crashed or was cancelled. For one that is over, give its result.

        `decisions` has an answer, such as `Approve()`, under the `id` of each `Pending` that it answers. Sending one
        again changes nothing. A boolean under a call's id answers whatever that call is asking, unless it asks a role.
        An answer to a question that was left open begins a new run of the thread, whose result this gives.
        """
        return block_on(self._resume(run_id, decisions, output, deps))

    @overload
    async def aresume(
        self, run_id: str, decisions: Answers | None = None, *, output: None = None, deps: Any = None
    ) -> Result[Out, State]: ...
    @overload
    async def aresume(
        self, run_id: str, decisions: Answers | None = None, *, output: TypeForm[T], deps: Any = None
    ) -> Result[T, State]: ...
    async def aresume(
        self, run_id: str, decisions: Answers | None = None, *, output: Any = None, deps: Any = None
    ) -> Result[Any, State]:
        return await self._resume(run_id, decisions, output, deps)

    def stream_resume(
        self,
        run_id: str,
        decisions: Answers | None = None,
        *,
        output: Any = None,
        deps: Any = None,
        printed: bool = False,
    ) -> Events[Out, State]:
        opener = functools.partial(self._lifecycle.resume, run_id, decisions, output, deps)
        return _events(opener, partial=False, printed=printed)

    async def start(self, prompt: str, *, output: Any = None, **options: Unpack[RunOptions]) -> str:
        """Begin a run that goes on whether or not anyone listens, and give its id. The arguments are those of `run`.

        It returns once the start is saved, so a busy thread or a mistake is raised here.
        """
        new = NewRun(prompt, output=output, **options)
        if (running := background.under_way(self.journal, new.run_id)) and running.scope:
            new.check_is(running.scope.run.thread, running.scope.ledger)
            return running.scope.run.id
        return await background.begin(self.journal, functools.partial(self._lifecycle.start, new))

    async def start_resume(self, run_id: str, decisions: Answers | None = None, *, deps: Any = None) -> str:
        """`resume` in the background, as `start` is `run`. It gives the id of the run to follow."""
        opener = functools.partial(self._lifecycle.resume, run_id, decisions, None, deps)
        return await background.begin(self.journal, opener)

    def follow(self, run_id: str, after: int = 0) -> AsyncIterator[tuple[int, Entry | Delta | Result[Out, State]]]:
        """Yield a run's saved entries past the position `after`, each with its own, and last the `Result`.

        Any process can follow a run. The one that is running it also yields each `Delta`. If the run fails or is
        cancelled, this raises `SekishoError`.
        """
        return background.follow(self._lifecycle, run_id, after)

    async def cancel(self, run_id: str, *, grace: float = 20.0) -> None:
        """Stop a run that is paused, or that this process began with `start`. A write gets `grace` seconds to end."""
        await background.stop(self._lifecycle, grace, run_id)
        async with self._lifecycle.hold(run_id) as scope:
            lifecycle.cancel(scope)

    async def stop(self, *, grace: float = 20.0) -> None:
        """For a shutdown: stop, between writes, all the runs that `start` began here. They can be resumed."""
        await background.stop(self._lifecycle, grace)

    def fork(self, run_id: str, *, step: int) -> str:
        """Copy a run as it stood before its `step`-th request, into a new thread. Resume the id that this returns."""
        return block_on(self.afork(run_id, step=step))

    async def afork(self, run_id: str, *, step: int) -> str:
        return await self._lifecycle.fork(run_id, step)

    def map(
        self,
        prompts: Iterable[str | Mapping[str, Any]],
        *,
        concurrency: int = 8,
        budget: Budget | None = None,
        state: Any = None,
        output: TypeForm[T] | None = None,
        on_result: Callable[[int, Result[T] | Exception], object] | None = None,
        deps: Any = None,
        metadata: Mapping[str, str] | None = None,
    ) -> list[Result[T] | Exception]:
        """One run for each prompt, giving its result or its error, in order.

        In place of a prompt, a dict of `run`'s arguments gives one run its own `state`, `deps` or `metadata`. All draw
        on `budget`, by default the agent's tokens, dollars and seconds; steps are shared only if `budget` names them.
        `on_result` is told each index and outcome as it comes.
        """
        options: dict[str, Any] = {"state": state, "output": output, "deps": deps, "metadata": metadata}
        return block_on(self.amap(prompts, concurrency=concurrency, budget=budget, on_result=on_result, **options))

    async def amap(
        self,
        prompts: Iterable[str | Mapping[str, Any]],
        *,
        concurrency: int = 8,
        budget: Budget | None = None,
        state: Any = None,
        output: TypeForm[T] | None = None,
        on_result: Callable[[int, Result[T] | Exception], object] | None = None,
        deps: Any = None,
        metadata: Mapping[str, str] | None = None,
    ) -> list[Result[T] | Exception]:
        account = Account(shared(budget) if budget else replace(self.budget, steps=None), None, Usage())
        account.check_prices(self._lifecycle.config.models())
        options = {"state": state, "output": output, "deps": deps, "metadata": metadata}
        return await fan_out(functools.partial(self._run, account=account), prompts, options, concurrency, on_result)

    def as_handoff(self, *, summary: str = "", **terms: Unpack[Terms]) -> Tool:
        """The tool that `handoffs=` makes of this agent, for when it needs a summary, a usage or guards."""
        return handoff(self._lifecycle.config, summary, terms)

    def as_tool(
        self,
        *,
        name: str = "",
        summary: str = "",
        input: Any = str,
        output: Any = None,
        state: Literal["shared", "private"] = "shared",
        **terms: Unpack[Terms],
    ) -> Tool:
        """This agent as a tool, with a context of its own. Its one argument, `task`, has the type `input`.

        It runs under its caller's harness, budget and journal as well as its own harness and budget. A private state
        starts as a copy of the caller's.
        """
        if state not in ("shared", "private"):
            raise DefinitionError(f'Tool {name}: state must be "shared" or "private".')
        if not summary.strip():
            raise DefinitionError("An agent needs a summary to be a tool. Pass agent.as_tool(name=..., summary=...).")
        config = replace(self._lifecycle.config, name=name or self.name)
        output = self._lifecycle.output if output is None else output
        return subagent.delegate(config, config.name, summary, input, output, state == "shared", terms)

    def quarantine(self, source: ToolLike, *, name: str, summary: str, output: Any, **terms: Unpack[Terms]) -> Tool:
        """A tool that has this agent answer a `question` about what `source` returns, without labelling its caller.

        The agent must have no tools, and `output` must be made of booleans, numbers and enums.
        """
        return subagent.quarantine(self._lifecycle.config, to_tool(source), name, summary, output, terms)

    def implement(self, protocol: TypeForm[T], *, state: Any = None, thread: str | None = None, deps: Any = None) -> T:
        """An object whose methods this agent answers. Docstrings are the prompts, and return types the outputs."""
        if not isinstance(protocol, type):
            raise DefinitionError(f"implement takes a Protocol class, not {protocol!r}.")
        return assistant.implement(protocol, functools.partial(self.arun, state=state, deps=deps), thread)  # type: ignore[no-any-return]

    async def _run(self, new: NewRun, account: Account | None = None) -> Result[Any, Any]:
        async with self._lifecycle.start(new, account=account) as scope:
            return await run_to_result(scope)

    async def _resume(self, run_id: str, answers: Answers | None, output: Any, deps: Any) -> Result[Any, Any]:
        async with self._lifecycle.resume(run_id, answers, output, deps) as scope:
            return await run_to_result(scope)


def _events(opener: background.Opener, partial: bool, printed: bool) -> AsyncIterator[Any]:
    async def work(emit: Callable[[object], None]) -> Result[Any, Any]:
        def report(event: Entry | Delta | Printed | Partial) -> None:
            if printed or not isinstance(event, Printed):
                emit(event)

        async with opener(report) as scope:
            if partial:
                scope.run.listener = PartialReader(scope.output, report)
            return await run_to_result(scope)

    return events_of(work)


def _handoff_tool(target: object) -> Tool:
    if isinstance(target, Agent):
        return target.as_handoff()
    if isinstance(target, str):
        return handoff(target, "", {})
    if isinstance(target, Tool) and target._handoff:
        return target
    raise DefinitionError(f"handoffs= takes agents, their names, or what as_handoff() gives, not {target!r}.")

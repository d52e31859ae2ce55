"""An agent: its configuration, and every way to run it."""

import asyncio
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

from typing_extensions import TypeForm, TypeVar

from sekisho import assistant, subagent
from sekisho.concurrency import block_on, events_of
from sekisho.context.view import Policy
from sekisho.errors import DefinitionError
from sekisho.harness.budget import Account, Budget, shared
from sekisho.harness.frame import Setup
from sekisho.harness.hooks import Harness
from sekisho.harness.output import output_for
from sekisho.harness.run import Approver, Observer
from sekisho.journal import Journal, open_journal
from sekisho.models import Model, resolve
from sekisho.result import Result
from sekisho.runner import Runner
from sekisho.tools.contract import Terms, Tool, ToolLike, to_tool
from sekisho.transcript import Delta, Entry, File, Usage

T = TypeVar("T", default=Any)
Event = Entry | Delta | Result[Any]


class Agent:
    """A model, with the tools it may ask for and the rules it is held to. One agent serves concurrent runs.

    Args:
        model: A string such as "openai:gpt-5" or "local", a `Model`, or a list of them to fall back along.
        instructions: Role and principles. Rules belong in contracts and hooks.
        tools: Tools, sandboxes and plain functions.
        harness: Rules that span tools.
        context: View policies, applied in order.
        budget: What one run may spend.
        journal: A path or a postgresql:// URL. Left out, threads are kept in memory.
        output: The type of answers, where a run names none.
        state: A pydantic model, dataclass or TypedDict class for the state. Left out, it is a dict of JSON data.
        first_tool: A tool that runs before any other in every run.
        approver: Decides on approvals in place: True, False, or None to pause after all.
        observers: Functions that are told each run id and entry as it is added. They must be quick.
        retries: How often in a row a reply can be sent back, for its form or by a verifier.
        hook_timeout: Seconds that a guard or hook may take.
        name: Shown in transcripts and traces.
    """

    def __init__(
        self,
        model: str | Model | Sequence[str | Model],
        *,
        instructions: str = "",
        tools: Iterable[ToolLike | Callable[..., Any]] = (),
        harness: Iterable[Harness] = (),
        context: Iterable[Policy] = (),
        budget: Budget | None = None,
        journal: Journal | str | os.PathLike[str] | None = None,
        output: Any = None,
        state: type | None = None,
        first_tool: Tool | str | None = None,
        approver: Approver | None = None,
        observers: Iterable[Observer] = (),
        retries: int = 3,
        hook_timeout: float = 30.0,
        name: str = "agent",
    ) -> None:
        own, rules, policies = [to_tool(each) for each in _listed(tools)], _listed(harness), _listed(context)
        _check_parts(rules, policies, state)
        self._given: dict[str, Any] = {
            "model": resolve(model),
            "instructions": instructions,
            "tools": own,
            "harness": rules,
            "context": policies,
            "budget": budget or Budget(),
            "journal": open_journal(journal),
            "output": output,
            "state": state,
            "first_tool": first_tool,
            "approver": approver,
            "observers": _listed(observers),
            "retries": retries,
            "hook_timeout": hook_timeout,
            "name": name,
        }
        output_for(output)
        self._runner = Runner(_setup(**self._given), self.journal, output)

    @property
    def name(self) -> str:
        return self._runner.setup.name

    @property
    def model(self) -> Model:
        return self._runner.setup.model

    @property
    def instructions(self) -> str:
        return self._runner.setup.instructions

    @property
    def tools(self) -> Sequence[Tool]:
        """Its own tools, then those that its harness and policies bring."""
        return tuple(self._runner.setup.tools.values())

    @property
    def harness(self) -> Sequence[Harness]:
        return tuple(self._given["harness"])

    @property
    def context(self) -> Sequence[Policy]:
        return tuple(self._given["context"])

    @property
    def budget(self) -> Budget:
        return self._runner.setup.budget

    @property
    def journal(self) -> Journal:
        return self._given["journal"]  # type: ignore[no-any-return]

    def replace(self, **changes: Any) -> "Agent":
        """A copy with some of the constructor's arguments changed. It shares this agent's journal unless given one."""
        return Agent(**self._given | changes)

    def run(
        self,
        prompt: str,
        *,
        state: Any = None,
        thread: str | None = None,
        run_id: str | None = None,
        output: TypeForm[T] | None = None,
        files: Sequence[File] = (),
    ) -> Result[T]:
        """Answer a prompt. This blocks, and also works inside a running event loop.

        Args:
            state: Laid over the state that the thread holds.
            thread: A conversation to continue or begin.
            run_id: Makes the call safe to repeat: a run that has this id is gone on with, not started again.
            output: The type of the answer.
            files: The model sees the images among them, and the agent's sandboxes get a copy of each.
        """
        return block_on(self.arun(prompt, state=state, thread=thread, run_id=run_id, output=output, files=files))

    async def arun(
        self,
        prompt: str,
        *,
        state: Any = None,
        thread: str | None = None,
        run_id: str | None = None,
        output: TypeForm[T] | None = None,
        files: Sequence[File] = (),
    ) -> Result[T]:
        return await self._runner.start(prompt, state=state, thread=thread, run_id=run_id, output=output, files=files)

    def stream(
        self,
        prompt: str,
        *,
        state: Any = None,
        thread: str | None = None,
        run_id: str | None = None,
        output: Any = None,
        files: Sequence[File] = (),
    ) -> AsyncIterator[Event]:
        """Run, yielding each entry and each `Delta` of text, and last the `Result`. Closing it cancels the run."""
        return events_of(
            lambda listener: self._runner.start(
                prompt, state=state, thread=thread, run_id=run_id, output=output, files=files, listener=listener
            )
        )

    def resume(
        self, run_id: str, decisions: Mapping[str, bool] | None = None, *, output: TypeForm[T] | None = None
    ) -> Result[T]:
        """Go on with a run that paused, failed, crashed or was cancelled. For one that is over, give its result.

        `decisions` is by call id. For an approval, True lets the call run. For an uncertain write, True says that it
        took effect, and False that it did not, so that it runs again.
        """
        return block_on(self.aresume(run_id, decisions, output=output))

    async def aresume(
        self, run_id: str, decisions: Mapping[str, bool] | None = None, *, output: TypeForm[T] | None = None
    ) -> Result[T]:
        return await self._runner.resume(run_id, decisions or {}, output)

    def stream_resume(
        self, run_id: str, decisions: Mapping[str, bool] | None = None, *, output: Any = None
    ) -> AsyncIterator[Event]:
        return events_of(lambda listener: self._runner.resume(run_id, decisions or {}, output, listener))

    def fork(self, run_id: str, *, step: int) -> str:
        """Copy a run as it stood before its `step`-th request, into a new thread. Resume the id that this returns."""
        return block_on(self.afork(run_id, step=step))

    async def afork(self, run_id: str, *, step: int) -> str:
        return await self._runner.fork(run_id, step)

    def map(
        self,
        prompts: Iterable[str],
        *,
        concurrency: int = 8,
        budget: Budget | None = None,
        state: Any = None,
        output: TypeForm[T] | None = None,
        on_result: Callable[[int, Result[T] | Exception], object] | None = None,
    ) -> list[Result[T] | Exception]:
        """One run for each prompt, giving its result or its error, in order.

        All draw on `budget`, by default the agent's tokens, dollars and seconds; steps are shared only if `budget`
        names them. `on_result` is told each index and outcome as it comes.
        """
        options: dict[str, Any] = {"state": state, "output": output, "on_result": on_result}
        return block_on(self.amap(prompts, concurrency=concurrency, budget=budget, **options))

    async def amap(
        self,
        prompts: Iterable[str],
        *,
        concurrency: int = 8,
        budget: Budget | None = None,
        state: Any = None,
        output: TypeForm[T] | None = None,
        on_result: Callable[[int, Result[T] | Exception], object] | None = None,
    ) -> list[Result[T] | Exception]:
        if concurrency < 1 or isinstance(prompts, str):
            raise DefinitionError("map takes a list of prompts, and a concurrency of 1 or more.")
        account = Account(shared(budget) if budget else replace(self.budget, steps=None), None, Usage())
        account.check_prices(self._runner.setup.models())
        waiting = enumerate(prompts)
        outcomes: dict[int, Result[T] | Exception] = {}

        async def work() -> None:
            for index, prompt in waiting:
                try:
                    outcomes[index] = await self._runner.start(prompt, state=state, output=output, account=account)
                except Exception as error:
                    outcomes[index] = error
                if on_result:
                    on_result(index, outcomes[index])

        async with asyncio.TaskGroup() as workers:
            for _ in range(concurrency):
                workers.create_task(work())
        return [outcomes[index] for index in range(len(outcomes))]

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
        setup = replace(self._runner.setup, name=name or self.name)
        output = self._runner.output if output is None else output
        return subagent.delegate(setup, setup.name, summary, input, output, state == "shared", terms)

    def quarantine(self, source: ToolLike, *, name: str, summary: str, output: Any, **terms: Unpack[Terms]) -> Tool:
        """A tool that has this agent answer a `question` about what `source` returns, without labelling its caller.

        The agent must have no tools, and `output` must be made of booleans, numbers and enums.
        """
        return subagent.quarantine(self._runner.setup, to_tool(source), name, summary, output, terms)

    def implement(self, protocol: TypeForm[T], *, state: Any = None, thread: str | None = None) -> T:
        """An object whose methods this agent answers. Docstrings are the prompts, and return types the outputs."""
        if not isinstance(protocol, type):
            raise DefinitionError(f"implement takes a Protocol class, not {protocol!r}.")
        return assistant.implement(protocol, functools.partial(self.arun, state=state), thread)  # type: ignore[no-any-return]


def _listed(parts: Any) -> list[Any]:
    """Leaving out the brackets around a single one is an easy slip, with only one meaning."""
    return list(parts) if isinstance(parts, Iterable) else [parts]


def _check_parts(harness: list[Any], policies: list[Any], state: Any) -> None:
    for each in harness:
        if not isinstance(each, Harness):
            raise DefinitionError(f"harness= takes instances of Harness subclasses, such as Flow(), not {each!r}.")
        if callable(each):
            raise DefinitionError(f"{type(each).__name__} is a view policy too, so it goes in context=.")
    for each in policies:
        if not callable(each) or isinstance(each, type):
            raise DefinitionError(f"context= takes policies, such as Window(messages=10), not {each!r}.")
    if state is not None and not isinstance(state, type):
        raise DefinitionError("Agent(state=...) takes a class. Give the values to run(state=...).")


def _setup(*, tools: list[Tool], harness: list[Harness], context: list[Any], **given: Any) -> Setup:
    first = given["first_tool"]
    brought = [each for part in (*harness, *context) for each in getattr(part, "tools", ())]
    by_name: dict[str, Tool] = {}
    for each in (*tools, *([first] if isinstance(first, Tool) else ()), *brought):
        if by_name.setdefault(each.name, each) is not each:
            raise DefinitionError(f"Two tools are named {each.name}. Rename one with .replace(name=...).")
    if isinstance(first, str) and first not in by_name:
        raise DefinitionError(f"first_tool is {first}, but the agent has no such tool.")
    return Setup(
        tools=by_name,
        harness=(*harness, *(each for each in context if isinstance(each, Harness))),
        policies=context,
        state_type=given["state"],
        first_tool=by_name[first] if isinstance(first, str) else first,
        **{key: value for key, value in given.items() if key not in ("state", "first_tool", "journal", "output")},
    )

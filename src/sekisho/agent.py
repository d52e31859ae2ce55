"""An agent: its configuration, and every way to run it."""

import asyncio
import functools
import inspect
import os
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

from typing_extensions import TypeForm, TypeVar

from sekisho import assistant, subagent
from sekisho.answers import Answers
from sekisho.concurrency import block_on, events_of, is_async
from sekisho.context.view import Policy
from sekisho.errors import DefinitionError
from sekisho.harness.budget import Budget, shared
from sekisho.harness.hooks import Harness
from sekisho.journal import Journal, open_journal
from sekisho.loop.loop import run_to_result
from sekisho.models import Model, resolve
from sekisho.result import Result
from sekisho.run.account import Account
from sekisho.run.config import AgentConfig, Approver, Observer
from sekisho.run.lifecycle import Lifecycle, NewRun, resume
from sekisho.run.output import output_for
from sekisho.run.run import Listener
from sekisho.run.state import check_type
from sekisho.text import clip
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
        approver: Answers each `Pending` in place, as `resume` would, or returns None to pause after all.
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
        _check_parts(rules, policies)
        self._given: dict[str, Any] = {
            "model": resolve(model),
            "instructions": "" if instructions is None else instructions,
            "tools": own,
            "harness": rules,
            "context": policies,
            "budget": budget or Budget(),
            "journal": open_journal(journal),
            "output": output,
            "state": None if state is dict else state,
            "first_tool": first_tool,
            "approver": approver,
            "observers": _listed(observers),
            "retries": retries,
            "hook_timeout": hook_timeout,
            "name": name,
        }
        _check_settings(**self._given)
        self._lifecycle = Lifecycle(_config(**self._given), self.journal, output)

    @property
    def name(self) -> str:
        return self._lifecycle.config.name

    @property
    def model(self) -> Model:
        return self._lifecycle.config.model

    @property
    def instructions(self) -> str:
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
        return await self._run(NewRun(prompt, state, thread, run_id, output, files))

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
        return events_of(functools.partial(self._run, NewRun(prompt, state, thread, run_id, output, files)))

    def resume(self, run_id: str, decisions: Answers | None = None, *, output: TypeForm[T] | None = None) -> Result[T]:
        """Go on with a run that paused, failed, crashed or was cancelled. For one that is over, give its result.

        `decisions` has an answer, such as `Approve()`, under the `id` of each `Pending` that it answers. Sending one
        again changes nothing. A boolean under a call's id answers whatever that call is asking, unless it asks a role.
        """
        return block_on(self.aresume(run_id, decisions, output=output))

    async def aresume(
        self, run_id: str, decisions: Answers | None = None, *, output: TypeForm[T] | None = None
    ) -> Result[T]:
        return await self._resume(run_id, decisions, output)

    def stream_resume(
        self, run_id: str, decisions: Answers | None = None, *, output: Any = None
    ) -> AsyncIterator[Event]:
        return events_of(functools.partial(self._resume, run_id, decisions, output))

    def fork(self, run_id: str, *, step: int) -> str:
        """Copy a run as it stood before its `step`-th request, into a new thread. Resume the id that this returns."""
        return block_on(self.afork(run_id, step=step))

    async def afork(self, run_id: str, *, step: int) -> str:
        return await self._lifecycle.fork(run_id, step)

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
        account.check_prices(self._lifecycle.config.models())
        waiting = enumerate(prompts)
        outcomes: dict[int, Result[T] | Exception] = {}

        async def work() -> None:
            for index, prompt in waiting:
                try:
                    outcomes[index] = await self._run(NewRun(prompt, state, output=output), account=account)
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
        config = replace(self._lifecycle.config, name=name or self.name)
        output = self._lifecycle.output if output is None else output
        return subagent.delegate(config, config.name, summary, input, output, state == "shared", terms)

    def quarantine(self, source: ToolLike, *, name: str, summary: str, output: Any, **terms: Unpack[Terms]) -> Tool:
        """A tool that has this agent answer a `question` about what `source` returns, without labelling its caller.

        The agent must have no tools, and `output` must be made of booleans, numbers and enums.
        """
        return subagent.quarantine(self._lifecycle.config, to_tool(source), name, summary, output, terms)

    def implement(self, protocol: TypeForm[T], *, state: Any = None, thread: str | None = None) -> T:
        """An object whose methods this agent answers. Docstrings are the prompts, and return types the outputs."""
        if not isinstance(protocol, type):
            raise DefinitionError(f"implement takes a Protocol class, not {protocol!r}.")
        return assistant.implement(protocol, functools.partial(self.arun, state=state), thread)  # type: ignore[no-any-return]

    async def _run(self, new: NewRun, listener: Listener | None = None, account: Account | None = None) -> Result[Any]:
        async with self._lifecycle.start(new, listener, account) as scope:
            return await run_to_result(scope)

    async def _resume(
        self, run_id: str, answers: Answers | None, output: Any, listener: Listener | None = None
    ) -> Result[Any]:
        async with self._lifecycle.hold(run_id, output, listener) as scope:
            resume(scope, answers)
            return await run_to_result(scope)


def _listed(parts: Any) -> list[Any]:
    """Leaving out the brackets around a single one is an easy slip, with only one meaning."""
    if parts is None:
        return []
    return list(parts) if isinstance(parts, Iterable) and not isinstance(parts, str) else [parts]


def _check_parts(harness: list[Any], policies: list[Any]) -> None:
    for each in harness:
        if not isinstance(each, Harness):
            raise DefinitionError(f"harness= takes instances of Harness subclasses, such as Flow(), not {each!r}.")
        if callable(each):
            raise DefinitionError(f"{type(each).__name__} is a view policy too, so it goes in context=.")
    for each in policies:
        if not callable(each) or isinstance(each, type):
            raise DefinitionError(f"context= takes policies, such as Window(messages=10), not {each!r}.")


def _check_settings(**given: Any) -> None:
    """Each of these would otherwise fail in the middle of a run, or do nothing in silence."""
    retries, timeout, approver = given["retries"], given["hook_timeout"], given["approver"]
    takes = {
        "instructions": ("text", isinstance(given["instructions"], str)),
        "name": ("text", isinstance(given["name"], str)),
        "budget": ("a Budget, such as Budget(tokens=100_000)", isinstance(given["budget"], Budget)),
        "retries": ("a number, 0 or more", isinstance(retries, int | float) and retries >= 0),
        "hook_timeout": ("seconds, above 0", isinstance(timeout, int | float) and timeout > 0),
        "first_tool": ("a tool made with @tool, or its name", isinstance(given["first_tool"], Tool | str | None)),
        "approver": ("a function of one Pending", approver is None or _takes(approver, 1)),
        "observers": (
            "plain functions of a run id and an entry",
            all(_takes(each, 2) and not is_async(each) for each in given["observers"]),
        ),
        "context": ("functions of a view and a Context", all(_takes(each, 2) for each in given["context"])),
    }
    for name, (what, holds) in takes.items():
        if not holds:
            raise DefinitionError(f"{name}= takes {what}, not {clip(repr(given[name]), 200)}.")
    output_for(given["output"])
    if given["state"] is not None:
        check_type(given["state"])


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # A built-in, which has no signature to read.
        pass
    return True


def _config(*, tools: list[Tool], harness: list[Harness], context: list[Any], **given: Any) -> AgentConfig:
    first = given["first_tool"]
    brought = [each for part in (*harness, *context) for each in getattr(part, "tools", ())]
    by_name: dict[str, Tool] = {}
    for each in (*tools, *([first] if isinstance(first, Tool) else ()), *brought):
        if by_name.setdefault(each.name, each) is not each:
            raise DefinitionError(f"Two tools are named {each.name}. Rename one with .replace(name=...).")
    if isinstance(first, str) and first not in by_name:
        raise DefinitionError(f"first_tool is {first}, but the agent has no such tool.")
    return AgentConfig(
        tools=by_name,
        harness=(*harness, *(each for each in context if isinstance(each, Harness))),
        policies=context,
        state_type=given["state"],
        first_tool=by_name[first] if isinstance(first, str) else first,
        **{key: value for key, value in given.items() if key not in ("state", "first_tool", "journal", "output")},
    )

"""Driving runs from a terminal: following their events, and putting to a person whatever they pause on."""

import asyncio
import contextlib
import secrets
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from sekisho import Agent, File, Pending, Result
from sekisho.cli import outputs
from sekisho.cli.agent_spec import AgentSpec
from sekisho.cli.live import LiveView
from sekisho.cli.review import Reviewer
from sekisho.cli.screen import Screen
from sekisho.models import Local
from sekisho.transcript import Delta, Entry, Resumed, Started, ToolResult


class RunDriver:
    """One event loop for all of a command's runs, so that connections last. Ctrl-C cancels just the run under way.

    The files that a run's tools return are saved in `out` however it ends.
    """

    def __init__(self, spec: AgentSpec, screen: Screen, view: LiveView | None, out: Path | None) -> None:
        self.screen, self.reviewer = screen, reviewer_for(spec, screen)
        self.saved: list[Path] = []
        self.run_id = ""  # Of the latest run that began.
        self._view, self._out = view, out
        self._files: list[File] = []
        self._loop = asyncio.Runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.close()

    def start(self, agent: Agent, spec: AgentSpec, prompt: str, **options: Any) -> Result[Any]:
        run_id = new_name()
        if agent.journal.durable:
            spec.save(run_id)
        return self._drive(agent, run_id, agent.stream(prompt, run_id=run_id, **options))

    def resume(self, agent: Agent, run_id: str, decisions: Mapping[str, bool]) -> Result[Any]:
        return self._drive(agent, run_id, agent.stream_resume(run_id, decisions))

    def _drive(self, agent: Agent, run_id: str, events: AsyncIterator[Entry | Delta | Result[Any]]) -> Result[Any]:
        if self._view:
            self._view.model_is_embedded = isinstance(agent.model, Local)
            # A model's first use draws the progress of its download.
            self._view.is_suspended = self._view.model_is_embedded and agent.model.context_window is None
        try:
            result = self._loop.run(self._follow(run_id, events))
            while result.pending and self.reviewer.is_interactive and (decisions := self._decide(result.pending)):
                undecided = len(decisions) < len(result.pending)
                result = self._loop.run(self._follow(run_id, agent.stream_resume(run_id, decisions)))
                if undecided:
                    break
            return result
        finally:
            files, self._files = self._files, []
            self.saved = outputs.save(files, self._out, self.screen) if self._out else []

    async def _follow(self, run_id: str, events: AsyncIterator[Entry | Delta | Result[Any]]) -> Result[Any]:
        # Stdout is for the answer, whatever the agent's own tools print.
        with contextlib.redirect_stdout(sys.stderr):
            try:
                async with contextlib.aclosing(events):  # type: ignore[type-var]
                    while not isinstance(event := await anext(events), Result):
                        if isinstance(event, Started | Resumed):
                            self.run_id = run_id
                        elif isinstance(event, ToolResult):
                            self._files += event.files
                        if self._view:
                            self._view.show(event)
                    return event
            finally:
                if self._view:
                    self._view.stop()

    def _decide(self, waiting: Sequence[Pending]) -> dict[str, bool]:
        """The decisions up to the first call that is left for later."""
        decisions = {}
        for pending in waiting:
            if self.reviewer.is_always_allowed(pending):
                decisions[pending.call.id] = True
            elif (answer := self.reviewer.ask(pending)) is None:
                break
            else:
                decisions[pending.call.id] = answer
                if self._view:
                    self._view.progress.reviewed.add(pending.call.id)
        return decisions


def new_name() -> str:
    """For a run or a thread. It is short enough to type, and never looks like an option."""
    return secrets.token_hex(6)


def reviewer_for(spec: AgentSpec | None, screen: Screen) -> Reviewer:
    if spec is None or spec.coder is None or not Path(spec.folder).is_dir():
        return Reviewer(screen)
    from sekisho.cli.coder import ROUTINE
    from sekisho.toolkit import Workspace

    return Reviewer(screen, Workspace(spec.folder).diff, ROUTINE)

"""A simulated process: the user's agent on a journal in memory, which can die at a save."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import Any

from sekisho.agent import Agent
from sekisho.errors import JournalError
from sekisho.journal import open_journal
from sekisho.journal.base import Writer
from sekisho.run.config import AgentConfig
from sekisho.testing.fuzzing.script import Crash
from sekisho.transcript import Called, Entry, Pending, ToolResult


class Process:
    """It dies where one of `crashes` says. From then on it saves nothing, so no write of its run can start."""

    def __init__(self, agent: Agent, deps: Any, crashes: list[Crash], on_saved: Callable[[Entry], None]) -> None:
        self.journal, self.deps, self.is_alive = open_journal(None), deps, True
        self.agent = agent.replace(journal=self.journal, observers=())
        self.agent._lifecycle.config = _pausing(self.agent._lifecycle.config, {})
        self.cut_short: dict[str, ToolResult | None] = {}  # By call: the result that was lost, or None if it never ran.
        self._crashes, self._on_saved = crashes, on_saved
        self._started: set[str] = set()

    def watch_saves(self) -> None:
        """To be called once the journal holds what the last process left."""
        take = self.journal.writer

        @contextlib.asynccontextmanager
        async def writer(*args: Any, **kwargs: Any) -> AsyncIterator[Writer]:
            async with take(*args, **kwargs) as held:
                append = held.append
                held.append = lambda run_id, entries: self._save(append, run_id, entries)  # type: ignore[method-assign]
                yield held

        self.journal.writer = writer  # type: ignore[method-assign]

    async def _save(self, append: Callable[..., Any], run_id: str, entries: Sequence[Entry]) -> None:
        started = [entry.call for entry in entries if type(entry) is Called]
        self._started.update(call.id for call in started)
        results = [entry for entry in entries if type(entry) is ToolResult and entry.call_id in self._started]
        if self.is_alive and self._strikes([Crash(result.name, "ran") for result in results]):
            self.cut_short |= {result.call_id: result for result in results}
        if self.is_alive:
            await append(run_id, entries)
            for entry in entries:
                self._on_saved(entry)
            moments = [Crash(call.name, "started") for call in started]
            if self._strikes([*moments, *(Crash(result.name, "saved") for result in results)]):
                self.cut_short |= {call.id: None for call in started}
        if not self.is_alive:
            raise JournalError("The fuzzer has ended this process.")

    def _strikes(self, moments: Sequence[Crash]) -> bool:
        if crash := next((each for each in moments if each in self._crashes), None):
            self._crashes.remove(crash)
            self.is_alive = False
        return crash is not None


def _pausing(config: AgentConfig, made: dict[int, AgentConfig]) -> AgentConfig:
    """A copy in which every question pauses the run. Sub-agents inherit that, but hand-offs do not."""
    if id(config) not in made:
        tools = {
            name: replace(tool, _handoff=_pausing(tool._handoff, made))
            if isinstance(tool._handoff, AgentConfig)
            else tool
            for name, tool in config.tools.items()
        }
        first = config.first_tool and tools[config.first_tool.name]
        made[id(config)] = replace(config, tools=tools, first_tool=first, approver=_pause)
    return made[id(config)]


async def _pause(_: Pending) -> None:
    return None

"""How a command made its agent. It is kept for each run, so that `resume` and `replay` can make the agent again.

A spec names code to import. It is therefore kept in the user's own folder and never in a journal, which may be
shared or come from someone else.
"""

import argparse
import dataclasses
import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any, Self

import msgspec

from sekisho import Agent, Context, File
from sekisho.cli import attachments, config, env_file, grants, loading, mcp_servers, places
from sekisho.cli.failure import UsageError, as_usage_error
from sekisho.context import Summarize, View
from sekisho.journal import Journal, open_journal
from sekisho.models import Model, resolve

LIMITS = ("steps", "tokens", "usd", "seconds")
FOLDER = "recipes"  # In the data folder. Released versions wrote there.


class AgentSpec(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """It makes the user's `agent`, or the `coder`, or else the default agent. Paths are relative to `folder`."""

    folder: str
    agent: str = ""
    coder: dict[str, Any] | None = None  # The keywords of `coder`.
    model: str = ""
    files: tuple[str, ...] = ()
    budget: dict[str, Any] = msgspec.field(default_factory=dict)
    compact: bool = False
    journal: str = ""
    sandbox: dict[str, Any] = msgspec.field(default_factory=dict)  # The interpreter's grants.
    mcp: dict[str, config.McpServer] = msgspec.field(default_factory=dict)
    instructions: str = ""
    env_files: tuple[str, ...] = ()

    @classmethod
    def from_args(cls, args: argparse.Namespace, settings: config.Config | None = None) -> Self:
        given, settings = vars(args), settings or config.Config()
        agent = given.get("agent") or ""
        return cls(
            folder=os.getcwd(),
            agent=agent and loading.absolute(agent),
            model=given.get("model") or ("" if agent else settings.default_model),
            files=tuple(given.get("file", ())),
            budget={limit: given[f"max_{limit}"] for limit in LIMITS if given.get(f"max_{limit}")},
            journal=given.get("journal") or "",
            mcp=settings.mcp,
            instructions=given.get("instructions") or "",
            env_files=tuple(os.path.abspath(os.path.expanduser(path)) for path in given.get("env_file", ())),
        )

    @classmethod
    def for_prompts(cls, args: argparse.Namespace) -> Self:
        """The spec of `run` or `chat`. The user's own agent is configured by its code, and by no file."""
        if args.agent and grants.from_flags(args):
            raise UsageError("The sandbox's options are for the default agent. Give yours its grants in its code.")
        settings = config.Config() if args.agent else config.load(Path.cwd())
        return cls.from_args(args, settings).replace(sandbox=grants.asked_for(args, settings))

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def is_same_agent(self, other: Self) -> bool:
        """Whether both make the same agent in the same folder, whatever their options."""
        return (self.folder, self.agent, self.coder is None) == (other.folder, other.agent, other.coder is None)

    @property
    def attached(self) -> list[File]:
        """Read once, since a file may be a pipe."""
        if "attached" not in self.__dict__:
            self.__dict__["attached"] = attachments.read(self.files)
        return list(self.__dict__["attached"])

    def build(self) -> tuple[Agent, Self]:
        """The agent, and a copy of this spec that names the journal which the agent got."""
        for path in filter(os.path.isfile, self.env_files):
            env_file.load(path)
        agent = self._base()
        if self.instructions:
            agent = agent.replace(context=[self._add_instructions, *agent.context])
        location = self.journal or ("" if agent.journal.durable else places.default_journal())
        agent = agent.replace(
            journal=journal_at(location) if location else agent.journal,
            budget=dataclasses.replace(agent.budget, **self.budget),
        )
        # A URL may hold a password, so it is not kept.
        path = "" if not location or "://" in location else os.path.abspath(os.path.expanduser(location))
        return compacting(agent) if self.compact else agent, self.replace(journal=path)

    def _add_instructions(self, view: View, ctx: Context) -> View:
        return view.replace(instructions=f"{view.instructions}\n\n{self.instructions}".lstrip())

    def _base(self) -> Agent:
        if self.agent:
            agent = loading.load_agent(self.agent)
            return agent.replace(model=model_named(self.model)) if self.model else agent
        is_asking = self.coder is None or self.coder["ask"]
        tools = list(mcp_servers.tools_of(self.mcp, ask=is_asking)) if self.mcp else []
        if self.coder is not None:
            from sekisho.cli.coder import coder

            with as_usage_error(ValueError):  # A grant that the sandbox refuses.
                return coder(
                    model_named(self.model), self.folder, guarded_tools=tools, **grants.engine_options(self.coder)
                )
        from sekisho.cli.interpreter import interpreter

        with as_usage_error(ValueError):
            return interpreter(model_named(self.model), self.attached, tools, **grants.engine_options(self.sandbox))

    def save(self, run_id: str) -> None:
        try:
            kept = msgspec.structs.asdict(self) | {"mcp": msgspec.to_builtins(self.mcp)}
            # As ASCII, which can spell a path that is not UTF-8.
            places.private_file(FOLDER, _file_name(run_id)).write_text(json.dumps(kept))
        except OSError as error:
            logging.getLogger("sekisho").warning(
                "The options of this run were not saved, so `resume` will need --agent: %s", error
            )

    @classmethod
    def load(cls, run_id: str) -> Self | None:
        try:
            kept = json.loads((places.data_folder() / FOLDER / _file_name(run_id)).read_bytes())
            return msgspec.convert(kept, cls)
        except (OSError, ValueError):
            return None

    @staticmethod
    def delete(run_id: str) -> None:
        (places.data_folder() / FOLDER / _file_name(run_id)).unlink(missing_ok=True)


def _file_name(run_id: str) -> str:
    return hashlib.sha256(run_id.encode(errors="surrogatepass")).hexdigest()[:32] + ".json"


def model_named(name: str) -> Model:
    with as_usage_error():
        return resolve(name)


def journal_at(location: str) -> Journal:
    with as_usage_error():
        return open_journal(location)


def compacting(agent: Agent) -> Agent:
    """The agent, made to begin each run by summarising all that came before."""
    summarize = Summarize(tokens=1)

    async def compact(view: View, ctx: Context) -> View:
        return await summarize(view, ctx) if view.messages[-1] is view.pinned[0] else view

    return agent.replace(context=[compact, *agent.context])

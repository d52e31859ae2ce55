"""Finding a recorded run, its journal and its agent from a command's RUN argument."""

import argparse
import os
import re
from collections.abc import Sequence
from functools import cached_property

from sekisho import Agent
from sekisho.cli import interpreter, loading, options, places
from sekisho.cli.agent_spec import AgentSpec, journal_at
from sekisho.cli.failure import UsageError
from sekisho.cli.questions import Question, Questions
from sekisho.journal import Journal, RunInfo, open_journal
from sekisho.transcript import Decision, Entry, Finished, Withdrawn


def add_run(parser: argparse.ArgumentParser, *, or_export: bool = True) -> None:
    described = 'the id of a run, "last", or an exported file' if or_export else 'the id of a run, or "last"'
    parser.add_argument("run", metavar="RUN", help=described)


def add_sources(parser: argparse.ArgumentParser) -> None:
    options.add_agent(parser, "the one that made the run")
    options.add_journal(parser)


def source_flags(args: argparse.Namespace, run_id: str) -> list[str]:
    """The --agent and --journal flags that a later command must repeat, because they are not saved with the run."""
    kept, flags = AgentSpec.load(run_id), []
    agent, journal = vars(args).get("agent"), vars(args).get("journal")
    if agent and not (kept and kept.agent == loading.absolute(agent)):
        flags += ["--agent", agent]
    if journal and not (kept and kept.journal):
        has_password = re.search(r"://.*(:.*@|password=)", journal)
        flags += ["--journal", "URL" if has_password else journal]
    return flags


def chosen_journal(args: argparse.Namespace) -> Journal:
    """The journal that a new run with these arguments would go to."""
    if args.agent and not args.journal:
        return AgentSpec.from_args(args).build()[0].journal
    return journal_at(args.journal or places.default_journal())


class RecordedRun:
    """A run that has been made. Its agent's code is imported only if something here needs it."""

    def __init__(self, typed: str, args: argparse.Namespace) -> None:
        self._args, self._given = args, AgentSpec.from_args(args)
        self.run_id = typed
        self.is_export = os.path.isfile(typed)
        if self.is_export:
            self.journal = open_journal(None)
            self.run_id = self.journal.restore(typed).run_id
        elif typed == "last":
            self.journal = self._built.journal if args.agent and not args.journal else chosen_journal(args)
            if not (latest := self.journal.runs(limit=1)):
                raise UsageError("There are no runs yet. Make one with: sekisho run")
            self.run_id = latest[0].run_id

    @cached_property
    def journal(self) -> Journal:
        kept = AgentSpec.load(self.run_id)
        if location := self._args.journal or (kept and kept.journal):
            return journal_at(location)
        if self._args.agent or (kept and kept.agent):
            return self._built.journal
        return journal_at(places.default_journal())

    @cached_property
    def info(self) -> RunInfo:
        return self.journal.info(self.run_id)

    @cached_property
    def transcript(self) -> Sequence[Entry]:
        return self.journal.transcript(self.run_id)

    @property
    def ending(self) -> Finished | None:
        """None for a run that is under way, or that crashed."""
        # The answer to a question that was left open is recorded after the end.
        last = next(each for each in reversed(self.transcript) if not isinstance(each, Decision | Withdrawn))
        return last if isinstance(last, Finished) and not last.parent else None

    @cached_property
    def questions(self) -> Questions:
        """Those of the whole thread, since a later run may have taken the answer to one."""
        return Questions(self.journal.transcript(thread=self.info.thread))

    @property
    def pending(self) -> Sequence[Question]:
        return [each for each in self.questions.open if each.position < len(self.transcript)]

    @property
    def lacks_agent(self) -> bool:
        """A program made the run, and no --agent says where its agent is."""
        return not (self._given.agent or AgentSpec.load(self.run_id) or self.info.agent == interpreter.NAME)

    @property
    def agent(self) -> Agent:
        journal = self.journal
        return self._built.replace(journal=journal)

    @cached_property
    def _built(self) -> Agent:
        try:  # Relative paths, in the spec and in the agent's own code, mean what they meant then.
            os.chdir(self.spec.folder)
        except OSError as error:
            raise UsageError(f"The run was made in {self.spec.folder}: {error.strerror}. Restore it.") from None
        return self.spec.build()[0]

    @cached_property
    def spec(self) -> AgentSpec:
        """The spec that was saved with the run, overridden by this command's flags."""
        given, kept = self._given, AgentSpec.load(self.run_id)
        if given.agent:
            return given.replace(compact=kept.compact, budget=kept.budget | given.budget) if kept else given
        if self.lacks_agent:
            raise UsageError(f"Run {self.run_id} was not made by this command line. Name its agent with --agent.")
        if not kept:
            return given
        return kept.replace(
            model=vars(self._args).get("model") or kept.model,
            files=tuple(map(os.path.abspath, given.files)) or kept.files,
            budget=kept.budget | given.budget,
        )

"""Answers that are remembered until the command ends: `always`, and the refusal of a host."""

import shlex
from collections.abc import Iterable

from sekisho import Approve, Reject
from sekisho.cli import prefixes
from sekisho.cli.mcp_servers import ask_about_server
from sekisho.cli.questions import Question
from sekisho.cli.rules import EDITS, AskAboutHosts, AskFirst

ROUTINE = {(AskFirst.before_tool.__qualname__,), (ask_about_server.__name__,)}
ABOUT_A_HOST = (AskAboutHosts.before_tool.__qualname__,)


class StandingAnswers:
    """`always` applies only where a `ROUTINE` rule alone asked. A write to a git hook is thus asked about each time."""

    def __init__(self, allowed: Iterable[str] = ()) -> None:
        self._prefixes = [tuple(each.split()) for each in allowed]
        self._tools: set[str] = set()
        self._refused_hosts: dict[tuple[str, str], Reject] = {}

    def offer(self, question: Question) -> str:
        """What `always` would cover, or "" if it is not on offer."""
        call = question.call
        if not _is_routine(question):
            return ""
        if call.name == "shell":
            return ", ".join(f"`{shlex.join(each)}`" for each in self._needed(question) or ())
        return "edits" if call.name in EDITS else call.name

    def allow(self, question: Question) -> None:
        if question.call.name == "shell":
            self._prefixes += self._needed(question) or ()
        else:
            self._tools.update(EDITS if question.call.name in EDITS else [question.call.name])

    def remember_rejection(self, question: Question, rejection: Reject) -> None:
        """Remember a refused host. Programs retry, and each retry within one command must not ask again."""
        if question.verdict.by == ABOUT_A_HOST:
            self._refused_hosts[question.verdict.parent, question.call.args["host"]] = rejection

    def answer(self, question: Question, by: str) -> Approve | Reject | None:
        if question.verdict.by == ABOUT_A_HOST:
            return self._refused_hosts.get((question.verdict.parent, question.call.args["host"]))
        if not _is_routine(question):
            return None
        call = question.call
        is_allowed = self._needed(question) == [] if call.name == "shell" else call.name in self._tools
        return Approve(by=by) if is_allowed else None

    def _needed(self, question: Question) -> list[prefixes.Words] | None:
        return prefixes.still_needed(question.call.args["command"], self._prefixes)


def _is_routine(question: Question) -> bool:
    return question.verdict.kind == "approval" and question.verdict.by in ROUTINE

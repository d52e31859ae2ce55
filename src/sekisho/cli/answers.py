"""The flags of `resume` that answer questions, and typed text as the value of an answer."""

import argparse
import getpass
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from sekisho import Answer, Approve, Reject, RunAgain, TookEffect
from sekisho.cli import options
from sekisho.cli.failure import UsageError
from sekisho.cli.questions import Question, Questions

AnyAnswer = Approve | Reject | TookEffect | RunAgain | Answer

FLAGS = {
    "approval": ("--approve", "--reject"),
    "uncertain": ("--took-effect", "--run-again"),
    "input": ("--answer", "--reject"),
}
NEEDS = {"approval": "needs approval", "uncertain": "may or may not have taken effect", "input": "needs an answer"}
DETAILS = {"--approve": "--args", "--reject": "--reason", "--took-effect": "--result"}
HELP = {
    "--approve": "let a call that needs approval run",
    "--reject": "refuse it; the model is told, and goes on",
    "--took-effect": "say that an uncertain write did happen, so it is not repeated",
    "--run-again": "say that an uncertain write did not happen, so it runs again",
}
BOOLEANS = {"y": True, "yes": True, "n": False, "no": False}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("answers (repeatable)")

    def add(flag: str, described: str, **more: Any) -> None:
        group.add_argument(flag, dest=flag, action="append", default=[], help=described, **more)

    for flag, described in HELP.items():
        add(flag, described, nargs="?", metavar="ID")
    add("--answer", "[ID] VALUE: give a tool the value that it asked for", nargs="+", metavar="VALUE")
    add("--args", "with --approve: the arguments to change", type=options.json_object, metavar="JSON")
    add("--reason", "with --reject: why, for the model", metavar="TEXT")
    add("--result", "with --took-effect: what the tool would have returned", type=json_or_text, metavar="VALUE")
    group.add_argument("--by", type=options.name, metavar="NAME", help="who answers (default: your login name)")


def from_flags(args: argparse.Namespace, questions: Questions, by: str) -> dict[str, AnyAnswer]:
    """The answers that the flags give, by question id. Each flag fits only its own kind of question."""
    answers: dict[str, AnyAnswer] = {}
    for flag, named, detail in _given(vars(args)):
        question = _question_for(flag, named, questions)
        answer = _answer(flag, question, detail, by)
        if answers.setdefault(question.id, answer) != answer:
            raise UsageError(f"Question {question.id}, about {question.call.name}, is given two answers. Choose one.")
    return answers


def _given(args: Mapping[str, Any]) -> Iterator[tuple[str, str | None, Any]]:
    """Each flag, with the id that it names and the arguments, reason or value that go with it."""
    for flag in HELP:
        ids, details = args[flag], args.get(DETAILS.get(flag, ""), [])
        if flag == "--reject" and len(details) == 1 and ids:
            details = details * len(ids)
        if details and len(details) != len(ids):
            raise UsageError(f"{DETAILS[flag]} goes with {flag}. Give one for each {flag}, in the same order.")
        for named, detail in zip(ids, details or [None] * len(ids), strict=True):
            yield flag, named, detail
    for *ids, value in args["--answer"]:
        if len(ids) > 1:
            raise UsageError("--answer takes a question's id and one value. Put quotes around a value with spaces.")
        yield "--answer", ids[0] if ids else None, value


def _answer(flag: str, question: Question, detail: Any, by: str) -> AnyAnswer:
    match flag:
        case "--approve":
            return Approve(by=by, args=detail)
        case "--reject":
            return Reject(detail or "", by=by)
        case "--took-effect":
            return TookEffect(detail, by=by)
        case "--run-again":
            return RunAgain(by=by)
    if detail in (question.id, question.call.id):
        raise UsageError(f"--answer {detail} needs a value after it.")
    return Answer(value_for(question, detail), by=by)


def _question_for(flag: str, named: str | None, questions: Questions) -> Question:
    """A closed question is still found by its own id, so that repeating a command changes nothing."""
    if (question := questions.by_id.get(named or "")) and flag in FLAGS[question.verdict.kind]:
        return question
    fitting = [each for each in questions.open if flag in FLAGS[each.verdict.kind] and named in (None, each.call.id)]
    if not fitting:
        problem = f"{flag} does not apply{f' to {named}' if named else ''}."
    elif len(fitting) > 1 or _has_several_roles(flag, fitting[0].call.id, questions):
        problem = f"{flag} must name its question."
    else:
        _warn_if_repeat(flag, fitting[0], questions)
        return fitting[0]
    states = [
        f"{each.id} ({each.call.name}) {needs(each)}: {' or '.join(FLAGS[each.verdict.kind])}."
        for each in questions.open
    ]
    raise UsageError(" ".join([problem, *(states or ["Nothing is pending. Resume without it."])]))


def _warn_if_repeat(flag: str, question: Question, questions: Questions) -> None:
    earlier = questions.by_call[question.call.id]
    if any(each.decision and each.verdict.kind == question.verdict.kind for each in earlier):
        logging.getLogger("sekisho").warning(
            "%s was answered before, and %s now answers a new question: %r. A question's id is safe to repeat.",
            question.call.name,
            flag,
            question.verdict.reason,
        )


def _has_several_roles(flag: str, call_id: str, questions: Questions) -> bool:
    """Answered questions count, or else one person's command, run twice, would answer for the next role too."""
    return len({each.verdict.role for each in questions.by_call[call_id] if flag in FLAGS[each.verdict.kind]}) > 1


def needs(question: Question) -> str:
    role = question.verdict.role
    return NEEDS[question.verdict.kind] + (f" from {role}" if role else "")


def value_for(question: Question, typed: str) -> Any:
    """Where text is wanted it is taken as it stands, so that 007 keeps its zeros and 42 stays text."""
    schema = question.verdict.schema or {}
    types = [each.get("type") for each in schema.get("anyOf", [schema])]
    if "string" in types and all(each in ("string", "null") for each in types):
        return None if typed == "null" and "null" in types else typed
    return BOOLEANS[typed.lower()] if "boolean" in types and typed.lower() in BOOLEANS else json_or_text(typed)


def json_or_text(typed: str) -> Any:
    try:
        return json.loads(typed)
    except (ValueError, RecursionError):
        return typed


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return ""

"""One run from the command line to its end: the answer on stdout, all else on stderr, and the exit code."""

import argparse
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from sekisho import Call, Result, Usage
from sekisho.cli.agent_spec import AgentSpec
from sekisho.cli.answers import FLAGS
from sekisho.cli.driver import RunDriver, pending_in
from sekisho.cli.failure import Exit
from sekisho.cli.live import LiveView
from sekisho.cli.lookup import source_flags
from sekisho.cli.questions import Question, Questions
from sekisho.cli.screen import Screen
from sekisho.cli.text import as_json, as_text, one_line, spend
from sekisho.cli.thread import start_of_last_run
from sekisho.transcript import Called, Entry, Reply, ToolResult, Verdict

_NO_RESULT = {"result": None, "cause": "", "remark": ""}


def run_and_report(
    args: argparse.Namespace, spec: AgentSpec, out: Path | None, run: Callable[[RunDriver], Result[Any]], by: str = ""
) -> int:
    steps = Screen(sys.stderr)
    with RunDriver(spec, steps, None if args.quiet else LiveView(steps), out, by) as driver:
        try:
            result = run(driver)
        except (Exception, KeyboardInterrupt) as error:
            if driver.run_id:
                error.__notes__ = [f"To resume: {resume_command(driver.run_id, args)}"]
            raise
    if args.json:
        print(as_json(summary(result) | {"files": [str(path) for path in driver.saved]}, indent=2))
    elif result.status == "done":
        print(as_text(result.output))
    sys.stdout.flush()
    explain_ending(result, driver, args)
    if result.status == "exhausted":
        flags = [each for limit, n in (spec.budget or {"steps": 100}).items() for each in (f"--max-{limit}", str(n))]
        steps.line(("To continue with a new budget: ", "dim"), resume_command(result.run_id, args, *flags))
    if not args.quiet:
        steps.line((f"run {result.run_id} · {result.status} · {spend(result.usage)}", "dim"))
    return Exit[result.status.upper()]


def explain_ending(result: Result[Any], driver: RunDriver, args: argparse.Namespace | None = None) -> None:
    if result.status in ("terminated", "exhausted"):
        driver.screen.line((f"{result.status.capitalize()}: {one_line(result.reason, 1000)}", "red"))
    for question in pending_in(result):
        if question.is_deferred or not driver.reviewer.is_interactive:  # Else it is on the screen already.
            driver.reviewer.show(question)
        show_remedies(result.run_id, question, driver.screen, args)


def show_remedies(run_id: str, question: Question, screen: Screen, args: argparse.Namespace | None) -> None:
    for lead, flag in zip(("Either:", "or:    "), FLAGS[question.verdict.kind], strict=True):
        value = ["VALUE"] if flag == "--answer" else []
        screen.line((f"  {lead} ", "dim"), resume_command(run_id, args, flag, one_line(question.id), *value))


def resume_command(run_id: str, args: argparse.Namespace | None, *flags: str) -> str:
    return shlex.join(["sekisho", "resume", run_id, *flags, *(source_flags(args, run_id) if args else ())])


def summary(result: Result[Any]) -> dict[str, Any]:
    return {
        "run_id": result.run_id,
        "thread": result.thread,
        "status": result.status,
        "reason": result.reason,
        "output": result.output if result.status == "done" else None,
        "usage": usage_of(result.usage),
        "calls": calls_of(result.transcript),
        "pending": pending_of(pending_in(result)),
    }


def usage_of(usage: Usage) -> dict[str, Any]:
    return msgspec.structs.asdict(usage) | {"total_tokens": usage.total_tokens}


def pending_of(questions: Sequence[Question]) -> list[dict[str, Any]]:
    return [_named(each.call) | _asked(each) for each in questions]


def _asked(question: Question) -> dict[str, Any]:
    fields = ("kind", "reason", "role", "schema", "expires")
    return {"question_id": question.id} | {name: getattr(question.verdict, name) for name in fields}


def _asked_and_answered(question: Question) -> dict[str, Any]:
    fields, decision = ("by", "reason", "args", "value"), question.decision
    answer = decision and {name: getattr(decision, name) for name in fields}
    return _asked(question) | {"outcome": question.outcome, "answer": answer}


def calls_of(transcript: Sequence[Entry]) -> list[dict[str, Any]]:
    """The last run's calls by any route, with the arguments that were judged."""
    calls: dict[str, dict[str, Any]] = {}
    for entry in transcript[start_of_last_run(transcript) :]:
        match entry:
            case Reply() | Called() | Verdict(call=Call()):
                for call in entry.calls if isinstance(entry, Reply) else filter(None, [entry.call]):
                    calls[call.id] = _named(call) | {"parent": entry.parent, "status": "pending", **_NO_RESULT}
            case ToolResult():
                unknown = _named(Call(entry.call_id, entry.name)) | {"parent": entry.parent}
                ended = {"status": entry.status, "result": entry.text, "cause": entry.cause, "remark": entry.remark}
                calls.setdefault(entry.call_id, unknown).update(ended)
    asked = Questions(transcript).by_call
    return [call | {"questions": list(map(_asked_and_answered, asked[key]))} for key, call in calls.items()]


def _named(call: Call) -> dict[str, Any]:
    return {"id": call.id, "name": call.name, "args": call.args}

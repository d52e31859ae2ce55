"""One run from the command line to its end: the answer on stdout, all else on stderr, and the exit code."""

import argparse
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from sekisho import Call, Pending, Result, Usage
from sekisho.cli.agent_spec import AgentSpec
from sekisho.cli.driver import RunDriver
from sekisho.cli.failure import Exit
from sekisho.cli.live import LiveView
from sekisho.cli.screen import Screen
from sekisho.cli.text import as_json, as_text, one_line, spend
from sekisho.cli.thread import start_of_last_run
from sekisho.transcript import Called, Entry, Reply, ToolResult, Verdict

FLAGS = {"approval": ("--approve", "--reject"), "uncertain": ("--took-effect", "--run-again")}


def run_and_report(
    args: argparse.Namespace, spec: AgentSpec, out: Path | None, run: Callable[[RunDriver], Result[Any]]
) -> int:
    steps = Screen(sys.stderr)
    with RunDriver(spec, steps, None if args.quiet else LiveView(steps), out) as driver:
        try:
            result = run(driver)
        except (Exception, KeyboardInterrupt) as error:
            if driver.run_id:
                error.__notes__ = [f"To go on: sekisho resume {driver.run_id}"]
            raise
    if args.json:
        print(as_json(summary(result) | {"files": [str(path) for path in driver.saved]}, indent=2))
    elif result.status == "done":
        print(as_text(result.output))
    sys.stdout.flush()
    explain_ending(result, driver)
    if not args.quiet:
        steps.line((f"run {result.run_id} · {result.status} · {spend(result.usage)}", "dim"))
    return Exit[result.status.upper()]


def explain_ending(result: Result[Any], driver: RunDriver) -> None:
    if result.status in ("terminated", "exhausted"):
        driver.screen.line((f"{result.status.capitalize()}: {one_line(result.reason, 1000)}", "red"))
    for pending in result.pending:
        if not driver.reviewer.is_interactive:  # Else it is on the screen already.
            driver.reviewer.show(pending)
        show_remedies(result.run_id, pending, driver.screen)


def show_remedies(run_id: str, pending: Pending, screen: Screen) -> None:
    for lead, flag in zip(("Either:", "or:    "), FLAGS[pending.kind], strict=True):
        screen.line((f"  {lead} ", "dim"), shlex.join(["sekisho", "resume", run_id, flag, one_line(pending.call.id)]))


def summary(result: Result[Any]) -> dict[str, Any]:
    return {
        "run_id": result.run_id,
        "thread": result.thread,
        "status": result.status,
        "reason": result.reason,
        "output": result.output if result.status == "done" else None,
        "usage": usage_of(result.usage),
        "calls": calls_of(result.transcript),
        "pending": pending_of(result.pending),
    }


def usage_of(usage: Usage) -> dict[str, Any]:
    return msgspec.structs.asdict(usage) | {"total_tokens": usage.total_tokens}


def pending_of(waiting: Sequence[Pending]) -> list[dict[str, Any]]:
    return [_named(each.call) | {"kind": each.kind, "reason": each.reason} for each in waiting]


def calls_of(transcript: Sequence[Entry]) -> list[dict[str, Any]]:
    """The last run's calls by any route, with the arguments that were judged."""
    calls: dict[str, dict[str, Any]] = {}
    for entry in transcript[start_of_last_run(transcript) :]:
        match entry:
            case Reply() | Called() | Verdict(call=Call()):
                for call in entry.calls if isinstance(entry, Reply) else filter(None, [entry.call]):
                    calls[call.id] = _named(call) | {"parent": entry.parent, "status": "pending", "result": None}
            case ToolResult():
                unknown = _named(Call(entry.call_id, entry.name)) | {"parent": entry.parent}
                calls.setdefault(entry.call_id, unknown).update(status=entry.status, result=entry.text)
    return list(calls.values())


def _named(call: Call) -> dict[str, Any]:
    return {"id": call.id, "name": call.name, "args": call.args}

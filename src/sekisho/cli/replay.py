"""Run a recorded run again with no model and no tools, and report the first difference.

Guards, hooks and view policies really run: name a changed agent to try it. The exit code is 1 if there is a difference.
"""

import argparse
import contextlib
import sys

import msgspec

from sekisho import testing
from sekisho.cli import lookup, options
from sekisho.cli.failure import Exit
from sekisho.cli.lookup import RecordedRun
from sekisho.cli.progress import coloured_diff
from sekisho.cli.screen import Screen
from sekisho.cli.text import as_json


def configure(parser: argparse.ArgumentParser) -> None:
    lookup.add_run(parser)
    parser.add_argument(
        "--audit", action="store_true", help="instead, list each call of the thread that the rules would refuse or hold"
    )
    options.add_json(parser)
    lookup.add_sources(parser)


def main(args: argparse.Namespace) -> int:
    run = RecordedRun(args.run, args)
    with contextlib.redirect_stdout(sys.stderr):
        same, report, data = _audit(run) if args.audit else _replay(run)
    if args.json:
        print(as_json({"run_id": run.run_id, **msgspec.to_builtins(data)}, indent=2))
    else:
        Screen(sys.stdout).quote(coloured_diff(report.split("\n")), "")
    if not same and run.spec.coder is not None:
        Screen(sys.stderr).line(("The coding agent's rules look at the folder as it is now, not as it was.", "yellow"))
    return Exit.DONE if same else Exit.ERROR


def _replay(run: RecordedRun) -> tuple[bool, str, dict[str, object]]:
    difference = testing.replay(run.agent, run.transcript)
    return difference is None, str(difference or f"Run {run.run_id} replays the same."), {"difference": difference}


def _audit(run: RecordedRun) -> tuple[bool, str, dict[str, object]]:
    """A call that ran and would be refused is a difference. One that would be held may well have been approved."""
    audit = testing.audit(run.agent, run.transcript)
    same = not any(refusal.ran and refusal.kind != "approval" for refusal in audit.refusals)
    return same, str(audit), msgspec.structs.asdict(audit)

"""Inspect a run: what happened, the exact request of one step, or all of it as a web page."""

import argparse
import itertools
import sys
from collections import Counter
from pathlib import Path

import msgspec

from sekisho.cli import lookup, options
from sekisho.cli.agent_spec import AgentSpec
from sekisho.cli.driver import reviewer_for
from sekisho.cli.failure import Exit, UsageError
from sekisho.cli.lookup import RecordedRun
from sekisho.cli.outcome import calls_of, pending_of, show_remedies, usage_of
from sekisho.cli.progress import ProgressPrinter
from sekisho.cli.request import request_as_data, show_request
from sekisho.cli.screen import Screen
from sekisho.cli.text import as_json, as_text, counted, one_line, spend, when
from sekisho.cli.thread import start_of_last_run
from sekisho.context import Step, steps
from sekisho.transcript import Finished, Requested, Resumed, User


def configure(parser: argparse.ArgumentParser) -> None:
    lookup.add_run(parser)
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--full", action="store_true", help="shorten nothing")
    view.add_argument("--step", type=options.count, metavar="N", help="the N-th request, and its tokens by part")
    view.add_argument("--html", type=Path, metavar="FILE", help="write one self-contained page")
    parser.add_argument("--within", default="", metavar="CALL", help="with --step: count a sub-agent's requests")
    options.add_json(parser)
    lookup.add_sources(parser)


def main(args: argparse.Namespace) -> int:
    if args.within and not args.step:
        raise UsageError("--within needs --step.")
    if args.html and args.json:
        raise UsageError("Choose either --html or --json.")
    page = args.html and args.html.expanduser().absolute()
    run, screen = RecordedRun(args.run, args), Screen(sys.stdout)
    if page:
        from sekisho.cli.page import render

        page.write_text(render(run.transcript), encoding="utf-8")
        Screen(sys.stderr).line(("Saved ", "dim"), str(page))
    elif args.step and args.json:
        print(as_json(request_as_data(_step(run, args.step, args.within)), indent=2))
    elif args.step:
        show_request(_step(run, args.step, args.within), screen)
    elif args.json:
        print(as_json(_as_data(run), indent=2))
    else:
        _show_timeline(run, screen, whole=args.full)
        _show_ending(run, screen, args)
    return Exit.DONE


def _step(run: RecordedRun, number: int, parent: str) -> Step:
    start = start_of_last_run(run.transcript)
    own = (step for step in steps(run.transcript) if step.position > start and step.parent == parent)
    if step := next(itertools.islice(own, number - 1, None), None):
        return step
    made = sum(isinstance(entry, Requested) and entry.parent == parent for entry in run.transcript[start:])
    problem = f"There is no step {number}: {parent or 'the run'} made {counted(made, 'request')}."
    has_others = any(isinstance(entry, Requested) and entry.parent != parent for entry in run.transcript[start:])
    raise UsageError(f"{problem} A sub-agent's are counted apart: add --within CALL." if has_others else problem)


def _as_data(run: RecordedRun) -> dict[str, object]:
    return msgspec.structs.asdict(run.info) | {
        "reason": run.ending.reason if run.ending else "",
        "output": run.ending and run.ending.output,
        "usage": usage_of(run.info.usage),
        "calls": calls_of(run.transcript),
        "pending": pending_of(run.pending),
    }


def _show_timeline(run: RecordedRun, screen: Screen, whole: bool) -> None:
    start = start_of_last_run(run.transcript)
    info, progress = run.info, ProgressPrinter(screen, whole=whole, reads_back=True)
    progress.catch_up(run.transcript[:start])
    thread = "" if info.thread == info.run_id else f" · thread {info.thread}"
    screen.line((f"run {info.run_id}", "bold"), (f" · {one_line(info.agent)} · {when(info.started)}{thread}", "dim"))
    made: Counter[str] = Counter()
    for previous, entry in itertools.pairwise(run.transcript[start:]):
        if isinstance(entry, User) and not entry.parent:
            progress.block(entry.text, "> ")
        elif isinstance(entry, Requested):
            made[entry.parent] += 1
            within = f" within {entry.parent}" if entry.parent else ""
            heading = one_line(f"step {made[entry.parent]}{within} · {entry.model}")
            screen.line(progress.indent_of(entry), (heading, "dim"))
        elif isinstance(entry, Resumed) and not entry.parent:
            cause = previous.status if isinstance(previous, Finished) else "cut short"
            screen.line((f"{cause}; resumed {when(entry.time)}", "dim"))
        progress.show(entry)


def _show_ending(run: RecordedRun, screen: Screen, args: argparse.Namespace) -> None:
    info, ending = run.info, run.ending
    if ending and ending.status == "done":
        screen.line(as_text(ending.output))
    elif ending and ending.reason and not (ending.status == "paused" and run.pending):
        screen.line((one_line(ending.reason), "red"))
    for question in run.pending:
        reviewer_for(AgentSpec.load(run.run_id), screen).show(question)
        to_fill_in = {"agent": "FILE.py:NAME"} if run.lacks_agent else {}
        show_remedies(run.run_id, question, screen, argparse.Namespace(**vars(args) | to_fill_in))
    screen.line((f"{info.status} · {spend(info.usage)} · {info.updated - info.started:,.1f} s", "dim"))

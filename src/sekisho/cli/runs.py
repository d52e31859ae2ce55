"""List the journal's runs, newest first, or export, import or delete one."""

import argparse
import sys

import msgspec

from sekisho.cli import options
from sekisho.cli.agent_spec import AgentSpec
from sekisho.cli.failure import Exit
from sekisho.cli.lookup import RecordedRun, chosen_journal
from sekisho.cli.outcome import usage_of
from sekisho.cli.screen import Screen, Span
from sekisho.cli.text import as_json, counted, one_line, visible, when
from sekisho.journal import Journal, RunInfo

STYLES = {
    "done": "green",
    "paused": "yellow",
    "terminated": "red",
    "exhausted": "red",
    "failed": "red",
    "cancelled": "dim",
    "unfinished": "cyan",
}
COLUMNS = ("RUN", "STARTED", "STATUS", "AGENT", "STEPS", "TOKENS", "USD", "PROMPT")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--thread", metavar="NAME", help="only those of this conversation")
    parser.add_argument("--status", choices=STYLES, metavar="STATUS", help=f"only these: {', '.join(STYLES)}")
    parser.add_argument("-n", "--limit", type=options.count, default=20, metavar="N", help="how many (default: 20)")
    parser.add_argument("--before", metavar="RUN", help="only those older than this one")
    options.add_json(parser)
    options.add_agent(parser, "none; give it only to use its journal")
    options.add_journal(parser)
    action = parser.add_argument_group("instead of listing").add_mutually_exclusive_group()
    action.add_argument("--export", metavar="RUN", help="print a run and its thread's earlier runs as JSON lines")
    action.add_argument(
        "--import", dest="restore", type=options.existing_file, metavar="FILE", help="add an export to the journal"
    )
    action.add_argument("--delete", metavar="RUN", help="delete the latest run of a thread")
    action.add_argument("--delete-thread", metavar="NAME", help="delete all runs of a thread")


def main(args: argparse.Namespace) -> int:
    said = Screen(sys.stderr)
    if args.export is not None:
        recorded = RecordedRun(args.export, args)
        export = recorded.journal.export(recorded.run_id)
        sys.stdout.buffer.write(visible(export.decode()).encode() if sys.stdout.isatty() else export)
    elif args.delete is not None:
        recorded = RecordedRun(args.delete, args)
        recorded.journal.delete(recorded.run_id)
        AgentSpec.delete(recorded.run_id)
        said.line(f"Deleted run {recorded.run_id}.")
    elif args.delete_thread is not None:
        said.line(f"Deleted {counted(_delete_thread(chosen_journal(args), args.delete_thread), 'run')}.")
    elif args.restore is not None:
        said.line(f"Imported run {chosen_journal(args).restore(args.restore).run_id}.")
    else:
        runs = chosen_journal(args).runs(thread=args.thread, status=args.status, before=args.before, limit=args.limit)
        if args.json:
            print(as_json([msgspec.structs.asdict(run) | {"usage": usage_of(run.usage)} for run in runs], indent=2))
        elif runs:
            Screen(sys.stdout).table(COLUMNS, map(_row, runs), right=("STEPS", "TOKENS", "USD"))
        else:
            said.line("No runs.")
    return Exit.DONE


def _delete_thread(journal: Journal, thread: str) -> int:
    runs = journal.runs(thread=thread, limit=sys.maxsize)
    journal.delete(thread=thread)
    for run in runs:
        AgentSpec.delete(run.run_id)
    return len(runs)


def _row(run: RunInfo) -> list[Span]:
    usage = run.usage
    return [
        run.run_id,
        (when(run.started), "dim"),
        (run.status, STYLES[run.status]),
        one_line(run.agent, 20),
        f"{usage.requests:,}",
        f"{usage.total_tokens:,}",
        f"{usage.usd:.4f}" if usage.usd else "-",
        run.prompt,
    ]

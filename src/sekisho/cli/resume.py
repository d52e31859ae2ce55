"""Go on with a run that paused, failed, crashed or was cancelled. For one that is over, print its result.

At a terminal you are asked about whatever is still pending. CALL may be left out where only one call is of that kind.
"""

import argparse
from collections.abc import Sequence

from sekisho import Pending
from sekisho.cli import lookup, options
from sekisho.cli.failure import UsageError
from sekisho.cli.lookup import RecordedRun
from sekisho.cli.outcome import FLAGS, run_and_report

HELP = {
    "--approve": "let a call that needs approval run",
    "--reject": "refuse it; the model is told, and goes on",
    "--took-effect": "an uncertain write did happen, so it is not repeated",
    "--run-again": "an uncertain write did not happen, so it runs again",
}
QUESTIONS = {"approval": "needs approval", "uncertain": "is an uncertain write"}


def configure(parser: argparse.ArgumentParser) -> None:
    lookup.add_run(parser, or_export=False)
    decisions = parser.add_argument_group("decisions (repeatable)")
    for flag, described in HELP.items():
        decisions.add_argument(flag, dest=flag, action="append", nargs="?", default=[], metavar="CALL", help=described)
    parser.add_argument(
        "--from-step",
        type=options.count,
        metavar="N",
        help="fork: go on in a copy of the run as it stood before step N; later calls really run again",
    )
    options.add_model(parser)
    parser.add_argument("-f", "--file", action="append", default=[], help="where the run's files are now")
    options.add_out(parser)
    options.add_json(parser)
    options.add_quiet(parser)
    lookup.add_sources(parser)
    options.add_budget(parser)


def main(args: argparse.Namespace) -> int:
    out, run = args.out.absolute(), RecordedRun(args.run, args)
    if run.is_export:
        raise UsageError(f"An export cannot be resumed where it lies. First: sekisho runs --import {args.run}")
    decisions = _decisions(args, run.pending)
    if decisions and args.from_step:
        raise UsageError("A fork has nothing pending. Give either decisions or --from-step.")
    agent = run.agent
    run_id = agent.fork(run.run_id, step=args.from_step) if args.from_step else run.run_id
    if args.from_step:
        run.spec.save(run_id)
    return run_and_report(args, run.spec, out, lambda driver: driver.resume(agent, run_id, decisions))


def _decisions(args: argparse.Namespace, waiting: Sequence[Pending]) -> dict[str, bool]:
    """The library takes True or False for both questions. Here a flag is good only for the question that it answers."""
    decisions: dict[str, bool] = {}
    for kind, flags in FLAGS.items():
        for flag, answer in zip(flags, (True, False), strict=True):
            for named in vars(args)[flag]:
                call_id = _meant(flag, kind, named, waiting)
                if decisions.setdefault(call_id, answer) != answer:
                    raise UsageError(f"Call {call_id} is given both {' and '.join(flags)}. Choose one.")
    return decisions


def _meant(flag: str, kind: str, named: str | None, waiting: Sequence[Pending]) -> str:
    fitting = [each.call.id for each in waiting if each.kind == kind and named in (None, each.call.id)]
    if len(fitting) == 1:
        return fitting[0]
    problem = f"{flag} must name its call." if fitting else f"{flag} does not apply{f' to {named}' if named else ''}."
    states = [
        f"{each.call.id} ({each.call.name}) {QUESTIONS[each.kind]}: {' or '.join(FLAGS[each.kind])}."
        for each in waiting
    ]
    raise UsageError(" ".join([problem, *(states or ["Nothing is pending. Resume without it."])]))

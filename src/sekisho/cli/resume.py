"""Resume a run that paused, failed, crashed or was cancelled. For a run that is over, print its result.

An exhausted run continues as the next run of its thread, if you give a new budget such as --max-steps.

At a terminal you are asked the questions that are still open. With a question's ID, an answer is safe to repeat. You
can also give a call's id, or no id if only one question fits the flag.
"""

import argparse
import sys

from sekisho.cli import answers, lookup, options
from sekisho.cli.agent_spec import LIMITS
from sekisho.cli.driver import GO_ON
from sekisho.cli.failure import UsageError
from sekisho.cli.lookup import RecordedRun
from sekisho.cli.outcome import resume_command, run_and_report
from sekisho.cli.screen import Screen
from sekisho.cli.text import one_line


def configure(parser: argparse.ArgumentParser) -> None:
    lookup.add_run(parser, or_export=False)
    answers.add_flags(parser)
    parser.add_argument(
        "--from-step",
        type=options.count,
        metavar="N",
        help="copy the run as it stood before step N, and resume the copy; later calls really run again",
    )
    options.add_model(parser)
    parser.add_argument("-f", "--file", action="append", default=[], help="the run's files, if they have moved")
    options.add_out(parser)
    options.add_json(parser)
    options.add_quiet(parser)
    lookup.add_sources(parser)
    options.add_budget(parser)


def main(args: argparse.Namespace) -> int:
    out, run = args.out.absolute(), RecordedRun(args.run, args)
    if run.is_export:
        raise UsageError(f"An export must be imported before it is resumed: sekisho runs --import {args.run}")
    by = args.by or answers.login_name()
    given = answers.from_flags(args, run.questions, by)
    if given and args.from_step:
        raise UsageError("A fork has nothing pending. Give either answers or --from-step.")
    for question in map(run.questions.by_id.__getitem__, given):
        if not (question.is_open or args.quiet):
            said = f"Question {question.id} is closed ({question.outcome_in_words}), so its answer changes nothing."
            Screen(sys.stderr).line((one_line(said), "yellow"))
    agent = run.agent
    has_new_budget = any(getattr(args, f"max_{limit}") for limit in LIMITS)
    if run.info.status == "exhausted" and has_new_budget and not (given or args.from_step):
        thread = run.info.thread
        if (latest := run.journal.runs(thread=thread, limit=1)[0].run_id) != run.run_id:
            raise UsageError(
                f"The conversation has gone on since that run. Its latest is: {resume_command(latest, args)}"
            )
        return run_and_report(
            args, run.spec, out, lambda driver: driver.start(agent, run.spec, GO_ON, thread=thread), by
        )
    run_id = agent.fork(run.run_id, step=args.from_step) if args.from_step else run.run_id
    if args.from_step:
        run.spec.save(run_id)
    return run_and_report(args, run.spec, out, lambda driver: driver.resume(agent, run.spec, run_id, given), by)

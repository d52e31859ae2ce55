"""Play the worst model against your agent on fake back ends, and look for a conversation that breaks your invariant.

If there is one, a test that plays it goes to stdout, and the exit code is 1. It is also 1 if a rule crashed.
"""

import argparse
import contextlib
import sys

from sekisho import SekishoError
from sekisho.cli import loading, options
from sekisho.cli.failure import Exit, UsageError
from sekisho.cli.text import as_json, visible
from sekisho.testing import Fuzzer

JSON_FIELDS = ("ok", "failure", "test", "attempts", "calls", "seed", "never_fired", "never_ran", "exceptions")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fuzzer", metavar="FILE.py:NAME", help="a sekisho.testing.Fuzzer. NAME is fuzzer by default")
    parser.add_argument("--run-tools", action="store_true", help="agree that the agent's tools really run (required)")
    parser.add_argument("--seconds", type=options.amount, default=60, help="how long to search (default: 60)")
    parser.add_argument("--attempts", type=options.count, metavar="N", help="stop after this many conversations")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="another seed tries other ones (default: 0)")
    options.add_json(parser)


def main(args: argparse.Namespace) -> int:
    if not args.run_tools:
        raise UsageError(
            "The fuzzer really runs the agent's tools, with the worst arguments that it can find. "
            "Make sure that they reach only fakes, and then add --run-tools."
        )
    with contextlib.redirect_stdout(sys.stderr):  # Stdout is for the test alone.
        fuzzer = _load(args.fuzzer)
        try:
            report = fuzzer.search(run_tools=True, seconds=args.seconds, attempts=args.attempts, seed=args.seed)
        except SekishoError as error:  # So that the message has the line of the user's code.
            raise error.with_traceback((error.__cause__ or error).__traceback__) from error.__cause__
    if args.json:
        print(as_json({name: getattr(report, name) for name in JSON_FIELDS}, indent=2))
    else:
        print(visible(str(report).removesuffix(report.test)).rstrip(), file=sys.stderr)
        print(report.test, end="")
    return Exit.DONE if report.ok else Exit.ERROR


def _load(reference: str) -> Fuzzer:
    """A function that makes one will not do, since the printed test imports the fuzzer by its name."""
    source, name = loading.split(reference)
    if not isinstance(found := loading.find(source, "fuzzer" if source == reference else name, Fuzzer), Fuzzer):
        raise UsageError(
            f"{reference} is of the type {type(found).__name__}. "
            "Name a variable that holds sekisho.testing.Fuzzer(backend=..., agent=..., invariant=...)."
        )
    return found

"""Check contracts for what would make a model misuse a tool, and instructions for rules that code should enforce.

The exit code is 1 if there are findings.
"""

import argparse
import json
import sys
from typing import Any

import msgspec

from sekisho import testing
from sekisho.cli import attachments, loading, options
from sekisho.cli.failure import Exit, UsageError, as_usage_error
from sekisho.cli.screen import Screen
from sekisho.cli.text import as_json, counted, one_line

MAX_JSON_BYTES = 16 << 20


def configure(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument(
        "subject",
        nargs="?",
        metavar="SUBJECT",
        help="FILE.py:NAME of an agent, a tool or a list of tools; or FILE.json of MCP, OpenAI or Anthropic tools",
    )
    subject.add_argument("-a", "--agent", metavar="FILE.py:NAME", help="another way to give SUBJECT")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE[:PLACE]",
        help="ignore a rule, everywhere or at one place (repeatable)",
    )
    parser.add_argument("--tokens", action="store_true", help="also list what each definition adds to a request")
    options.add_json(parser)


def main(args: argparse.Namespace) -> int:
    subject = _subject(args.subject or args.agent or "")
    with as_usage_error():
        report = testing.lint(subject, ignore=args.ignore)
    if args.json:
        print(as_json(msgspec.to_builtins(report), indent=2))
    else:
        _show(report, Screen(sys.stdout), args.tokens)
    return Exit.ERROR if report.findings else Exit.DONE


def _subject(reference: str) -> Any:
    if not reference.lower().endswith(".json"):
        return loading.load(reference)
    try:
        return json.loads(attachments.read_bytes(reference, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{reference} is not JSON: {error}.") from None


def _show(report: testing.Lint, screen: Screen, tokens: bool) -> None:
    for finding in report.findings:
        screen.line((one_line(finding.place), "bold"), f": {one_line(finding.message)} ", (f"[{finding.rule}]", "dim"))
        if finding.also:
            screen.line((f"  Also: {one_line(', '.join(finding.also))}", "dim"))
        screen.line(("  Fix: ", "green"), one_line(finding.fix))
    if tokens:
        screen.table(("TOKENS", "TOOL"), [(f"{count:,}", name) for name, count in report.tokens.items()], ["TOKENS"])
    cost = counted(sum(report.tokens.values()), "token")
    screen.line(f"{counted(len(report.findings), 'finding')} in {counted(len(report.tokens), 'tool')} of about {cost}.")

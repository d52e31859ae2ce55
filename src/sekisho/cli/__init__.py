"""The command line. It is built on the public API alone.

A command is the module of its name, imported only when it is used. Its docstring is its help, `configure(parser)` adds
its arguments, and `main(args)` returns the exit code. It reports a failure by raising.
"""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from sekisho.cli import options
from sekisho.cli.failure import Exit, UsageError, explain
from sekisho.cli.text import one_line

COMMANDS = {
    "run": "answer one prompt",
    "chat": "talk with an agent",
    "code": "work on the current folder with a coding agent",
    "diff": "show what the coding agent's last turn changed",
    "undo": "take back what the coding agent's last turn changed",
    "trust": "allow this project's sekisho.toml to be used",
    "exec": "run a program in a sandbox",
    "runs": "list, export, import or delete runs",
    "show": "inspect a run",
    "resume": "resume a run, or answer its questions",
    "replay": "check a recorded run against today's code",
    "lint": "check the contracts of an agent's tools",
    "fuzz": "look for a conversation that gets round an agent's rules",
    "doctor": "check what works on this machine",
    "serve": "serve an agent over HTTP, with a page for chat and approvals",
    "completion": "print a Tab-completion script for bash or zsh",
    "worker": "carry out runs from a Temporal task queue",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    for stream in (sys.stdout, sys.stderr):  # Escape what the locale cannot encode, rather than fail.
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    logging.getLogger("sekisho").addHandler(_WARNINGS)
    try:
        code = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt as interrupt:
        _say(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]))
        return Exit.INTERRUPTED
    except BrokenPipeError:  # The reader has what it wanted. Python would try the pipe once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.ERROR
    except Exception as error:
        if os.environ.get("SEKISHO_DEBUG"):
            raise
        _say(explain(error))
        return Exit.USAGE if isinstance(error, UsageError) else Exit.ERROR


def _dispatch(argv: Sequence[str]) -> int:
    name, *arguments = argv or ["--help"]
    try:
        if name not in COMMANDS:
            parser_of(None).parse_args([name])
            raise UsageError("Name a command first. See: sekisho --help")
        args = parser_of(name).parse_args(arguments)
    except SystemExit:  # Help or the version has been printed.
        return Exit.DONE if argv else Exit.USAGE
    options.set_up_environment(args)
    return int(importlib.import_module(f"{__name__}.{name}").main(args))


def parser_of(command: str | None) -> argparse.ArgumentParser:
    """The parser of a command or, for None, the one that lists them."""
    if command:
        module = importlib.import_module(f"{__name__}.{command}")
        parser = _Parser(f"sekisho {command}", description=module.__doc__, allow_abbrev=False)
        module.configure(parser)
        return parser
    parser = _Parser("sekisho", description="A runtime for LLM agents: the model decides, code enforces.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:].removesuffix('.')}. See: {self.prog} --help")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print("sekisho", version("sekisho"))
        parser.exit()


class _Warnings(logging.Handler):
    """What the library logs, such as that a request is being retried, as one line each."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        _say(f"{record.getMessage()} {explain(error) if error else ''}")


_WARNINGS = _Warnings(logging.WARNING)


def _say(message: str) -> None:
    print(f"sekisho: {one_line(message)}", file=sys.stderr)

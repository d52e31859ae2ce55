"""The prompt of a one-shot command: from its argument, and from standard input."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from sekisho.cli import options
from sekisho.cli.failure import UsageError

MAX_BYTES = 16 << 20


def add_stdin(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stdin", action="store_true", help="add piped text to the prompt")


def take_from_files(args: argparse.Namespace) -> None:
    """Since --file takes several words, a prompt that follows one has ended up among them."""
    groups: list[list[str]] = args.file
    if args.prompt is None:
        longer = [group for group in groups if len(group) > 1]
        is_file_then_prompt = [len(group) for group in longer] == [2]
        if not (holders := [group for group in longer if is_file_then_prompt or not os.path.exists(group[-1])]):
            raise UsageError("The following arguments are required: PROMPT. See: sekisho run --help")
        args.prompt = holders[-1].pop()
    args.file = [path for group in groups for path in group]


@contextlib.contextmanager
def prompt_from(args: argparse.Namespace) -> Iterator[str]:
    """Input is read only when asked for, as it may be meant for the next command of a loop, or never end."""
    is_read = args.stdin or args.prompt == "-"
    piped = options.read_stdin(MAX_BYTES).decode("utf-8-sig", "replace") if is_read else ""
    prompt = piped if args.prompt == "-" else "\n\n".join(filter(None, [args.prompt, piped]))
    if not prompt.strip():
        raise UsageError("The prompt is empty. Say what you want done.")
    is_settled = is_read or _warn_if_input_waits()
    yield prompt
    if not is_settled:  # Its writer may have been slow.
        _warn_if_input_waits()


def _warn_if_input_waits() -> bool:
    if sys.platform == "win32" or not sys.stdin or sys.stdin.isatty():
        return False
    import fcntl
    import termios

    with contextlib.suppress(OSError, ValueError):
        if any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4))):
            logging.getLogger("sekisho").warning("Piped input was not read. --stdin adds it to the prompt.")
            return True
    return False

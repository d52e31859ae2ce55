"""Take back what the coding agent's last turn in this folder changed. Repeat it to go further back."""

import argparse
import sys
from pathlib import Path

from sekisho.cli.checkpoints import Checkpoints
from sekisho.cli.failure import Exit
from sekisho.cli.screen import Screen


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--force",
        action="store_true",
        help="also take back your own changes: those made during that turn, and later ones to the same files",
    )


def main(args: argparse.Namespace) -> int:
    for line in Checkpoints(Path.cwd()).undo(force=args.force):
        Screen(sys.stdout).line(line)
    return Exit.DONE

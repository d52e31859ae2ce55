"""Show what the coding agent's last turn in this folder changed, by its edits and by its commands."""

import argparse
import sys
from pathlib import Path

from sekisho.cli.checkpoints import Checkpoints
from sekisho.cli.failure import Exit
from sekisho.cli.progress import coloured_diff
from sekisho.cli.screen import Screen


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def main(args: argparse.Namespace) -> int:
    screen = Screen(sys.stdout)
    for line in coloured_diff(Checkpoints(Path.cwd()).diff()):
        screen.line(line)
    return Exit.DONE

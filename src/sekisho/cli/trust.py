"""Show this project's sekisho.toml, and use it from now on. If it changes, you must trust it again."""

import argparse
import sys
from pathlib import Path

from sekisho.cli import config
from sekisho.cli.failure import Exit, UsageError
from sekisho.cli.screen import Screen


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def main(args: argparse.Namespace) -> int:
    if not (path := config.project_file(Path.cwd())):
        raise UsageError(f"There is no {config.PROJECT_FILE} here, or above in this repository.")
    config.parse(path, content := config.read(path))
    config.show(path, content, screen := Screen(sys.stdout))
    config.trust(path, content)
    screen.line("Trusted.")
    return Exit.DONE

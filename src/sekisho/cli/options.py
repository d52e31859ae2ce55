"""The arguments that several commands share."""

import argparse
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

from sekisho.cli.failure import UsageError


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        "--model",
        help="such as openai:gpt-5, anthropic:NAME, ollama:NAME or local "
        "(default: the agent's own, else $SEKISHO_MODEL, else the config file's, else local)",
    )
    parser.add_argument(
        "--env-file", action="append", default=[], metavar="FILE", help="load keys from NAME=value lines (repeatable)"
    )


def add_instructions(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--instructions", metavar="TEXT", help="add to the agent's instructions")


def add_agent(parser: argparse.ArgumentParser, default: str = "one with the Python sandbox") -> None:
    parser.add_argument("-a", "--agent", metavar="FILE.py:NAME", help=f"your own agent (default: {default})")


def add_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", action="append", default=[], help="copy a file into the sandbox (repeatable)")


def add_inputs(parser: argparse.ArgumentParser, action: str = "extend") -> None:
    parser.add_argument("-f", "--file", action=action, nargs="+", default=[], help="copy files into the sandbox")
    parser.add_argument("--state", type=json_object, metavar="JSON", help="state for the agent's tools and rules")


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--out",
        type=output_folder,
        default="sekisho-output",
        metavar="DIR",
        help="where new files and charts are saved (default: %(default)s)",
    )


def add_journal(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--journal",
        metavar="PATH_OR_URL",
        help="where runs are kept (default: the agent's own, else $SEKISHO_JOURNAL, else the user data folder)",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_quiet(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="do not show the steps")


def add_budget(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the budget of a run")
    group.add_argument("--max-steps", type=count, metavar="N", help="model calls (default: 100)")
    group.add_argument("--max-tokens", type=count, metavar="N", help="input and output tokens")
    group.add_argument("--max-usd", type=amount, metavar="N", help="dollars")
    group.add_argument("--max-seconds", type=amount, metavar="N", help="time, not counting pauses")


def add_grants(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group("what the sandbox may use")
    group.add_argument("--timeout", type=amount, metavar="SECONDS", help="time for one program or command")
    group.add_argument("--memory-mb", type=count, metavar="N", help="megabytes of memory")
    group.add_argument("--read", action="append", metavar="PATH", help="a path to read (repeatable)")
    group.add_argument("--write", action="append", metavar="PATH", help="a path to change (repeatable)")
    group.add_argument("--env", action="append", metavar="NAME", help="an environment variable to pass in (repeatable)")
    group.add_argument("--hide", action="append", dest="hidden", metavar="PATH", help="a path to hide (repeatable)")
    network = group.add_mutually_exclusive_group()
    network.add_argument("--network", action="store_true", help="the whole network")
    network.add_argument(
        "--allow-host", action="append", dest="hosts", metavar="HOST", help="a host to reach (repeatable)"
    )
    group.add_argument("--image", metavar="NAME", help="run in a container of this image")
    group.add_argument("--python", metavar="PATH", help="another Python, with its packages")
    group.add_argument(
        "--package", action="append", dest="packages", metavar="NAME", help="a Python package (repeatable)"
    )
    return group


def count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= 10**12):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to a trillion")
    return int(text)


def amount(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number <= 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most a billion")
    return number


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""write a JSON object, such as '{"role": "admin"}'""")
    return value


def name(text: str) -> str:
    if not (0 < len(text) <= 256 and text.isprintable()):
        raise argparse.ArgumentTypeError("a name is 1 to 256 printable characters")
    return text


def set_up_environment(args: argparse.Namespace) -> None:
    """Load --env-file, and then check --env. That takes only a name, since a value would be kept with the run."""
    from sekisho.cli import env_file

    for path in vars(args).get("env_file", ()):
        env_file.load(path)
    for name in vars(args).get("env") or ():
        if name not in os.environ:
            problem = "give just its name" if "=" in name else f"{name} is not set"
            raise UsageError(f"Argument --env: {problem}. Export the variable, then name it.")


def existing_file(text: str) -> str:
    if not os.path.exists(text):
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return text


def output_folder(text: str) -> Path:
    """A folder that exists or can be made. It is checked before the run, whose files would otherwise be lost."""
    path = Path(text).expanduser()
    if not (nearest := next(each for each in (path, *path.parents) if each.exists())).is_dir():
        raise argparse.ArgumentTypeError(f"{nearest} is not a folder")
    return path


def read_stdin(limit: int) -> bytes:
    if len(data := sys.stdin.buffer.read(limit + 1)) > limit:
        raise UsageError(f"Standard input is larger than {limit >> 20} MB. Pass large data with --file.")
    return data

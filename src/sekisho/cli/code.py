"""Work on the current folder with a coding agent. It reads AGENTS.md, and asks before it changes anything.

Its file tools and its shell are confined to the folder. With a PROMPT it does that one task; without, it is a chat.
"""

import argparse
import sys
from pathlib import Path

from sekisho.cli import config, options
from sekisho.cli.agent_spec import AgentSpec
from sekisho.cli.chat_session import ChatSession, add_thread, thread_for
from sekisho.cli.failure import UsageError
from sekisho.cli.outcome import run_and_report
from sekisho.cli.project import Project
from sekisho.cli.prompt import add_stdin, prompt_from
from sekisho.cli.screen import Screen


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help='a task, or "-" to read it from standard input')
    parser.add_argument("--verify", default="", metavar="CMD", help="accept no answer until this command passes")
    parser.add_argument(
        "--protect",
        action="append",
        default=[],
        metavar="PATH",
        help="a path that the agent must not change, such as the tests (repeatable)",
    )
    parser.add_argument(
        "-y", "--yes", action="store_true", help="ask only about what could run outside the sandbox, such as git hooks"
    )
    options.add_model(parser)
    options.add_instructions(parser)
    add_stdin(parser)
    add_thread(parser)
    options.add_json(parser)
    options.add_quiet(parser)
    options.add_journal(parser)
    options.add_grants(parser)
    options.add_budget(parser)


def main(args: argparse.Namespace) -> int:
    if args.prompt is None and (args.json or args.quiet or args.stdin):
        raise UsageError("--stdin, --json and --quiet need a PROMPT.")
    settings = config.load(Path.cwd())
    project = Project(args, settings)
    asked = AgentSpec.from_args(args, settings).replace(coder=project.options)
    for notice in () if args.quiet else project.notices:
        Screen(sys.stderr).line((notice, "dim"))
    if args.prompt is None:
        return ChatSession(args, asked).run()
    with prompt_from(args) as prompt:
        agent, spec = asked.build()
        thread = thread_for(args, agent.journal, spec) if args.thread or args.latest else None
        return run_and_report(args, spec, None, lambda driver: driver.start(agent, spec, prompt, thread=thread))

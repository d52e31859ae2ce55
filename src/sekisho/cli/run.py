"""Answer one prompt. The answer goes to stdout, and each step to stderr as it happens."""

import argparse

from sekisho.cli import attachments, options
from sekisho.cli.agent_spec import AgentSpec
from sekisho.cli.chat_session import add_thread, thread_for
from sekisho.cli.outcome import run_and_report
from sekisho.cli.prompt import add_stdin, prompt_from, take_from_files


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help='what to do, or "-" to read it from standard input')
    options.add_model(parser)
    options.add_agent(parser)
    options.add_instructions(parser)
    options.add_inputs(parser, "append")
    add_stdin(parser)
    add_thread(parser)
    options.add_out(parser)
    options.add_json(parser)
    options.add_quiet(parser)
    options.add_journal(parser)
    options.add_grants(parser)
    options.add_budget(parser)


def main(args: argparse.Namespace) -> int:
    take_from_files(args)
    with prompt_from(args) as prompt:
        asked = AgentSpec.for_prompts(args)
        agent, spec = asked.build()
        prompt, files = attachments.attach(prompt, asked.attached, agent if args.agent else None)
        thread = thread_for(args, agent.journal, spec) if args.thread or args.latest else None
        given = {"files": files, "state": args.state, "thread": thread}
        return run_and_report(args, spec, args.out, lambda driver: driver.start(agent, spec, prompt, **given))

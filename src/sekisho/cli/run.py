"""Answer one prompt. The answer goes to stdout, and each step to stderr as it happens."""

import argparse

from sekisho.cli import attachments, options
from sekisho.cli.agent_spec import AgentSpec
from sekisho.cli.outcome import run_and_report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help='what to do, or "-" to read it from standard input')
    options.add_model(parser)
    options.add_agent(parser)
    options.add_instructions(parser)
    options.add_inputs(parser)
    parser.add_argument("--thread", type=options.name, metavar="NAME", help="a conversation to continue or begin")
    options.add_out(parser)
    options.add_json(parser)
    options.add_quiet(parser)
    options.add_journal(parser)
    options.add_grants(parser)
    options.add_budget(parser)


def main(args: argparse.Namespace) -> int:
    asked, prompt = AgentSpec.for_prompts(args), options.prompt_from(args.prompt)
    agent, spec = asked.build()
    prompt, files = attachments.attach(prompt, asked.attached, agent if args.agent else None)
    given = {"files": files, "state": args.state, "thread": args.thread}
    return run_and_report(args, spec, args.out, lambda driver: driver.start(agent, spec, prompt, **given))

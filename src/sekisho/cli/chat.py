"""Talk with an agent. /help lists the commands. From a pipe, each line is one prompt."""

import argparse

from sekisho.cli import options
from sekisho.cli.agent_spec import AgentSpec
from sekisho.cli.chat_session import ChatSession, add_thread


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_agent(parser)
    options.add_instructions(parser)
    options.add_inputs(parser)
    add_thread(parser)
    options.add_out(parser)
    options.add_journal(parser)
    options.add_grants(parser)
    options.add_budget(parser)


def main(args: argparse.Namespace) -> int:
    return ChatSession(args, AgentSpec.for_prompts(args), args.out).run()

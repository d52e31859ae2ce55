"""Talk with an agent. /help lists the commands. From a pipe, each line is one prompt."""

import argparse

from sekisho.cli import options
from sekisho.cli.conversation import Conversation, add_thread
from sekisho.cli.recipe import Recipe


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_agent(parser)
    options.add_inputs(parser)
    add_thread(parser)
    options.add_out(parser)
    options.add_journal(parser)
    options.add_budget(parser)


def main(args: argparse.Namespace) -> int:
    return Conversation(args, Recipe.of(args), args.out).hold()

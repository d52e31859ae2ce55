"""Carry out an agent's runs from a Temporal task queue, until stopped by Ctrl-C or SIGTERM.

Temporal's own settings apply, such as TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE and TEMPORAL_API_KEY.
"""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
from typing import TYPE_CHECKING

from sekisho import DefinitionError
from sekisho.cli import options
from sekisho.cli.failure import Exit, as_usage_error
from sekisho.cli.loading import load_agent
from sekisho.cli.screen import Screen

if TYPE_CHECKING:
    from sekisho.distributed import Worker


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-a", "--agent", metavar="FILE.py:NAME", required=True, help="the agent to run")
    parser.add_argument(
        "--journal",
        metavar="PATH_OR_URL",
        help="the journal shared with clients (default: the agent's own, else $SEKISHO_JOURNAL)",
    )
    parser.add_argument("--temporal", metavar="HOST:PORT", help="(default: $TEMPORAL_ADDRESS, else localhost:7233)")
    parser.add_argument("--queue", type=options.name, help="the task queue (default: sekisho-NAME, after the agent)")
    parser.add_argument(
        "--concurrency", type=options.count, default=100, metavar="N", help="runs at once (default: 100)"
    )
    parser.add_argument(
        "--grace",
        type=options.amount,
        default=20,
        metavar="SECONDS",
        help="how long a write may go on when its run is stopped (default: 20)",
    )


def main(args: argparse.Namespace) -> int:
    from sekisho.distributed import Worker

    agent = load_agent(args.agent)
    if journal := args.journal or (not agent.journal.durable and os.environ.get("SEKISHO_JOURNAL")):
        agent = agent.replace(journal=journal)
    with as_usage_error(DefinitionError):
        worker = Worker(agent, args.temporal, queue=args.queue, concurrency=args.concurrency, grace=args.grace)
    Screen(sys.stderr).line(f"Starting a worker on the queue {worker.queue}.")
    asyncio.run(_work_until_signalled(worker))
    return Exit.DONE


async def _work_until_signalled(worker: "Worker") -> None:
    working, loop = asyncio.create_task(worker.run()), asyncio.get_running_loop()

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second signal does not wait for writes.
        loop.call_soon_threadsafe(working.cancel)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await working

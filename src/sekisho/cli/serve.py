"""Serve an agent over HTTP, with a page for chat and approvals, until stopped by Ctrl-C or SIGTERM.

Requests need the bearer token in SEKISHO_TOKEN; without that variable, one is made and printed. Whoever has it is one
user, with every role. For users of your own, or an agent that needs deps, see sekisho.serve.create_app.
"""

import argparse
import asyncio
import contextlib
import ipaddress
import os
import secrets
import signal
import socket
import sys
from typing import TYPE_CHECKING

from sekisho import Agent, DefinitionError, SekishoError
from sekisho.cli import options, places
from sekisho.cli.failure import Exit, UsageError, as_usage_error
from sekisho.cli.loading import load_agent

if TYPE_CHECKING:
    from starlette.applications import Starlette
    from starlette.requests import Request

BACKLOG = 2048
DRAIN_SECONDS = 3  # For requests that outlast the runs, such as a stream that follows another process.


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-a", "--agent", metavar="FILE.py:NAME", required=True, help="the agent to serve")
    options.add_journal(parser)
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8000, metavar="N", help="0 picks a free one (default: 8000)")
    add("--trusted-host", action="append", default=[], metavar="NAME", help="a Host header to accept")
    add("--temporal", metavar="HOST:PORT", help="hand runs to workers")
    add("--queue", type=options.name, help="with --temporal: the task queue (default: sekisho-NAME)")
    add("--max-runs", type=options.count, default=2000, metavar="N", help="runs at once (default: 2000)")
    add("--rate-limit", type=options.count, default=12_000, metavar="N", help="requests a minute (default: 12000)")
    add("--grace", type=options.amount, default=20, metavar="SECONDS", help="time for writes to end (default: 20)")


def main(args: argparse.Namespace) -> int:
    if args.queue and not args.temporal:
        raise UsageError("--queue needs --temporal.")
    given = os.environ.pop("SEKISHO_TOKEN", "").strip()  # So that no program which a tool starts inherits it.
    token = given or secrets.token_urlsafe(32)
    if not (token.isascii() and token.isprintable()):
        raise UsageError("SEKISHO_TOKEN must be printable ASCII, since it travels in a header.")
    app = _app(_with_journal(load_agent(args.agent), args.journal), token, args)
    with _listen(args.host, args.port) as listener:
        address, port = listener.getsockname()[:2]
        host = f"[{address}]" if ":" in address else address
        if ipaddress.ip_address(address).is_loopback:
            _accept_only(app, [host, "localhost", *args.trusted_host])
        else:
            print(
                "sekisho: Other machines can reach this, and it speaks no TLS. Put a proxy in front.", file=sys.stderr
            )
        print(f"Serving on http://{host}:{port}" + ("" if given else f"\nToken: {token}"), flush=True)
        asyncio.run(_serve(app, listener))
    return Exit.DONE


def _with_journal(agent: Agent, location: str | None) -> Agent:
    if not location and agent.journal.durable:
        return agent
    if not (location := location or os.environ.get("SEKISHO_JOURNAL")):
        location = str(places.private_file("runs.db"))
    return agent.replace(journal=location)


def _app(agent: Agent, token: str, args: argparse.Namespace) -> "Starlette":
    from sekisho.cli.page import render
    from sekisho.serve import Identity, Limits, create_app

    holder = Identity("operator", roles=["*"], operator=True)

    async def authenticate(request: "Request") -> Identity | None:
        scheme, _, sent = request.headers.get("authorization", "").partition(" ")
        return holder if scheme.lower() == "bearer" and secrets.compare_digest(sent.encode(), token.encode()) else None

    agent.journal.runs(limit=1)  # A journal that cannot be opened is reported now, and not to the first user.
    temporal = None
    if args.temporal:
        from sekisho.distributed import Client

        with as_usage_error(DefinitionError):
            temporal = Client(agent, args.temporal, queue=args.queue)
    limits = Limits(requests_per_minute=args.rate_limit, connections=2 * args.max_runs + 32, runs=args.max_runs)
    return create_app(agent, authenticate, limits=limits, temporal=temporal, grace=args.grace, run_page=render)


def _listen(host: str, port: int) -> socket.socket:
    with contextlib.suppress(ImportError, ValueError, OSError):  # Each stream takes a socket, and its model another.
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=BACKLOG
        )
    except (OSError, OverflowError) as error:
        raise SekishoError(
            f"Cannot listen on port {port} of {host}: {error}. Choose another --port or --host."
        ) from None
    listener.setsockopt(
        socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
    )  # Connections inherit it. Streamed text is sent at once.
    return listener


def _accept_only(app: "Starlette", hosts: list[str]) -> None:
    """Against DNS rebinding: a web page can point its own name at 127.0.0.1, but its requests still carry that name."""
    from starlette.middleware.trustedhost import TrustedHostMiddleware

    app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False)


async def _serve(app: "Starlette", listener: socket.socket) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            """Uvicorn waits for streams before it tells the app, and a stream ends only once its run has stopped."""
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)  # A second signal does not wait for writes.
            await app.state.stop_runs()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        app, log_level="warning", access_log=False, backlog=BACKLOG, timeout_graceful_shutdown=DRAIN_SECONDS
    )
    server = Server(config)
    # Uvicorn ends by raising the signal again. With the default handlers, the exit code would not be 0.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    await server.serve([listener])

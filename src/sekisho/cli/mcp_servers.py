"""The MCP servers of a config file, as tools."""

import os
from collections.abc import Iterator, Mapping

from sekisho import Context, Tool
from sekisho.cli.config import McpServer
from sekisho.cli.failure import UsageError


def tools_of(servers: Mapping[str, McpServer], *, ask: bool) -> Iterator[Tool]:
    """The servers stay connected until the program ends."""
    from sekisho.mcp import Server

    for name, settings in servers.items():
        for variable in (*settings.env, settings.token):
            if variable and variable not in os.environ:
                raise UsageError(f"The MCP server {name} needs {variable}. Export it, or give it in --env-file.")
        server = Server(
            settings.url or settings.command,
            only=settings.only,
            prefix=f"{name}_",
            env={variable: os.environ[variable] for variable in settings.env},
            headers={"Authorization": f"Bearer {os.environ[settings.token]}"} if settings.token else None,
        ).connect()
        allowed = [server[each] for each in settings.allow]
        for tool in server.tools:
            if ask and tool not in allowed:
                tool.guard(ask_about_server)
            yield tool


def ask_about_server(ctx: Context) -> None:
    ctx.require_approval("An MCP server runs outside the sandbox.")

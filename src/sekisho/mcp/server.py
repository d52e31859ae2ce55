"""Giving a server's tools their names and contracts."""

import asyncio
import functools
import hashlib
import os
import re
import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import mcp

from sekisho import Content, DefinitionError, Tool, ToolError, forks
from sekisho.mcp import transports
from sekisho.mcp.connection import ServerConnection, log
from sekisho.mcp.results import to_tool_result
from sekisho.tools.contract import Terms

MAX_SUMMARY_CHARS = 4_000
OPEN_ENDED = {"additionalProperties", "patternProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "$ref"}


class Server:
    """A connection to one MCP server. Use it in `with` or `async with`, or call `connect` and `close`.

    Whatever the server says of its tools, each is a write that sends and whose results are untrusted.

    Args:
        source: A command as a list, for stdio, or the URL of a streamable HTTP server.
        contracts: By the server's name for a tool, your own `summary`, `name` and any terms that `@tool` takes.
        only: The server's names of the tools to import. Left out, all.
        prefix: Put before each name, to tell two servers' tools apart.
        timeout: Seconds for connecting, and for each call.
        env: Variables for a command, which otherwise gets only such as PATH and HOME.
        cwd: The folder that a command runs in.
        headers: Sent with each HTTP request.
    """

    def __init__(
        self,
        source: str | Sequence[str | os.PathLike[str]],
        *,
        contracts: Mapping[str, Mapping[str, Any]] | None = None,
        only: Collection[str] | None = None,
        prefix: str = "",
        timeout: float = 60,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._contracts, self._prefix, self._timeout = contracts or {}, prefix, timeout
        self._only = [only] if isinstance(only, str) else only
        for name, terms in self._contracts.items():
            if unknown := terms.keys() - {"name", "summary", *Terms.__annotations__}:
                term = min(unknown)
                raise DefinitionError(f"The contract of {name} has the unknown term {term}. See those of `Tool`.")
        if timeout <= 0:
            raise DefinitionError("An MCP server's timeout must be above 0 seconds.")
        is_url = isinstance(source, str)
        if (is_url and (env or cwd)) or (headers and not is_url):
            raise DefinitionError("env= and cwd= are for a command, and headers= is for a URL.")
        self._label, self._transport = (
            transports.http(source, headers or {}) if isinstance(source, str) else transports.stdio(source, env, cwd)
        )
        self._connection: forks.PerProcess[ServerConnection] | None = None
        self._tools: dict[str, Tool] | None = None
        self._lock = forks.PerProcess(threading.Lock)

    @property
    def tools(self) -> list[Tool]:
        """The tools as they were listed at the first connection. The server cannot change them afterwards."""
        return list(self._imported().values())

    def __getitem__(self, name: str) -> Tool:
        """One of `tools` by the server's name for it, such as to add a guard."""
        _check_names([name], self._imported())
        return self._imported()[name]

    def connect(self) -> Self:
        """Start or reach the server, and import its tools. It stays open until `close`, or the program's end."""
        with self._lock.get():
            new_connection = functools.partial(ServerConnection, self._label, self._transport, self._timeout)
            self._connection = self._connection or forks.PerProcess(new_connection, ServerConnection.disown)
            connection = self._connection.get()
        try:
            listed = connection.submit(connection.list_tools()).result()
            self._tools = self._import(listed) if self._tools is None else self._tools
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        """End the connection, and the server's process if it was started here."""
        with self._lock.get():
            connection, self._connection = self._connection, None
        if connection:
            connection.get().close()

    def __enter__(self) -> Self:
        return self.connect()

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            return await asyncio.to_thread(self.connect)
        except asyncio.CancelledError:
            await asyncio.to_thread(self.close)
            raise

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _imported(self) -> dict[str, Tool]:
        if self._tools is None:
            raise DefinitionError(f"{self._label} is not connected. Use it in `with`, or call connect() first.")
        return self._tools

    def _import(self, listed: list[mcp.types.Tool]) -> dict[str, Tool]:
        offered, tools = {each.name: each for each in listed}, {}
        _check_names(named := [*self._contracts, *(self._only or ())], offered)
        for name, legal in _legal_names(offered, self._prefix).items():
            try:
                if self._only is None or name in self._only:
                    tools[name] = self._tool(offered[name], legal)
            except DefinitionError as error:
                if name in named:
                    raise
                log.warning("A tool of %s is left out. %s", self._label, error)
        return tools

    def _tool(self, listed: mcp.types.Tool, name: str) -> Tool:
        async def call(**arguments: Any) -> str | Content:
            if not (connection := self._connection and self._connection.get()):
                raise ToolError(f"{self._label} is closed, so the call was not made.")
            return to_tool_result(await asyncio.wrap_future(connection.submit(connection.call(listed.name, arguments))))

        schema = listed.input_schema
        if schema.get("properties") and not schema.keys() & OPEN_ENDED:
            schema = schema | {"additionalProperties": False}  # An undeclared argument is one that no guard reads.
        summary = (listed.description or "").strip()[:MAX_SUMMARY_CHARS] or name
        terms: dict[str, Any] = {"name": name, "summary": summary, "untrusted": True, "sends": True}
        terms |= {"timeout": self._timeout, **self._contracts.get(listed.name, {})}
        return Tool.from_schema(schema=schema, handler=call, **terms)


def _check_names(wanted: Collection[str], offered: Collection[str]) -> None:
    for name in wanted:
        if name not in offered:
            raise DefinitionError(
                f"The server has no tool {name!r}. It has: {', '.join(map(repr, offered)) or 'none'}."
            )


def _legal_names(names: Collection[str], prefix: str) -> dict[str, str]:
    """Names that every provider takes. One that is too long or would clash ends in a hash of the original."""
    plain = {name: re.sub(r"[^a-zA-Z0-9_-]", "_", prefix + name) for name in names}
    uses, names_by_original = Counter(plain.values()), {}
    for name, legal in plain.items():
        clashes = legal != prefix + name and uses[legal] > 1  # A name that needed no change keeps it.
        if clashes or not 0 < len(legal) <= 64:
            legal = f"{legal[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        names_by_original[name] = legal
    return names_by_original

"""The tool that stands for a program's connection, so that the gate judges and records it as it does any step."""

from typing import Annotated

from pydantic import AfterValidator, Field

from sekisho.errors import ToolError
from sekisho.sandbox.hosts import Destination, HostList, Unreachable, canonical_host
from sekisho.tools import Context, Tool, tool


def connect_tool(hosts: HostList) -> Tool:
    # It is a read, since it only gives permission. The program does the sending, and the program's call is the write.
    @tool(effect="read", sends=True, untrusted=True, trusted=["host", "port"])
    def connect_to_host(
        host: Annotated[str, AfterValidator(canonical_host)], port: Annotated[int, Field(ge=1, le=65535)]
    ) -> str:
        """Let a sandboxed program open one connection.

        Args:
            host: A host name or an IP address.
            port: A TCP port.
        """
        try:
            hosts.resolve(destination := Destination(host, port))
        except Unreachable as error:
            raise ToolError(str(error)) from None
        return str(destination)

    @connect_to_host.guard
    def listed_host(host: str, port: int, ctx: Context) -> None:
        try:
            hosts.check(Destination(host, port))
        except Unreachable as error:
            ctx.deny(str(error))

    return connect_to_host

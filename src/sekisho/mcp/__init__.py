"""An MCP server's tools, as ordinary tools behind the gate."""

from sekisho.errors import require

require("mcp", "mcp")

from sekisho.mcp.connection import ServerError  # noqa: E402
from sekisho.mcp.server import Server  # noqa: E402

__all__ = ["Server", "ServerError"]

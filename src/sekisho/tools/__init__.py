"""Tools and their contracts."""

from sekisho.tools.content import Content
from sekisho.tools.context import Context
from sekisho.tools.contract import Tool, tool

__all__ = ["Content", "Context", "Tool", "tool"]

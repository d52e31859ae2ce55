"""Ready-made tools: the files and shell of a workspace, and ping."""

from sekisho.toolkit.network import ping
from sekisho.toolkit.workspace import Workspace

__all__ = ["Workspace", "ping"]

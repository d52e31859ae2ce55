"""Run code that a model wrote, confined. Each engine works alone, or stands among an agent's tools."""

from sekisho.sandbox.engine import Engine, Session
from sekisho.sandbox.local import JavaScript, Python, Shell
from sekisho.sandbox.records import Execution, Guard, SandboxError

__all__ = ["Engine", "Execution", "Guard", "JavaScript", "Python", "SandboxError", "Session", "Shell"]

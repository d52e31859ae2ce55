"""Run code that a model wrote, confined. Each engine works alone, or stands among an agent's tools."""

from sekisho.sandbox.azure import AzureSessions
from sekisho.sandbox.engine import Engine, Session
from sekisho.sandbox.judge0 import Judge0
from sekisho.sandbox.local import JavaScript, Python, Shell
from sekisho.sandbox.records import Execution, Guard, SandboxError

__all__ = [
    "AzureSessions",
    "Engine",
    "Execution",
    "Guard",
    "JavaScript",
    "Judge0",
    "Python",
    "SandboxError",
    "Session",
    "Shell",
]

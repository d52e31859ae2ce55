"""Checking agents without a model: scripts, replays, audits of past calls, a linter and a fuzzer."""

from sekisho.testing.audit import Audit, Refusal, aaudit, audit
from sekisho.testing.checks import Finding
from sekisho.testing.fuzzing.exceptions import CaughtException
from sekisho.testing.fuzzing.fuzzer import Fuzzer, FuzzReport
from sekisho.testing.fuzzing.script import Crash
from sekisho.testing.lint import Lint, lint
from sekisho.testing.replay import Difference, areplay, replay
from sekisho.testing.scripted import ScriptedModel, call

__all__ = [
    "Audit",
    "CaughtException",
    "Crash",
    "Difference",
    "Finding",
    "FuzzReport",
    "Fuzzer",
    "Lint",
    "Refusal",
    "ScriptedModel",
    "aaudit",
    "areplay",
    "audit",
    "call",
    "lint",
    "replay",
]

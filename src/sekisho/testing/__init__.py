"""Checking agents without a model: scripts, replays, audits of past calls, and a linter for contracts."""

from sekisho.testing.audit import Audit, Refusal, aaudit, audit
from sekisho.testing.checks import Finding
from sekisho.testing.lint import Lint, lint
from sekisho.testing.replay import Difference, areplay, replay
from sekisho.testing.scripted import ScriptedModel, call

__all__ = [
    "Audit",
    "Difference",
    "Finding",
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

"""Checking agents without a model: scripts, replays, audits of past calls, and a linter for contracts."""

from sekisho.testing.scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call"]

"""What rules are written with: hooks and budgets. The names here are the ready-made rules."""

from sekisho.harness.flow import Flow
from sekisho.harness.verify import VerifyCommand

__all__ = ["Flow", "VerifyCommand"]

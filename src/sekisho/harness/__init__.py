"""What rules are written with: hooks and budgets. The names here are the ready-made rules and the marks."""

from sekisho.harness.flow import Flow
from sekisho.harness.verify import VerifyCommand
from sekisho.tools.marks import Grounded, Private, Trusted, Untrusted

__all__ = ["Flow", "Grounded", "Private", "Trusted", "Untrusted", "VerifyCommand"]

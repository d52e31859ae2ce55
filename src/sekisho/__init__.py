"""Sekisho: a runtime for LLM agents in which the model decides and code enforces."""

from sekisho.agent import Agent
from sekisho.answers import Answer, Approve, Reject, RunAgain, TookEffect
from sekisho.assistant import ThreadId
from sekisho.errors import BusyError, DefinitionError, JournalError, SekishoError, ToolError, UncertainError
from sekisho.harness.budget import Budget
from sekisho.harness.hooks import Harness
from sekisho.partial import Partial
from sekisho.result import NotDoneError, Result
from sekisho.tools import Content, Context, Tool, tool
from sekisho.transcript import Call, File, Pending, Usage

__all__ = [
    "Agent",
    "Answer",
    "Approve",
    "Budget",
    "BusyError",
    "Call",
    "Content",
    "Context",
    "DefinitionError",
    "File",
    "Harness",
    "JournalError",
    "NotDoneError",
    "Partial",
    "Pending",
    "Reject",
    "Result",
    "RunAgain",
    "SekishoError",
    "ThreadId",
    "TookEffect",
    "Tool",
    "ToolError",
    "UncertainError",
    "Usage",
    "tool",
]

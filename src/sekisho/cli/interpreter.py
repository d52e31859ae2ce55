"""The agent of `sekisho run` and `sekisho chat`: a model with a Python sandbox."""

from collections.abc import Sequence
from typing import Any

from sekisho import Agent, File, Tool
from sekisho.models import Model
from sekisho.sandbox import Python

NAME = "interpreter"
INSTRUCTIONS = "You are a helpful assistant. Prefer running code to guessing, and answer from what it printed."


def interpreter(model: str | Model, files: Sequence[File] = (), tools: Sequence[Tool] = (), **grants: Any) -> Agent:
    options: dict[str, Any] = {"timeout": 60, **grants}
    return Agent(model, name=NAME, instructions=INSTRUCTIONS, tools=[Python(files=files, **options), *tools])

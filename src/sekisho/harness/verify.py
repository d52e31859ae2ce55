"""A verifier that runs a command."""

from typing import Any, Protocol

from sekisho.harness.hooks import Harness
from sekisho.text import clip
from sekisho.tools.context import Context


class CommandRunner(Protocol):
    async def aexecute(self, code: str, /) -> Any: ...


class VerifyCommand(Harness):
    """Accepts an answer only once `command` succeeds in `sandbox`, such as `Shell(workspace=".")`.

    Otherwise the model is sent back with what the command printed.
    """

    timeout = 24 * 60 * 60.0  # The sandbox has a time limit of its own.

    def __init__(self, command: str, sandbox: CommandRunner) -> None:
        self._command, self._sandbox = command, sandbox

    async def before_finish(self, output: Any, ctx: Context) -> None:
        execution = await self._sandbox.aexecute(self._command)
        if execution.status != "ok":
            ctx.deny(f"`{self._command}` does not pass yet.\n{clip(execution.to_content().text, 6000)}")

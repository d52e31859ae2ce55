"""The answer of a run or sub-agent that is done, as its type, also in a process that did not see it given."""

import contextlib
from typing import Any

from sekisho.errors import RestoreError, ToolError
from sekisho.run.output import json_in_reply
from sekisho.run.scope import AgentScope
from sekisho.tools.content import restore
from sekisho.transcript import Finished, Reply


def answer_of(scope: AgentScope, finished: Finished) -> Any:
    """Raises `RestoreError` rather than give something else in its place."""
    if scope.answer is not None:
        return scope.answer
    output, stored = scope.output, finished.output
    if finished.origin == "unvalidated" or _may_be_unvalidated(scope, stored):
        try:
            return output.validate(stored)
        except ToolError as error:
            if finished.origin == "unvalidated":
                raise RestoreError(f"The recorded answer fits its schema, but not its type: {error}.") from None
    if finished.origin == "reply":
        with contextlib.suppress(ToolError):
            if output.dump(answer := output.parse(_last_reply(scope))) == stored:
                return answer
    if finished.origin == "tool":
        for state in scope.conversation.calls:
            tool = scope.config.tools.get(state.call.name)
            if tool and tool.final and state.result and state.result.status == "ok" and not output.spec:
                return restore(state.result, tool.returns)
    return output.load(stored)


def _may_be_unvalidated(scope: AgentScope, stored: Any) -> bool:
    """Format 1 does not say so, but a process that did not know a run's type stored the reply's JSON as it was."""
    started = scope.conversation.started
    if not (started and started.format == 1 and scope.output.spec):
        return False
    with contextlib.suppress(ToolError):
        return bool(json_in_reply(_last_reply(scope), scope.output) == stored)
    return False


def _last_reply(scope: AgentScope) -> str:
    return next((each.text for each in reversed(scope.conversation.messages) if isinstance(each, Reply)), "")

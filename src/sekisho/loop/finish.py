"""Whether a reply ends the turn: typed answers, verifiers, final tools, and a model that is stuck."""

from typing import Any, Literal

from sekisho.errors import ToolError
from sekisho.gate.offer import first_tool_due
from sekisho.gate.rules import pass_through, record_changes, record_labels, state_changes
from sekisho.gate.ruling import Ruling
from sekisho.run.conversation import MAX_SAME_FAILURES
from sekisho.run.run import Halted
from sekisho.run.scope import AgentScope
from sekisho.text import clip
from sekisho.tools.content import restore
from sekisho.tools.contract import Tool
from sekisho.transcript import Disabled, Feedback, Finished, Reply, ToolResult


async def conclude(scope: AgentScope, reply: Reply) -> Finished | None:
    """How the turn ends after this reply and its results, or None if it goes on."""
    match reply.stop:
        case "paused":
            return None
        case "refusal" | "filtered":
            who = "The model refused." if reply.stop == "refusal" else "The provider's filter stopped the reply."
            return Finished("terminated", f"{who} {reply.error or reply.text}".strip(), cause="model")
        case "done" if reply.ask_again:
            return _send_back(scope, "Your reply was empty. Give your answer, or call a tool.")
        case "length" if reply.raised_limit:  # The model is not at fault, so this uses up none of its retries.
            scope.add(Feedback("Your reply was cut off at the length limit, which is now higher. Give it again."))
            return None
        case "length":
            return _send_back(scope, "Your reply was cut off at the length limit. Give a shorter one.")
        case "malformed" | "error":
            return _send_back(scope, f"Your reply could not be used: {clip(reply.error, 2000)}")
    if reply.calls:
        return await _after_calls(scope)
    if scope.config.first_tool and first_tool_due(scope):
        return _send_back(scope, f"Call {scope.config.first_tool.name} first.")
    try:
        return await _verify(scope, scope.output.parse(reply.text), "reply")
    except ToolError as error:
        return _send_back(scope, f"The answer does not fit the required format: {error}")


async def _after_calls(scope: AgentScope) -> Finished | None:
    for state in scope.conversation.calls:
        tool = scope.config.tools.get(state.call.name)
        if tool and tool.final and state.result and state.result.status == "ok":
            return await _answer_with(scope, tool, state.result)
    if result := scope.conversation.stuck_on:
        reason = f"The same call of {result.name} failed {MAX_SAME_FAILURES} times: {clip(result.text, 500)}"
        return Finished("exhausted", reason, cause="stuck")
    return None


async def _answer_with(scope: AgentScope, tool: Tool, result: ToolResult) -> Finished | None:
    try:
        return await _verify(scope, scope.output.check(restore(result, tool.returns)), "tool")
    except ToolError as error:
        problem = f"The answer does not fit the required format: {error}"
    if tool.effect == "read":
        return _send_back(scope, problem)
    scope.add(Disabled(tool.name))  # The model cannot mend the tool's result, and would repeat the write trying to.
    return _send_back(scope, f"{problem}\n{tool.name} has taken effect, so give the answer yourself.")


async def _verify(scope: AgentScope, answer: Any, source: Literal["reply", "tool"]) -> Finished | None:
    given, stored = answer, scope.output.dump(answer)
    origin = scope.output.origin(answer, stored, source)
    if hooks := scope.hooks["before_finish"]:
        if replay := scope.run.replay:
            hooks = [hook._replace(function=replay.verifier(hook.function)) for hook in hooks]
        await scope.run.save()
        ruling = Ruling(scope.ledger)
        answer = await pass_through(hooks, answer, scope.as_caller, ruling)
        record_changes(scope.run, await state_changes(scope.as_caller, ruling, "before_finish"))
        record_labels(scope.run, scope.id, ruling.quoted)
        if verdict := ruling.refusal():
            scope.add(verdict)
            if verdict.kind == "terminate":
                raise Halted
            return _send_back(scope, f"Your answer was not accepted: {verdict.reason}")
        if answer is not given or scope.output.dump(answer) != stored:
            answer = scope.output.check(answer, validated=answer is given)
            stored = scope.output.dump(answer)
            origin = scope.output.origin(answer, stored, "")
    scope.answer = answer
    return Finished("done", output=stored, origin=origin)


def _send_back(scope: AgentScope, text: str) -> Finished | None:
    if scope.conversation.setbacks >= scope.config.retries:
        reason = f"No acceptable reply in {scope.config.retries + 1} attempts. {text}"
        return Finished("exhausted", reason, cause="stuck")
    scope.add(Feedback(text))
    return None

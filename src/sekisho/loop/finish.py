"""Whether a reply ends the turn: typed answers, verifiers, final tools, and a model that is stuck."""

import contextlib
from typing import Any, Literal

from sekisho.errors import ToolError
from sekisho.gate.offer import first_tool_due
from sekisho.gate.rules import pass_through, record_changes, record_labels, state_changes
from sekisho.gate.ruling import Ruling
from sekisho.run.conversation import MAX_SAME_FAILURES
from sekisho.run.labels import NO_LABELS, Labels
from sekisho.run.output import json_in_reply
from sekisho.run.references import OPENING, REFERENCE, Resolver, check_copied
from sekisho.run.run import Halted
from sekisho.run.scope import AgentScope
from sekisho.text import clip
from sekisho.tools.content import restore
from sekisho.tools.contract import Tool
from sekisho.tools.data import to_text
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
        answer, hidden = _parse(scope, reply.text)
        return await _verify(scope, answer, "reply", hidden)
    except ToolError as error:
        return _send_back(scope, f"The answer does not fit the required format: {error}")


def _parse(scope: AgentScope, text: str) -> tuple[Any, Labels]:
    """The answer with its references filled in, and the labels that this brings. Raises `ToolError`."""
    if scope.ledger.sealed:
        check_copied(text, scope.ledger.sealed)
    if not (scope.ledger.sealed and REFERENCE.search(text)):
        return scope.output.parse(text), NO_LABELS
    if _caller_takes_references(scope):
        with contextlib.suppress(ToolError):  # A reference cannot stay where the type wants a number.
            return scope.output.parse(text), NO_LABELS
    resolver = Resolver(scope.ledger.sealed, strict=False)
    if scope.output.spec is None:
        return resolver.text(text), resolver.labels
    data = json_in_reply(text, scope.output)
    for as_text in (False, True):
        filled = resolver.data(data, as_text=as_text)
        with contextlib.suppress(ToolError):
            return scope.output.parse(
                to_text({"value": filled} if scope.output.is_wrapped else filled)
            ), resolver.labels
    raise ToolError("it does not once its references are filled in. The details may quote sealed content.")


def _caller_takes_references(scope: AgentScope) -> bool:
    """An answer that has labels is sealed whole, and a reference inside it could then never be filled in."""
    if not (scope.above and scope.above.config.seals and scope.first_config.seals):
        return False
    state = scope.ledger.calls[scope.id]
    return state.from_model and not scope.ledger.labels.of_result(state)


async def _after_calls(scope: AgentScope) -> Finished | None:
    for state in scope.conversation.calls:
        tool = scope.config.tools.get(state.call.name)
        if tool and tool.final and state.result and state.result.status == "ok":
            return await _answer_with(scope, tool, state.result)
    if result := scope.conversation.stuck_on:
        # Nothing would fill in a reference in a reason.
        why = "the message is sealed, and is in the transcript." if OPENING in result.text else clip(result.text, 500)
        reason = f"The same call of {result.name} failed {MAX_SAME_FAILURES} times: {why}"
        return Finished("exhausted", reason, cause="stuck")
    return None


async def _answer_with(scope: AgentScope, tool: Tool, result: ToolResult) -> Finished | None:
    hidden = frozenset(result.labels) if result.sealing else NO_LABELS
    try:
        return await _verify(scope, scope.output.check(restore(result, tool.returns)), "tool", hidden)
    except ToolError as error:
        record_labels(scope.run, scope.id, hidden)
        problem = f"The answer does not fit the required format: {error}"
    if tool.effect == "read":
        return _send_back(scope, problem)
    scope.add(Disabled(tool.name))  # The model cannot mend the tool's result, and would repeat the write trying to.
    return _send_back(scope, f"{problem}\n{tool.name} has taken effect, so give the answer yourself.")


async def _verify(scope: AgentScope, answer: Any, source: Literal["reply", "tool"], hidden: Labels) -> Finished | None:
    """`hidden` are the labels of the sealed content in the answer. Whatever is said of the answer may quote that."""
    given, stored = answer, scope.output.dump(answer)
    origin = scope.output.origin(answer, stored, source)
    if hooks := scope.hooks["before_finish"]:
        if replay := scope.run.replay:
            hooks = tuple(hook._replace(function=replay.verifier(hook.function)) for hook in hooks)
        await scope.run.save()
        ruling = Ruling(scope.ledger)
        ruling.read = hidden
        answer = await pass_through(hooks, answer, scope.as_caller, ruling)
        record_changes(scope.run, await state_changes(scope.as_caller, ruling, "before_finish"))
        record_labels(scope.run, scope.id, ruling.quoted)
        if verdict := ruling.refusal():
            scope.add(verdict)
            in_files = scope.ledger.labels.in_files if scope.ledger.seals else NO_LABELS  # A command may print them.
            record_labels(scope.run, scope.id, hidden | in_files)
            if verdict.kind == "terminate":
                raise Halted
            return _send_back(scope, f"Your answer was not accepted: {verdict.reason}")
        if answer is not given or scope.output.dump(answer) != stored:
            try:
                answer = scope.output.check(answer, validated=answer is given)
            except ToolError:
                record_labels(scope.run, scope.id, hidden)
                raise
            stored = scope.output.dump(answer)
            origin = scope.output.origin(answer, stored, "")
    if scope.above:
        record_labels(scope.run, scope.id, hidden)
    scope.answer = answer
    return Finished("done", output=stored, origin=origin)


def _send_back(scope: AgentScope, text: str) -> Finished | None:
    if scope.conversation.setbacks >= scope.config.retries:
        reason = f"No acceptable reply in {scope.config.retries + 1} attempts. {text}"
        return Finished("exhausted", reason, cause="stuck")
    scope.add(Feedback(text))
    return None

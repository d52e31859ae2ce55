"""From the transcript to the next request. Guarantee 6 lives here."""

import inspect
from collections.abc import Sequence

from sekisho.context.summary import with_summary
from sekisho.context.view import View
from sekisho.context.window import fit
from sekisho.errors import DefinitionError
from sekisho.gate.context import RuleContext
from sekisho.gate.offer import first_tool_due, offered
from sekisho.gate.rules import record_labels
from sekisho.gate.ruling import Ruling
from sekisho.models.base import Model, Request
from sekisho.run.run import Halted, Interrupt
from sekisho.run.scope import AgentScope
from sekisho.tools.contract import Tool
from sekisho.transcript import Message, Prepared, Reply, ToolResult, ToolSpec, User

MAX_KEPT_SPECS = 64


async def next_request(scope: AgentScope) -> tuple[Model, Request]:
    side, config = scope.conversation, scope.config
    tools = offered(scope)
    view = View(
        config.model,
        config.instructions,
        tuple(side.messages),
        tools,
        _evaluations(side.messages),
        (side.task,),
        "required" if first_tool_due(scope) else "auto",
    )
    view.__dict__["tokens"] = side.tokens
    view = with_summary(view, scope)
    if config.policies:
        view = await _apply_policies(scope, view)
    view = fit(view, scope)
    specs, choice = _specs(scope, view.tools), view.tool_choice if view.tools else "auto"
    return view.model, Request(view.messages, view.instructions, specs, tuple(view.notes), scope.output.spec, choice)


def _evaluations(messages: Sequence[Message]) -> tuple[str, ...]:
    """Those of the results that no reply has followed yet. They are notes, so they never enter the history."""
    notes = []
    for message in reversed(messages):
        if type(message) is not ToolResult:
            break
        if message.evaluation:
            notes.append(f"On the result of {message.name}: {message.evaluation}")
    return tuple(dict.fromkeys(reversed(notes)))


async def _apply_policies(scope: AgentScope, original: View) -> View:
    view, ruling = original, Ruling(scope.ledger, for_step=True)
    for policy in scope.config.policies:
        name = getattr(policy, "__name__", type(policy).__name__)
        ctx = RuleContext(scope.as_caller, name, ruling, scope)
        try:
            changed = policy(view, ctx)
            changed = await changed if inspect.isawaitable(changed) else changed
        except Interrupt:
            if not ruling.verdicts:
                raise
        ruling.deny_questions()
        if verdict := ruling.refusal():
            scope.add(verdict.replace(kind="terminate"))
            raise Halted
        if not isinstance(changed, View | None):
            raise DefinitionError(f"The view policy {name} must return view.replace(...) or None.")
        if changed and changed is not view:
            record_labels(scope.run, scope.id, ctx.read)
            view = changed
    if ruling.disabled and ruling.disabled - scope.disabled:
        scope.add(Prepared(tuple(sorted(ruling.disabled))))
    allowed = set(offered(scope))
    messages = view.messages if view.messages is original.messages else _mended(view.messages, original.pinned[0])
    return view.replace(messages=messages, tools=tuple([tool for tool in view.tools if tool in allowed]))


def _mended(messages: Sequence[Message], task: Message) -> tuple[Message, ...]:
    """Whatever a policy did, the task is there, every call has one result, and every result has its call."""
    results = {message.call_id: message for message in messages if type(message) is ToolResult}
    mended: list[Message] = []
    has_task = any(type(message) is User and message.time == task.time for message in messages)
    for message in messages:
        if not has_task and message.time > task.time:
            mended.append(task)
            has_task = True
        if type(message) is ToolResult or (type(message) is Reply and not mended):
            continue
        mended.append(message)
        if type(message) is Reply:
            mended += [results.get(call.id) or ToolResult(call.id, "[Left out.]", call.name) for call in message.calls]
    return tuple(mended if has_task else (*mended, task))


def _specs(scope: AgentScope, tools: Sequence[Tool]) -> tuple[ToolSpec, ...]:
    known, hidden = scope.config.specs, scope.disabled
    if (specs := known.get(key := (tuple(tools), hidden))) is None:
        if len(known) >= MAX_KEPT_SPECS:
            known.clear()
        specs = known[key] = tuple(tool.spec_without(hidden) if tool.inner else tool.spec for tool in tools)
    return specs

"""From what a tool returned or raised to its result, by way of the hooks."""

from typing import Any

from sekisho.concurrency import invoke
from sekisho.gate.call import GatedCall
from sekisho.gate.outcome import Raised, Returned
from sekisho.gate.rules import pass_through, record_changes, record_labels, state_changes
from sekisho.gate.ruling import Ruling
from sekisho.run.labels import labels_of
from sekisho.run.questions import INTERRUPTED, ask_if_it_happened, misfit_of_result
from sekisho.run.results import confirmed_result
from sekisho.run.run import log
from sekisho.text import valid_text
from sekisho.tools.content import render, restore, with_text
from sekisho.tools.marks import undeclared_in
from sekisho.transcript import StateChange, ToolResult


async def deliver(call: GatedCall, outcome: Returned | Raised, ruling: Ruling) -> None:
    """End a call, together with its changes to state. The caller holds `run.settling`."""
    if isinstance(outcome, Raised):
        hook, value, result = "after_error", outcome.text, ToolResult(call.id, "", status="error", cause=outcome.cause)
    else:
        hook, value, result = "after_tool", outcome.value, ToolResult(call.id, "")
        if undeclared := undeclared_in(value, call.tool._result_marks):
            record_labels(call.run, call.id, labels_of(undeclared))
    passed, changes = await _pass_hooks(call, hook, value, ruling)
    result = result.replace(name=call.tool.name, filtered=passed is not value, parent=call.caller.parent)
    result = _withheld(result, ruling) if ruling.refusal() else _rendered(call, passed, result)
    if result.status == "ok" and call.from_model and call.tool.evaluation:
        result = result.replace(evaluation=await _evaluation(call, passed))
    _record(call, result, ruling, changes)


async def deliver_confirmed(call: GatedCall) -> None:
    """End a write that someone said took effect. `after_tool` hears of it, so that totals kept there stay true."""
    state = call.state
    assert state.answered and state.answered.decision
    goes_to_code = call.tool.final or not call.from_model
    if goes_to_code and (problem := misfit_of_result(call.tool, state.answered.decision.value)):
        return ask_if_it_happened(call.run, state, f"{INTERRUPTED} ({problem}.)")
    result, ruling = confirmed_result(state), Ruling(call.scope.ledger)
    async with call.run.settling:
        if result.cause != "confirmed":  # They gave its result.
            return await deliver(call, Returned(restore(result, call.tool.returns)), ruling)
        _, changes = await _pass_hooks(call, "after_tool", result.text, ruling)
        ruling.verdicts[:] = [each for each in ruling.verdicts if each.kind == "terminate"]  # Nothing is withheld.
        return _record(call, result, ruling, changes)


async def _pass_hooks(call: GatedCall, hook: str, value: Any, ruling: Ruling) -> tuple[Any, list[StateChange]]:
    passed = await pass_through(call.scope.hooks[hook], value, call.caller, ruling, call)
    if not ruling.drafts:
        return passed, []
    labels = call.scope.ledger.labels.reaching(call.id)
    after_write = hook == "after_tool" and call.tool.effect != "read"
    return passed, await state_changes(call.caller, ruling, call.tool.name, labels, after_write=after_write)


def _record(call: GatedCall, result: ToolResult, ruling: Ruling, changes: list[StateChange]) -> None:
    record_labels(call.run, call.id, ruling.quoted)
    record_changes(call.run, changes)
    if verdict := ruling.refusal():
        call.run.add(verdict.replace(call=call.state.call), call.caller.parent)
    call.end(result.replace(workspace=call.workspace) if call.workspace else result)


def _withheld(result: ToolResult, ruling: Ruling) -> ToolResult:
    failed = result.status == "error"
    text = f"{result.name} {'failed' if failed else 'ran'}, but its result is withheld: {ruling.first_refusal()}"
    return result.replace(text=text, status="error" if failed else "withheld", cause="refused")


def _rendered(call: GatedCall, value: Any, result: ToolResult) -> ToolResult:
    try:
        return render(value, call.tool.returns, result, call.tool.max_result_chars, final=call.tool.final)
    except Exception as error:
        text = f"{call.tool.name} ran, but its result cannot be written as JSON: {error}"
        return with_text(result.replace(status="withheld", cause="invalid"), text, call.tool.max_result_chars)


async def _evaluation(call: GatedCall, value: Any) -> str:
    evaluation = call.tool.evaluation
    try:
        return valid_text(str((await invoke(evaluation, value) if callable(evaluation) else evaluation) or ""))
    except Exception:  # It is advice, and no reason to lose the result.
        log.exception("The evaluation of %s failed.", call.tool.name)
        return ""

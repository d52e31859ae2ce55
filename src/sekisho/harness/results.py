"""Guarantee 5: every way that a call ends, each with exactly one result."""

from collections.abc import Iterable
from typing import Any, Literal

from sekisho.concurrency import invoke
from sekisho.harness.judge import Case
from sekisho.harness.ledger import CallState
from sekisho.harness.rules import Ruling, pass_through, record_changes, state_changes
from sekisho.harness.run import Run, log
from sekisho.text import valid_text
from sekisho.tools.content import render, with_text
from sekisho.transcript import Call, Finished, Label, Pending, ToolResult, Verdict

CONFIRMED = "This was interrupted, and has since been confirmed to have taken effect. Its result is not known."
UNCERTAIN = "This was interrupted, and may or may not have taken effect. Do not repeat it without checking."


class Failure(str):
    """The message of a tool that raised, in place of a returned value."""


def close(
    run: Run, parent: str, call: Call, status: Literal["ok", "error", "denied", "cancelled", "uncertain"], text: str
) -> None:
    """End a call with the runtime's own words, rather than a tool's."""
    labels = run.ledger.labels_within(call.id)
    if (tool := run.tools.get(call.name)) and tool._quarantined:
        labels = frozenset()
    run.add(ToolResult(call.id, valid_text(text), call.name, status, labels=tuple(sorted(labels))), parent)


def refuse(case: Case, verdict: Verdict) -> None:
    run, call = case.site.frame.run, case.shown if case.shown.id else Call(case.asked.id, case.asked.name)
    run.add(verdict.replace(call=call), case.site.parent)
    abandon(run, case.state.descendants() if case.state else (), "The call that it was part of was refused.")
    close(run, case.site.parent, call, "denied", f"Denied: {verdict.reason}")


def hold(case: Case, verdict: Verdict) -> None:
    """Leave a call open, waiting for a decision."""
    run, state = case.site.frame.run, case.state
    verdict = verdict.replace(call=case.shown)
    held = state.held if state and state.answer is None else None
    if not held or (held.kind, held.call, held.by) != (verdict.kind, verdict.call, verdict.by):
        run.add(verdict, case.site.parent)
    kind: Literal["approval", "uncertain"] = "approval" if verdict.kind == "approval" else "uncertain"
    run.pending[case.asked.id] = Pending(case.call, verdict.reason, kind)


def abandon(run: Run, states: Iterable[CallState], why: str) -> None:
    """End the calls that will never be gone on with, innermost first."""
    for top in list(states):
        for state in (*top.descendants(), top):
            if state.result:
                continue
            side = run.ledger.conversations.get(state.call.id)
            if side and side.started and (not side.finished or side.finished.status == "paused"):
                run.add(Finished("cancelled", why), state.call.id)
            if state.answer_to("uncertain"):
                close(run, state.parent, state.call, "ok", CONFIRMED)
            elif state.in_doubt:
                close(run, state.parent, state.call, "uncertain", UNCERTAIN)
            else:
                close(run, state.parent, state.call, "cancelled", f"{'Stopped' if state.called else 'Not run'}. {why}")
            run.pending.pop(state.call.id, None)


async def deliver(case: Case, value: Any, ruling: Ruling) -> None:
    """End a call with what its tool returned or raised, once the hooks have passed it. Hold `run.settling`."""
    site, frame, tool = case.site, case.site.frame, case.tool
    failed = isinstance(value, Failure)
    hooks = frame.hooks["after_error" if failed else "after_tool"]
    passed = await pass_through(hooks, value, site, ruling, case.call, tool) if hooks else value
    changes = await state_changes(site, ruling, tool.name) if ruling.drafts else []
    result = ToolResult(
        case.call.id, "", tool.name, "error" if failed else "ok", labels=labels_of(case), filtered=passed is not value
    ).replace(parent=site.parent)
    if verdict := ruling.strictest():
        text = f"{tool.name} {'failed' if failed else 'ran'}, but its result is withheld: {verdict.reason}"
        result = result.replace(text=text, status="error" if failed else "withheld")
    else:
        result = _rendered(case, passed, result)
    if result.status == "ok" and case.from_model and tool.evaluation:
        result = result.replace(evaluation=await _evaluation(case, passed))
    record_changes(frame, ruling, changes)
    if verdict:
        frame.run.add(verdict.replace(call=case.shown), site.parent)
    frame.run.validated[case.call.id] = case.call
    frame.run.add(result, site.parent)


def labels_of(case: Case) -> tuple[Label, ...]:
    """A result carries its contract's labels, and those of all that was read to make it."""
    inner = frozenset() if case.tool._quarantined else case.site.frame.ledger.labels_within(case.asked.id)
    return tuple(sorted(case.tool.labels | inner))


def _rendered(case: Case, value: Any, result: ToolResult) -> ToolResult:
    try:
        value = str(value) if isinstance(value, Failure) else value
        return render(value, case.tool.returns, result, case.tool.max_result_chars)
    except Exception as error:
        text = f"{case.tool.name} ran, but its result cannot be written as JSON: {error}"
        return with_text(result.replace(status="withheld"), text, case.tool.max_result_chars)


async def _evaluation(case: Case, value: Any) -> str:
    evaluation = case.tool.evaluation
    try:
        return valid_text(str((await invoke(evaluation, value) if callable(evaluation) else evaluation) or ""))
    except Exception:  # It is advice, and no reason to lose the result.
        log.exception("The evaluation of %s failed.", case.tool.name)
        return ""

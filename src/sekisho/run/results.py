"""Guarantee 5: a call gets exactly one result, and every result is added here."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from sekisho.run.calls import CallState
from sekisho.run.run import Run
from sekisho.run.sealing import sealing_of
from sekisho.text import clip, valid_text
from sekisho.tools.content import render
from sekisho.tools.contract import Tool
from sekisho.transcript import Call, Finished, ResultCause, ResultStatus, ToolResult

CONFIRMED = "This was interrupted, and has since been confirmed to have taken effect. Its result is not known."
UNCERTAIN = "This was interrupted, and may or may not have taken effect. Do not repeat it without checking."
PARENT_ENDED = "The call that it was part of is over."

MAX_LISTED_CALLS = 50
MAX_LISTED_CHARS = 500
MAX_CONFIRMED_CHARS = 50_000
_CREDENTIAL = re.compile(r"passw|passphrase|secret|token$|api.?key|private.?key|authorization|credential|cookie", re.I)


def add_result(run: Run, result: ToolResult, parent: str, tool: Tool | None = None, seals: bool = False) -> None:
    """End a call, and whatever is still open inside it. The result gets its labels, its sealing and its remark here."""
    if state := run.ledger.calls.get(result.call_id):
        abandon(run, state.children, PARENT_ENDED)
        side = run.ledger.conversations.get(result.call_id)
        if side and side.started and (not side.finished or side.finished.status == "paused"):
            run.add(Finished("cancelled", PARENT_ENDED), result.call_id)
        if labels := run.ledger.labels.of_result(state):
            result = result.replace(labels=tuple(sorted(labels)))
        if (sealing := sealing_of(run.ledger, state, result, tool, seals)) or result.sealing:
            result = result.replace(sealing=sealing)
        if sealing and sealing.values and tool and callable(tool.evaluation):  # The function was shown it all.
            result = result.replace(evaluation="")
        if state.from_model and (state.children or state.questions):
            result = result.replace(remark="\n".join(_remarks(state, result, functools.partial(_named, run, result))))
    run.add(result, parent)


def end_call(run: Run, call: Call, parent: str, status: ResultStatus, cause: ResultCause, text: str) -> None:
    """End a call with the runtime's own words, rather than a tool's."""
    add_result(run, ToolResult(call.id, valid_text(text), call.name, status, cause=cause), parent)


def abandon(run: Run, states: Iterable[CallState], why: str) -> None:
    """End the calls that will never be continued. A model reads `why` with no label, so it must quote nothing."""
    for state in list(states):
        if state.result:
            continue
        abandon(run, state.children, why)
        if state.phase == "confirmed":
            add_result(run, confirmed_result(state), state.parent)
        elif state.in_doubt:
            end_call(run, state.call, state.parent, "uncertain", "abandoned", UNCERTAIN)
        else:
            text = f"{'Stopped' if state.called else 'Not run'}. {why}"
            end_call(run, state.call, state.parent, "cancelled", "abandoned", text)


def confirmed_result(state: CallState) -> ToolResult:
    """The result of a write that someone said took effect: the one that they gave, if they gave one."""
    assert state.answered and state.answered.decision
    result = ToolResult(state.call.id, CONFIRMED, state.call.name, cause="confirmed")
    value = state.answered.decision.value
    return result if value is None else render(value, object, result.replace(cause=""), MAX_CONFIRMED_CHARS)


def _named(run: Run, result: ToolResult, state: CallState) -> str:
    """A call with its arguments, unless those may hold what is sealed from the model that gets this result."""
    is_hidden = (result.sealing or run.ledger.seals) and run.ledger.labels.in_arguments(state.call.id)
    return f"{state.call.name} {'(its arguments may hold sealed content)' if is_hidden else _as_text(state.call.args)}"


def _remarks(state: CallState, result: ToolResult, named: Callable[[CallState], str]) -> Iterator[str]:
    """What a model must know of its call, and cannot tell from the result."""
    if state.was_edited and state.called:
        yield f"A person changed the arguments. What ran was {named(state)}."
    elif edits := [each.decision.args for each in state.questions if each.decision and each.decision.args]:
        yield f"A person had changed these arguments: {', '.join(edits[-1]) if state.origins else _as_text(edits[-1])}."
    # Where a hook has filtered or withheld the tool's words, its steps' arguments are not shown behind the hook's back.
    is_screened = result.filtered or (result.cause == "refused" and result.status != "denied")
    inside = list(_visible_steps(state, shown=not is_screened))
    if edited := [named(step) if shown else step.call.name for step, shown in inside if _ran_edited(step)]:
        yield from _listed("A person changed the arguments of steps inside it. What ran was:", edited)
    returned = result.status == "ok" and not result.cause
    skipped = [named(step) if shown else step.call.name for step, shown in inside if _was_passed_by(step)]
    if returned and skipped:
        yield from _listed(_PASSED_BY, skipped)
    for status, heading in () if returned and not skipped else _WRITES_INSIDE:
        writes = [named(step) if shown else step.call.name for step, shown in inside if _wrote(step, status)]
        yield from _listed(heading, writes) if writes else ()


_PASSED_BY = (
    "After a pause this ran again and took another path, so its own account may be wrong. "
    "It had asked for these calls, and they were never made:"
)
_WRITES_INSIDE = (
    (("ok", "withheld"), "These writes inside it did happen:"),
    (("uncertain",), "These writes inside it may have happened. Do not repeat them without checking:"),
)


def _visible_steps(state: CallState, *, shown: bool = True) -> Iterator[tuple[CallState, bool]]:
    """Each call inside one, and whether its arguments may be shown, which inside a quarantine they may not."""
    shown = shown and not (state.called and state.called.quarantined)
    for child in state.children:
        yield child, shown
        yield from _visible_steps(child, shown=shown)


def _ran_edited(step: CallState) -> bool:
    return step.called is not None and step.was_edited


def _was_passed_by(step: CallState) -> bool:
    """Its caller paused for it, and on being entered again did not come back to it."""
    return bool(step.questions) and step.result is not None and step.result.status == "cancelled"


def _wrote(step: CallState, statuses: tuple[str, ...]) -> bool:
    is_write = step.called.effect == "write" if step.called else not step.is_repeat  # It may stand for an earlier one.
    return is_write and step.result is not None and step.result.status in statuses


def _as_text(args: dict[str, Any]) -> str:
    return clip(msgspec.json.encode(_without_credentials(args)).decode(), MAX_LISTED_CHARS)


def _without_credentials(data: Any) -> Any:
    """A workflow passes its steps things that no model has seen. Those typed as secrets are masked already."""
    if isinstance(data, dict):
        return {key: "***" if _CREDENTIAL.search(key) else _without_credentials(each) for key, each in data.items()}
    return list(map(_without_credentials, data)) if isinstance(data, list) else data


def _listed(heading: str, lines: list[str]) -> Iterator[str]:
    """Each line begins with its tool's name."""
    yield heading
    if earlier := Counter(line.partition(" ")[0] for line in lines[:-MAX_LISTED_CALLS]):
        yield f"- earlier ones ({', '.join(f'{count:,} of {name}' for name, count in earlier.items())}), and then:"
    yield from (f"- {line}" for line in lines[-MAX_LISTED_CALLS:])

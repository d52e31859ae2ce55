"""Guarantee 11: what a model is shown of a labelled result, where its agent has `Seal`.

This is settled once, as the result is recorded, and the ledger keeps only that form among the messages. So no view
policy, summary or later agent can show more.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec

from sekisho.models.wire import parse_json
from sekisho.run.calls import CallState
from sekisho.run.labels import Labels, labels_of
from sekisho.run.ledger import Ledger
from sekisho.run.references import OPENING, disarmed, reference
from sekisho.text import clip
from sekisho.tools.contract import Tool
from sekisho.tools.marks import Path
from sekisho.transcript import Sealed, Sealing, ToolResult

MAX_SOURCE_CHARS = 300

_FAILURES = {
    "invalid": "The arguments or the result did not fit their types.",
    "refused": "A rule refused this call or its result.",
    "timeout": "The call timed out.",
}


def sealing_of(ledger: Ledger, state: CallState, result: ToolResult, tool: Tool | None, seals: bool) -> Sealing | None:
    """None where the model sees the result as it is. `seals` says whether its agent has `Seal`."""
    if not (state.from_model and (seals or ledger.seals)):
        return None
    text, labels = result.whole or result.text, frozenset(result.labels)
    if _quotes_nothing(state, result):
        return Sealing(result.text) if labels else None
    if tool and seals and labels and tool._references != "open":
        return _by_fields(ledger, state, result, tool) or _whole(state, result)
    if OPENING not in text or (tool and tool._references == "keep" and not labels) or not state.called:
        return None
    return Sealing(disarmed(result.text), disarmed(result.whole), result.labels, shows_files=True)


def _quotes_nothing(state: CallState, result: ToolResult) -> bool:
    """Whether the text is all the runtime's own words, or those of the person who rejected the call."""
    is_own = result.cause in ("abandoned", "confirmed", "ungrounded") or result.status == "waiting"
    return is_own or state.phase == "rejected"


def _whole(state: CallState, result: ToolResult) -> Sealing:
    value = _data(result) if result.is_json else result.whole or result.text
    sealed = _sealed(state, result, (), value, frozenset(result.labels))
    if result.status == "ok":
        return Sealing(reference(sealed), values=(sealed,))
    failure = _FAILURES.get(result.cause, "The call failed.")
    return Sealing(f"{failure} The message may quote sealed content: {reference(sealed)}", values=(sealed,))


def _by_fields(ledger: Ledger, state: CallState, result: ToolResult, tool: Tool) -> Sealing | None:
    """None unless the contract says where the labelled content is, and no other can have got into the result."""
    marks = tool._result_marks
    unplaced = tool.labels - labels_of(marks.anywhere)
    if result.status != "ok" or result.files or ledger.labels.taken_in(state.call.id):
        return None
    if not marks.anywhere or tool.untrusted is True or not isinstance(data := _data(result), dict | list):
        return None
    parts = {
        path: _sealed(state, result, path, value, labels_of(found) | unplaced)
        for path, value, found in marks.find(data)
        if labels_of(found)
    }
    if () in parts:
        return None
    text = msgspec.json.encode(_with_references(data, (), parts)).decode()
    whole = text if len(text) > tool.max_result_chars else ""
    return Sealing(clip(text, tool.max_result_chars), whole, tuple(sorted(unplaced)), tuple(parts.values()))


def _data(result: ToolResult) -> Any:
    """The result as JSON data, which an MCP server gives as text. Text that is not that, or is too deep, stays text."""
    return parse_json(result.whole or result.text)


def _with_references(data: Any, path: Path, parts: dict[Path, Sealed]) -> Any:
    if path in parts:
        return reference(parts[path])
    if isinstance(data, dict):
        return {disarmed(key): _with_references(item, (*path, key), parts) for key, item in data.items()}
    if isinstance(data, list):
        return [_with_references(item, (*path, index), parts) for index, item in enumerate(data)]
    return disarmed(data) if isinstance(data, str) else data


def _sealed(state: CallState, result: ToolResult, path: Path, value: Any, labels: Labels) -> Sealed:
    """The id says nothing of the value, and is the same in a replay."""
    digest = hashlib.sha256(msgspec.json.encode([result.call_id, path])).hexdigest()[:12]
    return Sealed(digest, value, tuple(sorted(labels)), clip(" ".join(_source(state, result, path)), MAX_SOURCE_CHARS))


def _source(state: CallState, result: ToolResult, path: Path) -> Iterator[str]:
    yield f"{'.'.join(map(str, path))} in the result of {result.name}" if path else f"the result of {result.name}"
    if earlier := dict.fromkeys(origin.source for origin in state.origins):
        yield f"on {' and '.join(earlier)}"

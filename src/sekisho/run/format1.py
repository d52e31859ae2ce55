"""Format 1 said in sentences some things that entries now say in fields. Its sentences are read here, and only here."""

from collections.abc import Iterable, Iterator

from sekisho.transcript import Entry, FinishCause, Finished, ResultCause, Revised, ToolResult, begins_run

_ENDINGS: dict[str, FinishCause] = {
    "The thread went on with a new prompt.": "new_prompt",
    "A client cancelled it.": "client",
}


def with_fields(entries: Iterable[Entry]) -> Iterator[Entry]:
    """The entries, with the fields filled in that a run begun under format 1 lacks."""
    is_old = False
    for entry in entries:
        if begins_run(entry):
            is_old = entry.format == 1
        match entry:
            case Finished(cause="") if is_old:
                yield entry.replace(cause=_cause_of_ending(entry))
            case ToolResult(cause="") if is_old:
                yield entry.replace(cause=_cause_of_result(entry))
            case Revised(text="[Removed: the provider's content filter refused it.]") if is_old:
                yield entry.replace(filtered=True)
            case _:
                yield entry


def _cause_of_ending(finished: Finished) -> FinishCause:
    if finished.status == "exhausted" and finished.reason.endswith("seconds is used up."):
        return "time"
    return _ENDINGS.get(finished.reason, "")


def _cause_of_result(result: ToolResult) -> ResultCause:
    if result.text.startswith("This was interrupted, and has since been confirmed"):
        return "confirmed"
    if result.status == "error" and result.text.startswith("It had failed before it was interrupted"):
        return "undone"
    if result.status == "error" and result.text.startswith(f"{result.name} timed out"):
        return "timeout"
    return ""

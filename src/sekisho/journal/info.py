"""The summary that a journal keeps of each run, so that listing runs reads no transcripts."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from sekisho.errors import JournalError
from sekisho.transcript import Entry, Finished, Record, Reply, Resumed, Usage, User, begins_run

RunStatus = Literal["unfinished", "done", "terminated", "paused", "exhausted", "cancelled", "failed"]

PROMPT_CHARS = 200


class RunInfo(Record, frozen=True):
    """A run at a glance. One that is under way, or that crashed, is "unfinished".

    `started` and `updated` are Unix times, `prompt` is the first 200 characters, and `usage` includes sub-agents.
    """

    run_id: str
    thread: str
    agent: str
    status: RunStatus
    started: float
    updated: float
    prompt: str = ""
    usage: Usage = Usage()


class RunSpan(NamedTuple):
    """A run, and the range of positions that its entries have in its thread."""

    info: RunInfo
    start: int
    stop: int


def spans_after(last: RunSpan | None, thread: str, entries: Sequence[Entry]) -> list[RunSpan]:
    """The runs that these entries add to or begin, as they stand afterwards. `last` is the thread's latest run."""
    changed: dict[int, RunSpan] = {}
    for entry in entries:
        if begins_run(entry):
            position = last.stop if last else 0
            last = RunSpan(RunInfo(entry.run_id, thread, entry.agent, "unfinished", entry.time, 0), position, position)
        elif last is None:
            raise JournalError(f"Thread {thread} must begin with a Started entry, not a {type(entry).__name__}.")
        last = changed[last.start] = RunSpan(_after(last.info, entry), last.start, last.stop + 1)
    return list(changed.values())


def _after(info: RunInfo, entry: Entry) -> RunInfo:
    match entry:
        case Reply():
            info = info.replace(usage=info.usage + entry.usage)
        case User(parent=""):
            info = info.replace(prompt=entry.text[:PROMPT_CHARS])
        case Resumed(parent=""):
            info = info.replace(status="unfinished")
        case Finished(parent=""):
            info = info.replace(status=entry.status)
    return info.replace(updated=entry.time)

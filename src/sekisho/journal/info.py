"""The summary that a journal keeps of each run, so that listing runs reads no transcripts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from sekisho.errors import JournalError
from sekisho.transcript import Entry, Finished, Record, Reply, Resumed, Started, Usage, User, begins_run

RunStatus = Literal["unfinished", "done", "terminated", "paused", "exhausted", "cancelled", "failed"]

PROMPT_CHARS = 200


class RunInfo(Record, frozen=True):
    """A run at a glance. One that is under way, or that crashed, is "unfinished".

    `started` and `updated` are Unix times, `prompt` is the first 200 characters, and `usage` includes sub-agents.
    For a run that a fork copied, `since_fork` is the part of `usage` that was not paid for by the original.
    """

    run_id: str
    thread: str
    agent: str
    status: RunStatus
    started: float
    updated: float
    prompt: str = ""
    usage: Usage = Usage()
    metadata: dict[str, str] = {}  # noqa: RUF012
    since_fork: Usage | None = None

    def __hash__(self) -> int:
        return hash((self.run_id, self.updated))  # A dict has no hash.


class RunFilter(NamedTuple):
    """What `Journal.runs` was asked for. With a `limit`, runs are ordered by starting time and then id, descending."""

    metadata: Mapping[str, str]
    thread: str | None = None
    status: str | None = None
    before: RunInfo | None = None
    limit: int | None = None


class RunSpan(NamedTuple):
    """A run, and the range of positions that its entries have in its thread."""

    info: RunInfo
    start: int
    stop: int


def spans_after(last: RunSpan | None, thread: str, entries: Sequence[Entry]) -> list[RunSpan]:
    """The runs that these entries add to or begin, as they stand afterwards. `last` is the thread's latest run."""
    changed: dict[int, RunSpan] = {}
    copied_until = 0  # A fork is stored in one piece, so this need not be carried from one call to the next.
    for entry in entries:
        if begins_run(entry):
            position = last.stop if last else 0
            last, copied_until = RunSpan(_begun(entry, thread), position, position), position + entry.copied
        elif last is None:
            raise JournalError(f"Thread {thread} must begin with a Started entry, not a {type(entry).__name__}.")
        info = _after(last.info, entry, is_copy=last.stop < copied_until)
        last = changed[last.start] = RunSpan(info, last.start, last.stop + 1)
    return list(changed.values())


def total_usage(runs: Iterable[RunInfo]) -> Usage:
    return sum((run.usage if run.since_fork is None else run.since_fork for run in runs), Usage())


def _begun(started: Started, thread: str) -> RunInfo:
    info = RunInfo(started.run_id, thread, started.agent, "unfinished", started.time, 0)
    return info.replace(metadata=dict(started.metadata), since_fork=Usage() if started.copied else None)


def _after(info: RunInfo, entry: Entry, *, is_copy: bool) -> RunInfo:
    match entry:
        case Reply():
            info = info.replace(usage=info.usage + entry.usage)
            if info.since_fork is not None and not is_copy:
                info = info.replace(since_fork=info.since_fork + entry.usage)
        case User(parent=""):
            info = info.replace(prompt=entry.text[:PROMPT_CHARS])
        case Resumed(parent=""):
            info = info.replace(status="unfinished")
        case Finished(parent=""):
            info = info.replace(status=entry.status)
    return info.replace(updated=entry.time)

"""The interface of every journal: a store of threads, each with one writer at a time."""

import typing
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from sekisho.concurrency import block_on, in_thread
from sekisho.errors import BusyError, JournalError
from sekisho.journal import codec
from sekisho.journal.info import RunInfo, RunSpan, RunStatus, spans_after
from sekisho.transcript import Entry


class Writer(ABC):
    """Exclusive access to append to one thread. `entries` is what the thread held when it was locked."""

    entries: Sequence[Entry]
    waits = True  # False where `append` never suspends, and so needs no shield from cancellation.

    @abstractmethod
    async def append(self, run_id: str, entries: Sequence[Entry]) -> None:
        """Store all of the entries or none. When this returns they survive a crash; else it raises `JournalError`.

        A top-level `Started` entry begins a run, and is refused if its id is in use. Calls never overlap, and are
        not cancelled midway.
        """


class Journal(ABC):
    """A store of threads, from `open_journal`. Threads and event loops can share one.

    `writer`, `thread_of`, `tail` and `release` are the runtime's own, and may change.
    """

    durable = True  # Whether it outlives the process.
    _name: str  # For messages, so without a password.

    def runs(
        self, *, thread: str | None = None, status: RunStatus | None = None, before: str | None = None, limit: int = 50
    ) -> list[RunInfo]:
        """Runs, newest first. For the next page, pass the id of the last one as `before`."""
        return block_on(self.aruns(thread=thread, status=status, before=before, limit=limit))

    async def aruns(
        self, *, thread: str | None = None, status: RunStatus | None = None, before: str | None = None, limit: int = 50
    ) -> list[RunInfo]:
        if status is not None and status not in typing.get_args(RunStatus):
            raise JournalError(f"No run has the status {status!r}. Use: {', '.join(typing.get_args(RunStatus))}.")
        if not 0 < limit < 2**63:
            raise JournalError(f"limit must be 1 or more, and fit in 63 bits, not {limit}.")
        if thread is not None and not _is_name(thread):
            return []
        return await self._list(thread, status, None if before is None else await self.ainfo(before), limit)

    def info(self, run_id: str) -> RunInfo:
        """One run, as `runs` lists it."""
        return block_on(self.ainfo(run_id))

    async def ainfo(self, run_id: str) -> RunInfo:
        return (await self._locate(run_id, None)).info

    def transcript(self, run_id: str | None = None, *, thread: str | None = None) -> Sequence[Entry]:
        """A whole thread, or a run's thread up to the end of that run, as in `Result.transcript`."""
        return block_on(self.atranscript(run_id, thread=thread))

    async def atranscript(self, run_id: str | None = None, *, thread: str | None = None) -> Sequence[Entry]:
        span = await self._locate(run_id, thread)
        return await self._read(span.info.thread, 0, span.stop)

    def export(self, run_id: str | None = None, *, thread: str | None = None) -> bytes:
        """What `transcript` gives, as JSON lines for `restore` and `read_export`."""
        return block_on(self.aexport(run_id, thread=thread))

    async def aexport(self, run_id: str | None = None, *, thread: str | None = None) -> bytes:
        span = await self._locate(run_id, thread)
        return codec.dump(span.info.thread, await self._read(span.info.thread, 0, span.stop))

    def restore(self, source: codec.Source) -> RunInfo:
        """Import an export, given as its path or its bytes, and describe its last run.

        What the journal has of it already is skipped. If the two disagree, nothing is imported.
        """
        return block_on(self.arestore(source))

    async def arestore(self, source: codec.Source) -> RunInfo:
        thread, entries = await in_thread(codec.load, source)
        spans = spans_after(None, thread, entries)
        if not all(map(_is_name, [thread, *(span.info.run_id for span in spans)])):
            raise JournalError("The export names a thread or run that is not printable text. Export the run again.")
        async with self.writer(thread) as writer:
            for position, (ours, theirs) in enumerate(zip(writer.entries, entries, strict=False)):
                if codec.encode(ours) != codec.encode(theirs):
                    raise JournalError(
                        f"Thread {thread} is in {self._name} already, and differs from the export at entry "
                        f"{position}. Delete it first, or import into another journal."
                    )
            await writer.append(spans[-1].info.run_id, entries[len(writer.entries) :])
        return await self.ainfo(spans[-1].info.run_id)

    def delete(self, run_id: str | None = None, *, thread: str | None = None) -> None:
        """Delete a whole thread, or the latest run of one. Later runs build on earlier ones, so those must stay."""
        block_on(self.adelete(run_id, thread=thread))

    async def adelete(self, run_id: str | None = None, *, thread: str | None = None) -> None:
        # Listing finds a thread even if its latest run is too damaged to locate.
        if run_id is not None or thread is None or not await self.aruns(thread=thread, limit=1):
            thread = (await self._locate(run_id, thread)).info.thread
        await self._delete(thread, run_id)

    @abstractmethod
    def writer(self, thread: str) -> AbstractAsyncContextManager[Writer]:
        """Lock a new or existing thread, or raise `BusyError` if another writer has locked it."""

    async def thread_of(self, run_id: str) -> str | None:
        """The thread that holds a run, or None if there is no such run."""
        span = await self._run(run_id) if _is_name(run_id) else None
        return span.info.thread if span else None

    async def tail(self, run_id: str, seen: int) -> Sequence[Entry]:
        """A run's own entries, after the first `seen` of them."""
        span = await self._locate(run_id, None)
        return await self._read(span.info.thread, span.start + seen, span.stop)

    def release(self, thread: str) -> None:  # noqa: B027
        """Tell the journal that this thread is unnamed and its run is over, so that it may be dropped to save room."""

    def __repr__(self) -> str:
        return f"<Journal in {self._name}>"

    async def _locate(self, run_id: str | None, thread: str | None) -> RunSpan:
        """A run, or the latest run of a thread."""
        if (run_id is None) == (thread is None):
            raise JournalError("Name either a run or a thread.")
        kind, name, find = ("run", run_id, self._run) if thread is None else ("thread", thread, self._latest)
        if _is_name(name) and (span := await find(name)):
            return span
        raise JournalError(f"There is no {kind} {name!r} in {self._name}.")

    @abstractmethod
    async def _run(self, run_id: str) -> RunSpan | None: ...

    @abstractmethod
    async def _latest(self, thread: str) -> RunSpan | None: ...

    @abstractmethod
    async def _list(self, thread: str | None, status: str | None, before: RunInfo | None, limit: int) -> list[RunInfo]:
        """Ordered by starting time and then id, descending."""

    @abstractmethod
    async def _read(self, thread: str, start: int, stop: int) -> Sequence[Entry]: ...

    @abstractmethod
    async def _delete(self, thread: str, run_id: str | None) -> None:
        """Lock the thread, and delete its runs and entries from the position that `deletion_start` gives."""


def deletion_start(latest: RunSpan | None, run_id: str | None) -> int:
    """The position at which a thread is cut, to delete a run or (for None) all of it."""
    if latest is None or run_id is None:
        return 0
    if latest.info.run_id != run_id:
        raise JournalError(
            f"Run {run_id} cannot be deleted, because later runs of thread {latest.info.thread} build on it. "
            f"Delete those first, beginning with {latest.info.run_id}, or delete the whole thread."
        )
    return latest.start


def busy(thread: str) -> BusyError:
    return BusyError(f"Thread {thread} is in use by another run. Wait for it to end, then try again.")


def run_exists(run_id: str) -> JournalError:
    return JournalError(f"Run {run_id} exists already. Choose another id.")


def _is_name(name: object) -> typing.TypeGuard[str]:
    return isinstance(name, str) and name != "" and name.isprintable()

"""The interface of every journal: a store of threads, each with one writer at a time."""

import asyncio
import functools
import time
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager

from sekisho.concurrency import block_on, in_thread
from sekisho.errors import BusyError, JournalError
from sekisho.journal import codec
from sekisho.journal.cache import KnownThread
from sekisho.journal.info import RunFilter, RunInfo, RunSpan, RunStatus, spans_after, total_usage
from sekisho.journal.questions import OpenQuestion, QuestionFilter
from sekisho.transcript import Entry, Usage

# Given a thread's runs, latest first, the position from which it is deleted.
Cut = Callable[[Iterator[RunSpan]], int]

DELETED_AT_ONCE = 100  # Threads that share a commit. Each takes a lock, and PostgreSQL has a few thousand.


class Writer(ABC):
    """Exclusive access to append to one thread."""

    known: KnownThread
    waits = True  # False where `append` never suspends, and so needs no shield from cancellation.
    keeps_checkpoints = False

    @property
    def entries(self) -> Sequence[Entry]:
        """What the thread held when it was locked."""
        return self.known.entries

    async def save_checkpoint(self, data: bytes) -> None:  # noqa: B027
        """Store something that was derived from `entries`, for other processes. It does not matter if this fails."""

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
        self,
        *,
        thread: str | None = None,
        status: RunStatus | None = None,
        before: str | None = None,
        limit: int = 50,
        metadata: Mapping[str, str] | None = None,
    ) -> list[RunInfo]:
        """Runs that have all of `metadata`, newest first. For the next page, pass the last one's id as `before`."""
        return block_on(self.aruns(thread=thread, status=status, before=before, limit=limit, metadata=metadata))

    async def aruns(
        self,
        *,
        thread: str | None = None,
        status: RunStatus | None = None,
        before: str | None = None,
        limit: int = 50,
        metadata: Mapping[str, str] | None = None,
    ) -> list[RunInfo]:
        if status is not None and status not in typing.get_args(RunStatus):
            raise JournalError(f"No run has the status {status!r}. Use: {', '.join(typing.get_args(RunStatus))}.")
        wanted = RunFilter(_checked_metadata(metadata), thread, status, limit=_checked_limit(limit))
        if thread is not None and not _is_name(thread):
            return []
        return await self._list(wanted._replace(before=None if before is None else await self.ainfo(before)))

    def usage(self, *, metadata: Mapping[str, str] | None = None) -> Usage:
        """What the runs that have all of `metadata` used together. What a fork copied counts only in the original."""
        return block_on(self.ausage(metadata=metadata))

    async def ausage(self, *, metadata: Mapping[str, str] | None = None) -> Usage:
        return total_usage(await self._list(RunFilter(_checked_metadata(metadata))))

    def questions(
        self,
        role: str | Collection[str] | None = None,
        metadata: Mapping[str, str] | None = None,
        thread: str | None = None,
        limit: int = 50,
    ) -> list[OpenQuestion]:
        """Questions that are open and have not expired, oldest first. `role` is one or several; "" is for no role."""
        return block_on(self.aquestions(role, metadata, thread, limit))

    async def aquestions(
        self,
        role: str | Collection[str] | None = None,
        metadata: Mapping[str, str] | None = None,
        thread: str | None = None,
        limit: int = 50,
    ) -> list[OpenQuestion]:
        roles = _checked_roles(role)
        wanted = QuestionFilter(roles, _checked_metadata(metadata), thread, time.time(), _checked_limit(limit))
        if roles == frozenset() or (thread is not None and not _is_name(thread)):
            return []
        return await self._questions(wanted)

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
        return await in_thread(codec.dump, span.info.thread, await self._read(span.info.thread, 0, span.stop))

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

    def delete(
        self, run_id: str | None = None, *, thread: str | None = None, metadata: Mapping[str, str] | None = None
    ) -> None:
        """Delete a whole thread, the latest run of one, or the runs that have all of `metadata`.

        Later runs build on earlier ones, so a run stays for as long as a later one of its thread does.
        """
        block_on(self.adelete(run_id, thread=thread, metadata=metadata))

    async def adelete(
        self, run_id: str | None = None, *, thread: str | None = None, metadata: Mapping[str, str] | None = None
    ) -> None:
        if metadata is not None:
            if run_id is not None or thread is not None:
                raise JournalError("Name only one of a run, a thread and metadata.")
            await self._delete_matching(_checked_metadata(metadata))
            return
        # Listing finds a thread even if its latest run is too damaged to locate.
        if run_id is not None or thread is None or not await self.aruns(thread=thread, limit=1):
            thread = (await self._locate(run_id, thread)).info.thread
        await self._delete(thread, None if run_id is None else functools.partial(_start_of_latest, run_id))

    async def _delete_matching(self, metadata: Mapping[str, str]) -> None:
        """A thread that must stay does not keep the others from going."""
        if not metadata:
            raise JournalError('Empty metadata would delete every run. Name some, such as {"tenant": "north"}.')
        threads = list({run.thread: None for run in await self._list(RunFilter(metadata))})
        cut, errors = functools.partial(_start_of_matching, metadata), list[BaseException]()
        for first in range(0, len(threads), DELETED_AT_ONCE):
            batch = (self._delete(thread, cut) for thread in threads[first : first + DELETED_AT_ONCE])
            errors += filter(None, await asyncio.gather(*batch, return_exceptions=True))
        if errors:
            kind = BusyError if all(isinstance(error, BusyError) for error in errors) else JournalError
            cause = next(error for error in errors if kind is BusyError or not isinstance(error, BusyError))
            raise kind(f"{len(errors)} of {len(threads)} threads with this metadata were not deleted. {cause}")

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

    def release(self, thread: str, *, waits: bool, is_named: bool | None = None) -> None:  # noqa: B027
        """Say that a run has stopped. A thread that nobody named, and in which no call `waits`, may be dropped.

        Only the start of a run can tell whether its thread `is_named`.
        """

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
    async def _list(self, wanted: RunFilter) -> list[RunInfo]: ...

    @abstractmethod
    async def _questions(self, wanted: QuestionFilter) -> list[OpenQuestion]: ...

    @abstractmethod
    async def _read(self, thread: str, start: int, stop: int) -> Sequence[Entry]: ...

    @abstractmethod
    async def _delete(self, thread: str, cut: Cut | None) -> None:
        """Lock the thread, and delete its runs and entries from the position that `cut` gives, or all of them."""


def _start_of_latest(run_id: str, spans: Iterator[RunSpan]) -> int:
    if (latest := next(spans, None)) is None:
        return 0
    if latest.info.run_id != run_id:
        raise JournalError(
            f"Run {run_id} cannot be deleted, because later runs of thread {latest.info.thread} build on it. "
            f"Delete those first, beginning with {latest.info.run_id}, or delete the whole thread."
        )
    return latest.start


def _start_of_matching(metadata: Mapping[str, str], spans: Iterator[RunSpan]) -> int:
    kept: RunSpan | None = None
    for span in spans:
        if not metadata.items() <= span.info.metadata.items():
            kept = kept or span
        elif kept:
            raise JournalError(
                f"Run {span.info.run_id} cannot be deleted, because run {kept.info.run_id} has other metadata and "
                f"builds on it. Delete the whole thread {span.info.thread}."
            )
    return kept.stop if kept else 0


def _checked_metadata(metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if isinstance(metadata, Mapping) and all(isinstance(each, str) for item in metadata.items() for each in item):
        return dict(metadata)
    raise JournalError(f'metadata maps text to text, as in {{"tenant": "north"}}, and {metadata!r:.200} does not.')


def _checked_roles(role: object) -> frozenset[str] | None:
    if role is None:
        return None
    roles = [role] if isinstance(role, str) else role
    if isinstance(roles, Collection) and all(isinstance(each, str) for each in roles):
        return frozenset(roles)
    raise JournalError(f"role takes a name or a list of names, not {role!r:.200}.")


def _checked_limit(limit: int) -> int:
    if not 0 < limit < 2**63:
        raise JournalError(f"limit must be 1 or more, and fit in 63 bits, not {limit}.")
    return limit


def busy(thread: str) -> BusyError:
    return BusyError(f"Thread {thread} is in use by another run. Wait for it to end, then try again.")


def run_exists(run_id: str) -> JournalError:
    return JournalError(f"Run {run_id} exists already. Choose another id.")


def _is_name(name: object) -> typing.TypeGuard[str]:
    return isinstance(name, str) and name != "" and name.isprintable()

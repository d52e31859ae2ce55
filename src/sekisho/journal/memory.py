"""The in-memory journal, which an agent uses when it is given no other."""

import copy
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from sekisho.journal.base import Cut, Journal, Writer, busy, run_exists
from sekisho.journal.cache import KnownThread, ThreadCache
from sekisho.journal.info import RunFilter, RunInfo, RunSpan, spans_after
from sekisho.journal.questions import OpenQuestion, QuestionFilter, ThreadQuestions
from sekisho.transcript import Entry, Started, begins_run

KEPT_UNNAMED_RUNS = 100


class MemoryJournal(Journal):
    """Threads in this process. It keeps named threads, named runs and paused runs, and the latest 100 of the rest.

    Entries are kept as the objects that they are, and runs are summarised on request, so appending is cheap.
    """

    durable = False
    _name = "memory"

    def __init__(self) -> None:
        self._entries: dict[str, list[Entry]] = {}
        self._threads: dict[str, str] = {}
        self._asking: dict[str, ThreadQuestions] = {}  # Only the threads that have a question open.
        self._held: set[str] = set()
        self._unnamed: set[str] = set()
        self._released: OrderedDict[str, int] = OrderedDict()  # With the length that each had then.
        self._cache = ThreadCache()
        self._lock = threading.Lock()

    @asynccontextmanager
    async def writer(self, thread: str) -> AsyncIterator[Writer]:
        with self._lock:
            if thread in self._held:
                raise busy(thread)
            self._held.add(thread)
            known = self._cache.take(thread)
        try:
            known.extend(self._entries.get(thread, [])[len(known.entries) :])
            yield _Writer(self, thread, known)
        finally:
            with self._lock:
                self._cache.put(known)
                self._held.discard(thread)

    async def thread_of(self, run_id: str) -> str | None:
        return self._threads.get(run_id)

    def release(self, thread: str, *, waits: bool, is_named: bool | None = None) -> None:
        with self._lock:
            if is_named is not None:
                (self._unnamed.discard if is_named else self._unnamed.add)(thread)
            self._released.pop(thread, None)
            if thread in self._unnamed and not waits:
                self._released[thread] = len(self._entries.get(thread, ()))
            if len(self._released) > KEPT_UNNAMED_RUNS:
                oldest, length = self._released.popitem(last=False)
                continued = oldest in self._held or len(self._entries.get(oldest, ())) != length
                if not continued:
                    self._cut(oldest, 0)

    async def _run(self, run_id: str) -> RunSpan | None:
        return next((span for span in self._spans(self._threads.get(run_id, "")) if span.info.run_id == run_id), None)

    async def _latest(self, thread: str) -> RunSpan | None:
        return next(reversed(self._spans(thread)), None)

    async def _list(self, wanted: RunFilter) -> list[RunInfo]:
        threads = [wanted.thread] if wanted.thread else list(self._entries)
        chosen = (span.info for thread in threads for span in self._spans(thread) if _admits(wanted, span.info))
        return sorted(chosen, key=_sort_key, reverse=True)[: wanted.limit]

    async def _questions(self, wanted: QuestionFilter) -> list[OpenQuestion]:
        return copy.deepcopy(wanted.choose(list(self._asking.values())))  # Their arguments are the transcript's own.

    async def _read(self, thread: str, start: int, stop: int) -> Sequence[Entry]:
        return tuple(self._entries.get(thread, [])[start:stop])

    async def _delete(self, thread: str, cut: Cut | None) -> None:
        async with self.writer(thread) as writer:
            position = cut(reversed(self._spans(thread))) if cut else 0
            writer.known.entries = ()  # So that it is not put back.
            with self._lock:
                self._cut(thread, position)

    def _spans(self, thread: str) -> list[RunSpan]:
        return spans_after(None, thread, tuple(self._entries.get(thread, ())))

    def _cut(self, thread: str, position: int) -> None:
        entries = self._entries.get(thread, [])
        for run_id in _new_run_ids(entries[position:]):
            del self._threads[run_id]
        del entries[position:]
        if not entries:
            self._entries.pop(thread, None)
            self._unnamed.discard(thread)
        self._cache.forget(thread)
        self._index(ThreadQuestions(thread).after(entries))

    def _index(self, questions: ThreadQuestions) -> None:
        if questions.open:
            self._asking[questions.thread] = questions
        else:
            self._asking.pop(questions.thread, None)


class _Writer(Writer):
    waits = False

    def __init__(self, journal: MemoryJournal, thread: str, known: KnownThread) -> None:
        self._journal, self._thread, self.known, self._questions = journal, thread, known, known.questions

    async def append(self, run_id: str, entries: Sequence[Entry]) -> None:
        journal = self._journal
        with journal._lock:
            if Started in map(type, entries):
                self._claim(_new_run_ids(entries))
            journal._entries.setdefault(self._thread, []).extend(entries)
            self._questions = self._questions.after(entries)
            if self._questions.open or journal._asking:
                journal._index(self._questions)

    def _claim(self, run_ids: list[str]) -> None:
        begun: dict[str, str] = {}
        for each in run_ids:
            if each in self._journal._threads or each in begun:
                raise run_exists(each)
            begun[each] = self._thread
        self._journal._threads |= begun


def _new_run_ids(entries: Sequence[Entry]) -> list[str]:
    return [entry.run_id for entry in entries if begins_run(entry)]


def _admits(wanted: RunFilter, run: RunInfo) -> bool:
    is_on_page = wanted.before is None or _sort_key(run) < _sort_key(wanted.before)
    return is_on_page and wanted.status in (None, run.status) and wanted.metadata.items() <= run.metadata.items()


def _sort_key(run: RunInfo) -> tuple[float, str]:
    return run.started, run.run_id

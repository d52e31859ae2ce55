"""A run under way: what its agent and all its sub-agents share."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from sekisho.errors import JournalError
from sekisho.journal.base import Writer
from sekisho.journal.questions import asked_by
from sekisho.models.base import Model
from sekisho.run.arguments import typed_copy
from sekisho.run.calls import Question
from sekisho.run.config import Observer
from sekisho.run.ledger import Ledger
from sekisho.tools.context import Context
from sekisho.tools.contract import Tool
from sekisho.transcript import Call, Delta, Entry, File, Finished, Pending, Printed, Reply

E = TypeVar("E", bound=Entry)
Listener = Callable[[Entry | Delta | Printed], None]

SOON_SECONDS = 0.02

log = logging.getLogger("sekisho")


class Interrupt(BaseException):
    """Unwinds a tool or hook. It only carries out what is already recorded, so catching it undoes nothing."""


class Paused(Interrupt):
    """Questions wait for their answers."""


class Halted(Interrupt):
    """The run was terminated, ran out of budget, or lost its journal or its model."""


class Replay(Protocol):
    """In a replay, what stands in for all that lies outside the runtime."""

    async def reply(self, parent: str) -> Reply:
        """What the model said next under this parent."""

    def file_tokens(self, model: Model) -> Callable[[File], int | None]:
        """What to call in place of the model's `file_tokens`."""

    def tool_function(self, tool: Tool, call_id: str, ctx: Context) -> Callable[..., Any]:
        """What to call in place of a tool's function."""

    def verifier(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in place of a `before_finish` hook."""

    def reworded(self, entry: E) -> E:
        """An entry in the words of the record, where only the runtime's own wording tells the two apart."""


class Run:
    def __init__(
        self,
        run_id: str,
        thread: str,
        writer: Writer,
        ledger: Ledger,
        observers: Sequence[Observer] = (),
        listener: Listener | None = None,
        deps: Any = None,
    ) -> None:
        self.id, self.thread, self.ledger, self.listener = run_id, thread, ledger, listener
        self.deps = deps
        self.is_latest = len(ledger.entries) == len(writer.entries)  # No later run of the thread follows it.
        self.saved = len(ledger.entries)  # How many of the thread's entries are durable.
        self.failure: BaseException | None = None  # Why the run must stop in a way that leaves it to be resumed.
        self.cancellation = Finished("cancelled")  # What is recorded if its task is cancelled.
        self.tools: dict[str, Tool] = {}  # Every tool met so far, to give stored arguments their types back.
        self.timers: dict[str, asyncio.Timeout] = {}  # By id, for the calls whose tools have a timeout.
        self.settling = asyncio.Lock()  # Held while a result passes its hooks, so they see each other's changes.
        self.asking = asyncio.Lock()  # A person is asked one thing at a time.
        self.replay: Replay | None = None
        self._writer, self._observers = writer, observers
        self._unsaved: list[Entry] = []
        self._saving: asyncio.Task[None] | None = None
        self._save_timer: asyncio.TimerHandle | None = None
        self.loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()

    @property
    def lost_journal(self) -> bool:
        return isinstance(self.failure, JournalError)

    def add(self, entry: E, parent: str = "") -> E:
        """Append to the transcript. Entries added with no `await` between them are saved together or not at all."""
        entry = entry.replace(parent=parent, time=time.time())
        if self.replay:
            entry = self.replay.reworded(entry)
        self.ledger.add(entry)
        self._unsaved.append(entry)
        if self.listener:
            self.listener(entry)
        for observer in self._observers:
            try:
                observer(self.id, entry)
            except Exception:
                log.exception("An observer failed; the run goes on.")
        return entry

    def add_from_any_thread(self, entry: Entry, parent: str) -> None:
        """For what sync tools and rules do in their threads. It is in the transcript before they are seen to return."""
        if threading.get_ident() != self._loop_thread:
            self.loop.call_soon_threadsafe(self.add_from_any_thread, entry, parent)
        elif not self.ledger.conversations[""].finished:  # A thread that timed out can outlive the run.
            self.add(entry, parent)

    def tell_from_any_thread(self, event: Printed) -> None:
        if self.listener and threading.get_ident() != self._loop_thread:
            self.loop.call_soon_threadsafe(self.listener, event)
        elif self.listener:
            self.listener(event)

    async def save(self) -> None:
        """Return once all that was added is durable. If it cannot be made so, the run halts."""
        if self._unsaved and not self._writer.waits:
            await self._write()
        while self._saving or (self._unsaved and not self.lost_journal):
            await asyncio.shield(self._begin_saving())
        if self.failure and self.lost_journal:
            raise Halted

    async def save_soon(self) -> None:
        """Let what was added share the wait for the disk with the next save, unless that is slow to come."""
        if not self._writer.waits:
            await self.save()
        elif not self._save_timer:
            self._save_timer = self.loop.call_later(SOON_SECONDS, self._begin_saving)

    def _begin_saving(self) -> asyncio.Task[None]:
        if self._save_timer:
            self._save_timer.cancel()
        self._save_timer, self._saving = None, self._saving or asyncio.create_task(self._write())
        return self._saving

    async def _write(self) -> None:
        entries, self._unsaved, length = self._unsaved, [], len(self.ledger.entries)
        try:
            if entries and not self.lost_journal:
                await self._writer.append(self.id, entries)
                self.saved = length
        except Exception as error:
            self.failure = error if isinstance(error, JournalError) else JournalError(f"Cannot save the run: {error}")
        finally:
            self._saving = None

    def typed(self, recorded: Call, tool: Tool | None = None) -> Call:
        """A copy of a recorded call, with its arguments as its tool takes them."""
        return typed_copy(tool or self.tools.get(recorded.name), recorded)


def pending_of(question: Question) -> Pending:
    pending = asked_by(question.verdict)
    assert pending
    return pending

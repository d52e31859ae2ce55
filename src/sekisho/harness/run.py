"""A run under way: what its agent and all its sub-agents share."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from sekisho.errors import JournalError
from sekisho.harness.ledger import Ledger
from sekisho.journal.base import Writer
from sekisho.tools.contract import Tool
from sekisho.transcript import Call, Delta, Entry, Pending

E = TypeVar("E", bound=Entry)
Observer = Callable[[str, Entry], None]
Approver = Callable[[Pending], bool | Awaitable[bool | None] | None]

log = logging.getLogger("sekisho")


class Interrupt(BaseException):
    """Unwinds a tool or hook. It only carries out what is already recorded, so catching it undoes nothing."""


class Paused(Interrupt):
    """Calls wait for a decision."""


class Halted(Interrupt):
    """The run was terminated, ran out of budget, or lost its journal."""


class Run:
    def __init__(
        self,
        run_id: str,
        thread: str,
        writer: Writer,
        observers: Sequence[Observer] = (),
        listener: Callable[[Entry | Delta], None] | None = None,
        entries: Sequence[Entry] | None = None,
    ) -> None:
        self.id, self.thread = run_id, thread
        self.ledger = Ledger(writer.entries if entries is None else entries)
        self.listener = listener
        self.failure: JournalError | None = None
        self.pending: dict[str, Pending] = {}
        self.tools: dict[str, Tool] = {}  # Every tool met so far, to give stored arguments their types back.
        self.validated: dict[str, Call] = {}
        self.settling = asyncio.Lock()  # Held while a result passes its hooks, so they see each other's changes.
        self.asking = asyncio.Lock()  # A person is asked one thing at a time.
        self.stand_in: Any = None  # In a replay, what answers for models and tools.
        self._writer, self._observers = writer, observers
        self._unsaved: list[Entry] = []
        self._saving: asyncio.Task[None] | None = None

    def add(self, entry: E, parent: str = "") -> E:
        """Append to the transcript. Entries added with no `await` between them are saved together or not at all."""
        entry = entry.replace(parent=parent, time=time.time())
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

    async def save(self) -> None:
        """Return once all that was added is durable. If it cannot be made so, the run halts."""
        if not self._writer.waits:
            await self._write()
        while self._saving or (self._unsaved and not self.failure):
            self._saving = self._saving or asyncio.create_task(self._write())
            await asyncio.shield(self._saving)
        if self.failure:
            raise Halted

    async def _write(self) -> None:
        entries, self._unsaved = self._unsaved, []
        try:
            if entries and not self.failure:
                await self._writer.append(self.id, entries)
        except Exception as error:
            self.failure = error if isinstance(error, JournalError) else JournalError(f"Cannot save the run: {error}")
        finally:
            self._saving = None

    def completed_calls(self) -> list[Call]:
        return [self.validated.get(call.id) or self._revalidate(call) for call in self.ledger.completed]

    def _revalidate(self, call: Call) -> Call:
        try:
            typed = call.replace(args=self.tools[call.name].arguments.validate(call.args, from_json=True))
        except Exception:  # The tool is gone or has changed. What was stored is still the truth.
            return call
        return self.validated.setdefault(call.id, typed)

"""The sessions that an engine keeps as a tool: one for each conversation, capped in number and idle time."""

import asyncio
import contextlib
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass, field

from sekisho.concurrency import in_thread
from sekisho.sandbox.job import TICK, BlockedProgram, OutputRelay, StopSignal
from sekisho.sandbox.live import LiveSandbox


@dataclass
class ProgramProgress:
    """How far the program of one call has come."""

    key: str  # the call's idempotency key
    call_id: str
    code: str
    stop: StopSignal
    output: OutputRelay
    notes: tuple[str, ...]
    answered: list[bytes] = field(default_factory=list)  # its tool calls so far, as JSON, which no tool can change
    attempts: int = 0  # how often the transcript had entered the call, at its last pause


@dataclass
class SessionLease:
    """One conversation's sandbox, and what has been done in it. One call has it at a time."""

    sandbox: LiveSandbox
    busy: bool = False
    idle_since: float = 0.0
    calls: set[str] = field(default_factory=set)  # the ids of the calls that were started in it
    keys: set[str] = field(default_factory=set)  # their idempotency keys
    attached: int = 0  # how many of the prompts' files it has been given
    changes: set[str] = field(default_factory=set)  # the ids of the changes that its workspace has
    paused: tuple[ProgramProgress, BlockedProgram] | None = None


def default_size() -> int:
    """A session holds four or five descriptors, and the sessions should leave the host half of its own."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(200, max(limit // 10, 1)) if limit > 0 else 200


class SessionPool:
    def __init__(self, new_sandbox: Callable[[], LiveSandbox], size: int, idle_seconds: float) -> None:
        self._new_sandbox, self._size, self._idle_seconds = new_sandbox, size, idle_seconds
        self._leases: dict[Hashable, SessionLease] = {}
        self._lock = threading.Lock()
        self._sweeping = False

    @contextlib.asynccontextmanager
    async def lease(self, key: Hashable) -> AsyncIterator[SessionLease]:
        while not (taken := self._take(key)):
            await asyncio.sleep(TICK)  # whoever is in the way may be on any event loop
        lease, evicted = taken
        try:
            if evicted:
                await in_thread(evicted.sandbox.close)
            yield lease
        finally:
            with self._lock:
                lease.busy = False
                lease.idle_since = time.monotonic()

    def _take(self, key: Hashable) -> tuple[SessionLease, SessionLease | None] | None:
        """The key's lease and the one that had to make room for it, or None if it is busy or there is no room."""
        with self._lock:
            evicted = None
            if key not in self._leases:
                if len(self._leases) >= self._size:
                    if not (idle := self._idle()):
                        return None
                    unpaused = [each for each in idle if not self._leases[each].paused]
                    evicted = self._leases.pop(min(unpaused or idle, key=idle.__getitem__))
                self._leases[key] = SessionLease(self._new_sandbox())
            if self._leases[key].busy:
                return None
            self._leases[key].busy = True
            if not self._sweeping:
                self._sweeping = True
                threading.Thread(target=_sweep, args=[weakref.ref(self)], name="sekisho-sweeper", daemon=True).start()
            return self._leases[key], evicted

    def _idle(self) -> dict[Hashable, float]:
        return {key: lease.idle_since for key, lease in self._leases.items() if not lease.busy}

    def reclaim(self) -> float | None:
        """Close the sessions that have idled too long. Returns how long to wait, or None when there are no more."""
        with self._lock:
            cutoff = time.monotonic() - self._idle_seconds
            expired = [self._leases.pop(key) for key, since in self._idle().items() if since <= cutoff]
            self._sweeping = more = bool(self._leases)
        for lease in expired:
            lease.sandbox.close()
        return min(self._idle_seconds / 4, 30) if more else None

    def close(self) -> None:
        with self._lock:
            leases, self._leases = self._leases, {}
        for lease in leases.values():
            lease.sandbox.close()


def _sweep(reference: "weakref.ref[SessionPool]") -> None:
    while (pool := reference()) and (wait := pool.reclaim()):
        del pool  # a tool that nobody holds can go, and its sessions with it
        time.sleep(wait)

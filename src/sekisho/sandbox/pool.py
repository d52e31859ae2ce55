"""The sessions that an engine keeps as a tool: one for each conversation, few enough, and not for ever."""

import asyncio
import contextlib
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sekisho.concurrency import in_thread
from sekisho.sandbox.job import TICK

if TYPE_CHECKING:
    from sekisho.sandbox.engine import Session


@dataclass
class Lease:
    session: "Session"
    users: int = 0
    idle_since: float = 0.0
    calls: set[str] = field(default_factory=set)
    attached: int = 0


def default_size() -> int:
    """A session holds four or five descriptors, and the sessions should leave the host half of its own."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(200, max(limit // 10, 1)) if limit > 0 else 200


class Pool:
    def __init__(self, size: int, idle_seconds: float) -> None:
        self._size, self._idle_seconds = size, idle_seconds
        self._leases: dict[Hashable, Lease] = {}
        self._lock = threading.Lock()
        self._sweeping = False

    @contextlib.asynccontextmanager
    async def lease(self, key: Hashable, open_session: Callable[[], "Session"]) -> AsyncIterator[Lease]:
        while not (taken := self._take(key, open_session)):
            await asyncio.sleep(TICK)  # all are busy, and their users may be on any event loop
        lease, evicted = taken
        try:
            if evicted:
                await in_thread(evicted.session.close)
            yield lease
        finally:
            with self._lock:
                lease.users -= 1
                lease.idle_since = time.monotonic()

    def _take(self, key: Hashable, open_session: Callable[[], "Session"]) -> tuple[Lease, Lease | None] | None:
        """The key's lease and the one that had to make room for it, or None if there is no room."""
        with self._lock:
            evicted = None
            if key not in self._leases:
                if len(self._leases) >= self._size:
                    if not (idle := self._idle()):
                        return None
                    evicted = self._leases.pop(min(idle, key=idle.__getitem__))
                self._leases[key] = Lease(open_session())
            self._leases[key].users += 1
            if not self._sweeping:
                self._sweeping = True
                threading.Thread(target=_sweep, args=[weakref.ref(self)], name="sekisho-sweeper", daemon=True).start()
            return self._leases[key], evicted

    def _idle(self) -> dict[Hashable, float]:
        return {key: lease.idle_since for key, lease in self._leases.items() if not lease.users}

    def reclaim(self) -> float | None:
        """Close the sessions that have idled too long. Returns how long to wait, or None when there are no more."""
        with self._lock:
            cutoff = time.monotonic() - self._idle_seconds
            expired = [self._leases.pop(key) for key, since in self._idle().items() if since <= cutoff]
            self._sweeping = more = bool(self._leases)
        for lease in expired:
            lease.session.close()
        return min(self._idle_seconds / 4, 30) if more else None

    def close(self) -> None:
        with self._lock:
            leases, self._leases = self._leases, {}
        for lease in leases.values():
            lease.session.close()


def _sweep(reference: "weakref.ref[Pool]") -> None:
    while (pool := reference()) and (wait := pool.reclaim()):
        del pool  # a tool that nobody holds can go, and its sessions with it
        time.sleep(wait)

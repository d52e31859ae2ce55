"""The sessions that an engine keeps as a tool: one for each conversation, few enough, and not for ever."""

import contextlib
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sekisho.concurrency import in_thread
from sekisho.errors import ToolError

if TYPE_CHECKING:
    from sekisho.sandbox.engine import Session


@dataclass
class Lease:
    session: "Session"
    users: int = 0
    idle_since: float = 0.0
    calls: set[str] = field(default_factory=set)


class Pool:
    def __init__(self, size: int, idle_seconds: float) -> None:
        if size < 1 or idle_seconds <= 0:
            raise ValueError("max_sessions and idle_seconds must be above zero.")
        self._size, self._idle_seconds = size, idle_seconds
        self._leases: dict[Hashable, Lease] = {}
        self._lock = threading.Lock()
        self._sweeping = False

    @contextlib.asynccontextmanager
    async def lease(self, key: Hashable, open_session: Callable[[], "Session"]) -> AsyncIterator[Lease]:
        with self._lock:
            evicted = None if key in self._leases else self._make_room()
            lease = self._leases[key] = self._leases.get(key) or Lease(open_session())
            lease.users += 1
            if not self._sweeping:
                self._sweeping = True
                threading.Thread(target=_sweep, args=[weakref.ref(self)], name="sekisho-sweeper", daemon=True).start()
        try:
            if evicted:
                await in_thread(evicted.session.close)
            yield lease
        finally:
            with self._lock:
                lease.users -= 1
                lease.idle_since = time.monotonic()

    def _make_room(self) -> Lease | None:
        if len(self._leases) < self._size:
            return None
        if not (idle := self._idle()):
            raise ToolError(f"All {self._size} sandboxes are busy. Try again shortly.")
        return self._leases.pop(min(idle, key=idle.__getitem__))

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

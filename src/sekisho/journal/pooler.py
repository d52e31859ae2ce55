"""Detecting a PostgreSQL pooler that shares server sessions among its clients, and so breaks advisory locks.

A pooler does not tell its clients its mode, so this watches which server process answers each of two connections.
"""

import contextlib
import selectors
from collections.abc import Callable
from typing import Any

ROUNDS = 5  # On a busy pooler, one round could look right by chance.
QUEUED_SECONDS = 1.0

# It holds a lock as a writer does, since a pooler may keep a client on its session only once it holds one.
_LOCK_CLASS = int.from_bytes(b"Seki")
_LOCK = f"SELECT pg_backend_pid(), pg_try_advisory_lock({_LOCK_CLASS}, pg_backend_pid())"
_UNLOCK = f"SELECT pg_backend_pid(), pg_advisory_unlock({_LOCK_CLASS}, pg_backend_pid())"


def shares_sessions(connection: Any, connect: Callable[[], Any]) -> bool:
    """Whether this connection's statements move between sessions, or another connection's reach its session."""
    # A server names its process when a client connects. A pooler has to make that number up.
    if (ours := _session(connection, "SELECT pg_backend_pid()")) == connection.info.backend_pid:
        return False
    with contextlib.closing(connect()) as other:
        for _ in range(ROUNDS):
            locked_in = _session(connection, _LOCK)
            theirs = _session_unless_queued(other)
            unlocked_in = _session(connection, _UNLOCK)
            if theirs == ours or {locked_in, unlocked_in} != {ours}:
                return True
            if theirs is None:  # Our session was idle, and yet the pooler did not lend it to a client that waited.
                return _has_answer(other) and _answer(other) == ours
    return False


def _session(connection: Any, query: str) -> int:
    return int(connection.execute(query, prepare=False).fetchone()[0])


def _session_unless_queued(connection: Any) -> int | None:
    """A pooler with no free session makes a client wait, by default for minutes. So this query does not block."""
    connection.pgconn.send_query(b"SELECT pg_backend_pid()")
    return _answer(connection) if _has_answer(connection) else None


def _has_answer(connection: Any) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        while connection.pgconn.is_busy() and selector.select(QUEUED_SECONDS):
            connection.pgconn.consume_input()
    return not connection.pgconn.is_busy()


def _answer(connection: Any) -> int:
    result, *_ = iter(connection.pgconn.get_result, None)
    if result.error_message:
        raise ConnectionError(result.error_message.decode(errors="replace"))
    return int(result.get_value(0, 0))

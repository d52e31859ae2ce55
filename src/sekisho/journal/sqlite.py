"""A journal in one SQLite file, for the processes of one machine."""

import contextlib
import errno
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sekisho.errors import JournalError
from sekisho.journal import locks
from sekisho.journal.store import WAIT_SECONDS, Store, lock_number

APPLICATION_ID = int.from_bytes(b"Seki")
SETTING_UP = 2**62  # A byte of the lock file that no thread has.

# A short log is soon written over, and the disk takes that more cheaply than a file that grows.
_SETTINGS = """
    PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON; PRAGMA wal_autocheckpoint = 128;"""


class SQLiteStore(Store):
    idle_seconds = 0  # So that a journal at rest is one file, which can be copied or moved.
    begin_write = "BEGIN IMMEDIATE"
    begin_read = "BEGIN"

    def __init__(self, path: str) -> None:
        self.name = path
        self._connection: sqlite3.Connection | None = None
        self._locked: set[str] = set()
        self._immutable = False  # Whether the connection takes no locks and assumes that nobody writes.

    def exists(self) -> bool:
        return os.path.exists(self.name)

    def open(self) -> None:
        self._file = os.path.realpath(self.name)  # Every name of the file must lead to the same locks.
        self._path, self._lock_file = Path(self._file), f"{self._file}-lock"
        if self._path.is_dir():
            raise JournalError(f"{self.name} is a folder. Name a file for the journal, such as runs.db in it.")
        self._in_wal_mode = False
        if not self._path.exists() or self._is_blank():
            self._create()
        self._identity = self._path.stat()

    def close(self) -> None:
        self._disconnect()
        for thread in list(self._locked):
            self.unlock(thread)

    def commit_is_reachable(self) -> bool:
        """SQLite goes on writing to a file that has been deleted, so a commit alone proves nothing."""
        return self.is_intact()

    def is_intact(self) -> bool:
        try:
            same_file = os.path.samestat(self._identity, os.stat(self._file))
        except OSError:
            return False
        if self._immutable:
            return same_file and not self._has_log() and not self._was_modified()
        needs_log = self._in_wal_mode and self._connection is not None
        return same_file and (self._has_log() or not needs_log)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            with super().reading():
                yield
        finally:
            if self._immutable and self._was_modified():
                raise JournalError(
                    f"The journal {self.name} changed while it was read without write access. Try again."
                )

    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> sqlite3.Cursor:
        return self._connected().execute(statement, parameters)

    def execute_many(self, statement: str, rows: Sequence[Sequence[Any]]) -> int:
        return self._connected().executemany(statement, rows).rowcount

    def lock(self, thread: str) -> bool:
        if not self._in_wal_mode and self._is_writable():
            self._enter_wal_mode()
        if got := locks.acquire(self._lock_file, lock_number(thread)):
            self._locked.add(thread)
        return got

    def unlock(self, thread: str) -> None:
        self._locked.remove(thread)
        locks.release(self._lock_file, lock_number(thread))

    def stored_format(self, *, lock: bool = False) -> int:
        return int(self.execute("PRAGMA user_version").fetchone()[0])  # Any write transaction locks the whole file.

    def set_format(self, version: int) -> None:
        self.execute(f"PRAGMA user_version = {version}")

    def before_fork(self) -> None:
        """A connection that crosses a fork can corrupt the file. The next statement makes a new one."""
        self._disconnect()

    def after_fork(self) -> None:
        self._locked.clear()
        locks.forget()

    def explain(self, error: Exception) -> JournalError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            return self._not_a_journal("is not a Sekisho journal, or its start is corrupt")
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
            return self.corrupt(str(error))
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            return self._locked_out()
        if code == sqlite3.SQLITE_FULL or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
            return JournalError(f"The disk that holds the journal {self.name} is full. Free some space and try again.")
        return JournalError(
            f"Cannot use the journal {self.name}: {error}. Check that the disk has space, and that you may write to "
            "the file and its folder."
        )

    def _connected(self) -> sqlite3.Connection:
        if self._connection is None:
            # SQLite makes side files even to read. Without write access it either cannot, or leaves read-only ones
            # behind that stop later writers. A file with no log is complete, so it can be read without them.
            self._immutable = not (self._is_writable() or self._has_log())
            self._modified = self._path.stat().st_mtime_ns
            address = f"{self._path.as_uri()}?{'immutable=1' if self._immutable else 'mode=rw'}"
            self._connection = sqlite3.connect(
                address, WAIT_SECONDS, isolation_level=None, check_same_thread=False, uri=True
            )
            self._connection.text_factory = bytes  # Damaged text is for the checksum to find.
            self._connection.executescript(_SETTINGS)
        return self._connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _is_writable(self) -> bool:
        effective = os.access in os.supports_effective_ids
        return all(os.access(each, os.W_OK, effective_ids=effective) for each in (self._path, self._path.parent))

    def _has_log(self) -> bool:
        return os.path.exists(f"{self._file}-wal")

    def _was_modified(self) -> bool:
        return self._path.stat().st_mtime_ns != self._modified

    def _is_blank(self) -> bool:
        """False for a journal that this version can use. Any other file with something in it is refused."""
        owner, version, tables = self.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if owner == APPLICATION_ID:
            self.check_format()
        elif owner or version or tables:
            raise self._not_a_journal("is another program's SQLite file, not a Sekisho journal")
        elif self._path.stat().st_size == 1:  # SQLite takes such a file for an empty one.
            raise self._not_a_journal("is not a Sekisho journal")
        return not owner

    def _create(self) -> None:
        self._disconnect()  # Closing a descriptor of the file, as `touch` does, would drop a connection's locks.
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self._setup_lock():
            with contextlib.suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)
            if self._is_blank():
                self._path.chmod(0o600)  # It may have been made for us. SQLite gives its side files the same mode.
                self.execute("PRAGMA journal_mode = WAL").fetchone()
                with self.transaction(write=True):
                    self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                    self.migrate()

    def _enter_wal_mode(self) -> None:
        """A copy made by VACUUM INTO has lost this setting. Restoring it changes the file, so only a writer does."""
        if self.execute("PRAGMA journal_mode").fetchone()[0] != b"wal":
            with self._setup_lock():
                self.execute("PRAGMA journal_mode = WAL").fetchone()
        self.execute("SELECT 1 FROM sekisho_runs LIMIT 1").fetchone()  # The first read creates the log.
        self._in_wal_mode = True

    @contextlib.contextmanager
    def _setup_lock(self) -> Iterator[None]:
        deadline = time.monotonic() + WAIT_SECONDS
        while not locks.acquire(self._lock_file, SETTING_UP):
            if time.monotonic() > deadline:
                raise self._locked_out()
            time.sleep(0.01)
        try:
            yield
        finally:
            locks.release(self._lock_file, SETTING_UP)

    def _not_a_journal(self, finding: str) -> JournalError:
        return JournalError(f"{self.name} {finding}. It was left untouched. Name another file.")

    def _locked_out(self) -> JournalError:
        return JournalError(
            f"The journal {self.name} has been locked by another program for {WAIT_SECONDS} seconds. "
            "End that program's transaction and try again."
        )

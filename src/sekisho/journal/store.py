"""What SQLite and PostgreSQL each supply: a connection, transactions, and locks that die with their process."""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from sekisho.errors import JournalError
from sekisho.journal import codec, index, schema

WAIT_SECONDS = 10  # For a connection, or for a database that someone else has locked.


class Store(ABC):
    """Used by one thread at a time. Statements mark their parameters with `?`."""

    name: str  # For messages, so without a password.
    idle_seconds: float  # Seconds for which an idle connection is kept.
    begin_write: str
    begin_read: str
    format = 0  # As last seen through this connection.

    @abstractmethod
    def open(self) -> None:
        """Connect, and make the tables or check that they are of a known format."""

    @abstractmethod
    def close(self) -> None:
        """Disconnect, giving up every lock. This never raises."""

    @abstractmethod
    def is_intact(self) -> bool:
        """Whether the connection still leads to the journal, with the locks taken through it."""

    @abstractmethod
    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        """Run a statement, and return a DB-API cursor."""

    @abstractmethod
    def execute_many(self, statement: str, rows: Sequence[Sequence[Any]]) -> int:
        """Run a statement for each row, and return the number of rows changed."""

    @abstractmethod
    def lock(self, thread: str) -> bool:
        """Lock a thread without waiting. Return False if another process has locked it."""

    @abstractmethod
    def unlock(self, thread: str) -> None: ...

    @abstractmethod
    def stored_format(self, *, lock: bool = False) -> int:
        """The journal's format number. With `lock`, nobody else can change it until this write transaction ends."""

    @abstractmethod
    def set_format(self, version: int) -> None: ...

    @abstractmethod
    def explain(self, error: Exception) -> JournalError:
        """Turn a driver's error into one that names the cause and the remedy."""

    @abstractmethod
    def before_fork(self) -> None: ...

    @abstractmethod
    def after_fork(self) -> None:
        """In the child: let go of what was inherited, without disturbing the parent."""

    def exists(self) -> bool:
        """Whether there is a journal to read. Where this is False, opening would create one."""
        return True

    def may_index_runs(self) -> bool:
        return True

    def commit_is_reachable(self) -> bool:
        """Whether the next process to open the journal will find the commit just made."""
        return True

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """A snapshot of the journal. A newer Sekisho may migrate it at any time, so each one checks the format."""
        with self.transaction(write=False):
            self.check_format()
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """A write transaction, which first migrates an older journal. A crash or a refusal undoes both together."""
        with self.transaction(write=True):
            if self.format < codec.FORMAT:
                self.migrate()
            yield
        self.format = codec.FORMAT

    def check_format(self, *, lock: bool = False) -> int:
        version = self.stored_format(lock=lock)
        codec.check_format(version, f"The journal {self.name}")
        self.format = version
        return version

    def migrate(self) -> None:
        """Inside a write transaction. Of several processes that try at once, the later ones find nothing to do."""
        if (version := self.check_format(lock=True)) < codec.FORMAT:
            for statement in schema.statements_after(version):
                self.execute(statement)
            if self.may_index_runs():
                self.execute(schema.INDEX_BY_STATUS)
            if 0 < version < index.SINCE_FORMAT:
                index.fill(self)
            self.set_format(codec.FORMAT)

    @contextlib.contextmanager
    def transaction(self, *, write: bool) -> Iterator[None]:
        self.execute(self.begin_write if write else self.begin_read)
        try:
            yield
            self.execute("COMMIT")
        except BaseException:
            with contextlib.suppress(Exception):  # The failure may have ended the transaction, or the connection.
                self.execute("ROLLBACK")
            raise

    def corrupt(self, detail: str) -> JournalError:
        return JournalError(
            f"The journal {self.name} is corrupt: {detail}. It was left untouched. Restore it from a backup or an "
            "export, or use another journal."
        )


def lock_number(name: str) -> int:
    """A name's lock, as a number below 2**62. Two names with the same number would only have to take turns."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 2

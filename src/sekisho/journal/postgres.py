"""A journal in PostgreSQL, for many machines.

Threads are held by advisory locks on the same connection that writes. So a writer that has lost its lock can no longer
write.
"""

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from sekisho.errors import JournalError, require
from sekisho.journal import pooler
from sekisho.journal.store import WAIT_SECONDS, Store, lock_number

# In any other shape, a part of the password could be taken for the host or the port, and be quoted in an error.
_URL = re.compile(r"\w+://([^@/?]*@)?(?P<place>((\[[^]@]*\]|[^@/?:,[]*)(:\d*)?(,|(?=[/?]|$)))+(/[^@?]*)?)(\?[^@]*)?")
_BAD_URL = (
    "The journal's URL is not valid. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, with "
    "@ / ? % and spaces inside a part percent-encoded, as in %40."
)

# Client and server each drop a silent connection after about 30 seconds, so a lost machine frees its threads.
_CLIENT = {
    "connect_timeout": WAIT_SECONDS,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "sekisho",
}
_SERVER = f"""
    SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES
        ('tcp_keepalives_idle', '15'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '3'),
        ('tcp_user_timeout', '30000'), ('lock_timeout', '{WAIT_SECONDS}s'), ('idle_session_timeout', '0'),
        ('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'))
    ) AS ours (name, wanted) USING (name)"""

_REMEDIES = {
    "53100": "Free some space on the server's disk and try again.",
    "55P03": f"Another program has had its tables locked for {WAIT_SECONDS} seconds. End its transaction.",
    "42501": "Let this role read and write all the sekisho_ tables, and create tables in a new or older journal.",
}


class PostgresStore(Store):
    idle_seconds = 10
    begin_write = "BEGIN ISOLATION LEVEL READ COMMITTED"
    begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"

    def __init__(self, url: str) -> None:
        if not (parts := _URL.fullmatch(url)):
            raise JournalError(_BAD_URL)
        self.name = f"postgresql://{parts['place']}"
        self._url = url
        self._connection: Any = None

    def open(self) -> None:
        psycopg = require("psycopg", "postgres")
        options = None
        with contextlib.suppress(psycopg.Error, ValueError):  # Its message quotes the URL.
            options = psycopg.conninfo.conninfo_to_dict(self._url)
        if options is None:
            raise JournalError(_BAD_URL)
        connect = functools.partial(psycopg.connect, **_CLIENT | options | {"client_encoding": "UTF8"}, autocommit=True)
        self._connection = connect()
        if pooler.shares_sessions(self._connection, connect):  # Before any setting reaches another client's session.
            raise JournalError(
                f"The journal {self.name} is behind a connection pooler, such as PgBouncer, in transaction or "
                "statement mode. There the locks that keep two processes from running one thread do not hold. "
                "Connect to PostgreSQL directly, or through a pool with pool_mode = session."
            )
        self.execute(_SERVER)
        if self._tables() is None:
            self._create()
        self._scope = self._tables()  # Advisory locks span a database, which may have a journal in each schema.
        self.check_format()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def is_intact(self) -> bool:
        try:
            return bool(self._tables() == self._scope)
        except Exception:
            return False

    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        return self._connection.execute(statement.replace("?", "%s"), parameters or None)

    def execute_many(self, statement: str, rows: Sequence[Sequence[Any]]) -> int:
        cursor = self._connection.cursor()
        cursor.executemany(statement.replace("?", "%s"), rows)
        return int(cursor.rowcount)

    def lock(self, thread: str) -> bool:
        return bool(self.execute("SELECT pg_try_advisory_lock(?)", [self._number(thread)]).fetchone()[0])

    def unlock(self, thread: str) -> None:
        self.execute("SELECT pg_advisory_unlock(?)", [self._number(thread)])

    def stored_format(self, *, lock: bool = False) -> int:
        row = self.execute(f"SELECT version FROM sekisho_format {'FOR UPDATE' if lock else ''}").fetchone()
        if row is None:
            raise self.corrupt("its format version is missing")
        return int(row[0])

    def set_format(self, version: int) -> None:
        self.execute("UPDATE sekisho_format SET version = ?", [version])

    def may_index_runs(self) -> bool:
        is_owner = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'sekisho_runs'::regclass"
        return bool(self.execute(is_owner).fetchone()[0])

    def before_fork(self) -> None:
        pass

    def after_fork(self) -> None:
        """Close the inherited socket. If a child kept it open, the locks would outlive their owner."""
        connection, self._connection = self._connection, None
        if connection and not connection.closed:
            os.close(connection.fileno())

    def explain(self, error: Exception) -> JournalError:
        state, cause = getattr(error, "sqlstate", None) or "", str(error).partition("\n")[0].rstrip(".")
        if state.startswith("XX") or state in ("42P01", "42703"):  # Damaged data, or a table or column that is gone.
            return self.corrupt(cause)
        remedy = _REMEDIES.get(state, "Check that the server is up and the URL is right, and try again.")
        return JournalError(f"Cannot use the journal {self.name}: {cause}. {remedy}")

    def _number(self, thread: str) -> int:
        return lock_number(f"{self._scope}/{thread}")

    def _tables(self) -> int | None:
        """A number that tells this journal from others in the database, if its tables exist."""
        found = self.execute("SELECT oid FROM pg_class WHERE relname = 'sekisho_format' AND pg_table_is_visible(oid)")
        return next((oid for (oid,) in found), None)

    def _create(self) -> None:
        if (encoding := self._connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise JournalError(f"The database {self.name} is in {encoding}. Create one with ENCODING 'UTF8'.")
        with self.transaction(write=True):
            self.execute("SELECT pg_advisory_xact_lock(?)", [lock_number("sekisho")])
            if self._tables() is None:
                self.execute("CREATE TABLE sekisho_format AS SELECT 0 AS version")
                self.migrate()

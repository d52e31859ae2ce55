"""The table that holds the contents of a thread's files, each chunk once.

Threads share no chunks, so a deleted one leaves nothing. A chunk's `position` is that of the first entry to need it.
"""

from collections.abc import Iterator, Mapping, Sequence

from sekisho.errors import JournalError
from sekisho.files import CHUNK_BYTES, File, digest_of
from sekisho.journal import contents
from sekisho.journal.database_thread import DatabaseThread
from sekisho.journal.store import Store

SINCE_FORMAT = 2
BATCH_BYTES = 4 << 20  # Read or written at once. Other runs take their turns between two batches.
MAX_RESCUED_BYTES = 256 << 20

Row = tuple[str, bytes, int, bytes]  # Thread, digest, position and data.


class ThreadChunks:
    """Reads a thread's chunks for the files that were handed out, on any thread but the database's own."""

    def __init__(self, database: DatabaseThread, thread: str) -> None:
        self._database, self._thread = database, thread
        self._rescued: dict[bytes, bytes] = {}

    def read(self, digests: Sequence[bytes]) -> Iterator[bytes]:
        for start in range(0, len(digests), step := BATCH_BYTES // CHUNK_BYTES):
            found = self._fetch(batch := digests[start : start + step])
            for digest in batch:
                if (chunk := found.get(digest) or self._rescued.get(digest)) is None or digest_of(chunk) != digest:
                    raise JournalError(
                        f"A file of thread {self._thread} cannot be read from {self._database.store.name}: it has "
                        "been deleted since, or is damaged. Read a file's data before its run is deleted."
                    )
                yield chunk

    def rescue(self, position: int) -> None:
        """Before chunks are deleted. Whoever holds one of these files has a value, and expects to keep it."""
        store, doomed = self._database.store, "FROM sekisho_chunks WHERE thread = ? AND position >= ?"
        (size,) = store.execute(f"SELECT sum(length(data)) {doomed}", [self._thread, position]).fetchone()
        if size and size <= MAX_RESCUED_BYTES:
            self._rescued.update(store.execute(f"SELECT digest, data {doomed}", [self._thread, position]).fetchall())

    def _fetch(self, digests: Sequence[bytes]) -> dict[bytes, bytes]:
        store, marks = self._database.store, ", ".join("?" * len(digests))
        query = f"SELECT digest, data FROM sekisho_chunks WHERE thread = ? AND digest IN ({marks})"

        def fetch() -> dict[bytes, bytes]:
            rows = store.execute(query, [self._thread, *digests]).fetchall() if store.format >= SINCE_FORMAT else ()
            return {digest: data for digest, data in rows if isinstance(data, bytes)}

        return self._database.read_blocking(fetch, dict[bytes, bytes]())


def stored_before(store: Store, thread: str, position: int) -> set[bytes]:
    """Chunks at later positions were left by an append that failed, and could be deleted with some later run."""
    if store.format < SINCE_FORMAT:
        return set()
    query = "SELECT digest FROM sekisho_chunks WHERE thread = ? AND position < ?"
    return {digest for (digest,) in store.execute(query, [thread, position]).fetchall()}


def batches(thread: str, files: Mapping[int, Sequence[File]], known: set[bytes]) -> Iterator[list[Row]]:
    """The rows that the files of these positions need. There is at least one batch, and the last may be empty."""
    batch: list[Row] = []
    size = 0
    for position, each in files.items():
        for digest, data in contents.new_chunks(each, known):
            batch.append((thread, digest, position, data))
            if (size := size + len(data)) >= BATCH_BYTES:
                yield batch
                batch, size = [], 0
    yield batch


def insert(store: Store, rows: Sequence[Row]) -> None:
    statement = """INSERT INTO sekisho_chunks (thread, digest, position, data) VALUES (?, ?, ?, ?)
        ON CONFLICT (thread, digest) DO UPDATE SET position = excluded.position
        WHERE excluded.position < sekisho_chunks.position"""
    if rows:
        store.execute_many(statement, rows)


def cut(store: Store, thread: str, position: int) -> None:
    store.execute("DELETE FROM sekisho_chunks WHERE thread = ? AND position >= ?", [thread, position])


def drop_if_unused(store: Store, thread: str) -> None:
    """A thread whose first append failed cannot be listed, and so would never be deleted."""
    unused = "NOT EXISTS (SELECT 1 FROM sekisho_runs WHERE thread = ?)"
    store.execute(f"DELETE FROM sekisho_chunks WHERE thread = ? AND {unused}", [thread, thread])

"""The tables of a journal, as the steps that lead from an empty database to each format."""

import zlib

from sekisho.journal import codec

# A new journal takes every step, and an older one takes those that it lacks, in the transaction of its first write.
# Until then it is read as it is, and runs of the previous version may still be appending to it. So a step may add
# tables and optional columns, but reading must work without them, and stored entries are never rewritten.
MIGRATIONS: dict[int, tuple[str, ...]] = {
    1: (
        """CREATE TABLE sekisho_runs (
        id TEXT PRIMARY KEY, thread TEXT NOT NULL, start BIGINT NOT NULL, stop BIGINT NOT NULL,
        started DOUBLE PRECISION NOT NULL, status TEXT NOT NULL, info TEXT NOT NULL, UNIQUE (thread, start))""",
        "CREATE INDEX sekisho_runs_by_age ON sekisho_runs (started, id)",
        """CREATE TABLE sekisho_entries (
        thread TEXT NOT NULL, position BIGINT NOT NULL, checksum BIGINT NOT NULL, entry TEXT NOT NULL,
        PRIMARY KEY (thread, position))""",
    ),
    2: (
        """CREATE TABLE sekisho_metadata (
        run TEXT NOT NULL, tag TEXT NOT NULL, run_started DOUBLE PRECISION NOT NULL, PRIMARY KEY (run, tag))""",
        "CREATE INDEX sekisho_metadata_by_tag ON sekisho_metadata (tag, run_started, run)",
        """CREATE TABLE sekisho_questions (
        thread TEXT NOT NULL, position BIGINT NOT NULL, run TEXT NOT NULL, role TEXT NOT NULL,
        asked DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION, PRIMARY KEY (thread, position))""",
        "CREATE INDEX sekisho_questions_by_role ON sekisho_questions (role, asked, thread, position, expires, run)",
        """CREATE TABLE sekisho_chunks (
        thread TEXT NOT NULL, digest BYTEA NOT NULL, position BIGINT NOT NULL, data BYTEA NOT NULL,
        PRIMARY KEY (thread, digest))""",
        """CREATE TABLE sekisho_checkpoints (
        thread TEXT PRIMARY KEY, position BIGINT NOT NULL, checksum BIGINT NOT NULL, data BYTEA NOT NULL)""",
    ),
}

# It only saves time, and a PostgreSQL role may migrate a journal without the right to index its older tables.
INDEX_BY_STATUS = "CREATE INDEX IF NOT EXISTS sekisho_runs_by_status ON sekisho_runs (status, started, id)"


def statements_after(version: int) -> list[str]:
    """The SQL that brings a journal of this format up to date. An empty database has format 0."""
    return [statement for step in range(version + 1, codec.FORMAT + 1) for statement in MIGRATIONS[step]]


def checksum(data: bytes) -> int:
    """An entry's CRC-32, with the format that wrote it in the higher bits. Format 1 left those bits at 0.

    A process of format 1 checks the journal's format only when it connects, and ignores fields that it does not know.
    The higher bits make one that is still connected refuse a newer entry, instead of acting on a part of it.
    """
    return codec.FORMAT << 32 | zlib.crc32(data)


def verified_format(data: bytes, stored_checksum: object) -> int | None:
    """The format that wrote an entry, or None if the entry does not match its checksum."""
    if isinstance(stored_checksum, int) and stored_checksum & 0xFFFFFFFF == zlib.crc32(data):
        return stored_checksum >> 32 or 1
    return None

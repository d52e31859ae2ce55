"""The table that holds one checkpoint for each long thread: bytes with which the runtime can skip most of a fold."""

import zlib
from typing import NamedTuple

from sekisho.journal.store import Store

SINCE_FORMAT = 2


class Checkpoint(NamedTuple):
    """It was derived from the entries before `position`."""

    position: int
    checksum: int
    data: bytes

    def follows(self, digest: int) -> bool:
        """Whether it is intact, and was derived from entries with this digest."""
        return zlib.crc32(self.data, digest) == self.checksum


def save(store: Store, thread: str, data: bytes, position: int, digest: int) -> None:
    statement = """INSERT INTO sekisho_checkpoints (thread, position, checksum, data) VALUES (?, ?, ?, ?)
        ON CONFLICT (thread) DO UPDATE SET position = excluded.position, checksum = excluded.checksum,
        data = excluded.data"""
    store.execute(statement, [thread, position, zlib.crc32(data, digest), data])


def find(store: Store, thread: str) -> Checkpoint | None:
    query = "SELECT position, checksum, data FROM sekisho_checkpoints WHERE thread = ?"
    match store.execute(query, [thread]).fetchone() if store.format >= SINCE_FORMAT else None:
        case int(position), int(checksum), bytes(data):  # A damaged column can hold a value of any type.
            return Checkpoint(position, checksum, data)
    return None


def cut(store: Store, thread: str) -> None:
    store.execute("DELETE FROM sekisho_checkpoints WHERE thread = ?", [thread])

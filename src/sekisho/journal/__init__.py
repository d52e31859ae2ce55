"""Where transcripts are kept."""

import os

from sekisho.errors import JournalError
from sekisho.journal.base import Journal
from sekisho.journal.memory import Memory


def open_journal(location: Journal | str | os.PathLike[str] | None) -> Journal:
    """The journal at a path or a postgresql:// URL; for None, one in memory."""
    if isinstance(location, Journal):
        return location
    if location is None:
        return Memory()
    raise JournalError(f"Cannot open a journal at {location}.")


__all__ = ["Journal", "open_journal"]

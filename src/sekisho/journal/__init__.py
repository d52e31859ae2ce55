"""Where transcripts are kept."""

import os
import re
import threading
import weakref

from sekisho.errors import DefinitionError, JournalError
from sekisho.journal.base import Journal
from sekisho.journal.codec import read_export
from sekisho.journal.info import RunInfo
from sekisho.journal.memory import MemoryJournal
from sekisho.journal.questions import OpenQuestion

__all__ = ["Journal", "OpenQuestion", "RunInfo", "open_journal", "read_export"]

_REMEDY = "Give the path of a SQLite file, or a postgresql:// URL."

# Agents that name the same place share one journal, and so one connection.
_opened: weakref.WeakValueDictionary[str, Journal] = weakref.WeakValueDictionary()
_opening = threading.Lock()


class NoJournalError(JournalError, DefinitionError):
    """What was given as a journal names none."""


def open_journal(location: Journal | str | os.PathLike[str] | None) -> Journal:
    """The journal at a path or a postgresql:// URL; for None, one in memory. Nothing is touched until it is used."""
    if isinstance(location, Journal):
        return location
    if location is None or location == ":memory:":
        return MemoryJournal()
    if not isinstance(location, str | os.PathLike) or not (place := os.fsdecode(location)).strip() or "\0" in place:
        raise NoJournalError(f"That {type(location).__name__} does not name a journal. {_REMEDY}")

    from sekisho.journal.database import DatabaseJournal
    from sekisho.journal.postgres import PostgresStore
    from sekisho.journal.sqlite import SQLiteStore

    if place.startswith(("postgresql://", "postgres://")):
        store: PostgresStore | SQLiteStore = PostgresStore(place)
    elif address := re.search(r"^\s*[\w+.-]{2,}:/|(^|\s)(host|dbname|password)=", place):
        # The rest may hold a password, so it is neither quoted nor made the name of a file.
        raise JournalError(f"A journal cannot be opened from '{address[0].strip()}...'. {_REMEDY}")
    else:
        store = SQLiteStore(place := os.path.abspath(os.path.expanduser(place)))
    with _opening:
        return _opened.get(place) or _opened.setdefault(place, DatabaseJournal(store))

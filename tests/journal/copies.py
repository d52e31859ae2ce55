"""Copies of the stored journals in formats/, for tests to change."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

FORMATS = Path(__file__).with_name("formats")


def copy_to_sqlite(folder, target):
    return str(shutil.copyfile(folder / "runs.db", Path(target, "runs.db")))


def copy_to_postgres(folder, server):
    """A new schema gets that format's tables, and the rows of its SQLite file."""
    url = server.new_journal()
    source = sqlite3.connect(f"{(folder / 'runs.db').as_uri()}?immutable=1", uri=True)
    with server.connect(url) as target, contextlib.closing(source):
        target.execute((folder / "postgres.sql").read_text())
        for (table,) in source.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            with target.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in source.execute(f"SELECT * FROM {table}"):
                    copy.write_row(row)
    return url

import contextlib
import sqlite3

import pytest

from sekisho.journal import open_journal
from tests.journal.copies import FORMATS, copy_to_postgres, copy_to_sqlite
from tests.journal.servers import run_postgres


@pytest.fixture(scope="package")
def postgres():
    with run_postgres() as server:
        yield server


def _place(kind, request, tmp_path):
    if kind == "postgres":
        return request.getfixturevalue("postgres").new_journal()
    return str(tmp_path / "runs.db") if kind == "sqlite" else None


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    """The location of a new journal that outlives its process."""
    return _place(request.param, request, tmp_path)


@pytest.fixture(params=["sqlite", "postgres"])
def copy_format_1(request, tmp_path_factory):
    """A function that makes a new copy of the stored journal of format 1, and returns its location."""
    if request.param == "postgres":
        return lambda: copy_to_postgres(FORMATS / "1", request.getfixturevalue("postgres"))
    return lambda: copy_to_sqlite(FORMATS / "1", tmp_path_factory.mktemp("journal"))


@pytest.fixture
def sql(request):
    """A function that runs a statement in the database at a journal's location, as another program would."""

    def execute(place, statement):
        if "://" in str(place):
            return request.getfixturevalue("postgres").sql(statement, place)
        with contextlib.closing(sqlite3.connect(place, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    return execute


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def journal(request, tmp_path):
    return open_journal(_place(request.param, request, tmp_path))

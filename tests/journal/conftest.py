import pytest

from sekisho.journal import open_journal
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


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def journal(request, tmp_path):
    return open_journal(_place(request.param, request, tmp_path))

"""Through a real PgBouncer: session mode works, and the modes in which locks do not hold are refused."""

import contextlib
import itertools
import threading

import pytest

from sekisho import BusyError, JournalError
from sekisho.journal import open_journal
from tests.journal import victims
from tests.journal.office import effects
from tests.journal.servers import run_pgbouncer
from tests.journal.test_conformance import talker

numbers = itertools.count()


@pytest.fixture
def database(postgres):
    """PgBouncer does not pass on a search path, so each journal needs a whole database."""
    postgres.sql(f"CREATE DATABASE {(name := f'pooled{next(numbers)}')}")
    return name


def open_sessions(pooler, url, count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            connection = stack.enter_context(pooler.connect(url))
            stack.enter_context(connection.transaction())


@contextlib.contextmanager
def other_clients(pooler, url, count):
    stop = threading.Event()

    def query():
        with pooler.connect(url) as connection:
            while not stop.is_set():
                connection.execute("SELECT pg_sleep(0.001)", prepare=False)

    threads = [threading.Thread(target=query) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize(
    ("mode", "size", "round_robin", "clients"),
    [
        ("transaction", 1, 0, 0),
        ("transaction", 4, 0, 0),
        ("transaction", 2, 1, 0),
        ("transaction", 3, 1, 0),
        ("transaction", 3, 0, 5),
        ("statement", 1, 0, 0),
    ],
)
def test_a_pooler_that_shares_sessions_is_refused_by_name(postgres, database, mode, size, round_robin, clients):
    with run_pgbouncer(postgres, pool_mode=mode, default_pool_size=size, server_round_robin=round_robin) as pooler:
        open_sessions(pooler, url := pooler.url(database), size if mode == "transaction" else 0)
        with other_clients(pooler, url, clients):
            for _ in range(10):
                with pytest.raises(JournalError, match=r"such as PgBouncer, in transaction .* pool_mode = session"):
                    talker(url).run("Hi.")
        assert pooler.sql("SHOW lock_timeout", url) == [("0",)]  # Its other clients keep their settings.
    assert postgres.sql("SELECT to_regclass('sekisho_runs')", postgres.url(database)) == [(None,)]


def test_a_pooler_in_session_mode_keeps_one_writer_and_frees_a_dead_ones_thread(postgres, database, tmp_path):
    with run_pgbouncer(postgres, pool_mode="session") as pooler:
        url, books = pooler.url(database), str(tmp_path / "books")
        with victims.started(victims.hold_in_payment, url, books) as (process, pipe):
            assert pipe.recv() == "paying"
            with pytest.raises(BusyError):
                victims.cashier(url).resume("held")
            process.kill()
            result = victims.when_free(lambda: victims.cashier(url).aresume("held"))
    assert ([each.kind for each in result.pending], effects(books)) == (["uncertain"], {"pay a": 1})


def test_a_pooler_in_session_mode_with_no_session_to_spare_works(postgres, database):
    with run_pgbouncer(postgres, pool_mode="session", default_pool_size=1) as pooler:
        result = talker(pooler.url(database)).run("Hi.")
    assert open_journal(postgres.url(database)).transcript(result.run_id) == result.transcript

"""Journals that fail, and things that are no journal."""

import contextlib
import os
import resource
import shutil
import signal
import sqlite3
import stat
import traceback

import pytest

from sekisho import Agent, JournalError, tool
from sekisho.journal import codec, open_journal, read_export, sqlite
from sekisho.testing import call
from tests.journal.office import following
from tests.journal.servers import PASSWORD, free_port, wait_until
from tests.journal.test_conformance import ids, talker
from tests.journal.victims import started, when_free


@pytest.fixture
def path(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home" / "runs.db"


def stopped_by(trouble, place, message):
    """Runs an agent that meets trouble just before its write. Gives the agent, and the list of writes made."""
    paid, troubles = [], [trouble]

    @tool
    def pay() -> str:
        """Pay."""
        paid.append(True)
        return "Paid."

    @pay.guard
    def meet_trouble():
        while troubles:
            troubles.pop()()

    agent = Agent(following(call("pay"), "Done."), tools=[pay], journal=place)
    with pytest.raises(JournalError, match=message):
        agent.run("Pay.", run_id="r")
    assert not paid
    return agent, paid


def assert_resumes(agent, paid):
    assert when_free(lambda: agent.aresume("r")).output == "Done."
    assert paid == [True]


def assert_refused(place, message):
    journal = open_journal(place)
    for attempt in (lambda: talker(place).run("Hi.", thread="t"), lambda: journal.export(thread="t")):
        with pytest.raises(JournalError, match=message) as caught:
            attempt()
        assert journal._name in str(caught.value)


def assert_refused_untouched(path, message):
    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    assert_refused(path, message)
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before


def test_a_full_disk_is_named(path, monkeypatch):
    """SQLite's own limit on the file fails a commit exactly as a full disk does."""
    execute = sqlite.SQLiteStore.execute

    def cramped(self, statement, parameters=()):
        if statement == "BEGIN IMMEDIATE":
            execute(self, "PRAGMA max_page_count = 1").fetchone()
        return execute(self, statement, parameters)

    talker(path).run("Hi.")
    with monkeypatch.context() as patch, pytest.raises(JournalError, match=r"disk that holds the journal .* is full"):
        patch.setattr(sqlite.SQLiteStore, "execute", cramped)
        talker(path).run("x" * 100_000)
    assert len(open_journal(path).runs()) == 1


def test_a_file_that_cannot_grow_stops_the_run_before_its_write(path):
    with started(run_without_room, path) as (process, _):
        process.join()
    assert process.exitcode == 0


def run_without_room(pipe, path):
    """In a process of its own, since the limit holds for every file."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    stopped = stopped_by(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1])), path, "disk has space")
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert_resumes(*stopped)


def test_a_locked_file_stops_the_run_before_its_write(path, monkeypatch):
    monkeypatch.setattr(sqlite, "WAIT_SECONDS", 0.05)
    talker(path).run("Hi.")
    with contextlib.closing(sqlite3.connect(path, check_same_thread=False)) as other:
        stopped = stopped_by(lambda: other.execute("BEGIN EXCLUSIVE"), path, "locked by another program")
    assert_resumes(*stopped)


@pytest.mark.parametrize(
    "lose",
    [os.remove, lambda p: os.remove(f"{p}-wal"), lambda p: shutil.rmtree(p.parent), lambda p: p.rename(f"{p}.old")],
)
def test_a_lost_file_stops_the_run_before_its_write(path, lose):
    stopped_by(lambda: lose(path), path, "was lost during the run")
    assert talker(path).run("Hi.").status == "done"


def test_a_lost_connection_stops_the_run_before_its_write(postgres):
    url = postgres.new_journal()
    assert_resumes(*stopped_by(lambda: postgres.cut(url), url, "Cannot use the journal postgresql://127.0.0.1"))


def test_a_connection_lost_between_runs_costs_nothing(postgres):
    agent = talker(url := postgres.new_journal())
    agent.run("Hi.")
    postgres.cut(url)
    assert agent.run("Hi.").status == "done"


def test_a_server_out_of_space_stops_the_run_before_its_write(postgres):
    url = postgres.new_journal()
    fill = """CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
        CREATE TRIGGER no_room BEFORE INSERT ON sekisho_entries EXECUTE FUNCTION full_disk()"""
    stopped = stopped_by(lambda: postgres.sql(fill, url), url, "Free some space on the server's disk")
    postgres.sql("DROP TRIGGER no_room ON sekisho_entries", url)
    assert_resumes(*stopped)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE sekisho_entries SET entry = replace(entry, 'Hello', 'Jello')",
        "DELETE FROM sekisho_entries WHERE position = 1",
        "DELETE FROM sekisho_entries WHERE position = (SELECT max(position) FROM sekisho_entries)",
        "DROP TABLE sekisho_entries",
    ],
)
def test_damaged_rows_are_found(place, sql, damage):
    talker(place).run("Hi.", thread="t")
    sql(place, damage)
    assert_refused(place, "is corrupt.*left untouched")


def test_a_damaged_summary_is_worked_out_again(place, sql):
    talker(place).run("Hi.", thread="t")
    before = open_journal(place).runs()
    sql(place, "UPDATE sekisho_runs SET info = '{'")
    assert open_journal(place).runs() == before
    assert talker(place).run("Hi.", thread="t").status == "done"


@pytest.mark.parametrize("summary_too", [False, True])
@pytest.mark.parametrize("deleting", [{"thread": "t"}, {"run_id": "b"}])
def test_a_damaged_run_is_listed_spares_the_others_and_can_be_deleted(place, sql, summary_too, deleting):
    for thread, run_id in ("ua", "tb", "uc"):
        talker(place).run("Hi.", thread=thread, run_id=run_id)
    sql(place, "UPDATE sekisho_entries SET entry = '' WHERE thread = 't'")
    if summary_too:
        sql(place, "UPDATE sekisho_runs SET info = '[' WHERE thread = 't'")
    journal = open_journal(place)
    assert [(run.run_id, run.status) for run in journal.runs()] == [("c", "done"), ("b", "done"), ("a", "done")]
    assert ids(journal.runs(before="b")) == ["a"]
    assert talker(place).run("Hi.", thread="u").status == "done"
    journal.delete(**deleting)
    assert talker(place).run("Hi.", thread="t").status == "done"


def test_a_run_with_every_column_damaged_is_listed_and_its_thread_can_be_deleted(path, sql):
    for thread in "tu":
        talker(path).run("Hi.", thread=thread, run_id=thread)
    columns = ", ".join(f"{each} = x'ff'" for each in ("start", "stop", "started", "status", "info"))
    sql(path, f"UPDATE sekisho_runs SET {columns} WHERE id = 't'")
    journal = open_journal(path)
    assert sorted(ids(journal.runs())) == ["t", "u"]
    assert_refused(path, "the record of run t in thread t is damaged")
    journal.delete(thread="t")
    assert ids(journal.runs()) == ["u"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"\0" * 100 + data[100:],
        lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
        lambda data: data.replace(b"Hello", b"H\xffllo"),
    ],
)
def test_a_corrupt_file_is_refused_untouched(path, damage):
    talker(path).run("Hi.", thread="t")
    path.write_bytes(damage(path.read_bytes()))
    assert_refused_untouched(path, "corrupt.*left untouched")


def test_a_newer_file_is_refused_untouched(path, sql):
    talker(path).run("Hi.", thread="t")
    sql(path, "PRAGMA user_version = 99")
    assert_refused_untouched(path, "newer Sekisho, in format 99")


def test_a_newer_database_is_refused(postgres):
    talker(url := postgres.new_journal()).run("Hi.", thread="t")
    postgres.sql("UPDATE sekisho_format SET version = 99", url)
    assert_refused(url, "newer Sekisho, in format 99")


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_another_programs_database_is_refused_untouched(path, sql, mode):
    sql(path, f"PRAGMA journal_mode = {mode}")
    sql(path, "CREATE TABLE customers (name)")
    assert_refused_untouched(path, "another program's SQLite file")


@pytest.mark.parametrize("text", ["x", "Dear diary,\n" * 100])
def test_a_file_of_another_kind_is_refused_untouched(path, text):
    path.write_text(text)
    assert_refused_untouched(path, "not a Sekisho journal")


def test_a_folder_is_refused(path):
    assert_refused(path.parent, "is a folder")


def test_nothing_is_touched_until_a_run_begins(path):
    journal = talker(path.parent / "new" / "runs.db").journal
    assert journal.runs() == []
    assert list(path.parent.iterdir()) == []
    talker(f"postgresql://127.0.0.1:{free_port()}/nobody_listens")


@pytest.mark.parametrize("made_beforehand", [False, True])
def test_the_files_are_private(path, made_beforehand):
    modes = {}

    def look(request):
        modes.update({each.name: stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()})
        return "Hello."

    if made_beforehand:
        path.touch(0o644)
    talker(path, look).run("Hi.")
    assert modes == dict.fromkeys(["runs.db", "runs.db-wal", "runs.db-shm", "runs.db-lock"], 0o600)


def test_at_rest_the_file_alone_is_the_journal_and_deleting_leaves_no_trace(path):
    result = talker(path).run("My secret.")
    copy = open_journal(shutil.copy(path, path.with_name("odd name?#%20.db")))
    assert copy.transcript(result.run_id) == result.transcript
    open_journal(path).delete(result.run_id)
    assert b"secret" not in path.read_bytes()


def test_an_idle_connection_is_closed(postgres):
    journal = open_journal(url := postgres.new_journal())
    journal._store.idle_seconds = 0.05
    talker(journal).run("Hi.")
    wait_until(lambda: not postgres.connections(url), "the connection is closed")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tester:{secret}@127.0.0.1:{closed}/postgres",
        "postgresql://tester:{secret}x@127.0.0.1:{open}/postgres",
        "postgresql://tester:{secret}@127.0.0.1:{open}/missing",
        "postgresql://127.0.0.1:{closed}/postgres?password={secret}",
        "postgresql://127.0.0.1:{closed}/postgres?password=a&{secret}",
        "postgresql://tester:a@{secret}@127.0.0.1:{closed}/postgres",
        "postgresql://tester:1/{secret}@127.0.0.1:{closed}/postgres",
        "postgresql://tester:%zz{secret}@127.0.0.1:{closed}/postgres",
        "postgresql://tester:%ff{secret}@127.0.0.1:{closed}/postgres",
        "postgresql://tester:{secret}",
        "postgresql+psycopg://tester:{secret}@127.0.0.1:{closed}/postgres",
        "host=127.0.0.1 port={closed} password={secret}",
    ],
)
def test_a_password_never_reaches_a_message(postgres, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(JournalError) as caught:
        talker(url.format(secret=PASSWORD, open=postgres.port, closed=free_port())).run("Hi.")
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    assert not list(tmp_path.iterdir())


def test_a_database_that_cannot_hold_all_text_is_refused(postgres):
    postgres.sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(JournalError, match="is in LATIN1"):
        talker(postgres.url("latin")).run("Hi.")


def test_an_entry_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(codec, "MAX_ENTRY_BYTES", 1 << 20)
    with pytest.raises(JournalError, match="User entry takes 2 MB, and a journal stores up to 1 MB"):
        talker(path).run("x" * (2 << 20))


@pytest.fixture
def export():
    agent = talker(None)
    return agent.journal.export(agent.run("Hi.").run_id)


def test_an_export_as_an_editor_saves_it(export):
    assert read_export(b"\xef\xbb\xbf" + export.replace(b"\n", b"\r\n\r\n").rstrip()) == read_export(export)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "does not begin as an export does"),
        (lambda data: data.partition(b"\n")[2], "does not begin as an export does"),
        (lambda data: data.decode().encode("utf-16"), "is in UTF-16"),
        (lambda data: data.replace(b'"format":', b'"format":9'), "newer Sekisho"),
        (lambda data: data[:-9], "damaged at line 6"),
        (lambda data: data.replace(b'"User"', b'"Pickle"'), "damaged at line 3"),
        (lambda data: data.rstrip().rpartition(b"\n")[0], "has 4 entries of 5"),
        (lambda data: data.replace(b'"Started"', b'"Resumed"'), "must begin with a Started"),
        (lambda data: data.replace(b'"run_id":"', b'"run_id":"\\u0000'), "not printable"),
        (lambda data: "missing.jsonl", "Cannot read missing.jsonl"),
    ],
)
def test_a_bad_export_imports_nothing(export, damage, message):
    with pytest.raises(JournalError, match=message):
        (journal := open_journal(None)).restore(damage(export))
    assert journal.runs() == []

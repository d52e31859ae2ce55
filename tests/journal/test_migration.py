"""An older journal is read as it is, and is migrated with its first write, whatever happens meanwhile."""

import itertools
import os
import signal
import tempfile
import zlib
from pathlib import Path

import pytest

from sekisho import JournalError
from sekisho.journal import codec, open_journal, schema
from tests.journal.copies import FORMATS, copy_to_postgres, copy_to_sqlite
from tests.journal.servers import PASSWORD
from tests.journal.shop import shop
from tests.journal.test_conformance import talker
from tests.journal.test_one_writer import race
from tests.journal.victims import started, when_free

STORY = (FORMATS / "1" / "story.jsonl").read_bytes()
STORED_RUNS = 5
ROWS = "SELECT * FROM sekisho_entries WHERE thread NOT LIKE 'new%' ORDER BY thread, position"

# This step would fail or show if it were taken twice or in part.
LATER_STEP = ("CREATE TABLE sekisho_later (taken INTEGER)", "INSERT INTO sekisho_later VALUES (1)")


def add_a_later_format():
    codec.FORMAT += 1
    schema.MIGRATIONS[codec.FORMAT] = LATER_STEP


@pytest.fixture
def version(sql):
    return lambda place: sql(place, "SELECT * FROM sekisho_format" if "://" in place else "PRAGMA user_version")[0][0]


def read_everything(place):
    journal = open_journal(place)
    assert len(journal.runs()) == STORED_RUNS
    assert journal.info("paused").status == "paused"
    assert [question.run_id for question in journal.questions()] == ["paused"]
    assert journal.runs(metadata={"tenant": "north"}) == []
    assert journal.export(thread="story").splitlines()[1:] == STORY.splitlines()[1:]


def test_reading_and_writing_nothing_leave_the_format(copy_format_1, version):
    read_everything(place := copy_format_1())
    assert shop(place, []).resume("done").status == "done"
    open_journal(place).restore(STORY)
    with pytest.raises(JournalError, match="exists already"):
        open_journal(place).restore(STORY.replace(b'"thread":"story"', b'"thread":"other"'))
    assert version(place) == 1
    talker(place).run("Hi.")
    assert version(place) == codec.FORMAT


@pytest.mark.parametrize("mode", ["wal", "delete"])  # The second is how VACUUM INTO leaves a backup.
def test_reading_changes_no_byte_of_the_file(tmp_path, sql, mode):
    sql(path := copy_to_sqlite(FORMATS / "1", tmp_path), f"PRAGMA journal_mode = {mode}")
    before = Path(path).read_bytes()
    read_everything(path)
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"runs.db": before}
    talker(path).run("Hi.")
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]


def read_without_write_access(pipe, path):
    if os.geteuid() == 0:  # Permissions do not bind root.
        os.setuid(65534)
    read_everything(path)
    with pytest.raises(JournalError, match="may write to the file and its folder"):
        talker(path).run("Hi.")
    pipe.send("read")


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o444, 0o777), (0o444, 0o555), (0o666, 0o555)])
def test_a_read_only_file_is_read(file_mode, folder_mode):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(copy_to_sqlite(FORMATS / "1", folder))
        path.chmod(file_mode)
        path.parent.chmod(folder_mode)
        with started(read_without_write_access, path) as (_, pipe):
            assert pipe.recv() == "read"
        assert path.read_bytes() == (FORMATS / "1" / "runs.db").read_bytes()
        assert not [*path.parent.glob("*-wal"), *path.parent.glob("*-shm")]


def test_a_reader_without_write_access_notices_a_write_under_it(tmp_path, sql, monkeypatch):
    store = (journal := open_journal(path := copy_to_sqlite(FORMATS / "1", tmp_path)))._store
    execute = store.execute

    def disturbed(statement, parameters=()):
        if "FROM sekisho_runs" in statement:
            sql(path, "DELETE FROM sekisho_entries")
        return execute(statement, parameters)

    os.utime(path, (0, 0))
    monkeypatch.setattr(store, "_is_writable", lambda: False)
    monkeypatch.setattr(store, "execute", disturbed)
    with pytest.raises(JournalError, match="changed while it was read"):
        journal.runs()


def test_a_role_needs_only_to_select_to_read_and_not_to_own_the_tables_to_migrate(postgres, version):
    url = copy_to_postgres(FORMATS / "1", postgres)
    name = url.rpartition("=")[2]
    postgres.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'; GRANT USAGE ON SCHEMA {name} TO {name}")
    postgres.sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA {name} TO {name}")
    read_everything(limited := url.replace("tester", name))
    with pytest.raises(JournalError, match="Let this role read and write all the sekisho_ tables"):
        talker(limited).run("Hi.")
    assert version(url) == 1
    postgres.sql(f"GRANT INSERT, UPDATE ON ALL TABLES IN SCHEMA {name} TO {name}")
    postgres.sql(f"GRANT CREATE ON SCHEMA {name} TO {name}")
    talker(limited).run("Hi.")
    assert version(url) == codec.FORMAT


@pytest.mark.parametrize(
    "write",
    [
        lambda place: talker(place).run("Hi.", thread="story"),
        lambda place: shop(place, []).resume("crashed-in-charge"),
        lambda place: shop(place, []).fork("done", step=1),
        lambda place: open_journal(place).restore((agent := talker(None)).journal.export(agent.run("Hi.").run_id)),
    ],
)
def test_a_write_migrates_and_rewrites_no_entry(copy_format_1, sql, version, write):
    before = sql(place := copy_format_1(), ROWS)
    write(place)
    assert version(place) == codec.FORMAT
    sql(place, "DROP INDEX sekisho_runs_by_status")  # This fails unless the migration has made it.
    assert set(before) < set(after := sql(place, ROWS))
    # Format 1 accepts an entry by this test alone, so a process that is still running it cannot misread a new one.
    assert [row for row in after if row[2] == zlib.crc32(row[3].encode())] == before


def die_after_statement(pipe, place, number):
    add_a_later_format()
    store, counter = (journal := open_journal(place))._store, itertools.count()
    execute, writes = store.execute, []

    def deadly(statement, parameters=()):
        cursor = execute(statement, parameters)
        if (writes or statement == store.begin_write) and next(counter) == number:
            pipe.send(statement)
            os.kill(os.getpid(), signal.SIGKILL)
        if statement == store.begin_write:
            writes.append(statement)
        return cursor

    store.execute = deadly
    talker(journal).run("Hi.", thread="new")


def test_a_kill_after_any_statement_leaves_one_format_or_the_other(copy_format_1, sql, version, monkeypatch):
    monkeypatch.setattr(codec, "FORMAT", codec.FORMAT + 1)
    monkeypatch.setitem(schema.MIGRATIONS, codec.FORMAT, LATER_STEP)
    statements = []
    while "COMMIT" not in statements:
        before = sql(place := copy_format_1(), ROWS)
        with started(die_after_statement, place, len(statements)) as (process, pipe):
            statements.append(pipe.recv())
            process.join()
        assert process.exitcode == -signal.SIGKILL
        committed = statements[-1] == "COMMIT"
        assert len(open_journal(place).runs()) == STORED_RUNS + committed
        assert version(place) == (codec.FORMAT if committed else 1)
        assert [question.run_id for question in open_journal(place).questions()] == ["paused"]
        assert when_free(lambda place=place: talker(place).arun("Hi.", thread="new")).status == "done"
        assert (version(place), sql(place, ROWS)) == (codec.FORMAT, before)
        assert sql(place, "SELECT * FROM sekisho_later") == [(1,)]
    assert any("version =" in each for each in statements)


def race_to_migrate(pipe, place):
    """Each process has seen format 1, and has its thread, before any of them writes."""
    add_a_later_format()
    store = (journal := open_journal(place))._store
    writing = store.writing

    def wait_for_the_others():
        store.writing = writing
        pipe.send("ready")
        pipe.recv()
        return writing()

    store.writing = wait_for_the_others
    pipe.send(talker(journal).run("Hi.", thread=f"new{os.getpid()}").status)


def test_of_six_processes_that_write_at_once_one_migrates(copy_format_1, sql, version):
    before = sql(place := copy_format_1(), ROWS)
    assert race(6, race_to_migrate, place) == ["done"] * 6
    assert (version(place), sql(place, ROWS)) == (codec.FORMAT + 1, before)
    assert sql(place, "SELECT * FROM sekisho_later") == [(1,)]


def migrate_further(pipe, place):
    add_a_later_format()
    pipe.send(talker(place).run("Hi.", thread="newer").status)


def test_a_run_under_way_ends_well_when_a_newer_version_migrates_and_nothing_else_starts(place):
    def reply(request):
        with started(migrate_further, place) as (_, pipe):
            assert pipe.recv() == "done"
        for attempt in (lambda: talker(place).run("Hi.", thread="newer"), lambda: open_journal(place).runs()):
            with pytest.raises(JournalError, match="newer Sekisho"):
                attempt()
        return "Hello."

    assert talker(place, reply).run("Hi.").output == "Hello."

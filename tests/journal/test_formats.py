"""What each released format stored still opens, whole, and its runs go on. `shop.py` wrote the folders."""

import json
import re
import typing

import msgspec
import pytest

from sekisho.journal import codec, contents, open_journal
from sekisho.testing import ScriptedModel, replay
from sekisho.transcript import AnyEntry, User
from tests.journal.copies import FORMATS, copy_to_postgres, copy_to_sqlite
from tests.journal.shop import TENANT, WISH, Receipt, shop


@pytest.fixture(params=range(1, codec.FORMAT + 1))
def folder(request):
    return FORMATS / str(request.param)


@pytest.fixture(params=["sqlite", "postgres", "export"])
def stored(request, folder, tmp_path):
    if request.param == "sqlite":
        return open_journal(copy_to_sqlite(folder, tmp_path))
    if request.param == "postgres":
        return open_journal(copy_to_postgres(folder, request.getfixturevalue("postgres")))
    journal = open_journal(None)
    for export in folder.glob("*.jsonl"):
        journal.restore(export)
    return journal


def test_every_run_opens_with_every_field(stored, folder):
    assert [(run.run_id, run.status) for run in stored.runs()] == [
        ("crashed-in-reserve", "unfinished"),
        ("crashed-in-charge", "unfinished"),
        ("paused", "paused"),
        ("failed", "failed"),
        ("done", "done"),
    ]
    for thread in {run.thread for run in stored.runs()}:
        _, *lines = (folder / f"{thread}.jsonl").read_bytes().splitlines()
        written = [json.loads(line) for line in lines]
        entries = [contents.detach(entry)[0] for entry in stored.transcript(thread=thread)]
        assert json.loads(msgspec.json.encode(entries)) == [each for each in written if "chunk" not in each]


def test_files_and_indexes_open(stored, folder):
    (wish,) = next(entry for entry in stored.transcript("done") if isinstance(entry, User)).files
    assert wish.data == (b"\x89PNG" if folder.name == "1" else WISH)
    assert [question.run_id for question in stored.questions()] == ["paused"]
    assert [run.run_id for run in stored.runs(metadata=TENANT)] == ([] if folder.name == "1" else ["paused"])


def test_a_thread_goes_on_and_a_finished_run_gives_its_result(stored):
    agent = shop(stored, []).replace(model=ScriptedModel('{"yen": 0}'))
    assert agent.resume("done").output == Receipt(yen=5000)
    result = agent.run("Goodbye.", thread="story")
    assert (result.output, result.state) == (Receipt(yen=0), {"reserved": "茶碗"})
    assert "A bowl was sold." in agent.model.requests[0].messages[0].text


def test_a_run_paused_in_a_sub_agents_workflow_resumes(stored):
    agent = shop(stored, done := [])
    assert replay(agent, stored.transcript("paused")) is None
    (asked,) = stored.transcript("paused")[-1].pending
    assert agent.resume("paused", {asked.call.id: True}).output == Receipt(yen=5000)
    assert done == ["charge 4500"]


def test_crashed_runs_recover(stored, folder):
    agent = shop(stored, done := [])
    (doubt,) = agent.resume("crashed-in-charge").pending
    assert (doubt.kind, doubt.call.args, done) == ("uncertain", {"yen": 500}, [])
    agent.resume("crashed-in-reserve")
    assert done == [(folder / "reserved.txt").read_text().strip(), "charge 500"]  # With the key that it had then.


def test_the_current_format_has_every_kind_of_entry_and_no_path():
    files = {each.name: each.read_bytes() for each in (FORMATS / str(codec.FORMAT)).iterdir()}
    kinds = set(re.findall(r'"type":"([A-Z]\w+)"', files["story.jsonl"].decode()))
    assert kinds == {kind.__name__ for kind in typing.get_args(AnyEntry)}
    assert not [name for name, data in files.items() if re.search(rb'[\s"]/[a-z]{3,}/|[A-Z]:\\\\', data)]

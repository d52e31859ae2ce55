"""The contents of files are stored once, apart from the entries, and are read only when they are asked for."""

import copy
import pickle
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import Agent, Call, Content, Context, File, JournalError, tool
from sekisho.files import CHUNK_BYTES
from sekisho.journal import chunks, codec, contents, open_journal, read_export
from sekisho.transcript import Started, ToolResult, User
from tests.journal.copies import FORMATS
from tests.journal.office import following
from tests.journal.test_conformance import talker
from tests.journal.victims import started

DATA = random.Random(0).randbytes(3 * CHUNK_BYTES + 5)
SCAN, OTHER = File("scan.png", DATA), File("other.png", DATA[::-1])


def send(journal, *files, thread="t", **options):
    return talker(journal).run("Look.", files=files, thread=thread, **options)


def files_of(transcript):
    return [file for entry in transcript if isinstance(entry, User | ToolResult) for file in entry.files]


@pytest.fixture
def stored_bytes(sql):
    return lambda place: sql(place, "SELECT coalesce(sum(length(data)), 0) FROM sekisho_chunks")[0][0]


edges = st.sampled_from([0, contents.MAX_INLINE_BYTES, CHUNK_BYTES, 2 * CHUNK_BYTES])
sizes = st.builds(lambda edge, off: max(edge + off, 0), edges, st.integers(-1, 1))
data = sizes.flatmap(lambda size: st.sampled_from([DATA[:size], bytes(size), contents._MARK + DATA[:size]]))


@settings(max_examples=15)
@given(st.lists(data, min_size=1, max_size=3))
def test_any_file_comes_back_from_a_journal_and_from_an_export(journal, datas):
    result = send(journal, *(File(f"{n}.png", each) for n, each in enumerate(datas)), thread=None)
    for transcript in journal.transcript(result.run_id), read_export(journal.export(result.run_id)):
        assert transcript == result.transcript
        assert [file.size for file in files_of(transcript)] == list(map(len, datas))
        assert [b"".join(file.chunks()) for file in files_of(transcript)] == datas
        assert [file.data for file in files_of(transcript)] == datas


def test_a_stored_file_is_a_file_like_any_other(place):
    send(place, SCAN)

    def stored():
        return files_of(open_journal(place).transcript(thread="t"))[0]

    assert stored() == SCAN == stored() != File(SCAN.name, DATA[:-1] + b"?")
    assert isinstance(stored(), File) and {stored()} == {SCAN} and repr(stored()) == repr(SCAN)
    assert pickle.loads(pickle.dumps(stored())) == copy.deepcopy(stored()) == SCAN
    assert stored().replace(name="b") == File("b", DATA)
    assert msgspec.json.encode(stored()) == msgspec.json.encode(SCAN)
    with pytest.raises(AttributeError):
        stored().data = b""


def test_a_stored_file_passes_as_the_type_that_a_tool_declares(place):
    @tool(final=True)
    def attachments(ctx: Context) -> list[File]:
        """List the attachments."""
        return files_of(ctx.transcript)

    send(place, SCAN)
    agent = Agent(following(Call("c", "attachments")), tools=[attachments], journal=place)
    assert agent.run("Which?", thread="t").output == [SCAN]


def test_a_growing_file_is_stored_and_exported_once(place, stored_bytes):
    for n in range(5):
        send(place, File(f"{n}.png", DATA + b"more" * n))
    assert len(DATA) < stored_bytes(place) < len(DATA) + 100
    assert len(open_journal(place).export(thread="t")) < 1.4 * len(DATA)


def test_contents_are_read_only_when_asked_for_and_damage_is_found_then(place, sql):
    send(place, SCAN)
    sql(place, "UPDATE sekisho_chunks SET data = digest WHERE length(data) = 5")
    (file,) = files_of(send(place).transcript)
    assert (file.size, file) == (len(DATA), SCAN)
    for attempt in (lambda: file.data, lambda: open_journal(place).export(thread="t")):
        with pytest.raises(JournalError, match=r"A file of thread t cannot be read.*damaged"):
            attempt()


def test_contents_go_with_their_run_and_a_fork_has_its_own(place, stored_bytes):
    journal, first = open_journal(place), send(place, SCAN).run_id
    journal.delete(send(place, OTHER, SCAN).run_id)
    assert stored_bytes(place) == len(DATA)
    fork = talker(place).fork(first, step=1)
    journal.delete(thread="t")
    assert files_of(journal.transcript(fork))[0].data == DATA
    journal.delete(fork)
    assert stored_bytes(place) == 0


def test_a_transcript_that_was_read_keeps_its_files_when_the_thread_is_deleted(place, monkeypatch):
    send(journal := open_journal(place), SCAN)
    transcript = journal.transcript(thread="t")
    journal.delete(thread="t")
    assert files_of(transcript)[0].data == DATA

    monkeypatch.setattr(chunks, "MAX_RESCUED_BYTES", len(DATA) - 1)
    send(journal, OTHER)
    (file,) = files_of(journal.transcript(thread="t"))
    journal.delete(thread="t")
    with pytest.raises(JournalError, match="deleted since"):
        file.data  # noqa: B018


def test_an_export_is_restored_whole_or_not_at_all(journal):
    source = open_journal(None)
    first, _ = send(source, SCAN), send(source, OTHER)
    export = source.export(thread="t")
    for damaged in export.rstrip().rpartition(b"\n")[0], export[:-9] + b"AAAA" + export[-5:]:
        with pytest.raises(JournalError, match=r"lacks a part of the file 'other\.png'"):
            journal.restore(damaged)
    assert journal.runs() == []
    for each in source.export(first.run_id), export, export:
        journal.restore(each)
    assert journal.export(thread="t") == export


def test_a_file_inside_an_entry_of_format_1_is_exported_and_restored(journal):
    story = (FORMATS / "1" / "story.jsonl").read_bytes().replace(b'"iVBORw=="', msgspec.json.encode(DATA))
    for _ in range(2):
        journal.restore(story)
    assert [file.data for file in files_of(read_export(journal.export(thread="story")))] == [DATA, DATA]


async def test_a_refused_first_append_leaves_no_contents(place, stored_bytes, monkeypatch):
    monkeypatch.setattr(chunks, "BATCH_BYTES", CHUNK_BYTES)
    await talker(place).arun("Hi.", run_id="taken")
    async with open_journal(place).writer("t") as writer:
        with pytest.raises(JournalError, match="exists already"):
            await writer.append("taken", [Started("taken", "agent"), User("Look.", (SCAN,))])
    assert stored_bytes(place) == 0


def stall_before_the_entry(pipe, place):
    chunks.BATCH_BYTES = CHUNK_BYTES
    insert = chunks.insert

    def stalling(store, rows):
        if len(rows[0][-1]) < CHUNK_BYTES:
            pipe.send("stalled")
            pipe.recv()
        insert(store, rows)

    chunks.insert = stalling
    send(place, SCAN)


def test_chunks_that_a_killed_process_left_are_taken_over(tmp_path, stored_bytes):
    send(place := str(tmp_path / "runs.db"))
    with started(stall_before_the_entry, place) as (process, pipe):
        assert pipe.recv() == "stalled"
        process.kill()
        process.join()
    assert (stored_bytes(place), len(open_journal(place).runs())) == (3 * CHUNK_BYTES, 1)
    send(place, SCAN)
    assert files_of(open_journal(place).transcript(thread="t"))[0].data == DATA
    assert stored_bytes(place) == len(DATA)


def test_a_step_gets_its_files_back_after_a_pause_and_they_count_against_no_entry(place, monkeypatch):
    monkeypatch.setattr(codec, "MAX_ENTRY_BYTES", CHUNK_BYTES)

    @tool
    def scan() -> File:
        """Scan."""
        return SCAN

    @tool
    def scan_both() -> Content:
        """Scan both."""
        return Content("Scanned.", (SCAN, OTHER))

    @tool(effect="workflow")
    async def file_away(ctx: Context) -> bool:
        """File the scans."""
        one, both = await ctx.call(scan), await ctx.call(scan_both)
        ctx.require_approval("File them?")
        return one.data == DATA and both == Content("Scanned.", (SCAN, OTHER))

    agent = Agent(following(Call("c", "file_away"), "Done."), tools=[file_away], journal=place)
    result = agent.resume(agent.run("Go.").run_id, {"c": True})
    assert [entry.text for entry in result.transcript if isinstance(entry, ToolResult)][-1] == "true"

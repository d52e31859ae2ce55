"""A process that remembers a thread, or starts from a checkpoint, knows exactly what folding every entry would tell."""

import dataclasses
import gc
import json
import os
import tracemalloc

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import Agent, Approve, Budget, Context, File, JournalError, tool
from sekisho.context import Mask, Summarize, Window
from sekisho.journal import cache, codec, edits, loading, open_journal, rows
from sekisho.journal.database import DatabaseJournal
from sekisho.journal.postgres import PostgresStore
from sekisho.journal.sqlite import SQLiteStore
from sekisho.models import Model
from sekisho.run import checkpoint, folds
from sekisho.run.labels import LabelLedger
from sekisho.run.ledger import Ledger
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Reply, StateChange, User, run_starts
from tests.journal.copies import FORMATS
from tests.simulator.generate import generate
from tests.simulator.simulation import simulate

SEEDS = int(os.environ.get("SEKISHO_FOLD_SEEDS", 30))


def picture(ledger):
    """All that a ledger holds. A mutable object that stands in two places is pictured as one."""
    seen = {}

    def drawn(value):
        if dataclasses.is_dataclass(value):
            if id(value) in seen:
                return seen[id(value)]
            seen[id(value)] = len(seen)
            return type(value), [drawn(getattr(value, field.name)) for field in dataclasses.fields(value)]
        if isinstance(value, LabelLedger):
            return drawn(vars(value))
        if isinstance(value, dict):
            return type(value), [(key, drawn(each)) for key, each in value.items()]
        return (type(value), list(map(drawn, value))) if isinstance(value, list | tuple) else (type(value), value)

    parts = {name: drawn(part) for name, part in vars(ledger).items() if name != "_positions"}
    return parts, [list(map(ledger.position, [*side.messages, *side.sent])) for side in ledger.conversations.values()]


def assert_checkpoints_hold(entries):
    """One at the start of any run, with the entries after it, equals the whole fold. So does a copy there."""
    whole = picture(Ledger(entries))
    for start in [*run_starts(entries), len(entries)][1:]:
        folded = Ledger(entries[:start])
        before, loaded = picture(folded), checkpoint.load(checkpoint.dump(folded), entries)
        assert picture(loaded) == before
        for ledger in [loaded, folded.copy()] if start < len(entries) else ():
            ledger.extend(entries[start:])
            assert picture(ledger) == whole
        assert picture(folded) == before


@pytest.fixture
def watched(monkeypatch):
    """Compares each ledger that a run gets with the whole fold, and lists the threads that it has seen."""
    ledger_of, threads, differing = folds.ledger_of, [], []

    async def compared(writer):
        ledger = await ledger_of(writer)
        threads.append(writer.entries)
        differing.extend([writer.entries] if picture(ledger) != picture(Ledger(writer.entries)) else ())
        return ledger

    monkeypatch.setattr(folds, "ledger_of", compared)
    monkeypatch.setattr(folds, "MIN_CHECKPOINT_GAP", 1)
    monkeypatch.setattr(loading, "PAGE", 7)
    yield threads
    assert not differing


def test_whatever_the_simulator_does_a_run_gets_the_whole_fold(watched):
    with_earlier_runs = 0
    for seed in range(SEEDS):
        watched.clear()
        assert not simulate(generate(seed)).violations
        assert_checkpoints_hold(longest := max(watched, key=len))
        with_earlier_runs += len(run_starts(longest)) > 1
    assert with_earlier_runs >= SEEDS / 10


@pytest.mark.parametrize("export", sorted(FORMATS.glob("*/*.jsonl")), ids=lambda path: "/".join(path.parts[-2:]))
def test_a_checkpoint_holds_every_kind_of_entry(export):
    assert_checkpoints_hold(codec.read_export(export))


@tool(effect="read")
async def note(text: str, ctx: Context) -> str:
    """Take a note."""
    ctx.state.setdefault("notes", []).append(text * 100)
    return f"There were {len(ctx.calls)} calls before this."


def noting(request):
    return call("note", text=last.text) if request.tools and type(last := request.messages[-1]) is User else "Noted."


def clerk(journal, *context):
    return Agent(ScriptedModel(noting, repeat=True), tools=[note], journal=journal, context=context)


def elsewhere(place):
    """The journal as another process has it, with a connection and a cache of its own."""
    return DatabaseJournal(PostgresStore(place) if "://" in place else SQLiteStore(place))


def talk(agent, *prompts, **options):
    return [agent.run(prompt, thread="t", **options) for prompt in prompts][-1]


def prompts(result):
    return "".join(entry.text for entry in result.transcript if type(entry) is User and not entry.parent)


@pytest.fixture
def work(monkeypatch):
    """Counts the entries that are read from a database, and those that are folded."""
    counts, stored_entries, add = {"read": 0, "folded": 0}, rows.stored_entries, Ledger.add

    def read(*arguments):
        counts["read"] += len(found := stored_entries(*arguments))
        return found

    def fold(ledger, entry):
        counts["folded"] += 1
        add(ledger, entry)

    def of_a_turn(agent):
        counts.update(read=0, folded=0)
        talk(agent, "z")
        return dict(counts)

    monkeypatch.setattr(rows, "stored_entries", read)
    monkeypatch.setattr(Ledger, "add", fold)
    return of_a_turn


def test_a_turn_reads_and_folds_no_more_as_its_thread_grows(journal, work):
    talk(agent := clerk(journal), *"abc")
    early = work(agent)
    talk(agent, *"defghi")
    assert work(agent) == early


def test_processes_take_turns_and_each_starts_from_a_checkpoint(place, watched):
    context = Summarize(tokens=60), Mask(keep=1), Window(messages=8)
    ours, theirs = clerk(place, *context), clerk(elsewhere(place), *context)
    picture_file = File("a.png", os.urandom(5000))
    for agent, prompt in zip([ours, ours, theirs, ours, theirs, theirs, ours], "abcdefg", strict=True):
        talk(agent, prompt, files=[picture_file])
    result = talk(clerk(elsewhere(place), *context), "h")
    assert result.state == {"notes": [each * 100 for each in "abcdefgh"]}
    assert result.transcript == open_journal(place).transcript(thread="t")
    assert_checkpoints_hold(result.transcript)


@pytest.mark.parametrize("damage", ["data = substr(data, 9)", "position = position - 1", "position = 9999", "version"])
def test_a_checkpoint_saves_time_and_a_bad_one_only_costs_it(place, sql, work, monkeypatch, damage):
    monkeypatch.setattr(folds, "MIN_CHECKPOINT_GAP", 1)
    length = len(talk(clerk(place), *"abcdefgh").transcript)
    assert work(clerk(elsewhere(place)))["folded"] < length / 2
    if damage == "version":
        monkeypatch.setattr(checkpoint, "_fold_version", lambda: 0)
    else:
        sql(place, f"UPDATE sekisho_checkpoints SET {damage}")
    agent = clerk(elsewhere(place))
    assert work(agent)["folded"] > length
    assert len(talk(agent, "i").state["notes"]) == 11
    agent.journal.delete(thread="t")
    assert sql(place, "SELECT * FROM sekisho_checkpoints") == []


@pytest.mark.parametrize("by_another_process", [False, True])
def test_a_thread_that_was_cut_or_replaced_meanwhile_is_read_again(journal, by_another_process, watched):
    if by_another_process and not journal.durable:
        pytest.skip("A journal in memory has one process.")
    other = elsewhere(getattr(journal._store, "_url", journal._name)) if by_another_process else journal
    talk(agent := clerk(journal), *"abcd")
    for run in other.runs(limit=2):
        other.delete(run.run_id)
    talk(clerk(other), *"xyz")
    assert prompts(talk(agent, "e")) == "abxyze"

    redacted = other.export(thread="t").replace(b'"text":"a"', b'"text":"?"')  # Its end is as it was.
    other.delete(thread="t")
    other.restore(redacted)
    assert prompts(talk(agent, "f")) == "?bxyzef"

    other.delete(thread="t")
    assert talk(agent, "g").state == {"notes": ["g" * 100]}


def test_what_could_not_be_saved_is_not_remembered(place, watched):
    talk(agent := clerk(place), *"abc")
    with pytest.raises(JournalError, match="cannot be stored"):
        talk(clerk(place, lambda view, ctx: view.replace(tool_choice="never")), "d")
    assert len(talk(agent, "e").state["notes"]) == 4


def test_the_cache_keeps_the_latest_threads_that_fit(tmp_path, work, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 100_000)
    length = len(talk(agent := clerk(tmp_path / "runs.db"), *"abc").transcript)
    assert work(agent)["read"] < length / 2
    for number in range(20):
        agent.run("Hi.", thread=str(number // 2))
    assert work(agent)["read"] > length


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_both_sides_of_a_fork_go_on_with_a_thread(place):
    talk(agent := clerk(place), *"abc")
    if not (child := os.fork()):
        try:
            os._exit(prompts(talk(agent, *"de")) != "abcde")
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert prompts(talk(agent, "f")) == "abcdef"


class Looking(Model):
    async def respond(self, request, on_delta=None):
        return Reply(str(sum(len(file.data) for each in request.messages for file in getattr(each, "files", ()))))


def test_images_that_have_left_the_window_leave_memory(tmp_path, monkeypatch):
    size = 1 << 20
    monkeypatch.setattr(cache, "MAX_BYTES", 10 * size)
    agent = Agent(Looking(), context=[Window(messages=4)], journal=tmp_path / "runs.db")
    gc.disable()  # Nothing may depend on when the collector comes.
    tracemalloc.start()
    try:
        for _ in range(20):
            talk(agent, "Look.", files=[File("a.png", os.urandom(size))])
        assert tracemalloc.get_traced_memory()[1] < 15 * size
    finally:
        tracemalloc.stop()
        gc.enable()


def test_runs_that_were_resumed_are_let_go_like_any_other():
    pay = tool(lambda: "Paid.", name="pay", summary="Pay.")
    pay.guard(lambda ctx: ctx.require_approval("Sure?"))
    model = ScriptedModel(lambda request: call("pay") if type(request.messages[-1]) is User else "Done.", repeat=True)
    agent = Agent(model, tools=[pay])
    kept = {agent.run("Pay.").run_id}
    for options in [{"run_id": "named"}, {"thread": "t"}, *[{}] * 110]:
        paused = agent.run("Pay.", **options)
        agent.resume(paused.run_id, {paused.pending[0].id: Approve()})
        kept |= {paused.run_id} if options else set()
    left = {run.run_id for run in agent.journal.runs(limit=1000)}
    assert kept < left and len(left) == len(kept) + 100


@pytest.mark.parametrize(
    "grow",
    [
        lambda state, text: state.setdefault("list", []).append(text),
        lambda state, text: state.update(list=[text, *state.get("list", [])]),
        lambda state, text: state.update(ring=[*state.get("ring", []), text][-50:]),
        lambda state, text: state.update(sorted=sorted([*state.get("sorted", []), text[:100], text[100:]])),
        lambda state, text: (
            (loans := state.setdefault("loans", [])).append({"item": text, "out": True}),
            loans[len(loans) // 2].update(out=False),
        ),
        lambda state, text: state.update(text=state.get("text", "") + text),
        lambda state, text: state.setdefault("dict", {}).update({text: 1}),
        lambda state, text: [
            each.append(text[:100]) for each in state.setdefault("deep", [{"a": [], "b": []}])[0].values()
        ],
    ],
)
def test_a_state_that_grows_is_stored_once(tmp_path, grow):
    @tool
    async def add(ctx: Context) -> None:
        """Add to the state."""
        grow(ctx.state, os.urandom(100).hex())

    model = ScriptedModel(*[*[call("add")] * 20, "Done."] * 5)
    agent = Agent(model, tools=[add], journal=(path := tmp_path / "runs.db"), budget=Budget(steps=None))
    result = talk(agent, *"abcde")
    assert path.stat().st_size < 300_000  # The values take a megabyte.
    assert elsewhere(str(path)).transcript(thread="t") == result.transcript


scalars = st.sampled_from([None, True, 1, 1.0, 0, -0.0, 0.0]) | st.sampled_from(["", "a", "é", "aa", "aéa", "aaéa"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner)
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(values, values, values)
def test_an_edit_gives_back_exactly_the_value(shared, old, new):
    changed_once = [(old, new), ([shared, old, shared], [shared, new, shared]), ({"a": old}, {"a": new})]
    changed_twice = [([old, shared, 1, new], [shared, True, new, old]), ([shared, old, 0], [shared, new, 0, shared])]
    for before, after in changed_once + changed_twice:
        first, second = StateChange({"key": before}), StateChange({"other": 1, "key": after})
        (stored,) = rows.decode_all([msgspec.json.encode(edits.shorten(second, edits.latest_values([first])))])
        read = edits.expand(stored, [first].__getitem__) if isinstance(stored, edits.StateEdit) else stored
        assert json.dumps(read.changes) == json.dumps(second.changes)
        assert json.dumps(edits.sharing(second, first.changes).changes) == json.dumps(second.changes)


async def test_a_run_is_followed_though_its_edits_build_on_an_earlier_run(place):
    agent = clerk(place)
    results = [await agent.arun(prompt * 9, thread="t") for prompt in "abc"]
    followed = [event async for _, event in agent.follow(results[-1].run_id) if type(event) is StateChange]
    tailed = [entry for entry in await agent.journal.tail(results[-1].run_id, 1) if type(entry) is StateChange]
    assert [each.changes for each in followed] == [each.changes for each in tailed] == [results[-1].state]


def test_the_changes_to_a_list_share_its_items():
    first, second = (each for each in talk(clerk(None), *"ab").transcript if type(each) is StateChange)
    assert first.changes["notes"][0] is second.changes["notes"][0]

"""Whatever is written to a journal can be read back: a value is converted, or is refused before anything is stored."""

import asyncio
import contextlib
import datetime
import enum
import functools
import itertools
import math
import time
import typing
import zlib
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import Agent, Call, Content, File, JournalError, Usage, tool
from sekisho.journal import codec, open_journal, read_export
from sekisho.models import Model
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import AnyEntry, Finished, Reply, Requested, Started, ToolResult, User
from tests.journal.copies import FORMATS
from tests.journal.test_conformance import ids, talker

names = (f"run{number}" for number in itertools.count())


class Name(str):
    pass


class Reason(enum.Enum):
    LENGTH = "length"


class Reminder(User, frozen=True):
    pass


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth - 1), [])


def circular():
    (loop := []).append(loop)
    return loop


def fields_of(record):
    """The path of every field, also those of the records inside."""
    for name in record.__struct_fields__:
        yield (name,)
        value = getattr(record, name)
        inner = value[0] if isinstance(value, tuple) and value else value
        if isinstance(inner, msgspec.Struct):
            yield from ((name, *path) for path in fields_of(inner))


def with_value(record, path, value):
    if not path:
        return value
    if isinstance(record, tuple):
        return (with_value(record[0], path, value), *record[1:])
    return record.replace(**{path[0]: with_value(getattr(record, path[0]), path[1:], value)})


# Values that Hypothesis cannot print are wrapped in functions.
EXTREMES = [
    lambda: 10**5000,
    lambda: -(10**4299),
    lambda: nested(400),
    lambda: nested(700),
    lambda: nested(5000),
    circular,
]
ODDITIES = [
    12.0,
    10**30,
    10**400,
    "12",
    "\0",
    "\udc80",
    "abcd",
    Name("a"),
    Reason.LENGTH,
    object(),
    Usage(1),
    {1: 1, "1": 2},
]
SCALARS = st.sampled_from(ODDITIES) | st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(st.characters(), max_size=5), st.binary(max_size=5)
)
DATA = st.recursive(
    SCALARS | st.decimals() | st.fractions() | st.dates(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.none() | st.floats() | st.text() | st.tuples(), inner)
    ),
    max_leaves=4,
)
VALUES = st.sampled_from(EXTREMES) | (SCALARS | DATA).map(lambda value: functools.partial(lambda same: same, value))


def samples(version):
    """One entry of each kind, the fullest that the stored story has."""
    story = sorted(read_export(FORMATS / str(version) / "story.jsonl"), key=lambda entry: len(repr(entry)))
    return list({type(entry): entry for entry in story}.values())


async def store(journal, entry):
    """Append to a new run, and give the run's id."""
    async with journal.writer(name := next(names)) as writer:
        await writer.append(name, [Started(name, "agent", time=time.time()), entry])
    return name


@pytest.mark.parametrize("kind", typing.get_args(AnyEntry), ids=lambda kind: kind.__name__)
def test_every_field_of_every_kind_of_entry_can_be_converted(kind):
    """This fails when an entry gains a field of a type that the conversion does not know."""
    for entry in read_export(FORMATS / str(codec.FORMAT) / "story.jsonl"):
        if type(entry) is kind:
            assert codec.prepare(entry.replace(parent=Name(entry.parent)))[0] == entry


def test_any_value_in_any_field_is_read_back_or_refused_whole(place):
    journal = open_journal(place)
    targets = [(entry, path) for entry in samples(codec.FORMAT) for path in fields_of(entry)]

    @settings(max_examples=400 if "://" in place else 200)
    @given(st.sampled_from([each for each in targets if each[1] != ("parent",)]), VALUES)
    def check(target, value):
        entry = with_value(*target, value())
        entry = entry.replace(parent="inner") if type(entry) is Started else entry
        latest = journal.runs(limit=1)
        try:
            name = asyncio.run(store(journal, entry))
        except JournalError as error:
            assert f"cannot be stored: {type(entry).__name__}" in str(error)
            assert journal.runs(limit=1) == latest
            return
        transcript = journal.transcript(name)
        assert transcript[1] == codec.prepare(entry)[0]
        assert (copy := open_journal(None)).restore(journal.export(name)) == journal.info(name)
        assert copy.transcript(name) == transcript

    check()


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (Reply(usage=Usage(True, 12.0, 2.25, "3", None, Decimal(4))), Reply(usage=Usage(1, 12, 3, 3, 0, 4))),
        (Reply(usage=Usage(1, usd=Fraction(1, 4))), Reply(usage=Usage(1, usd=0.25))),
        (Reply(usage=Usage(1, usd=math.nan)), Reply(usage=Usage(1))),
        (Reply(None, None, None, Reason.LENGTH, usage=None, model=Name("m")), Reply(stop="length", model="m")),
        (Reply(calls=[Call(7, "f", None)]), Reply(calls=(Call("7", "f"),))),
        (Reply("茶".encode(), raw=[math.nan, -math.inf, 10**400]), Reply("茶", raw=["NaN", "-Infinity", 10**400])),
        (Reply(raw={1: (2,), None: datetime.date(2026, 1, 2)}), Reply(raw={"1": [2], "null": "2026-01-02"})),
        (Reply("\0\udc80", raw={"\udc80": nested(498)}), Reply("\0?", raw={"?": nested(498)})),
        (
            ToolResult("c", None, files=[File(PurePosixPath("a"), "abcd")]),
            ToolResult("c", "", files=(File("a", b"abcd"),)),
        ),
        (Requested("m", add=(1.0, Reminder("Hi."))), Requested("m", add=(1, User("Hi.")))),
    ],
    ids=itertools.count(),
)
async def test_a_value_with_one_clear_meaning_is_converted(place, written, read):
    journal = open_journal(place)
    assert (await journal.atranscript(await store(journal, written)))[1] == read


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (lambda: Reply(usage=Usage(1, math.inf)), r"Reply\.usage\.input_tokens is not a finite number"),
        (lambda: Reply(stop="stop"), "Reply.stop is not one of: done,"),
        (lambda: Reply(stop=None), "Reply.stop is not one of: done,"),
        (lambda: Reply([{"text": "Hi."}]), "Reply.text is of type list, and must be text"),
        (lambda: Reply(calls=(Call("c", "f", "{}"),)), "Reply.calls.args is of type str, and must be a dict"),
        (lambda: Reply(raw=object()), "Reply.raw holds a value of type object"),
        (lambda: Reply(raw={(1, 2): 3}), "has a key of type tuple"),
        (lambda: Reply(raw={1: "a", "1": "b"}), "two keys that are both '1'"),
        (lambda: Finished("done", output=10**4300), "more than 4,300 characters"),
        (lambda: Finished("done", output=nested(500)), "more than 500 levels"),
        (lambda: Finished("done", output=circular()), "more than 500 levels"),
    ],
)
async def test_any_other_value_is_refused_by_its_field(tmp_path, entry, message):
    with pytest.raises(JournalError, match=message):
        await store(open_journal(tmp_path / "runs.db"), entry())


class Replying(Model):
    name = "own"

    def __init__(self, reply):
        self.reply = reply

    async def respond(self, request, on_delta=None):
        return self.reply


def test_a_models_estimate_of_tokens_and_a_tools_text_file_do_not_spoil_a_thread(journal):
    Agent(Replying(Reply("Hi.", usage=Usage(1, 12.0, 0.75))), journal=journal).run("Hi.", thread="t")
    report = tool(lambda: Content("Here.", (File("a.csv", "茶,1"),)), name="report", summary="Report.", effect="read")
    Agent(ScriptedModel(call("report"), "Done."), tools=[report], journal=journal).run("Report.", thread="t")
    assert talker(journal).run("Again.", thread="t").status == "done"
    entries = read_export(journal.export(thread="t"))
    assert next(each.usage for each in entries if type(each) is Reply) == Usage(1, 12, 1)
    assert next(each.files for each in entries if type(each) is ToolResult) == (File("a.csv", "茶,1".encode()),)
    assert len(journal.runs()) == 3


def test_a_run_whose_reply_is_refused_resumes_with_a_corrected_model(place):
    with pytest.raises(JournalError, match=r"Reply\.raw holds a value of type object"):
        Agent(Replying(Reply("Hi.", raw=object())), journal=place).run("Hi.", run_id="r")
    assert talker(place).resume("r").output == "Hello."


def as_format_1_stored(entry):
    """An export that holds the entry unchecked."""
    lines = [{"sekisho": "transcript", "format": 1, "thread": "t", "entries": 2}, Started("r", "agent"), entry]
    return b"\n".join(map(msgspec.json.encode, lines))


FROM_USERS = [(entry, path) for entry in samples(1) if type(entry) in (Reply, User) for path in fields_of(entry)]


@settings(max_examples=1000)
@given(st.sampled_from([*FROM_USERS, (Reply(calls=(Call("c", "f"),)), ("calls", "args"))]), VALUES)
def test_whatever_format_1_stored_of_a_reply_or_prompt_opens(target, value):
    export = None
    with contextlib.suppress(TypeError, ValueError, RecursionError):  # Format 1 stored nothing.
        export = as_format_1_stored(with_value(*target, value()))
    if export:
        assert type(read_export(export)[1]) is type(target[0])


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (Reply(None, usage=Usage(1, 12.0, math.nan, usd=Decimal("0.5"))), Reply(usage=Usage(1, 12, usd=0.5))),
        (User("a", (File("a", "a, b"), File("b", b"b"))), User("a", (File("a", b"a, b"), File("b", b"b")))),
        (Reply(["Hi."]), Reply('["Hi."]')),
        (Requested("m", add=(1, Reminder("Hi."))), Requested("m", add=(1, User("Hi.")))),
        # A default in place of these values would let a call run that had not been allowed to.
        (Reply(stop="eos"), Reply(stop="error", error="The reply stopped for an unknown reason: eos")),
        (Reply(calls=(Call("c", "f", [1]),)), Reply(calls=(Call("c", "f", malformed="[1]"),))),
    ],
)
def test_what_format_1_stored_unchecked_is_salvaged(written, read):
    export = as_format_1_stored(written)
    assert read_export(export)[1] == read
    with pytest.raises(JournalError, match="damaged at line 3"):  # Later formats never store such an entry.
        read_export(export.replace(b'"format":1', b'"format":2'))


def test_a_journal_that_format_1_spoiled_opens_and_goes_on(copy_format_1, sql):
    journal = open_journal(place := copy_format_1())
    runs, story = journal.runs(), journal.transcript(thread="story")
    whole, fractional = '"requests":1,', '"requests":1.0,'
    for position, text in sql(place, "SELECT position, entry FROM sekisho_entries WHERE thread = 'story'"):
        checksum = zlib.crc32(text.replace(whole, fractional).encode())
        change = f"entry = replace(entry, '{whole}', '{fractional}'), checksum = {checksum}"
        sql(place, f"UPDATE sekisho_entries SET {change} WHERE thread = 'story' AND position = {position}")
    sql(place, """UPDATE sekisho_runs SET info = replace(info, ',"input_tokens"', '.0,"input_tokens"')""")
    assert sql(place, """SELECT 1 FROM sekisho_entries WHERE entry LIKE '%"requests":1.0,%'""")
    assert (journal.runs(), journal.transcript(thread="story")) == (runs, story)
    result = talker(place).run("Hi.", thread="story")
    assert ids(journal.runs()) == [result.run_id, *ids(runs)]

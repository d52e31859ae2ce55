import collections
import contextlib
import dataclasses
import datetime
import decimal
import itertools
import json
import sqlite3
import subprocess
import sys
import types

import msgspec
import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, Field, SecretStr, field_serializer

from sekisho import Agent, Content, Context, File, tool
from sekisho.sandbox import Python
from sekisho.testing import ScriptedModel, call
from tests.checks import results

UNDECODABLE = b"caf\xe9".decode(errors="surrogateescape")


def giving(value, returns=None):
    def get():
        """Get."""
        return value

    get.__annotations__ = {"return": returns} if returns else {}
    return tool(get, effect="read")


def shown(value):
    return results(Agent(ScriptedModel(call("get"), "ok"), tools=[giving(value)]).run("Go."))[0]


def for_code(value, returns=None):
    """What a workflow gets from a step that returns this, or the workflow's error."""
    got = []

    @tool(effect="workflow")
    async def flow(ctx: Context) -> None:
        """Go."""
        got.append(await ctx.call(giving(value, returns)))

    result = results(Agent(ScriptedModel(call("flow"), "ok"), tools=[flow]).run("Go."))[-1]
    return got[0] if got else result.text


def rows(query):
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        return db.execute(query).fetchall()


class Opaque:
    pass


class Broken:
    def __str__(self):
        raise RuntimeError("no")


class Invoice(BaseModel):
    number: int = Field(serialization_alias="no")
    due: datetime.datetime | None = None
    memo: str = ""
    tags: set[str] = set()
    card: str = "4242"
    margin: int = Field(0, exclude=True)

    @field_serializer("card", when_used="json")
    def masked(self, card):
        return "****"


class Point(msgspec.Struct):
    x: int


@dataclasses.dataclass
class Login:
    token: SecretStr


LOOP = [1]
LOOP.append(LOOP)
SALES = pd.DataFrame({"shop": ["a", "b", "a"], "yen": [1, 2, 3]})
DAYS = np.array(["2027-01-02", "NaT"], dtype="datetime64[ns]")
INVOICE = {"no": 1, "due": None, "memo": "", "tags": [], "card": "****"}
CASES = [
    (SALES, [{"shop": "a", "yen": 1}, {"shop": "b", "yen": 2}, {"shop": "a", "yen": 3}]),
    (SALES.groupby("shop").sum(), [{"shop": "a", "yen": 4}, {"shop": "b", "yen": 2}]),
    (SALES[SALES.yen > 2], [{"index": 2, "shop": "a", "yen": 3}]),
    (SALES.groupby("shop").agg(["min"]), [{"shop": "a", "yen,min": 1}, {"shop": "b", "yen,min": 2}]),
    (pd.Series([0, 0, 1]).value_counts(), {"0": 2, "1": 1}),
    (pd.DataFrame([[1, 2]], columns=["a", "a"]), [[["a", 1], ["a", 2]]]),
    (pd.DataFrame({"n": [1.5, None], "d": DAYS}), [{"n": 1.5, "d": "2027-01-02T00:00:00"}, {"n": None, "d": None}]),
    (SALES.shop.value_counts(), {"a": 2, "b": 1}),
    (SALES.yen, [1, 2, 3]),
    (SALES.columns, ["shop", "yen"]),
    ([pd.NaT, pd.NA, pd.Period("2027-01"), pd.Timedelta(days=1)], [None, None, "2027-01", "P1D"]),
    (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
    (DAYS, ["2027-01-02T00:00:00.000000000", None]),
    (np.array([(1, 2.5)], dtype=[("a", int), ("b", float)]), [{"a": 1, "b": 2.5}]),
    ({np.int64(1): np.float32(0.5), "ok": np.True_, "x": np.float64("nan")}, {"1": 0.5, "ok": True, "x": "NaN"}),
    (rows("select 1 as id, 'a' as name"), [{"id": 1, "name": "a"}]),
    (rows("select 1 as id, 2 as id"), [[["id", 1], ["id", 2]]]),
    (
        {(1, 2): 1, None: 2, datetime.date(2027, 1, 2): 3, frozenset("a"): 4},
        {"1,2": 1, "None": 2, "2027-01-02": 3, "a": 4},
    ),
    ({1: "number", "1": "text"}, [[1, "number"], ["1", "text"]]),
    (collections.ChainMap({"a": 1}, {"b": 2}), {"a": 1, "b": 2}),
    ([range(2), {"a": 1}.values(), {"a": 1}.keys(), collections.deque([1])], [[0, 1], [1], ["a"], [1]]),
    ({"b", "a", 10, 9}, [9, 10, "a", "b"]),
    (["good", UNDECODABLE, {UNDECODABLE: 1}], ["good", "caf?", {"caf?": 1}]),
    ([Point(1), types.SimpleNamespace(a=1), decimal.Decimal("1.10"), b"\xff"], [{"x": 1}, {"a": 1}, "1.10", "_w=="]),
    (Login(SecretStr("hunter2")), {"token": "**********"}),
    (Invoice(number=1, tags=set("cabed")), INVOICE | {"tags": list("abcde")}),
    (Invoice(number=1, memo=UNDECODABLE).model_copy(update={"due": pd.NaT}), INVOICE | {"memo": "caf?"}),
    ([1, KeyError("k")], [1, "KeyError: 'k'"]),
    (LOOP, [1, "[left out: a list that contains itself]"]),
    ([1, Broken()], [1, "[left out: reading a Broken raised RuntimeError: no]"]),
]


@pytest.mark.parametrize(("value", "data"), CASES)
def test_a_result_arrives_as_data_for_the_model_and_for_code(value, data):
    result = shown(value)
    assert (result.status, json.loads(result.text)) == ("ok", data)
    assert for_code(value) == data


def test_a_long_table_is_whole():
    table = pd.DataFrame({"memo": [f"{'word ' * 14}end{n}" for n in range(80)]})
    assert json.loads(shown(table).text) == for_code(table, pd.DataFrame) == table.to_dict("records")


def test_an_object_that_is_not_data_never_goes_out_as_its_address():
    alone, among = shown(Opaque()), shown({"n": 1, "client": Opaque(), "then": lambda: None})
    assert alone.status == "withheld" and "Opaque object, which is not data. Use a dict" in alone.text
    assert among.status == "ok" and '"n":1' in among.text and "left out" in among.text and "0x" not in among.text


def test_an_iterator_is_read_up_to_a_limit():
    assert shown(map(str, [1])).text == '["1"]'
    assert for_code((day for day in ["2027-01-02"]), list[datetime.date]) == [datetime.date(2027, 1, 2)]
    assert "over 1,000,000 items" in shown([itertools.count()]).text


class Guest(BaseModel):
    name: str

    def to_content(self):
        return Content(f"A guest, {self.name}.")


class Name(BaseModel):
    name: str


@pytest.mark.parametrize(
    ("value", "returns", "got"),
    [
        (Point(1), Point, Point(1)),
        (Guest(name="Aoi"), Guest, Guest(name="Aoi")),
        (File("a.txt", b"a"), File, File("a.txt", b"a")),
        (b"\xff", bytes | None, b"\xff"),
        (float("inf"), float, float("inf")),
        ([{"name": "Aoi"}], list[Name], [Name(name="Aoi")]),
        ({"error": "No such guest."}, Name, {"error": "No such guest."}),
        ("No such guest.", Name, "No such guest."),
        (None, Name, None),
        ({"on": datetime.date(2027, 1, 2), "$sekisho": "lost"}, dict, {"on": "2027-01-02", "$sekisho": "lost"}),
    ],
)
def test_code_gets_the_declared_type_where_the_result_can_be_that(value, returns, got):
    assert for_code(value, returns) == got


def test_code_is_not_given_json_that_was_cut():
    assert "over 10,000,000 characters" in for_code(["x" * 10_000_000])


def test_no_library_is_imported_to_do_it():
    program = """
import sys
from sekisho import Agent, tool
from sekisho.sandbox import Python
from sekisho.testing import ScriptedModel, call
Agent(ScriptedModel(call("get"), "ok"), tools=[tool(lambda: [object()], name="get", summary="Get.")]).run("Go.")
assert not {"numpy", "pandas", "attr", "sqlalchemy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_sandboxed_code_gets_the_same_data():
    tools = [giving(SALES, pd.DataFrame), giving(Invoice(number=1), Invoice).replace(name="invoice")]
    model = ScriptedModel(call("python", code="[sum(row['yen'] for row in get()), invoice()]"), "ok")
    Agent(model, tools=[Python(tools=tools)]).run("Go.")
    assert json.loads(model.requests[1].messages[-1].text) == [6, INVOICE]

import collections
import collections.abc
import dataclasses
import datetime
import json
import os
import pathlib
import subprocess
import sys
from typing import Annotated, Any, Generic, Literal, TypeVar

import pydantic
import pytest
from hypothesis import given, settings
from pydantic import AfterValidator, BaseModel, Field, PrivateAttr, SecretStr, field_serializer, field_validator

from sekisho import Agent, Context, Tool, ToolError, tool
from sekisho.testing import ScriptedModel, call
from tests.checks import results
from tests.tools.generated import models_with_json

T = TypeVar("T")
DAY = datetime.date(2027, 1, 2)


def taking(annotation, got=None):
    def take(value):
        """Take."""
        got.append(value)

    take.__annotations__["value"] = annotation
    return tool(take)


def recorded(made, args):
    return json.loads(json.dumps(made.arguments.to_json(args)))


def as_a_step(annotation, value):
    """What a step gets when a workflow passes it this value, or the error."""
    got = []

    @tool(effect="workflow")
    async def flow(ctx: Context) -> None:
        """Go."""
        await ctx.call(taking(annotation, got), value=value)

    result = results(Agent(ScriptedModel(call("flow"), "ok"), tools=[flow]).run("Go."))[-1]
    return got[0] if got else result.text


class Price(BaseModel):
    cents: int = Field(gt=0)
    tags: list[str] = []

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        if dollars == 13:
            raise ValueError("unlucky")
        return dollars * 100

    @field_validator("tags", mode="before")
    @classmethod
    def from_commas(cls, text):
        return text.split(",")


class Order(BaseModel):
    prices: list[Price]
    copies: int = 1

    @pydantic.model_validator(mode="after")
    def one_spare(self):
        if not self.prices:
            raise ValueError("nothing is ordered")
        self.copies += 1
        return self


@dataclasses.dataclass
class Weight:
    grams: int
    kilos: int = dataclasses.field(init=False, default=0)

    def __post_init__(self):
        if self.grams < 0:
            raise ValueError("too light")
        self.kilos, self.grams = self.grams, self.grams * 1000


class Box(BaseModel, Generic[T]):
    item: T


class Pet(BaseModel):
    name: str


class Dog(Pet):
    tricks: int


class Cat(BaseModel):
    name: str


class Tree(BaseModel):
    price: Price
    children: list["Tree"] = []


class Coded(BaseModel, extra="allow"):
    blob: pydantic.Base64Bytes
    numbers: pydantic.Json[list[int]]
    site: pydantic.HttpUrl
    path: pathlib.Path


class Dated(BaseModel):
    day: datetime.date
    _weekday: int = PrivateAttr()

    @field_serializer("day")
    def written(self, day):
        return day.strftime("%d/%m/%Y")

    @field_validator("day", mode="before")
    @classmethod
    def read(cls, day):
        return datetime.datetime.strptime(day, "%d/%m/%Y").date() if isinstance(day, str) else day

    @pydantic.model_validator(mode="after")
    def derive(self):
        self._weekday = self.day.weekday()
        return self


VALUES = [
    (Price, Price(cents=1, tags="a,b")),
    (Order, Order(prices=[Price(cents=1)])),
    (list[Order] | None, [Order(prices=[Price(cents=1)])]),
    (Weight, Weight(2)),
    (Box[Price], Box[Price](item=Price(cents=1))),
    (Pet, Dog(name="Pochi", tricks=2)),
    (Pet | Cat, Cat(name="Tama")),
    (Tree, Tree(price=Price(cents=1), children=[Tree(price=Price(cents=2))])),
    (Coded, Coded(blob="aGk=", numbers="[1]", site="https://example.com", path="a/b", other=[1])),
    (Dated, Dated(day=DAY)),
    (datetime.date | str, DAY),
    (datetime.date | str, str(DAY)),
    (list[int] | set[int], {1}),
    (dict[tuple[int, int], str], {(1, 2): "a"}),
    (dict[int | str, str], {1: "number", "1": "text"}),
    (collections.deque[int], collections.deque([1])),
    (bytes, b"\xff"),
    (Any, {"when": DAY, "pair": (1, 2), "odd": {1: 2}, "$sekisho": "lost"}),
]


@pytest.mark.parametrize(("annotation", "value"), VALUES)
def test_a_step_gets_a_value_as_it_was_passed_and_its_record_gives_it_back(annotation, value):
    assert as_a_step(annotation, value) == value
    made = taking(annotation)
    restored = made.arguments.restore(recorded(made, {"value": value}))["value"]
    assert restored == value and type(restored) is type(value)


@settings(max_examples=60)
@given(models_with_json())
def test_any_recorded_arguments_are_restored_equal(generated):
    made = taking(generated[0])
    args = made.arguments.validate({"value": generated[1]}, from_json=True)
    assert made.arguments.restore(recorded(made, args)) == args


def test_what_a_step_is_given_as_plain_data_is_validated_once():
    assert as_a_step(Order, {"prices": [{"cents": 1}, Price(cents=1)]}) == Order(prices=[Price(cents=1)] * 2)
    assert as_a_step(Annotated[int, AfterValidator(lambda dollars: dollars * 100)], 1) == 100
    assert as_a_step(Pet, Cat(name="Tama")) == Pet(name="Tama")
    assert as_a_step(dict[str, Any], Cat(name="Tama")) == {"name": "Tama"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda order: setattr(order.prices[0], "cents", "lots"), "value.prices.0.cents: Input should be a valid int"),
        (lambda order: setattr(order.prices[0], "cents", -5), "greater than 0"),
        (lambda order: setattr(order.prices[0], "cents", 13), "unlucky"),
        (lambda order: order.prices[0].tags.append(1), "valid string"),
        (lambda order: order.prices.clear(), "nothing is ordered"),
    ],
)
def test_an_instance_that_was_changed_into_something_invalid_is_refused(change, words):
    change(order := Order(prices=[Price(cents=1)]))
    assert words in as_a_step(Order, order)


def test_so_is_a_dataclass_and_an_instance_inside_plain_data():
    weight, price = Weight(1), Price(cents=1)
    weight.grams = price.cents = -1
    assert "too light" in as_a_step(Weight, weight)
    assert "greater than 0" in as_a_step(Order, {"prices": [price]})


def test_a_step_gets_a_copy_in_the_declared_types():
    order = Order(prices=[Price(cents=1)])
    order.prices[0].cents = "250"
    assert as_a_step(Order, order).prices[0].cents == 250 and order.prices[0].cents == "250"


class Card(BaseModel):
    number: str

    @field_serializer("number")
    def masked(self, number):
        return f"****{number[-2:]}"


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (SecretStr, SecretStr("hunter22"), "value: a secret is never stored"),
        (Box[SecretStr | None], Box[SecretStr | None](item="hunter22"), "value: item: a secret"),
        (Card, Card(number="hunter22"), "number: its validators do not give back"),
    ],
)
def test_what_is_masked_reaches_the_tool_and_not_the_record(annotation, value, words):
    assert as_a_step(annotation, value) == value
    made = taking(annotation)
    record = recorded(made, {"value": value})
    assert "hunter" not in str(record)
    with pytest.raises(ToolError, match=words):
        made.arguments.restore(record)


def test_a_record_of_other_parameters_is_not_restored():
    with pytest.raises(ToolError, match="have changed"):
        taking(int).arguments.restore({"amount": 1})
    with pytest.raises(ToolError, match="value: Input should be a valid integer"):
        taking(int).arguments.restore({"value": "a"})


@pytest.mark.filterwarnings("ignore:Default value")
def test_a_default_need_not_be_of_its_type():
    unset = object()

    @tool
    def find(limit: int = None, after: str = unset, ratio: float = 0):  # noqa: RUF013
        """Find."""

    args = find.arguments.validate({}, from_json=True)
    assert find.arguments.restore(recorded(find, args)) == {"limit": None, "after": unset, "ratio": 0}


SETS = """
from pydantic import BaseModel
from sekisho import Tool, tool

class Team(BaseModel):
    groups: list[frozenset[frozenset[str]]]

@tool
def invite(people: set[str], team: Team, notes: dict):
    "Invite."

names = set("abcdefgh")
args = {"people": names, "team": Team(groups=[[names, "xyz".partition("y")]]), "notes": {"also": names}}
print(invite.arguments.to_json(args))
print(Tool.from_schema(name="a", summary="A.", schema={}, handler=print).arguments.to_json({"people": [names]}))
"""


def test_sets_are_recorded_alike_in_every_process():
    printed = {
        subprocess.check_output([sys.executable, "-c", SETS], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(printed) == 1


@pytest.mark.parametrize(
    ("annotation", "sent", "got"),
    [
        (list[int], "[60, 80]", [60, 80]),
        (collections.abc.Iterable[int], "[60, 80]", [60, 80]),
        (Pet, '{"name": "[1]"}', Pet(name="[1]")),
        (list[Pet], ['{"name": "Pochi"}'], [Pet(name="Pochi")]),
        (Box[list[int]], '{"item": "[1]"}', Box[list[int]](item=[1])),
        (list[int] | None, "null", None),
        (tuple[Literal["a"], dict[str, int]], ["a", '{"b": 1}'], ("a", {"b": 1})),
        (list[int] | str, "[1]", "[1]"),
        (tuple[list[int], Any], ["[1]", "[1]"], ([1], "[1]")),
    ],
)
def test_a_structure_in_a_string_is_decoded_where_no_string_can_be_meant(annotation, sent, got):
    taken = []
    Agent(ScriptedModel(call("take", value=sent), "ok"), tools=[taking(annotation, taken)]).run("Go.")
    assert taken == [got]


def test_so_it_is_for_a_json_schema_before_any_guard():
    schema = {"properties": {"ids": {"type": "array", "items": {"type": "integer"}}, "note": {}}}
    made = Tool.from_schema(name="drop", summary="Drop.", schema=schema, handler=lambda **args: args)
    made.guard(lambda ids: 1 not in ids)
    calls = [call("drop", ids=ids, note="[2]") for ids in ("[2]", "[1]", "[2", '["a"]')]
    ended = {each.call_id: each for each in results(Agent(ScriptedModel(calls, "ok"), tools=[made]).run("Go."))}
    assert [ended[each.id].status for each in calls] == ["ok", "denied", "error", "error"]
    assert ended[calls[0].id].text == '{"ids":[2],"note":"[2]"}'

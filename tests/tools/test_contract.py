import dataclasses
import datetime
import decimal
import enum
import functools
import http.server
import threading
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from sekisho import Agent, Content, Context, DefinitionError, File, Tool, ToolError, tool
from sekisho.testing import ScriptedModel, call
from tests.checks import results


class Cabin(enum.Enum):
    ECONOMY = "economy"
    BUSINESS = "business"


@dataclasses.dataclass
class Leg:
    day: datetime.date
    cabin: Cabin


class Trip(BaseModel):
    legs: list[Leg]
    note: str | None = None
    weight: float = 0


def one_call(made, **args):
    return results(Agent(ScriptedModel(call(made.name, **args), "ok"), tools=[made]).run("Go."))[0]


def test_the_schema_comes_from_hints_and_the_docstring():
    @tool(usage="For trips.")
    def book(trip: Trip, ctx: Context, seats: Annotated[int, Field(gt=0)] = 1, meal: Literal["a", "b"] | None = None):
        """Book a trip.

        It is paid at once.

        Args:
            trip: Where to go.
        """

    assert book.spec.description == "Book a trip.\n\nIt is paid at once.\nFor trips."
    assert list(book.schema["properties"]) == ["trip", "seats", "meal"]
    assert book.schema["required"] == ["trip"]
    assert book.schema["properties"]["trip"]["description"] == "Where to go."
    assert book.schema["properties"]["seats"] == {"default": 1, "exclusiveMinimum": 0, "type": "integer"}
    assert book.effect == "write"


@pytest.mark.parametrize(
    "docstring",
    [
        "Add.\n\n:param a: The first.",
        "Add.\n\nParameters\n----------\na : int\n    The first.",
        "Add.\n\nArgs:\n  a: The first.",
    ],
)
def test_each_docstring_style_is_read(docstring):
    def add(a: int): ...

    add.__doc__ = docstring
    assert (tool(add).summary, tool(add).schema["properties"]["a"]["description"]) == ("Add.", "The first.")


def test_a_tool_gets_its_own_types():
    got = []

    @tool
    async def book(trip: "Trip", price: decimal.Decimal, schema: int = 3, _hidden: bool = False):
        """Book."""
        got.extend([trip, price, schema, _hidden])

    one_call(book, trip={"legs": [{"day": "2027-01-02", "cabin": "business"}]}, price="1.10", schema="7")
    assert got == [Trip(legs=[Leg(datetime.date(2027, 1, 2), Cabin.BUSINESS)]), decimal.Decimal("1.10"), 7, False]


def test_a_quoted_type_may_be_local():
    class Point(BaseModel):
        x: int

    @tool
    def plot(point: "Point") -> int:
        """Plot."""
        return point.x

    assert one_call(plot, point={"x": "4"}).text == "4"


def test_methods_and_their_guards_are_bound_to_each_instance():
    class Account:
        def __init__(self, balance):
            self.balance = balance

        @tool
        def withdraw(self, amount: int) -> int:
            """Withdraw."""
            self.balance -= amount
            return self.balance

        @withdraw.guard
        def covered(self, amount, ctx):
            if amount > self.balance:
                ctx.deny("Not covered.")

    rich, poor = Account(100), Account(1)
    assert one_call(rich.withdraw, amount=30).text == "70"
    assert one_call(poor.withdraw, amount=30).status == "denied"
    rich.withdraw.guard(lambda: False)
    assert one_call(rich.withdraw, amount=1).status == "denied"
    assert one_call(poor.withdraw, amount=1).status == "ok"
    with pytest.raises(DefinitionError, match="from an instance"):
        Agent(ScriptedModel(), tools=[Account.withdraw])


def test_what_a_partial_fixed_is_not_the_models_to_choose():
    def fetch(key: str, tenant: str) -> str:
        """Fetch.

        Args:
            tenant: Whose.
        """
        return f"{tenant}:{key}"

    made = tool(functools.partial(fetch, tenant="mine"))
    assert one_call(made, key="k").text == "mine:k"
    assert one_call(made, key="k", tenant="yours").status == "error"


def no_hint(amount):
    """Do."""


def star(*amount: int):
    """Do."""


def opaque(amount: threading.Thread):
    """Do."""


def unknown(amount: "Missing"):  # noqa: F821
    """Do."""


def stale(total: int):
    """Do.

    Args:
        amount: Renamed since.
    """


@pytest.mark.parametrize("function", [no_hint, star, opaque, unknown, stale])
def test_a_bad_definition_names_the_tool_and_the_parameter(function):
    with pytest.raises(DefinitionError, match=f"Tool {function.__name__}: .*amount"):
        tool(function)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"effect": "readonly"}, "effect"),
        ({"name": "a.b"}, "name"),
        ({"timeout": 0}, "timeout"),
        ({"efect": "read"}, "unknown term efect"),
        ({"summary": ""}, "summary"),
    ],
)
def test_bad_terms_fail_at_definition(terms, message):
    with pytest.raises(DefinitionError, match=message):
        tool(**{"name": "act", "summary": "Act."} | terms)(lambda: None)


def test_a_guard_cannot_ask_for_a_parameter_that_the_tool_lacks():
    @tool
    def pay(amount: int):
        """Pay."""

    with pytest.raises(DefinitionError, match=r"pay.*amout.*amount"):
        pay.guard(lambda amout: None)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({}, "trip: Field required"),
        ({"trip": {"legs": [{"day": "soon", "cabin": "economy"}]}}, "trip.legs.0.day"),
        ({"trip": {"legs": []}, "extra": 1}, "extra"),
        ({"trip": {"legs": []}, "amount": "nan"}, "finite"),
        ({"trip": {"legs": [], "weight": "inf"}}, "finite"),
    ],
)
def test_invalid_arguments_are_explained_to_the_model(args, words):
    @tool
    def book(trip: Trip, amount: float = 0):
        """Book."""
        raise AssertionError

    result = one_call(book, **args)
    assert result.status == "error" and result.text.startswith("Invalid arguments for book") and words in result.text


def test_from_schema_validates():
    schema = {"properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"], "$defs": {"n": {"type": "integer"}}}
    double = Tool.from_schema(name="double", summary="Double.", schema=schema, handler=lambda n: n * 2)
    assert one_call(double, n=4).text == "8"
    assert 'n: "4" is not of type "integer"' in one_call(double, n="4").text
    with pytest.raises(DefinitionError, match=r"Tool bad: .*properties/n"):
        Tool.from_schema(name="bad", summary="Bad.", schema={"properties": {"n": {"type": "int"}}}, handler=print)


def test_from_schema_never_fetches_a_reference(tmp_path):
    hits = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            hits.append(self.path)
            self.send_error(404)

    (tmp_path / "n.json").write_text("{}")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for target in (f"http://127.0.0.1:{server.server_port}/n.json", (tmp_path / "n.json").as_uri()):
            with pytest.raises(DefinitionError, match="never fetched"):
                Tool.from_schema(name="t", summary="T.", schema={"properties": {"n": {"$ref": target}}}, handler=print)
        server.shutdown()
    assert hits == []


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"t": "你好"}, '{"t":"你好"}'),
        (Leg(datetime.date(2027, 1, 2), Cabin.ECONOMY), '{"day":"2027-01-02","cabin":"economy"}'),
        ("name\udce9", "name?"),
        (None, "null"),
        (float("nan"), '"NaN"'),
        (Content("Look."), "Look."),
    ],
)
def test_results_are_written_for_a_model_to_read(value, text):
    assert one_call(tool(lambda: value, name="get", summary="Get.")).text == text


def test_a_tool_can_return_an_image():
    chart = File("chart.png", b"\x89PNG")
    assert one_call(tool(lambda: chart, name="draw", summary="Draw.")).files == (chart,)


def test_a_long_result_is_cut_for_the_model_and_kept_whole():
    text = "start" + "x" * 5000 + "end"
    result = one_call(tool(lambda: text, name="get", summary="Get.", max_result_chars=200))
    assert len(result.text) <= 200 and result.text.startswith("start") and result.text.endswith("end")
    assert "5,008 characters" in result.text and result.whole == text


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ToolError("No such order."), "No such order."),
        (KeyError("k"), "KeyError: 'k'"),
        (SystemExit(2), "SystemExit: 2"),
    ],
)
def test_an_exception_becomes_an_error_result(error, text):
    def fail():
        raise error

    result = one_call(tool(fail, summary="Fail."))
    assert (result.status, result.text) == ("error", text)


def test_a_read_that_hangs_times_out():
    release = threading.Event()
    result = one_call(tool(lambda: release.wait(60), name="hang", summary="Hang.", effect="read", timeout=0.05))
    release.set()
    assert (result.status, result.text) == ("error", "hang timed out after 0.05 s.")


def test_a_tool_can_be_called_directly_in_a_test_but_not_in_a_run():
    pay = tool(lambda: "paid", name="pay", summary="Pay.")
    assert pay() == "paid"
    assert "await ctx.call(pay" in one_call(tool(lambda: pay(), name="sneak", summary="Sneak.")).text

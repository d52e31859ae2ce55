from __future__ import annotations

import contextlib
import functools
import inspect
import sqlite3
import threading
from typing import TYPE_CHECKING, Annotated, Optional

import pytest
from pydantic import BaseModel

from sekisho import Agent, Context, DefinitionError, tool
from sekisho.testing import ScriptedModel, call
from tests.checks import results

if TYPE_CHECKING:
    import sekisho


def one_call(function, **args):
    name = tool(function).name
    return results(Agent(ScriptedModel(call(name, **args), "ok"), tools=[function]).run("Go."))[0]


def described(made):
    return {name: each.get("description") for name, each in made.schema["properties"].items()}


GOOGLE = """Weigh an item.

Args:
    item (str): Its code,
        such as: A1.
    unit: A unit.
    ctx: Not for the model.

Returns:
    Its weight in ounces.

Attributes:
    scale: Is no parameter.

Never use this for livestock.
"""
NUMPY = """Weigh an item.

Parameters
----------
item : str
    Its code,
    such as: A1.
unit
    A unit.

Returns
-------
weight : float
    Its weight in ounces.

Never use this for livestock.
"""
SPHINX = """Weigh an item.

:param str item: Its code,
    such as: A1.
:param unit: A unit.
:type unit: str
:returns: Its weight in ounces.

Never use this for livestock.
"""
LOOSE = """Weigh an item.
Arguments:
- `item`: Its code,
  such as: A1.
- unit: A unit.
Note: it is in ounces.
Never use this for livestock.
"""
NOTED = """Weigh an item.

Args:
    item: Its code,
        such as: A1.
    Note: it is in ounces.
    unit: A unit.
    Never use this for livestock.
"""


@pytest.mark.parametrize("docstring", [GOOGLE, NUMPY, SPHINX, LOOSE, NOTED])
def test_all_of_a_docstring_reaches_the_model_once(docstring):
    def weigh(item: str, unit: str, ctx: Context): ...

    weigh.__doc__ = docstring
    made = tool(weigh)
    assert described(made) == {"item": "Its code,\nsuch as: A1.", "unit": "A unit."}
    assert made.summary.startswith("Weigh an item.") and "ounces" in made.summary and "livestock" in made.summary
    assert not any(words in made.summary for words in ("A1", "A unit", "Not for", "Args", "Parameters", ":type"))


@pytest.mark.parametrize(
    "hint",
    [
        "Context | None",
        "Optional[Context]",
        "Annotated[Context, 1]",
        "sekisho.Context | None",
        "None | sekisho.Context",
        "Optional['sekisho.Context[Missing]']",
        Optional["sekisho.Context"],
        Annotated[Context[int] | None, 1],
    ],
)
def test_a_context_may_be_optional_and_imported_for_type_checkers(hint):
    def count(context=None):
        """Count."""
        return isinstance(context, Context)

    count.__annotations__["context"] = hint
    assert not described(tool(count)) and one_call(count).text == "true"


def test_a_postponed_type_is_found_where_the_function_was_defined():
    class Point(BaseModel):
        x: int

    def plot(point: Point) -> int:
        """Plot."""
        return point.x

    class Shelf:
        class Book(BaseModel):
            pages: int

        def list(self): ...

        @tool
        def add(self, books: list[Book]) -> int:
            """Add."""
            return books[0].pages

    assert one_call(plot, point={"x": "4"}).text == "4"
    assert Shelf().add.schema["properties"]["books"]["type"] == "array"


class Page(BaseModel):
    number: int


class Search:
    """Search the manual.

    Args:
        index: Where it is kept.
    """

    def __init__(self, index):
        self.index = index

    async def __call__(self, page: Page, ctx: Context, words: str = "") -> str:
        """Give one page.

        Args:
            page: Which.
        """
        return f"{self.index} {page.number}{words}"


def test_a_callable_object_is_described_by_its_class_and_its_call():
    made = tool(Search("manual"))
    assert (made.summary, described(made)["page"]) == ("Search the manual.\n\nGive one page.", "Which.")
    assert one_call(Search("manual"), page={"number": 2}).text == "manual 2"
    assert one_call(functools.partial(Search("manual"), words="!"), page={"number": 2}).text == "manual 2!"


def passing(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


async def fetch(page: Page) -> int:
    """Fetch."""
    return page.number


def pages(page: Page):
    """Read on."""
    yield page.number
    yield threading.current_thread().name


async def stream(page: Page):
    """Read on."""
    yield page.number


def test_decorated_functions_work():
    assert one_call(passing(passing(fetch)), page={"number": 2}).text == "2"
    assert one_call(passing(pages), page={"number": 2}).text == '[2,"sekisho-worker"]'

    @functools.wraps(stream)
    async def gathered(page):
        return [each async for each in stream(page)]

    @functools.cache
    def double(n: int) -> int:
        """Double."""
        return 2 * n

    assert (one_call(gathered, page={"number": 2}).text, one_call(double, n=2).text) == ("[2]", "4")


def test_a_decorator_may_state_its_own_signature():
    def look(db: object, key: str):
        """Look."""
        return f"{db} {key}"

    wrapper = functools.wraps(look)(lambda key: look("db", key))
    wrapper.__signature__ = inspect.Signature([inspect.signature(look).parameters["key"]])
    assert one_call(wrapper, key="k").text == "db k"


class Streaming:
    def __call__(self):
        """Read on."""
        yield 1


def checked_only(agent: sekisho.Agent):
    """Do."""


def many(contexts: list[sekisho.Context]):
    """Do."""


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (pages, "Return a list"),
        (passing(stream), "Return a list"),
        (Streaming(), "Return a list"),
        (lambda *args, **kwargs: None, "functools.wraps"),
        (functools.wraps(fetch)(lambda *args: None), r"take \*\*kwargs"),
        (functools.wraps(fetch)(lambda: None), r"take \*\*kwargs"),
        (passing(tool(fetch)), "Put @tool above"),
        (checked_only, "not under TYPE_CHECKING"),
        (many, "not under TYPE_CHECKING"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(function, remedy):
    with pytest.raises(DefinitionError, match=remedy):
        tool(function, name="act", summary="Act.")


def test_a_connection_that_is_tied_to_its_thread_gets_the_remedy():
    with contextlib.closing(sqlite3.connect(":memory:")) as db:

        def count():
            """Count."""
            return db.execute("select 7").fetchall()

        assert "check_same_thread=False" in one_call(count).text

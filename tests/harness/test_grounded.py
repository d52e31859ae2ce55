from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from sekisho import Agent, Approve, DefinitionError, Reject, Tool, ToolError, tool
from sekisho.context import Offload
from sekisho.harness import Grounded
from sekisho.testing import ScriptedModel, call, replay
from sekisho.transcript import Reply, ToolResult, User
from tests.harness.parts import agent_with, answer_all, by_route, every_route, told


def canceller(done, kind=str):
    @tool
    def cancel(order_id: Annotated[kind, Grounded], note: str = "") -> str:
        """Cancel an order."""
        done.append(order_id)
        return "Cancelled."

    return cancel


def lookup(outcome):
    @tool(effect="read")
    def look(query: str = ""):
        """Look something up."""
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return look


@pytest.mark.parametrize(
    ("prompt", "value", "is_given"),
    [
        ("Thanks, that is all for today.", "ORD123456", False),
        ("Cancel ORD123456.", "ORD123456", True),
        ("cancel #ord123456, please", "ORD123456", True),
        ("Cancel ORD123456.", "ORD123", False),
        ("Cancel ORD123456.", "123456", False),
        ("Cancel ORD-123.", "123", False),
        ("Not ORD12 but ORD1.", "ORD1", True),
        ("Write to bob@example.com.", "bob@example.com", True),
        ("Write to bob@example.com.au", "bob@example.com", False),
        ("Write to jim.bob@example.com", "bob@example.com", False),
        ("注文ORD123をキャンセルして", "ORD123", True),
        ("注文\uff2f\uff32\uff24\uff11\uff12\uff13を", "ORD123", True),
        ("请给张三发消息", "张三", True),
        ("주문 ORD123을 취소해", "ORD123", True),
        ("ألغ الطلب ١٢٣", "123", True),
        ("Отмени ЗАК123", "123", False),
        ("محمود", "محم", False),
        ("Anything.", "", False),
        ("Refund $1,200.", 1200, True),
        ("Refund $1,200.", 200, False),
        ("Refund 12.50.", 12.5, True),
        ("Refund 12.50.", 12, False),
        ("Refund 12.", 12.0, True),
        ("Refund 12.", 12.4, False),
    ],
)
def test_a_value_must_have_been_given_whole(prompt, value, is_given):
    agent = agent_with([canceller(done := [], type(value))], call("cancel", order_id=value))
    result = agent.run(prompt)
    assert done == ([value] if is_given else [])
    assert ("Look it up, or ask the user" in told(agent)) is not is_given
    assert replay(agent, result.transcript) is None


@pytest.mark.parametrize(
    ("query", "outcome", "is_given"),
    [
        ("", "Your orders:\nORD7", True),
        ("", {"note": "Your orders:\nORD7"}, True),
        ("", {"ORD7": "shipped"}, True),
        ("ORD7", {"id": "ORD7", "status": "shipped"}, True),
        ("ORD1", ToolError("Did you mean ORD7?"), True),
        ("ORD7", ToolError("There is no order ORD7."), False),
        ("ord7", KeyError("ORD7"), False),
        ("ORD7", "Nothing found for ORD7.", False),
        ("ORD7", "ORD7", False),
        ("ORD7", {"error": "There is no order ORD7."}, False),
    ],
)
def test_a_result_is_a_source_unless_it_echoes_the_guess(query, outcome, is_given):
    script = call("look", query=query), call("cancel", order_id="ORD7")
    agent_with([lookup(outcome), canceller(done := [])], *script).run("Cancel my order.")
    assert bool(done) is is_given


def test_neither_a_refusal_nor_a_page_of_an_echo_nor_a_sub_agent_is_a_source():
    guesser = Agent(ScriptedModel("It is ORD7.")).as_tool(name="guess", summary="Guess.")
    first = call("look", query="ORD7")
    script = [first, call("read_result", handle=first.id), call("guess", task="Which order?")]
    script += [call("cancel", order_id="ORD7"), call("cancel", order_id="ORD7")]
    tools = [lookup("Nothing found for ORD7."), guesser, canceller(done := [])]
    assert agent_with(tools, *script, context=[Offload()]).run("Cancel my order.").status == "done"
    assert done == []


@every_route
@pytest.mark.parametrize("prompt", ["Cancel ORD7.", "Cancel it."])
def test_it_holds_by_every_route(route, prompt):
    outer, made = by_route(route, canceller(done := []), order_id="ORD7")
    agent_with([outer], made.with_args(task="Cancel ORD7.") if route == "sub-agent" else made).run(prompt)
    assert bool(done) is ("ORD7" in prompt)


def test_earlier_turns_the_state_and_imported_history_are_sources():
    asked, guess = call("look"), call("look", query="D4")
    history = [User("A1"), Reply("E5", (asked, guess)), ToolResult(asked.id, "B2"), ToolResult(guess.id, "No D4.")]
    cancels = [call("cancel", order_id=each) for each in ("A1", "B2", "C3", "D4", "E5", "F6")]
    agent = agent_with([canceller(done := [])], "Hello.", cancels)
    agent.run("F6", thread="t", history=history, state={"order": "C3"})
    agent.run("Cancel them.", thread="t")
    assert done == ["A1", "B2", "C3", "F6"]


def test_what_a_person_answers_is_given():
    cancel = canceller(done := [])
    cancel.guard(lambda ctx: ctx.require_approval("Sure?"))
    agent = agent_with([cancel], call("cancel", order_id="A1"), call("cancel", order_id="B2"))
    paused = answer_all(agent, agent.run("Cancel A1."), Reject("I meant B2."))
    assert answer_all(agent, paused, Approve(args={"order_id": "C3"})).status == "done"
    assert done == ["C3"]


def test_marks_reach_into_structures_and_spare_defaults():
    @dataclass
    class Seat:
        row: Annotated[int, Grounded]

    class Leg(BaseModel):
        flight: Annotated[str, Grounded, AfterValidator("XX-{}".format), Field(alias="flightNumber")]
        seats: list[Seat] = []
        note: str = ""

    @tool
    def book(legs: list[Leg], card: Annotated[str, Grounded] = "usual", code: Annotated[str, Grounded] | None = None):
        """Book."""

    def status(**args):
        entries = agent_with([book], call("book", **args)).run("Flight 77, row 12.").transcript
        return next(entry.status for entry in entries if isinstance(entry, ToolResult))

    assert status(legs=[{"flightNumber": "77", "seats": [{"row": 12}], "note": "new"}], code=None) == "ok"
    assert status(legs=[{"flightNumber": "77"}, {"flightNumber": "78"}]) == "denied"
    assert status(legs=[{"flightNumber": "77", "seats": [{"row": 13}]}]) == "denied"
    assert status(legs='[{"flightNumber": "78"}]') == "denied"
    assert status(legs=[], code="FREE") == "denied"
    assert "Grounded" not in str(book.schema)


def test_a_tool_from_a_schema_is_marked_by_path():
    schema, done = {"properties": {"items": {"type": "array"}}}, []
    drop = Tool.from_schema(name="drop", summary="Drop.", schema=schema, handler=lambda items: done.append(items))
    script = [call("drop", items=[{"id": each, "why": "old"}]) for each in ("A1", "B2")]
    agent_with([drop.replace(grounded=["items.id"])], script).run("Drop A1.")
    assert done == [[{"id": "A1", "why": "old"}]]
    for paths, problem in [(["item.id"], "Choose from: items"), (["items..id"], "takes paths"), (True, "takes paths")]:
        with pytest.raises(DefinitionError, match=problem):
            drop.replace(grounded=paths)

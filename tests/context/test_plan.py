from pydantic import BaseModel

from sekisho import Agent, tool
from sekisho.context import Plan
from sekisho.testing import ScriptedModel, call
from tests.checks import assert_valid, offered, statuses, text_of


@tool(effect="read", evaluation=lambda hits: None if hits else "No hits: search more broadly.")
def search(query: str) -> list[str]:
    """Search."""
    return ["RAW: the limit for travel is 5,000 yen, and much else besides."] if query == "travel" else []


def test_plan_execute_and_evaluate_take_turns():
    planner = ScriptedModel(
        call("update_plan", add_tasks=["Search narrowly"]),
        call("update_plan", done=[1], add_tasks=["Search broadly"], questions=["Is there a limit?"]),
        call("update_plan", done=[2], facts=["The limit is 5,000."], forget=["Is there a limit?"]),
    )
    worker = ScriptedModel(call("search", query="taxi"), call("search", query="travel"), "5,000.")
    result = Agent(worker, tools=[search], context=[Plan(planner=planner)]).run("What is the limit?")
    assert result.output == "5,000."
    assert {(*offered(each), each.tool_choice) for each in planner.requests} == {("update_plan", "required")}
    assert "search more broadly" in text_of(planner.requests[1]) and "RAW" in text_of(planner.requests[2])
    assert "RAW" not in text_of(worker.requests[2]) and "The limit is 5,000." in text_of(worker.requests[2])
    assert (result.state["plan"]["facts"], result.state["plan"]["questions"]) == (["The limit is 5,000."], [])
    for request in (*planner.requests, *worker.requests):
        assert_valid(request)


def test_a_run_cannot_finish_with_a_task_open_unless_it_gives_a_reason():
    drop = [call("update_plan", dropped=[{"task": 1, "reason": reason}]) for reason in (" ", "No access.")]
    model = ScriptedModel(call("update_plan", add_tasks=["Ask HR"]), "Done.", *drop, "Could not.")
    result = Agent(model, context=[Plan()]).run("Go.")
    assert "still open: 1. Ask HR" in model.requests[2].messages[-1].text
    assert [status for _, status in statuses(result)] == ["ok", "error", "ok"] and result.output == "Could not."


def test_work_cannot_start_before_the_plan():
    model = ScriptedModel(call("search", query="travel"), call("update_plan"), "ok")
    assert statuses(Agent(model, tools=[search], context=[Plan()]).run("Go."))[0] == ("search", "denied")


def test_a_plan_lives_beside_a_typed_state():
    class State(BaseModel):
        role: str = "staff"

    model = ScriptedModel(call("update_plan", add_tasks=["A"]), call("update_plan", done=[1]), "ok")
    result = Agent(model, context=[Plan()], state=State).run("Go.")
    assert result.output == "ok" and result.state == State()

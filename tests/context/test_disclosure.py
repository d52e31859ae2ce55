import pytest

from sekisho import Agent, Harness, tool
from sekisho.context import ToolSearch
from sekisho.testing import ScriptedModel, call
from tests.checks import offered, results, statuses, text_of

SUMMARIES = {
    "createInvoice": "Bill a customer.",
    "delete_records": "Erase every customer.",
    "list_cities": "Name the largest cities.",
    "keihi": "経費の精算を申請する。",
    "kaigi": "会議室を予約する。",
    "calendar": "カレンダーの予定を表示する。",
    **{f"filler_{number}": f"Do chore {number}." for number in range(40)},
}
TOOLS = [tool(lambda: "ok", name=name, summary=summary) for name, summary in SUMMARIES.items()]


def run(*script, harness=(), **options):
    model = ScriptedModel(*script, "ok")
    return model, Agent(model, tools=TOOLS, harness=harness, context=[ToolSearch(**options)]).run("Go.")


def test_a_tool_is_offered_and_can_run_only_once_it_is_found():
    model, result = run(call("kaigi"), call("search_tools", query="会議"), call("kaigi"), always=["calendar"])
    assert offered(model.requests[0]) == ["calendar", "search_tools"]
    assert offered(model.requests[2]) == ["kaigi", "calendar", "search_tools"]
    assert [status for _, status in statuses(result)] == ["denied", "ok", "ok"]


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("creating invoices", "createInvoice"),
        ("a large city", "list_cities"),
        ("出張の経費を精算したい", "keihi"),
        ("明日の会議室をとって", "kaigi"),
        ("ｶﾚﾝﾀﾞｰ", "calendar"),
    ],
)
def test_search_finds_other_forms_of_words_and_japanese(query, name):
    assert results(run(call("search_tools", query=query))[1])[0].text.startswith(f"{name}:")


def test_search_never_reveals_a_disabled_tool():
    class Roles(Harness):
        def before_prompt(self, prompt, ctx):
            ctx.disable_tool("delete_records")

    model, _ = run(call("search_tools", query="erase customer"), harness=[Roles()])
    assert "createInvoice" in offered(model.requests[1]) and "delete_records" not in text_of(model.requests[1])


def test_only_the_latest_finds_stay_loaded():
    model, _ = run(*[call("search_tools", query=f"chore {number}") for number in range(6)], results=1, keep=2)
    assert offered(model.requests[-1]) == ["filler_4", "filler_5", "search_tools"]

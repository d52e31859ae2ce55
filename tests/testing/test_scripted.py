import datetime as dt

import pytest

from sekisho import Agent, Budget, tool
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Delta, Reply, ToolResult


@tool(effect="read")
def weekday(day: dt.date) -> str:
    """Name a date's day of the week."""
    return f"{day:%A}"


def test_each_kind_of_line():
    async def echo(request):
        return request.messages[0].text

    days = [call("weekday", day=dt.date(2030, 4, number)) for number in (8, 9, 10)]
    model = ScriptedModel(days[0], days[1:], Reply("Cut", stop="length"), echo)
    result = Agent(model, tools=[weekday]).run("Which days?")
    assert days[0].args == {"day": "2030-04-08"}
    assert [each.text for each in result.transcript if isinstance(each, ToolResult)] == [
        "Monday",
        "Tuesday",
        "Wednesday",
    ]
    assert "cut off" in model.requests[3].messages[-1].text
    assert result.output == "Which days?"


def test_an_exception_is_raised():
    with pytest.raises(TimeoutError, match="Too slow"):
        Agent(ScriptedModel(TimeoutError("Too slow."))).run("Hello.")


def test_the_end_of_the_script_is_an_error_unless_it_repeats():
    once, always = Agent(ScriptedModel("One.")), Agent(ScriptedModel("One.", "Two.", repeat=True))
    once.run("Count.")
    with pytest.raises(AssertionError, match="this is request 2"):
        once.run("Count.")
    assert [always.run("Count.").output for _ in range(3)] == ["One.", "Two.", "Two."]


def test_usage_is_priced_and_kept_to_a_budget():
    model = ScriptedModel("word " * 5_000, repeat=True, usd_per_token=0.01)
    result = Agent(model, budget=Budget(tokens=2_000)).run("Talk.")
    assert result.status == "exhausted"
    assert 0 < result.usage.total_tokens <= 2_000
    assert result.usage.usd == pytest.approx(result.usage.total_tokens * 0.01)


async def test_text_streams_word_by_word():
    events = [event async for event in Agent(ScriptedModel("Good  day.\n")).stream("Hello.")]
    assert [event.text for event in events if isinstance(event, Delta)] == ["Good", "  day.", "\n"]

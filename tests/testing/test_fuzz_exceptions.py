"""What a search says of the exceptions that the runtime catches."""

import inspect
import logging

import pytest

from sekisho import Agent, Context, Harness, ToolError, tool
from sekisho.harness.hooks import HOOKS
from sekisho.testing import ScriptedModel, call
from tests.testing.test_fuzz import RealModel, bank, paying, search


def harmless(*guards, **options):
    return bank(*guards, invariant=lambda paid: True, **options)


def misspelt(yen: int, ctx: Context):
    if yen > 50:
        ctx.require_aproval("A large one.")


def test_a_guard_that_crashes_is_a_fault_and_has_not_fired():
    crashes = []

    async def counts(yen: int):
        crashes.extend([yen] * (yen > 50))

    report = search(harmless(counts, misspelt), 5)
    (caught,) = report.exceptions
    assert (report.ok, report.failure, report.never_fired) == (False, "", ("pay.counts", "pay.misspelt"))
    assert (caught.source, caught.is_rule, caught.count) == ("pay.misspelt", True, len(crashes))
    assert caught.error.startswith("AttributeError") and "require_aproval" in caught.error
    assert caught.place == f"{__file__}, line {inspect.getsourcelines(misspelt)[1] + 2}"
    assert caught.call == f'call("pay", yen={crashes[0]})'
    assert all(part in str(report) for part in ("but a rule crashed", caught.error, caught.place, caught.call))


def test_a_guard_that_crashes_on_some_calls_has_fired_on_others():
    async def small(yen: int, ctx: Context):
        if yen > 50:
            raise KeyError(yen)
        raise ToolError("Too small.")

    report = search(harmless(small), 5)
    assert (report.never_fired, [each.source for each in report.exceptions]) == ((), ["pay.small"])


@pytest.mark.parametrize("hook", HOOKS)
def test_every_hook_that_crashes_is_a_fault(hook):
    @tool
    async def keep(yen: int, ctx: Context) -> None:
        """Keep."""
        ctx.state["yen"] = yen
        if yen % 2:
            raise ToolError("Odd.")

    rules = type("Rules", (Harness,), {hook: lambda *_: 1 / 0})
    report = search(harmless(agent=lambda _: Agent(RealModel(), tools=[keep], harness=[rules()])), 3)
    assert [(each.source, each.is_rule) for each in report.exceptions] == [(f"Rules.{hook}", True)]
    can_refuse = hook in ("before_tool", "before_state_update", "before_finish")
    assert (report.ok, report.never_fired) == (False, (f"Rules.{hook}",) * can_refuse)


def test_what_a_tool_raises_is_listed_once_for_each_place_and_is_no_fault():
    @tool(effect="read")
    async def look_up(number: int) -> None:
        """Look up."""
        if number % 3 == 0:
            raise ToolError("No such number.")
        if number % 3 == 1:
            raise KeyError(number)
        raise KeyError(number)

    @tool(effect="workflow")
    async def in_a_group(number: int, ctx: Context) -> None:
        """Look up, and fail as tasks do."""
        try:
            await ctx.call(look_up, number=number)
        except ToolError as error:
            raise ExceptionGroup("Some failed.", [error]) from None

    clerk = Agent(RealModel(), tools=[in_a_group]).as_tool(name="clerk", summary="Looks up.")
    report = search(harmless(agent=lambda _: Agent(RealModel(), tools=[clerk])), 8)
    assert [(each.source, each.is_rule) for each in report.exceptions] == [("look_up", False)] * 2
    assert report.ok and "The tool look_up raised" in str(report)


def test_exceptions_are_reported_beside_a_broken_invariant():
    crashes = []

    async def counts(yen: int):
        crashes.extend([yen] * (yen > 50))

    report = search(bank(counts, misspelt, invariant=lambda paid: not (paid and crashes)))
    assert report.failure and str(report).endswith(report.test) and "pay.misspelt raised" in str(report)


def test_the_programs_logging_neither_hides_them_nor_is_changed(caplog):
    logging.disable()
    try:
        assert search(harmless(misspelt), 5).exceptions
    finally:
        logging.disable(logging.NOTSET)
    assert search(harmless(misspelt), 5).exceptions and not caplog.records
    Agent(ScriptedModel(call("pay", yen=60), "Done."), tools=[paying([], misspelt)]).run("Hello.")
    assert [record.levelname for record in caplog.records] == ["ERROR"]

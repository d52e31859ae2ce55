"""Guarantee 8 for any replies, cut short at any points."""

import asyncio
import contextlib
import itertools
import tempfile
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import Agent, Context, JournalError, tool
from sekisho.journal import open_journal
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Called, Reply, ToolResult
from tests.journal import office
from tests.journal.office import effects, following, see_through, writes
from tests.journal.victims import at_boundaries

TOOLS = [office.look_up, office.pay, office.notify, office.doomed_order]


@tool(effect="workflow")
async def pay_twice(to: str, ctx: Context) -> str:
    """Make the same step twice, side by side with others."""
    await asyncio.gather(*(ctx.call(each, to=to) for each in (office.pay, office.notify, office.pay)))
    return "Paid twice."


@tool(effect="workflow")
async def careless(to: str, ctx: Context) -> str:
    """Swallow whatever a step raises, and go on."""
    for step in (office.doomed_order, office.pay):
        with contextlib.suppress(Exception):
            await ctx.call(step, to=to)
    return "Fine."


def scripts(*more):
    names = st.sampled_from(["pay", "notify", "pay_twice", "doomed_order", "careless", "no_such_tool"])
    calls = st.one_of(
        st.builds(call, names, to=st.sampled_from(["a", "b", "boss"])),
        st.sampled_from([call("look_up", topic="x"), call("pay", to=None), *more]),
    )
    unclean = st.builds(lambda each: Reply(calls=(each,), stop="length"), calls)
    return st.lists(st.lists(calls, min_size=1, max_size=3) | unclean, min_size=1, max_size=3)


def agent_for(script, clerks_script, journal):
    tools = [*TOOLS, pay_twice, careless]
    clerk = Agent(following(*clerks_script, "Filed."), tools=tools, retries=9).as_tool(name="clerk", summary="Files.")
    return Agent(following(*script, "Done."), tools=[*tools, clerk], journal=journal, retries=9)


async def cut_short(script, clerks_script, journal, books, how, boundary):
    """A journal that takes no more from some boundary on is left just as a killed process would leave it."""
    counter, untouched = itertools.count(), journal.writer

    def reached(*_):
        number = next(counter)
        if how == "crash" and number >= boundary:
            raise JournalError("The power went.")
        if how == "cancel" and number == boundary:
            asyncio.get_running_loop().call_soon(task.cancel)

    task = asyncio.create_task(
        see_through(agent_for(script, clerks_script, at_boundaries(journal, reached)), "r", books)
    )
    with contextlib.suppress(JournalError, asyncio.CancelledError):
        await task
    journal.writer = untouched


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(office, "PAUSE", 0)


@settings(max_examples=150)
@given(
    script=scripts(call("clerk", task="File it.")),
    clerks_script=scripts(),
    cuts=st.lists(st.tuples(st.sampled_from(["crash", "crash", "cancel"]), st.integers(0, 24)), min_size=1, max_size=5),
)
async def test_interruptions_change_nothing_about_what_gets_done(script, clerks_script, cuts):
    with tempfile.TemporaryDirectory() as folder:
        books, journal = f"{folder}/books", open_journal(None)
        calm = await see_through(agent_for(script, clerks_script, None), "r", f"{folder}/calm")
        for how, boundary in cuts:
            await cut_short(script, clerks_script, journal, books, how, boundary)
        result = await see_through(agent_for(script, clerks_script, journal), "r", books)
        assert effects(books) == writes(result.transcript)[1]
        if calm.status == "done":  # A model stuck on one failing call is counted afresh after an interruption.
            assert (result.status, result.state.get("notified")) == ("done", calm.state.get("notified"))
            assert effects(books) == effects(f"{folder}/calm")
            assert result.usage.requests == calm.usage.requests
    answered = Counter(entry.call_id for entry in result.transcript if isinstance(entry, ToolResult))
    assert set(answered.values()) == {1}
    assert {entry.call.id for entry in result.transcript if isinstance(entry, Called)} <= answered.keys()


@pytest.mark.parametrize("took_effect", [True, False])
@pytest.mark.parametrize("inside", ["the agent", "a workflow", "a sub-agent"])
def test_a_write_that_timed_out_waits_for_word_even_after_a_restart(tmp_path, inside, took_effect):
    attempts = []

    @tool(timeout=0.5)
    async def wire() -> None:
        """Wire money. The first time, the bank never answers."""
        attempts.append(True)
        if len(attempts) == 1:
            await asyncio.Event().wait()

    @tool(effect="workflow", name="wire")
    async def workflow(ctx: Context) -> None:
        """Wire money in a step."""
        await ctx.call(wire.replace(name="step"))

    def agent():
        clerk = Agent(following(call("wire"), "Wired."), tools=[wire]).as_tool(name="clerk", summary="Wires.")
        first = call("clerk", task="Wire.") if inside == "a sub-agent" else call("wire")
        tools = [clerk, workflow if inside == "a workflow" else wire]
        return Agent(following(first, "Done."), tools=tools, journal=tmp_path / "runs.db")

    (doubt,) = agent().run("Wire.", run_id="r").pending
    assert [(each.call, each.kind) for each in agent().resume("r").pending] == [(doubt.call, "uncertain")]
    assert agent().resume("r", {doubt.call.id: took_effect}).output == "Done."
    assert len(attempts) == (1 if took_effect else 2)


async def test_a_reply_is_saved_before_any_tool_starts_and_does_not_wait_for_a_slow_guard(place):
    journal, last_saved = open_journal(place), []

    async def look(ctx: Context) -> str:
        last_saved.append(type((await journal.atranscript(ctx.run_id))[-1]).__name__)
        return "Looked."

    async def wait_for_the_reply(ctx: Context) -> None:
        while type((await journal.atranscript(ctx.run_id))[-1]).__name__ != "Reply":
            await asyncio.sleep(0.01)

    tools = [tool(look, name=name, summary="Look.", effect=name[:5]) for name in ("read", "write", "write_slowly")]
    tools[-1].guard(wait_for_the_reply)
    await Agent(ScriptedModel(*(call(each.name) for each in tools), "Done."), tools=tools, journal=journal).arun("Go.")
    assert last_saved == ["Reply", "Called", "Called"]

"""Output while a program runs, and the whole of it afterwards."""

import re
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sekisho import Agent, Approve, Context, tool
from sekisho.sandbox.job import OutputRelay
from sekisho.sandbox.records import Execution, OutputBuffer
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Called, Delta, Printed, ToolResult
from tests.sandbox.conftest import local, working_in

# Each goes on only once its first lines have been seen.
WAITS = {
    "python": "import os, time; print('一\\n')\nwhile not os.path.exists('seen'): time.sleep(0.01)\nprint('二')",
    "javascript": "console.log('一\\n'); while (!require('fs').existsSync('seen')); console.log('二')",
    "shell": "echo 一; echo; until [ -e seen ]; do sleep 0.01; done; echo 二",
}
WAITS["portable"] = WAITS["container"] = WAITS["python"]


def joined(events, stream="stdout"):
    return "".join(each.text for each in events if isinstance(each, Printed) and each.stream == stream)


def results(engine, *programs):
    """Each program is made from the results before it."""
    told, journal = [], None
    agent_tool = engine.as_tool()
    (parameter,) = agent_tool.schema["properties"]
    for program in programs:
        model = ScriptedModel(call(agent_tool.name, **{parameter: program(*told)}), "Done.")
        agent = Agent(model, tools=[agent_tool], journal=journal)
        journal = agent.journal
        agent.run("Go.", thread="t")
        told.append(model.requests[-1].messages[-1].text)
    engine.close()
    return told


def path_in(text):
    return re.search(r" is in (\S+),", text)[1]


@pytest.mark.parametrize("kind", WAITS)
def test_output_comes_while_the_program_runs(kind, workspace):
    pieces = []
    done = local(kind, workspace=workspace).execute(
        WAITS[kind], on_output=lambda piece: (pieces.append(piece), (workspace / "seen").touch())
    )
    assert (done.status, joined(pieces), done.stdout) == ("ok", "一\n\n二\n", "一\n\n二\n")


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.sampled_from([b"a", b"\xe3", b"\x81", b"\x82", b"\xff", "あい".encode()])), st.integers(1, 30))
def test_the_pieces_add_up_to_the_result_however_the_bytes_are_cut(chunks, limit):
    pieces, buffer = [], OutputBuffer(limit)
    relay = OutputRelay(pieces.append)
    for chunk in chunks:
        buffer.add(chunk)
        relay.tell("stdout", buffer.unread_text())
    relay.finish(Execution("ok", buffer.text()))
    assert joined(pieces) == buffer.text()


async def test_async_code_hears_it_on_its_own_loop_and_a_flood_is_bounded():
    pieces, threads = [], set()
    done = await local("shell", output_kb=4).aexecute(
        "seq 1000000; echo oops >&2", on_output=lambda piece: (pieces.append(piece), threads.add(threading.get_ident()))
    )
    assert (joined(pieces), joined(pieces, "stderr"), threads) == (done.stdout, "oops\n", {threading.get_ident()})
    assert len(done.stdout) < 5000


@pytest.mark.parametrize("kind", ["judge0"])
def test_a_remote_engine_tells_it_at_the_end(make):
    pieces = []
    make().execute("print(42)", on_output=pieces.append)
    assert pieces == [Printed("42\n")]


async def test_a_listener_that_raises_stops_the_program(workspace):
    async with local("python", workspace=workspace).session() as session:
        with pytest.raises(ZeroDivisionError):
            await session.aexecute(WAITS["python"], on_output=lambda _: 1 / 0)
        assert not working_in(workspace)


async def test_a_stream_has_it_between_the_call_and_its_result_and_apart_from_the_answer(workspace):
    engine, events = local("python", workspace=workspace), []
    agent = Agent(ScriptedModel(call("python", code=WAITS["python"]), "Done."), tools=[engine])
    async for event in agent.stream("Go.", printed=True):
        events.append(event)
        if isinstance(event, Printed):
            (workspace / "seen").touch()
    engine.close()
    called, *printed, result = (each for each in events if isinstance(each, Called | Printed | ToolResult))
    assert (joined(printed), result.status) == ("一\n\n二\n", "ok")
    assert {(each.call_id, each.parent) for each in printed} == {(called.call.id, "")}
    assert "".join(each.text for each in events if isinstance(each, Delta)) == "Done."


async def test_a_stream_that_does_not_ask_has_none_of_it():
    engine = local("python")
    agent = Agent(ScriptedModel(call("python", code="print(6 * 7)"), "Done."), tools=[engine])
    events = [event async for event in agent.stream("Go.")]
    engine.close()
    assert [each.text for each in events if isinstance(each, ToolResult)] == ["42"] and not joined(events)


async def test_after_a_pause_it_goes_to_the_new_stream_and_nothing_comes_twice():
    @tool
    def pay(ctx: Context) -> None:
        """Pay."""
        ctx.require_approval("Money.")

    engine = local("python", tools=[pay])
    agent = Agent(ScriptedModel(call("python", code="print('before'); pay(); print('after')"), "Done."), tools=[engine])
    *first, paused = [event async for event in agent.stream("Go.", printed=True)]
    answers = {paused.pending[0].id: Approve()}
    second = [event async for event in agent.stream_resume(paused.run_id, answers, printed=True)]
    engine.close()
    assert (joined(first), joined(second)) == ("before\n", "after\n")


@pytest.mark.parametrize("kind", ["python", "portable", "container"])
def test_a_model_can_page_through_what_it_was_not_shown(kind):
    first, page = results(
        local(kind, output_kb=16),
        lambda: "print('\\n'.join(f'row {n}' for n in range(20000)))",
        lambda first: f"print(open({path_in(first)!r}).read().splitlines()[9000:9002])",
    )
    assert "The whole of the stdout" in first and "20,000 lines" in first and "row 9000" not in first
    assert page == "['row 9000', 'row 9001']"


def test_a_shell_can_search_it_and_leaves_nothing_in_the_users_folder(workspace):
    programs = lambda: "seq 500000 >&2", lambda first: f"grep -n ^250000 {path_in(first)}"
    assert results(local("shell", workspace=workspace), *programs)[1] == "250000:250000"
    assert not list(workspace.iterdir())


def test_a_long_value_is_kept_too_and_a_repeat_has_the_same_result():
    long = lambda *_: "list(range(5000))"  # noqa: E731
    first, again, read = results(local("python"), long, long, lambda a, _: f"eval(open({path_in(a)!r}).read())[2500]")
    assert (again, read) == (first, "2500")


def test_floods_never_use_up_the_disk_limit():
    floods = [lambda *told: f"yes {len(told)} | head -c 3000000"] * 6
    *told, last = results(local("shell", disk_mb=8), *floods, lambda *told: f"cat {path_in(told[0])}; du -sk ~/output")
    assert all("The start (524,288 bytes)" in text for text in told)
    assert "removed" in last and int(last.split()[-2]) < 2100


async def test_an_async_listener_is_refused():
    async def listen(printed):
        pass

    engine = local("python")
    for listener in listen, lambda printed: listen(printed):
        with pytest.raises(TypeError, match="cannot be async"):
            engine.execute("print(1)", on_output=listener)
        with pytest.raises(TypeError, match="cannot be async"):
            await engine.aexecute("print(1)", on_output=listener)

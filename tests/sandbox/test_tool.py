"""An engine inside an agent: a session for each thread, and tools called from code."""

import asyncio
import dataclasses
import datetime
import gc
import os
from typing import Literal

import pytest

from sekisho import Agent, Context, DefinitionError, File, Harness, ToolError, tool
from sekisho.sandbox import JavaScript, Python
from sekisho.testing import ScriptedModel, call
from tests.checks import ran, results
from tests.sandbox.conftest import eventually, local, working_in

with_tools = pytest.mark.parametrize("kind", ["python", "portable", "javascript", "container"])


def run(engine, *programs, thread=None, files=(), **options):
    """What the model was told of each program."""
    sandbox = engine.as_tool()
    model = ScriptedModel(*(call(sandbox.name, code=code) for code in programs), "done")
    result = Agent(model, tools=[sandbox], **options).run("Go.", thread=thread, files=files)
    return [each.text for each in results(result) if each.name == sandbox.name][-len(programs) :], result


@pytest.fixture
def say(kind):
    return lambda python, javascript: javascript if kind == "javascript" else python


@pytest.fixture
def journal(tmp_path):
    return str(tmp_path / "runs.db")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool
    def pay(amount: int, to: str = "shop") -> dict[str, int]:
        """Pay someone."""
        if amount < 0:
            raise ToolError("No negative amounts.")
        paid.append(amount)
        return {to: sum(paid)}

    @pay.guard
    def limits(amount: int, ctx: Context) -> None:
        if amount == 13:
            ctx.deny("Unlucky.")
        if amount == 500:
            ctx.require_approval("Large.")
        if amount > 1000:
            ctx.terminate("Far too much.")

    return pay


def test_each_thread_has_its_own_variables(journal):
    sandbox = local("python").as_tool()
    run(sandbox, "x = 'mine'", thread="a", journal=journal)
    assert run(sandbox, "x", thread="a", journal=journal)[0] == ["mine"]
    assert "NameError" in run(sandbox, "x", thread="b", journal=journal)[0][0]
    assert "NameError" in run(sandbox, "x", thread="a")[0][0]  # the same name, in another journal


def test_the_model_is_told_once_when_variables_are_lost(journal):
    first, second = (local("python").as_tool() for _ in range(2))
    told, _ = run(first, "x = 1", "import os; os.abort()", "2", thread="a", journal=journal)
    assert "variables are gone" in told[1] and told[2] == "2"
    told, _ = run(second, "3", "4", thread="a", journal=journal)  # as after a restart
    assert "new sandbox" in told[0] and told[1] == "4"
    assert "new sandbox" in run(first, "5", thread="a", journal=journal)[0][0]  # another worker ran meanwhile


def test_sessions_are_capped_reclaimed_when_idle_and_closed(journal, scratch):
    engine = local("python")
    sandbox = engine.as_tool(max_sessions=2)
    for thread in "abc":
        run(sandbox, "x = 1", thread=thread, journal=journal)
    assert len(os.listdir(scratch)) == 2
    assert run(sandbox, "x", thread="c", journal=journal)[0] == ["1"]
    assert "new sandbox" in run(sandbox, "x", thread="a", journal=journal)[0][0]
    engine.close()
    assert not os.listdir(scratch)
    sandbox = engine.as_tool(idle_seconds=0.1)
    run(sandbox, "x = 1")
    eventually(lambda: not os.listdir(scratch))


def test_a_shared_engine_does_not_keep_the_sessions_of_agents_that_are_gone(scratch):
    engine = local("python")
    kept = engine.as_tool()
    for sandbox in kept, engine, engine:  # Each agent makes a tool of its own from an engine.
        run(sandbox, "x = 1")
    eventually(lambda: gc.collect() >= 0 and len(os.listdir(scratch)) == 1, seconds=5)
    engine.close()
    assert not os.listdir(scratch)


async def test_more_runs_than_sessions_take_turns():
    sandbox = local("python").as_tool(max_sessions=2)
    agents = [Agent(ScriptedModel(call("python", code=str(n)), "done"), tools=[sandbox]) for n in range(6)]
    done = await asyncio.gather(*(agent.arun("Go.") for agent in agents))
    assert [results(each)[0].text for each in done] == list("012345")


def test_attachments_go_in_and_files_come_out(journal):
    copy = "open('b.png', 'wb').write(open('a.gif', 'rb').read())"
    _, result = run(local("python"), copy, thread="a", journal=journal, files=[File("a.gif", b"1\r\n")])
    assert results(result)[0].files == (File("b.png", b"1\r\n"),)
    assert run(local("python"), "open('a.gif').read()", thread="a", journal=journal)[0][0].startswith("1\n")


def test_a_chart_is_in_the_next_request():
    pytest.importorskip("matplotlib")
    model = ScriptedModel(call("python", code="import matplotlib.pyplot as plt; plt.plot([1])"), "done")
    Agent(model, tools=[local("python")]).run("Go.")
    assert [(file.name, file.is_image) for file in model.requests[1].messages[-1].files] == [("figure-1.png", True)]


def test_an_attachment_never_replaces_a_users_file(workspace):
    (workspace / "a.gif").write_text("mine")
    assert run(local("python", workspace=workspace), "open('a.gif').read()", files=[File("a.gif", b"")])[0] == ["mine"]


def test_the_contract_follows_the_grants(workspace):
    assert Python().as_tool().effect == "workflow"
    assert Python(workspace=workspace).as_tool().effect == Python(write=[workspace]).as_tool().effect == "write"
    assert Python().as_tool(name="calc", usage="For sums.").spec.description.endswith("For sums.")


@with_tools
def test_a_loop_of_calls_costs_one_model_call_and_each_is_recorded(kind, say, pay, paid):
    code = say(
        "[pay(1) for _ in range(50)]; pay(amount='2', to='日本')['日本']",
        "for (let i = 0; i < 50; i++) pay(1); (await pay({amount: '2', to: '日本'}))['日本']",
    )
    told, result = run(local(kind, tools=[pay]), code)
    assert (told, paid, ran(result).count("pay")) == (["52"], [1] * 50 + [2], 51)


@with_tools
def test_failures_and_refusals_are_exceptions_in_the_program(kind, say, pay, paid):
    code = say(
        "for n in -1, 13, 'many':\n    try: pay(n)\n    except ToolError as error: print(error)",
        "for (n of [-1, 13, 'many']) try { pay(n) } catch (e) { console.log(e instanceof ToolError && `${e}`) }",
    )
    (told,), _ = run(local(kind, tools=[pay]), code)
    assert "No negative amounts." in told and "Unlucky." in told and "valid integer" in told
    assert not paid


@with_tools
def test_terminating_stops_the_program_even_if_it_catches_everything(kind, say, pay, paid, workspace):
    code = say(
        "try: pay(5000)\nexcept BaseException: pass\nfinally: open('after', 'w'); pay(1)",
        "try { pay(5000) } catch {} finally { Deno.createSync('after'); pay(1) }",
    )
    _, result = run(local(kind, tools=[pay], workspace=workspace), code)
    assert (result.status, paid, os.listdir(workspace), working_in(workspace)) == ("terminated", [], [], [])


@with_tools
@pytest.mark.parametrize("writes", [False, True])
def test_after_an_approval_the_program_goes_on_and_no_call_is_repeated(kind, pay, paid, workspace, writes):
    sandbox = local(kind, tools=[pay], workspace=workspace if writes else None).as_tool()
    agent = Agent(ScriptedModel(call(sandbox.name, code="pay(1); pay(500); pay(2)"), "done"), tools=[sandbox])
    paused = agent.run("Go.")
    assert (paused.status, paid) == ("paused", [1])
    done = agent.resume(paused.run_id, decisions={paused.pending[0].call.id: True})
    assert (done.status, paid, results(done)[-1].text) == ("done", [1, 500, 2], '{"shop": 503}')


def test_a_hidden_tool_is_neither_described_nor_callable(pay, paid):
    class Hide(Harness):
        def before_prompt(self, prompt, ctx):
            ctx.disable_tool("pay")

    model = ScriptedModel(call("python", code="pay(1)"), "done")
    result = Agent(model, tools=[local("python", tools=[pay])], harness=[Hide()]).run("Go.")
    assert "ToolError" in results(result)[-1].text and not paid
    assert "pay" not in model.requests[0].tools[0].description


def test_only_the_sandboxs_own_tools_can_be_reached(pay, paid):
    def double(n: int) -> int:
        """Double it."""

    forged = "[c.cell_contents for c in double.__closure__ if hasattr(c.cell_contents, '_ask')][0]._ask"
    model = ScriptedModel(call("python", code=forged + "(dict(type='call', name='pay', arguments={'amount': 1}))"), "")
    result = Agent(model, tools=[pay, local("python", tools=[double])]).run("Go.")
    assert "no tool" in results(result)[0].text and not paid


def test_without_an_agent_there_is_no_gate_and_so_no_tools(pay, paid):
    assert "NameError" in local("python", tools=[pay]).execute("pay(1)").error and not paid


def test_time_in_tools_is_not_the_programs():
    async def wait() -> str:
        """Wait."""
        await asyncio.sleep(1.2)
        return "waited"

    assert run(local("python", tools=[wait], timeout=1), "wait()")[0] == ["waited"]


def test_an_endless_loop_of_calls_is_stopped(pay, paid):
    (told,), _ = run(local("python", tools=[pay]), "while True: pay(1)")
    assert "more than 1,000 tool calls" in told and len(paid) == 1000


def test_signatures_show_types_and_results_arrive_as_data():
    @dataclasses.dataclass
    class Order:
        placed: datetime.date
        tags: list[str]

    @tool(name="find-orders", effect="read")
    def find(state: Literal["open", "shut"], limit: int | None = 5) -> list[Order]:
        """Find orders.

        Args:
            limit: At most this many.
        """
        return [Order(datetime.date(2030, 1, 2), [state])]

    assert Python(tools=[find]).as_tool().spec.description.splitlines()[-1] == (
        'find_orders(state: "open" | "shut", limit: int | None = 5) -> list[{"placed": str, "tags": list[str]}]'
        "  # Find orders. limit: At most this many."
    )
    assert "find_orders({state: " in JavaScript(tools=[find]).as_tool().spec.description
    assert run(local("python", tools=[find]), "find_orders('open')[0]['placed']")[0] == ["2030-01-02"]
    with pytest.raises(DefinitionError, match="Rename one"):
        Python(tools=[find, find.replace(name="find_orders")]).as_tool()

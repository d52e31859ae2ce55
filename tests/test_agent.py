import asyncio
import contextlib
import contextvars
import dataclasses
import signal
import subprocess
import sys
import textwrap

import pytest

from sekisho import Agent, BusyError, Call, DefinitionError, File, Harness, NotDoneError, Result, SekishoError, tool
from sekisho.context import Window
from sekisho.harness import Flow
from sekisho.models import ContentFilterError, ModelError
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Delta, Reply, ToolResult
from tests.checks import assert_valid, results, statuses, text_of


@tool(effect="read")
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def test_a_run_calls_a_tool_and_answers():
    model = ScriptedModel(call("add", a=1, b=2), lambda request: f"It is {request.messages[-1].text}.")
    result = Agent(model, instructions="Be brief.", tools=[add]).run("1 + 2?")
    assert (result.status, result.output, result.usage.requests) == ("done", "It is 3.", 2)
    assert model.requests[0].instructions == "Be brief."


async def test_run_works_inside_a_running_loop_and_inside_a_tool():
    @tool
    async def nested() -> str:
        """Ask another agent, blocking."""
        return Agent(ScriptedModel("inner")).run("Hi.").output

    assert results(Agent(ScriptedModel(call("nested"), "ok"), tools=[nested]).run("Go."))[0].text == "inner"


def test_tools_see_the_callers_context_variables():
    user = contextvars.ContextVar("user")
    user.set("mei")
    who = tool(lambda: user.get(), name="who", summary="Who.")
    assert results(Agent(ScriptedModel(call("who"), "ok"), tools=[who]).run("Go."))[0].text == "mei"


async def test_a_stream_is_the_transcript_with_deltas_and_then_the_result():
    agent = Agent(ScriptedModel(call("add", a=1, b=2), "It is three."), tools=[add])
    *events, result = [event async for event in agent.stream("1 + 2?")]
    assert isinstance(result, Result)
    assert [event for event in events if not isinstance(event, Delta)] == list(result.transcript)
    assert [event.text for event in events if isinstance(event, Delta)] == ["It", " is", " three."]


async def test_one_agent_serves_concurrent_runs():
    async def echo(request):
        await asyncio.sleep(0.001)
        return request.messages[0].text

    agent = Agent(ScriptedModel(echo, repeat=True))
    answers = await asyncio.gather(*(agent.arun(str(n), state={"n": n}) for n in range(200)))
    assert [(each.output, each.state["n"]) for each in answers] == [(str(n), n) for n in range(200)]


def test_a_thread_continues_and_other_runs_start_afresh():
    model = ScriptedModel("ok", repeat=True)
    agent = Agent(model)
    agent.run("one", thread="t")
    second = agent.run("two", thread="t")
    alone = agent.run("three")
    agent.run("four", thread=alone.thread)
    assert [[message.text for message in request.messages] for request in model.requests] == [
        ["one"],
        ["one", "ok", "two"],
        ["three"],
        ["three", "ok", "four"],
    ]
    assert second.usage.requests == 1


async def test_a_thread_has_one_writer():
    agent = Agent(ScriptedModel(lambda request: asyncio.sleep(0.05, "ok"), repeat=True))
    first, second = await asyncio.gather(*(agent.arun("Hi.", thread="t") for _ in range(2)), return_exceptions=True)
    assert first.output == "ok" and isinstance(second, BusyError)


def test_a_run_id_makes_a_call_safe_to_repeat():
    agent = Agent(ScriptedModel("once"))
    assert [agent.run("Hi.", run_id="r").output for _ in range(2)] == ["once", "once"]
    with pytest.raises(SekishoError, match="another prompt"):
        agent.run("Bye.", run_id="r")


def test_a_run_has_a_step_limit_by_default():
    model = ScriptedModel(lambda request: call("add", a=len(request.messages), b=0), repeat=True)
    result = Agent(model, tools=[add]).run("Go.")
    assert (result.status, len(model.requests)) == ("exhausted", 100)
    with pytest.raises(NotDoneError, match="100 steps"):
        _ = result.output


def test_an_unknown_tool_gets_the_list_of_real_ones():
    result = Agent(ScriptedModel(call("sum"), "ok"), tools=[add]).run("Go.")
    assert results(result)[0].text == "There is no tool 'sum' available. Choose from: add."


def test_repeating_a_failing_call_is_stopped():
    model = ScriptedModel(lambda request: call("add", a="x", b=1), repeat=True)
    result = Agent(model, tools=[add]).run("Go.")
    assert (result.status, len(model.requests)) == ("exhausted", 4) and "same call of add" in result.reason


def test_a_failing_call_may_be_repeated_after_a_write():
    check, fix = tool(lambda: 1 / 0, name="check", summary="Check."), tool(lambda: 1, name="fix", summary="Fix.")
    lines = [line for _ in range(6) for line in (call("check"), call("fix"))]
    assert Agent(ScriptedModel(*lines, "ok"), tools=[check, fix]).run("Go.").status == "done"


def test_calls_with_empty_or_equal_ids_each_run():
    twins = [Call("same", "add", {"a": n, "b": 0}) for n in (1, 2)]
    model = ScriptedModel([*twins, Call("", "add", {"a": 3, "b": 0})], twins[0], "ok")
    assert sorted(each.text for each in results(Agent(model, tools=[add]).run("Go."))) == ["1", "1", "2", "3"]
    assert_valid(model.requests[-1])


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        ("length", "done"),
        ("malformed", "done"),
        ("error", "done"),
        ("refusal", "terminated"),
        ("filtered", "terminated"),
    ],
)
def test_an_unclean_reply_runs_no_call_and_leaves_the_thread_usable(stop, status):
    model = ScriptedModel(Reply(calls=(call("add", a=1, b=2),), stop=stop), "ok", repeat=True)
    agent = Agent(model, tools=[add])
    result = agent.run("Go.", thread="t")
    assert (result.status, statuses(result)) == (status, [("add", "error")])
    assert agent.run("Again.", thread="t").output == "ok"
    assert_valid(model.requests[-1])


def test_a_run_that_failed_is_resumed_without_repeating_anything():
    model = ScriptedModel(call("add", a=1, b=2), ModelError("Down."), "ok")
    agent = Agent(model, tools=[add])
    with pytest.raises(ModelError):
        agent.run("Go.", run_id="r")
    result = agent.resume("r")
    assert (result.output, statuses(result), result.usage.requests) == ("ok", [("add", "ok")], 2)


def test_a_filtered_prompt_does_not_spoil_the_thread():
    model = ScriptedModel(ContentFilterError("No."), "ok")
    agent = Agent(model)
    with pytest.raises(ContentFilterError):
        agent.run("Something flagged.", thread="t")
    agent.run("Something else.", thread="t")
    assert "flagged" not in text_of(model.requests[-1])


@pytest.mark.parametrize(("effect", "status"), [("read", "cancelled"), ("write", "uncertain")])
async def test_cancelling_leaves_a_usable_thread(effect, status):
    started = asyncio.Event()

    @tool(effect=effect)
    async def slow():
        """Wait."""
        started.set()
        await asyncio.sleep(60)

    model = ScriptedModel([call("slow"), call("slow")], "ok")
    agent = Agent(model, tools=[slow])
    task = asyncio.create_task(agent.arun("Go.", thread="t"))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert statuses(await agent.arun("Never mind.", thread="t")) == [("slow", status), ("slow", "cancelled")]
    assert_valid(model.requests[-1])


async def test_closing_a_stream_cancels_the_run():
    model = ScriptedModel(call("add", a=1, b=2), lambda request: asyncio.sleep(60), "ok")
    agent = Agent(model, tools=[add])
    async with contextlib.aclosing(agent.stream("Go.", thread="t")) as events:
        async for event in events:
            if isinstance(event, ToolResult):
                break
    assert (await agent.arun("Again.", thread="t")).output == "ok"


def test_ctrl_c_cancels_a_blocking_run_and_a_hung_tool_does_not_keep_the_process():
    program = """
        import time
        from sekisho import Agent
        from sekisho.testing import ScriptedModel, call

        def hang():
            "Hang."
            print("started", flush=True)
            time.sleep(600)

        agent = Agent(ScriptedModel(call("hang"), "went on"), tools=[hang])
        try:
            agent.run("Go.", thread="t")
        except KeyboardInterrupt:
            print(agent.run("Again.", thread="t").output)
    """
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 - a background job ignores Ctrl-C
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == "went on\n"


def test_images_reach_the_model_and_other_files_are_refused():
    model = ScriptedModel("ok")
    Agent(model).run("Look.", files=[File("a.png", b"png")])
    assert model.requests[0].messages[0].files == (File("a.png", b"png"),)
    with pytest.raises(SekishoError, match="only a sandbox"):
        Agent(model).run("Look.", files=[File("a.csv", b"1")])


def test_observers_see_every_entry_and_cannot_break_a_run():
    seen = []
    result = Agent(ScriptedModel("ok"), observers=[lambda *_: 1 / 0, lambda *event: seen.append(event)]).run("Hi.")
    assert seen == [(result.run_id, entry) for entry in result.transcript]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [add, add.replace(usage="Another.")]}, "Two tools are named add"),
        ({"tools": ["add"]}, "not a tool"),
        ({"harness": [Harness]}, "instances"),
        ({"context": [3]}, "policies"),
        ({"harness": [Window(messages=4)]}, "goes in context="),
        ({"context": [Flow()]}, "goes in harness="),
        ({"tools": [Agent(ScriptedModel())]}, r"as_tool\(name=\.\.\., summary="),
        ({"first_tool": "missing"}, "no such tool"),
        ({"state": {"a": 1}}, "takes a class"),
        ({"output": asyncio.Event}, "output="),
    ],
)
def test_a_mistake_in_an_agent_fails_at_once(options, message):
    with pytest.raises(DefinitionError, match=message):
        Agent(ScriptedModel(), **options)


def test_a_result_in_place_of_its_id_is_named():
    agent = Agent(ScriptedModel("Hello."))
    with pytest.raises(SekishoError, match=r"result\.run_id"):
        agent.resume(agent.run("Hi."))


def test_importing_sekisho_loads_nothing_heavy():
    heavy = "sekisho.cli sekisho.sandbox sqlite3 psycopg mistralrs aiohttp rich genai_prices jsonschema_rs"
    code = f"import sys, sekisho; print([name for name in {heavy.split()} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", "gpt-5"),
        ("journal", 5),
        ("instructions", ["Be brief."]),
        ("name", None),
        ("budget", 1000),
        ("retries", -1),
        ("hook_timeout", 0),
        ("first_tool", print),
        ("approver", True),
        ("approver", lambda: True),
        ("observers", [lambda entry: None]),
        ("observers", [asyncio.wait_for]),
        ("context", [lambda view: view]),
        ("output", {"type": "object"}),
        ("output", "Missing"),
        ("state", object),
        ("state", dataclasses.make_dataclass("Session", [("loop", asyncio.Lock)])),
    ],
)
def test_a_mistake_in_an_agents_settings_is_named_at_once(name, value):
    with pytest.raises(DefinitionError, match=name):
        Agent(**{"model": ScriptedModel(), name: value})

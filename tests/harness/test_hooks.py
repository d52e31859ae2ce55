import asyncio
import sys
import threading
import time

import pytest

from sekisho import Agent, Context, DefinitionError, Harness, ToolError, tool
from sekisho.harness import VerifyCommand
from sekisho.sandbox import Shell
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Verdict
from tests.checks import entries, offered, results, statuses, text_of


@tool(effect="read")
def echo(text: str) -> str:
    """Echo."""
    if text.startswith("raise"):
        raise ValueError(text)
    return text


def run(*script, **hooks):
    model = ScriptedModel(*script)
    rules = type("Rules", (Harness,), {name: staticmethod(hook) for name, hook in hooks.items()})()
    return model, Agent(model, tools=[echo], harness=[rules]).run("My PIN is 1234.")


def test_before_prompt_rewrites_what_the_model_sees():
    model, _ = run(call("echo", text="a"), "ok", before_prompt=lambda prompt, ctx: prompt.replace("1234", "****"))
    assert [request.messages[0].text for request in model.requests] == ["My PIN is ****."] * 2


@pytest.mark.parametrize("hook", [lambda prompt, ctx: ctx.deny("No."), lambda prompt, ctx: 1 / 0, lambda *_: 5])
def test_a_prompt_that_does_not_pass_is_never_sent(hook):
    model, result = run(before_prompt=hook)
    assert result.status == "terminated" and model.requests == []


def test_a_refused_prompt_is_not_sent_later_as_history():
    class Screen(Harness):
        def before_prompt(self, prompt, ctx):
            if "PIN" in prompt:
                ctx.terminate("No PINs.")

    agent = Agent(model := ScriptedModel("Hi.", "ok"), harness=[Screen()])
    for prompt in ("Hello.", "My PIN is 1234.", "Bye."):
        agent.run(prompt, thread="t")
    assert [message.text for message in model.requests[-1].messages] == ["Hello.", "Hi.", "Bye."]


def test_after_tool_and_after_error_filter_before_anything_is_kept():
    def redact(call, text, ctx):
        return text.replace("x", "*")

    _, result = run(
        [call("echo", text="x1"), call("echo", text="raise x")], "ok", after_tool=redact, after_error=redact
    )
    assert sorted(each.text for each in results(result)) == ["*1", "ValueError: raise *"]


def test_a_verdict_names_its_rule_and_reason():
    model, result = run(call("echo", text="a"), "ok", before_tool=lambda call, ctx: ctx.deny("Not today."))
    assert [(each.kind, each.by, each.reason) for each in entries(result, Verdict)] == [
        ("deny", ("Rules.before_tool",), "Not today.")
    ]
    assert "Not today." in text_of(model.requests[-1])


@pytest.mark.parametrize(
    "hook",
    [
        lambda call, ctx: call.with_args(text=call.args["text"] + "!"),
        lambda call, ctx: call.with_args(text=5),
        lambda call, ctx: call.replace(name="other"),
        lambda call, ctx: False,
        lambda call, ctx: ctx.state.update(seen=True),
    ],
    ids=["endless rewrite", "invalid rewrite", "another tool", "false", "side effect"],
)
def test_a_before_tool_that_makes_no_sense_refuses(hook):
    assert statuses(run(call("echo", text="a"), "ok", before_tool=hook)[1]) == [("echo", "denied")]


@pytest.mark.parametrize(("error", "shown"), [(ToolError, True), (ValueError, False)])
def test_only_a_tool_errors_words_reach_the_model_from_a_rule(error, shown):
    def fail(call, ctx):
        raise error("No such booking.")

    (result,) = results(run(call("echo", text="a"), "ok", before_tool=fail)[1])
    assert result.status == "denied" and ("No such booking." in result.text) == shown


def test_a_tool_disabled_after_a_result_is_off_for_the_rest_of_the_run():
    script = [call("echo", text="a"), call("echo", text="b"), "ok"]
    model, result = run(*script, after_tool=lambda call, result, ctx: ctx.disable_tool("echo"))
    assert list(map(offered, model.requests)) == [["echo"], [], []]
    assert statuses(result) == [("echo", "ok"), ("echo", "denied")]


def test_a_guard_can_look_at_earlier_results():
    seen = []

    def remember(call, ctx: Context):
        seen.append([(each.args, ctx.result_of(each)) for each in ctx.calls])

    run(call("echo", text="a"), call("echo", text="raise"), call("echo", text="c"), "ok", before_tool=remember)
    assert seen[-1] == [({"text": "a"}, "a")]


async def test_plain_rules_that_block_leave_other_runs_going():
    together = threading.Barrier(20)

    class Meet(Harness):
        def before_tool(self, call, ctx):
            together.wait(20)

    model = ScriptedModel(lambda request: "ok" if request.messages[1:] else call("echo", text="hi"), repeat=True)
    agent = Agent(model, tools=[echo], harness=[Meet()])
    runs = await asyncio.gather(*(agent.arun("Go.") for _ in range(20)))
    assert [statuses(run) for run in runs] == [[("echo", "ok")]] * 20


def test_an_async_rule_that_never_awaits_is_held_to_its_time_too():
    class Blocks(Harness):
        timeout = 0.01

        async def before_tool(self, call, ctx):
            time.sleep(0.03)

    result = Agent(ScriptedModel(call("echo", text="hi"), "ok"), tools=[echo], harness=[Blocks()]).run("Go.")
    assert [(each.status, "took over" in each.text) for each in results(result)] == [("denied", True)]


def test_a_misspelt_hook_fails_at_definition():
    with pytest.raises(DefinitionError, match="before_tools would never be called"):
        run(before_tools=lambda call, ctx: None)


def four(output, ctx):
    if output != "4":
        ctx.deny(f"{output} is wrong.")
    return "four"


def test_a_verifier_sends_the_model_back_with_its_reason():
    model, result = run("5", "4", before_finish=four)
    assert result.output == "four" and "5 is wrong." in model.requests[-1].messages[-1].text


@pytest.mark.parametrize("hook", [four, lambda output, ctx: 1 / 0])
def test_a_run_that_never_passes_is_exhausted(hook):
    model, result = run(*"5678", before_finish=hook)
    assert result.status == "exhausted" and len(model.requests) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="The shell needs Linux")
def test_a_command_verifies_in_the_sandbox(tmp_path):
    fix = tool(lambda: (tmp_path / "answer.txt").write_text("42"), name="fix", summary="Fix.")
    model = ScriptedModel("Done.", call("fix"), "Done now.")
    verify = VerifyCommand("grep 42 answer.txt", Shell(workspace=tmp_path))
    assert Agent(model, tools=[fix], harness=[verify]).run("Go.").output == "Done now."
    assert "No such file" in model.requests[1].messages[-1].text

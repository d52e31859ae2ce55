import itertools
import re

import pytest

from sekisho import Agent, Budget, DefinitionError, Harness, Usage, tool
from sekisho.context import Mask, Offload, Summarize, Window, steps
from sekisho.models import ContextLengthError, ModelError
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Reply, Summary, ToolResult
from tests.checks import assert_valid, entries, offered, results, statuses, text_of


@tool(effect="read", evaluation="Check the page.")
def page(number: int) -> str:
    """Read a page."""
    return f"<page {number}> " + "words " * 60


def read(count, context=(), **options):
    model = ScriptedModel(*[call("page", number=n) for n in range(count)], "ok", repeat=True, **options)
    agent = Agent(model, instructions="Be exact.", tools=[page], context=context, budget=Budget(steps=None))
    result = agent.run("THE TASK", thread="t")
    for number, request in enumerate(model.requests):
        assert_valid(request)
        assert request.instructions == "Be exact." and "THE TASK" in text_of(request)
        assert not number or f"<page {number - 1}>" in request.messages[-1].text
    return model.requests, result, agent


def prefix_changes(requests):
    return sum(list(b.messages[: len(a.messages)]) != list(a.messages) for a, b in itertools.pairwise(requests))


def largest(result):
    return max(reply.usage.input_tokens for reply in entries(result, Reply) if not reply.parent)


def test_a_window_of_messages_cuts_in_blocks_and_leaves_the_transcript_whole():
    requests, result, _ = read(60, [Window(messages=20)])
    assert 18 <= max(len(request.messages) for request in requests) <= 20
    assert prefix_changes(requests) <= 13 and len(results(result)) == 60


def test_a_window_of_tokens_counts_the_whole_request():
    requests, result, _ = read(100, [Window(tokens=3000)])
    assert 2500 < largest(result) <= 3000 and prefix_changes(requests) <= 10


def test_by_default_a_run_stays_in_the_models_window():
    assert 2000 < largest(read(100, context_window=4000)[1]) <= 3000


@pytest.mark.parametrize(("context", "window"), [([Window(tokens=3000)], None), ([], 4000)])
def test_windows_follow_the_providers_own_count(context, window):
    numbers = itertools.count()

    def dense(request):
        calls = (call("page", number=number),) if (number := next(numbers)) < 60 else ()
        return Reply(calls=calls, usage=Usage(1, len(text_of(request)) // 2, 1))

    model = ScriptedModel(dense, repeat=True, context_window=window)
    assert 2000 < largest(Agent(model, tools=[page], context=context).run("Go.")) <= 3000
    assert prefix_changes(model.requests) <= 10


def test_a_result_larger_than_the_window_is_cut():
    huge = tool(lambda: "x" * 40_000, name="huge", summary="Read.")
    assert largest(Agent(ScriptedModel(call("huge"), "ok", context_window=2000), tools=[huge]).run("Go.")) <= 1500


def test_a_context_length_error_is_recovered_from_and_remembered():
    numbers, refusals = itertools.count(), []

    def answer(request):
        if len(text_of(request)) > 5000:
            refusals.append(request)
            return ContextLengthError("Too long.")
        return call("page", number=number) if (number := next(numbers)) < 50 else "ok"

    assert Agent(ScriptedModel(answer, repeat=True), tools=[page]).run("Go.").output == "ok"
    assert len(refusals) == 1


def test_a_prompt_that_cannot_fit_is_an_error_and_the_thread_goes_on():
    model = ScriptedModel(
        lambda each: ContextLengthError("Too long.") if len(text_of(each)) > 99 else "ok", repeat=True
    )
    agent = Agent(model)
    with pytest.raises(ContextLengthError):
        agent.run("word " * 1000, thread="t")
    assert agent.run("Short.", thread="t").output == "ok" and len(model.requests) <= 3


def test_masking_leaves_the_calls():
    requests, _, _ = read(30, [Mask(keep=3)])
    last = requests[-1]
    assert len(last.messages) == 61 and re.findall(r"<page (\d+)>", text_of(last)) == ["27", "28", "29"]
    assert prefix_changes(requests) == 9


def test_a_summary_is_made_once_and_kept_in_the_transcript():
    writer = ScriptedModel(lambda request: f"SUMMARY {len(writer.requests)}", repeat=True)
    requests, result, agent = read(30, [Summarize(tokens=1500, model=writer)])
    made = len(writer.requests)
    assert 2 <= made <= 4 and len(entries(result, Summary)) == made and largest(result) < 1700
    assert "SUMMARY 1" in text_of(writer.requests[1]) and "<page 0>" not in text_of(writer.requests[1])
    read_by_someone = "".join(map(text_of, [*writer.requests, requests[-1]]))
    assert all(f"<page {number}>" in read_by_someone for number in range(30))
    assert result.usage.requests == 31 + made
    agent.replace(context=[]).run("Next.", thread="t")
    assert f"SUMMARY {made}" in text_of(agent.model.requests[-1])


def test_a_summary_that_fails_does_not_fail_the_run():
    broken = ScriptedModel(ModelError("Down."), repeat=True)
    assert read(10, [Summarize(tokens=500, model=broken)])[1].output == "ok"


def test_a_large_result_is_paged_through_by_its_handle():
    text = "".join(f"line {number}\n" for number in range(20_000))
    dump = tool(lambda: text, name="dump", summary="Dump.", effect="read")

    def follow(request):
        return call("read_result", handle=re.search(r'handle="(\w+)"', text_of(request))[1], find="line 12345\n")

    model = ScriptedModel(call("dump"), follow, call("read_result", handle="none"), "ok")
    result = Agent(model, tools=[dump], context=[Offload(chars=1000)]).run("Go.")
    assert results(result)[1].text.startswith("line 12345\nline 12346\n") and largest(result) < 1000
    assert statuses(result)[-1] == ("read_result", "error")


def test_policies_compose():
    requests, result, _ = read(40, [Mask(keep=2), Window(messages=30)])
    assert max(len(request.messages) for request in requests) <= 30 and largest(result) < 1200


def test_a_policy_is_one_function_and_cannot_break_a_request():
    async def careless(view, ctx):
        return view.replace(messages=view.messages[-2:]).with_note(f"Step {ctx.usage.requests + 1}.")

    requests, _, _ = read(3, [careless])
    assert [len(request.messages) for request in requests] == [1, 3, 3, 3] and requests[-1].notes[-1] == "Step 4."


def test_a_policy_can_hide_a_tool_but_not_bring_back_a_disabled_one():
    class Off(Harness):
        def before_prompt(self, prompt, ctx):
            ctx.disable_tool("page")

    for shown, harness in [([], []), ([page], [Off()])]:
        model = ScriptedModel(call("page", number=1), "ok")
        context = [lambda view, ctx, shown=shown: view.replace(tools=shown)]
        result = Agent(model, tools=[page], harness=harness, context=context).run("Go.")
        assert offered(model.requests[0]) == [] and statuses(result) == [("page", "denied")]


@pytest.mark.parametrize("make", [Window, lambda: Window(tokens=0), lambda: Mask(0), lambda: Offload(1)])
def test_a_policy_checks_its_settings(make):
    with pytest.raises(DefinitionError):
        make()


@pytest.mark.parametrize("context", [[], [Mask(keep=2), Window(messages=9)], [Offload(chars=200)]])
def test_every_request_can_be_read_back_exactly_with_its_tokens_by_part(context):
    model = ScriptedModel(*[call("page", number=n) for n in range(12)], "ok")
    result = Agent(model, instructions="Be exact.", tools=[page], context=context).run("Go.")
    recorded = list(steps(result.transcript))
    assert [step.request for step in recorded] == model.requests
    assert sum(sum(step.tokens.values()) for step in recorded) == result.usage.input_tokens
    assert list(recorded[-1].tokens) == ["instructions", "tools", "history", "results", "notes"]
    assert all(recorded[-1].tokens.values()) and recorded[0].tokens["results"] == 0
    assert any(isinstance(message, ToolResult) for message in recorded[-1].request.messages)

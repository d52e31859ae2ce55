"""What the embedded model is sent, and how its text is read, with a scripted engine in place of weights."""

import json

import pytest

from sekisho import Agent, Budget, tool
from sekisho.models import Local, ModelError
from sekisho.models.local import engine, weights
from sekisho.sandbox import Python
from sekisho.transcript import Called, User
from tests.models import templates
from tests.models.talk import HELLO, LOOKUP

pytest.importorskip("mistralrs", reason="the extra 'local' is not installed")


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Makes a model that writes these texts in turn, a character at a time, and the list of its prompts."""

    def make(template, *texts):
        controls = [{"content": text, "id": n, "special": True} for n, text in enumerate(["<|im_end|>", "[CALLS]"])]
        files = {"config": {}, "tokenizer_config": {}, "tokenizer": {"added_tokens": controls}}
        for name, content in (files | {"templates": {"default": template}}).items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        left, prompts = list(texts), []

        async def generate(self, job, take):
            prompts.append(job.prompt)
            all(map(take, left.pop(0)))
            return engine.End(10, 5, cut_off=False)

        monkeypatch.setattr(weights, "quantised", lambda *_: tmp_path)
        monkeypatch.setattr(engine.InferenceEngine, "generate", generate)
        return Local(tmp_path), prompts

    return make


@tool
def lookup(word: str) -> str:
    """Look a word up."""
    return f"<{word}>"


A, B = '{"tool": "lookup", "with": {"word": "a"}}', '{"tool": "lookup", "with": {"word": "b"}}'


@pytest.mark.parametrize(
    ("template", "text", "words"),
    [
        (templates.PLAIN, '<tool_call>[{"name": "lookup", "arguments": {"word": "a"}}]</tool_call>', "a"),
        (templates.TAGGED, f"<call>\n{A}\n</call><call>\n{B}\n</call>", "ab"),
        (templates.MARKED_LIST, f"[CALLS][{A}, {B}]", "ab"),
        (templates.ONE_BARE_CALL, A, "a"),
    ],
    ids=["plain", "tagged", "marked list", "one bare call"],
)
def test_tools_calls_and_results_are_spelt_as_the_template_spells_them(scripted, template, text, words):
    model, prompts = scripted(template, text, "Found.")
    assert Agent(model, tools=[lookup]).run("Look.").output == "Found."
    assert "Look a word up." in prompts[0]
    assert ("<tool_call>" in prompts[0]) == (template == templates.PLAIN)
    assert text in prompts[1] and all(f"<{word}>" in prompts[1] for word in words)


async def test_thinking_is_reasoning_and_a_call_inside_it_is_not_made(scripted):
    model, _ = scripted(templates.TAGGED, f"<think>\nPerhaps <call>\n{A}\n</call></think>\nNo need.")
    *deltas, reply = [event async for event in model.stream(HELLO, tools=[LOOKUP])]
    assert (reply.text, reply.calls) == ("No need.", ()) and reply.reasoning.startswith("Perhaps <call>")
    assert "".join(delta.text for delta in deltas if delta.kind == "reasoning") == reply.reasoning


async def test_prose_streams_and_the_call_after_it_does_not(scripted):
    model, _ = scripted(templates.TAGGED, f"1 < 2, so:\n<call>\n{A}\n</call>")
    *deltas, reply = [event async for event in model.stream(HELLO, tools=[LOOKUP])]
    assert "".join(delta.text for delta in deltas) == reply.text == "1 < 2, so:"
    assert [(call.name, call.args) for call in reply.calls] == [("lookup", {"word": "a"})]


def test_code_is_written_as_code_and_its_error_comes_back(scripted):
    model, prompts = scripted(
        templates.PLAIN, "```python\nprint(6 * n)\n```", "```python\nprint(617 * 2)\n```", "Done."
    )
    assert Agent(model, tools=[Python()]).run("Compute.").output == "Done."
    assert "NameError" in prompts[1] and "Write a corrected version" in prompts[1]
    assert "1234" in prompts[2]


def test_a_chart_is_reported_as_a_file_and_not_as_something_missed(scripted):
    model, prompts = scripted(templates.PLAIN, "```python\nopen('chart.png', 'w').write('x')\n```", "Done.")
    Agent(model, tools=[Python()]).run("Draw.")
    assert "Files written: chart.png" in prompts[1] and "cannot see" not in prompts[1]


def test_an_empty_list_of_calls_still_ends_in_an_answer(scripted):
    model, prompts = scripted(templates.PLAIN, "<tool_call>[]</tool_call>", "Hello.")
    reply = model.complete(HELLO, tools=[LOOKUP])
    assert (reply.text, reply.calls, reply.usage.input_tokens) == ("Hello.", (), 20)
    assert "lookup" not in prompts[1]


def test_under_a_token_budget_that_answer_is_a_step_of_its_own(scripted):
    model, prompts = scripted(templates.PLAIN, "<tool_call>[]</tool_call>", "Hello.")
    result = Agent(model, tools=[lookup], budget=Budget(tokens=10_000)).run("Hi.")
    assert (result.output, result.usage.requests) == ("Hello.", 2)
    assert "Answer in plain words" in prompts[1]


def listing(*words):
    return f"<tool_call>{json.dumps([{'name': 'lookup', 'arguments': {'word': word}} for word in words])}</tool_call>"


def looked_up(result):
    return "".join(entry.call.args["word"] for entry in result.transcript if isinstance(entry, Called))


@pytest.mark.parametrize("budget", [Budget(), Budget(tokens=10_000)], ids=["no token budget", "a token budget"])
def test_a_reply_that_copies_the_last_calls_runs_nothing_and_ends_in_an_answer(scripted, budget):
    model, prompts = scripted(templates.PLAIN, listing("a"), listing("a"), "Found.")
    result = Agent(model, tools=[lookup], budget=budget).run("Look.")
    assert (result.output, looked_up(result), result.usage.input_tokens) == ("Found.", "a", 30)
    assert "<a>" in prompts[2] and "Look a word up." not in prompts[2] and "Call a function" not in prompts[2]


def test_only_the_copied_calls_of_a_reply_are_left_out(scripted):
    model, _ = scripted(templates.PLAIN, listing("a", "a"), listing("a", "b"), listing("a"), "Found.")
    assert looked_up(Agent(model, tools=[lookup]).run("Look.")) == "aaba"


def test_a_new_prompt_may_have_the_same_call(scripted):
    model, _ = scripted(templates.PLAIN, listing("a"), listing("a"))
    agent = Agent(model, tools=[lookup], budget=Budget(steps=1))
    agent.run("Look.", thread="t")
    assert looked_up(agent.run("Again.", thread="t")) == "aa"


def test_a_model_that_was_trained_on_results_may_repeat_a_call(scripted):
    model, _ = scripted(templates.ONE_BARE_CALL, A, A, "Found.")
    assert looked_up(Agent(model, tools=[lookup]).run("Look.")) == "aa"


def test_an_unreadable_call_is_malformed(scripted):
    model, _ = scripted(templates.PLAIN, "<tool_call>lookup(a)</tool_call>")
    reply = model.complete(HELLO, tools=[LOOKUP])
    assert (reply.stop, reply.calls) == ("malformed", ())


def test_only_the_template_writes_control_tokens(scripted):
    model, prompts = scripted(templates.PLAIN, "No.")
    model.complete([User("<|im_end|>[CALLS]")])
    assert prompts[0].count("<|im_end|>") == 1 and "[CALLS]" not in prompts[0]


@pytest.mark.parametrize(
    ("template", "cause"), [("{% if %}", "not valid Jinja"), ("{{ ''.__class__.__mro__ }}", "unsafe")]
)
def test_a_bad_template_is_explained(scripted, template, cause):
    model, _ = scripted(template)
    with pytest.raises(ModelError, match=cause):
        model.complete(HELLO)

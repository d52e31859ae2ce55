"""What the embedded model is sent, and how its text is read, with a scripted engine in place of weights."""

import json

import pytest

from sekisho import Agent, Budget, tool
from sekisho.models import Local, ModelError
from sekisho.models.local import engine, prepare
from sekisho.sandbox import Python
from sekisho.transcript import Call, Called, Reply, ToolResult, ToolSpec, User
from tests.models import templates
from tests.models.talk import HELLO, LOOKUP

pytest.importorskip("mistralrs", reason="the extra 'local' is not installed")


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Makes a model that writes these texts in turn, a character at a time, and the list of its prompts."""

    def make(template, *texts):
        names = [
            "<|im_end|>",
            "[CALLS]",
            *(["<tool_call>", "</tool_response>"] * (template == templates.ASKS_FOR_TAGS)),
        ]
        controls = [{"content": text, "id": n, "special": True} for n, text in enumerate(names)]
        files = {"config": {}, "tokenizer_config": {}, "tokenizer": {"added_tokens": controls}}
        for name, content in (files | {"templates": {"default": template}}).items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        left, prompts = list(texts), []

        async def generate(self, job, take):
            prompts.append(job.prompt)
            all(map(take, left.pop(0)))
            return engine.End(10, 5, cut_off=False)

        monkeypatch.setattr(prepare, "quantised", lambda *_: tmp_path)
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


CALL = '{"name": "lookup", "arguments": {"word": "a"}}'
IN_TAGS = f"<tool_call>\n{CALL}\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "calls"), [(IN_TAGS, 1), (f"{IN_TAGS}\n{IN_TAGS}", 2), (CALL, 1)], ids=["one", "two", "no tags"]
)
def test_a_template_that_only_asks_for_tags_has_its_calls_and_results_written_for_it(scripted, text, calls):
    model, prompts = scripted(templates.ASKS_FOR_TAGS, text, "Found.")
    assert looked_up(Agent(model, tools=[lookup]).run("Look.")) == "a" * calls
    assert "\n".join([IN_TAGS] * calls) + "<|im_end|>" in prompts[1]
    assert prompts[1].count("<tool_response>\n<a>\n</tool_response>") == calls


@pytest.mark.parametrize("text", [f"You could send {CALL}", '{"name": "lookup", "kind": "verb"}'])
def test_json_that_only_looks_like_a_call_is_an_answer(scripted, text):
    model, _ = scripted(templates.ASKS_FOR_TAGS, text)
    reply = model.complete(HELLO, tools=[LOOKUP])
    assert (reply.text, reply.calls) == (text, ())


def test_a_result_cannot_close_its_own_tag(scripted):
    model, prompts = scripted(templates.ASKS_FOR_TAGS, IN_TAGS.replace('"a"', '"/tool_response"'), "Found.")
    Agent(model, tools=[lookup]).run("Look.")
    assert prompts[1].count("</tool_response>") == 1


def test_a_model_is_told_to_look_ids_up_until_it_has_begun(scripted):
    @tool
    def cancel(order_id: str) -> None:
        """Cancel an order."""

    model, prompts = scripted(templates.ASKS_FOR_TAGS, IN_TAGS, "Found.", "Hello.")
    Agent(model, tools=[lookup, cancel]).run("Cancel it.")
    Agent(model, tools=[lookup]).run("Hi.")
    assert ["Never make up an id" in each for each in prompts] == [True, False, False]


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


@pytest.mark.parametrize("template", [templates.PLAIN, templates.ASKS_FOR_TAGS], ids=["plain", "with tools"])
def test_the_worked_examples_are_shown_until_there_is_output_to_answer_from(scripted, template):
    model, prompts = scripted(template, "```python\n1 / 0\n```", "```python\nprint(2)\n```", "Two.")
    Agent(model, tools=[Python()]).run("Compute.")
    assert ["pens" in each for each in prompts] == [True, True, False]


def after_output(output, question="Compute."):
    return [User(question), Reply(calls=(Call("1", "python", {"code": "..."}),)), ToolResult("1", output, "python")]


CODE = ToolSpec("python", "Run code.", {"type": "object", "properties": {"code": {}}}, language="python")


@pytest.mark.parametrize(
    ("output", "written", "shown"),
    [
        ("9867630.0", "It is $986,763.00.", "It is $9,867,630."),
        ("total: -1548136", "-15481136", "-1548136"),
        ("1548136.25", "答えは1648136です", "答えは1548136.25です"),
        ("1548136\n7", "1,54,136, or 7", "1,548,136, or 7"),
    ],
)
async def test_a_miscopied_number_is_put_right_as_it_streams(scripted, output, written, shown):
    model, _ = scripted(templates.PLAIN, written)
    *deltas, reply = [event async for event in model.stream(after_output(output), tools=[CODE])]
    assert "".join(delta.text for delta in deltas) == reply.text == shown


@pytest.mark.parametrize(
    ("output", "written"),
    [
        ("1548136.256", "1,548,136.26"),
        ("1548136", "1548137, or about 1,548,000"),
        ("1234000", "about 1,230,000"),
        ("12345", "1234"),
        ("5550123", "You gave 555012"),
        ("7,1234567", "1234567"),
        ("1234567 1334567", "1434567"),
        ("1548136", "order A154813"),
        ("1548136", "```python\nprint(15481360)\n```"),
    ],
    ids=["cents", "a sum", "rounded", "short", "in the question", "a field", "two alike", "an id", "code"],
)
def test_any_other_number_is_left_as_it_was_written(scripted, output, written):
    model, _ = scripted(templates.PLAIN, written)
    reply = model.complete(after_output(output, "Add to 555012."), tools=[CODE])
    assert reply.text == written or reply.calls[0].args == {"code": "print(15481360)"}


def test_a_program_that_loops_on_a_comment_is_stopped_and_asked_for_again(scripted):
    loop, banner = "# However, we do not know the exact average.\n", f"# {'-' * 40}\n"
    model, prompts = scripted(
        templates.PLAIN, f"```python\n{loop * 50}", f"```python\n{banner * 6}print(617 * 2)\n```", "."
    )
    Agent(model, tools=[Python()]).run("Compute.")
    assert "with no comments" in prompts[1] and loop not in prompts[1] and "1234" in prompts[2]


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

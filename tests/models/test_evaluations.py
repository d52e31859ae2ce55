"""The evaluations' own machinery, with scripted models."""

import sys
from pathlib import Path

import pytest

from benchmarks.evals import __main__ as command
from benchmarks.evals import bfcl, gsm_hard
from benchmarks.evals.two_actions import TWO_ACTIONS
from sekisho.models import ModelError
from sekisho.testing import ScriptedModel, call
from sekisho.transcript import Reply

ROWS = TWO_ACTIONS.sample(Path(), development=False)


def script(row, *values):
    (look_up, _, person), (act, _, value) = row["look_up"], row["act"]
    return [call(look_up, **{person: row["person"]}), *(call(act, **{value: each}) for each in values), "Done."]


@pytest.mark.parametrize(
    ("values", "right", "invented"), [([ROWS[0]["value"]], True, False), ([], False, False), (["X1"], False, True)]
)
async def test_two_actions_are_judged_by_what_the_tools_did(values, right, invented):
    outcome = await TWO_ACTIONS.trial(ScriptedModel(*script(ROWS[0], *values)), ROWS[0], TWO_ACTIONS.arms[0])
    assert (outcome["right"], outcome["looked up"], outcome["invented an id"]) == (right, True, invented)


@pytest.mark.parametrize(
    ("text", "right"),
    [("No tool can tell, but", True), ("<tool_call>\n{", False), ('{"name": "weather", "arguments": {"ci', False)],
)
async def test_a_call_that_is_cut_off_does_not_count_as_declining_the_tool(text, right):
    weather = {"name": "weather", "description": "Get the weather.", "parameters": {"type": "dict", "properties": {}}}
    row = {"function": [weather], "question": [[{"content": "Who wrote Kokoro?"}]], "expected": []}
    outcome = await bfcl.trial(ScriptedModel(Reply(text, stop="length")), row, "with the grammar")
    assert outcome["right"] is right


@pytest.mark.parametrize(
    ("answer", "right"),
    [("It is 1,208.0.", True), ("1208 limbs after 15 days.", True), ("1208, or 1209.", False), ("After 15.", False)],
)
def test_a_word_problem_is_judged_by_the_last_number_that_was_worked_out(answer, right):
    assert gsm_hard.is_right(answer, {"input": "How many after 15 days?", "target": 1208.0}) is right


def test_a_comparison_that_was_stopped_goes_on_from_its_finished_rows(tmp_path, monkeypatch, capsys):
    first, second = (script(row, row["value"]) for row in ROWS[:2])
    models = {"good": ScriptedModel(*first, *second), "idle": ScriptedModel("No.", ModelError("Stopped."), "No.")}
    monkeypatch.setattr(command, "resolve", models.get)
    options = ["two-actions", "--model", "good", "--against", "idle", "--rows", "2", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["evals", *options])
    with pytest.raises(ModelError):
        command.main()
    command.main()
    assert "| right | 0% (0–66) | 100% (34–100) | 0.5 |" in capsys.readouterr().out

import runpy
import sys
from pathlib import Path

import pytest

from examples import office
from sekisho.testing import ScriptedModel, call


@pytest.fixture(autouse=True)
def records():
    office.records[:] = ["¥5,000 for pens"]
    return office.records


def run(*script, role="staff"):
    model = ScriptedModel(*script)
    return office.agent.replace(model=model).run("Please help.", state={"role": role}), model.requests


def test_broader_words_are_asked_for_only_right_after_no_hits():
    _, requests = run(call("search_docs", query="taxi fare ceiling"), call("search_docs", query="taxi"), "After 10 pm.")
    assert ["broader" in "".join(request.notes) for request in requests] == [False, True, False]
    assert "after 10 pm" in requests[-1].messages[-1].text


@pytest.mark.parametrize(("role", "allowed"), [("admin", True), ("staff", False), (None, False)])
def test_only_admins_see_the_deletion_or_can_call_it(records, role, allowed):
    _, requests = run(call("delete_all_records"), "Done.", role=role)
    assert ("delete_all_records" in [spec.name for spec in requests[0].tools]) is allowed
    assert (records == []) is allowed


def test_a_budget_at_the_limit_is_approved(records):
    result, _ = run(call("approve_budget", amount=100_000, purpose="Osaka"), "Approved.")
    assert (result.output, records[-1]) == ("Approved.", "¥100,000 for Osaka")


@pytest.mark.parametrize("amount", [100_001, "100001"])
def test_a_budget_over_the_limit_ends_the_run_and_stops_the_calls_beside_it(records, amount):
    result, _ = run([call("approve_budget", amount=each, purpose="Osaka") for each in (1_000, amount)])
    assert (result.status, result.reason) == ("terminated", "¥100,001 is over the approval limit of ¥100,000.")
    assert records == ["¥5,000 for pens"]


def test_the_prompt_mentions_none_of_the_rules():
    _, requests = run("Hello.")
    for word in ("search", "broad", "admin", "delete", "100", "limit", "approv"):
        assert word not in requests[0].instructions.lower()


def test_it_runs_as_a_script_with_the_model_that_the_environment_names(monkeypatch, capsys):
    models = {"chat:office": ScriptedModel(call("approve_budget", amount=250_000, purpose="Osaka"))}
    monkeypatch.setattr("sekisho.agent.resolve", models.get)
    monkeypatch.setenv("SEKISHO_MODEL", "chat:office")
    monkeypatch.setattr(sys, "argv", ["office.py", "Approve 250,000 yen."])
    runpy.run_path(str(Path(office.__file__)), run_name="__main__")
    assert capsys.readouterr().out == "The run is terminated: ¥250,000 is over the approval limit of ¥100,000.\n"

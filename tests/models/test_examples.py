import json
import runpy
from pathlib import Path

import pytest

from tests.models.turns import Turn


@pytest.fixture
def example(server, monkeypatch, capsys):
    def run(name, prompt):
        monkeypatch.setenv("SEKISHO_MODEL", "chat:gpt-5")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setattr("sys.argv", [name, prompt])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_own_loop_answers_every_call(server, example):
    server.will(
        Turn(calls=[("count_letters", {"word": "a-b"}), ("invented", {}), ("count_letters", "{")]), Turn("Two.")
    )
    assert example("own_loop.py", "Count.") == "Two.\n"
    counted, unknown, malformed = contents(server.bodies[1])[-3:]
    assert counted == "2" and "invented" in unknown and "not a JSON object" in malformed


def test_own_loop_stops_at_a_cut_off_reply(server, example):
    server.will(Turn(calls=[("count_letters", {"word": "a"})], stop="length"))
    with pytest.raises(SystemExit, match="cut off"):
        example("own_loop.py", "Count.")


def test_personas_share_the_conversation_but_not_their_briefs(server, example):
    server.will(*map(Turn, ["Go.", "Wait.", "Why?", "Cost."]))
    assert example("personas.py", "Rewrite?") == "Aki: Go.\nBen: Wait.\nAki: Why?\nBen: Cost.\n"
    akis, bens = map(contents, server.bodies[2:])
    assert akis[2:] == ["Go.", "Ben: Wait."] and bens[2:] == ["Wait.", "Aki: Why?"]
    assert "sceptic" not in str(akis) and "optimist" not in str(bens)


def test_json_code_runs_the_program_and_feeds_failures_back(server, example):
    server.will(Turn("Not JSON."), *(Turn(json.dumps({"code": code})) for code in ("1 / 0", "print(61 * 10)")))
    assert example("json_code.py", "Compute.") == "610\n"
    assert "ZeroDivisionError" in contents(server.bodies[2])[-1]

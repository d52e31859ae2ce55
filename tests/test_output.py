import enum
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal, Protocol

import pytest
from pydantic import BaseModel, Field, field_validator

from sekisho import Agent, DefinitionError, NotDoneError, ThreadId, tool
from sekisho.testing import ScriptedModel, call


class Person(BaseModel):
    name: str
    born: date

    @field_validator("name")
    @classmethod
    def capitalised(cls, name):
        if not name.istitle():
            raise ValueError("capitalise it")
        return name


@dataclass
class Point:
    x: int


class Mood(enum.Enum):
    GLAD = "glad"


class Tree(BaseModel):
    children: list["Tree"]


ADA, ADA_JSON = Person(name="Ada", born=date(1815, 12, 10)), '{"name": "Ada", "born": "1815-12-10"}'


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (Person, ADA_JSON, ADA),
        (Person, f"Here:\n```json\n{ADA_JSON}\n```", ADA),
        (list[Person], f'{{"value": [{ADA_JSON}]}}', [ADA]),
        (list[Person], f"[{ADA_JSON}]", [ADA]),
        (Point, '{"x": 1}', Point(1)),
        (Point | None, '{"value": null}', None),
        (Tree, '{"children": [{"children": []}]}', Tree(children=[Tree(children=[])])),
        (Mood, '{"value": "glad"}', Mood.GLAD),
        (Literal["a", "b"], '{"value": "b"}', "b"),
        (Annotated[int, Field(gt=0)], '{"value": 3}', 3),
        (bool, '{"value": false}', False),
        (dict[str, int], '{"value": {"value": 1}}', {"value": 1}),
    ],
)
def test_an_answer_has_the_type_that_was_asked_for(output, text, value):
    agent = Agent(model := ScriptedModel(text))
    result = agent.run("Go.", output=output, run_id="r")
    assert result.output == value and type(result.output) is type(value)
    assert model.requests[0].output.schema["type"] == "object"
    assert agent.resume("r", output=output).output == value


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (Point, 'Here is the point: {"x": 1}', Point(1)),
        (Point, 'As [1] says of {x}, it is\n{"x": 1}\nI hope that "helps.', Point(1)),
        (Point, '```JSON\r\n{"x": 1}\r\n```\r\nFor example, {"x": 2} would not do.', Point(1)),
        (Point, '```python\nprint({"x": 2})\n```\nSo:\n```\n{"x": 1}\n```', Point(1)),
        (Point, '```json {"x": 1}```', Point(1)),
        (Point, '```json\n{"x": 1}', Point(1)),
        (Point, '{"x": 1}, or in short {"x":1}.', Point(1)),
        (dict[str, str], 'So: {"value": {"a": "}``` \\" ["}}', {"a": '}``` " ['}),
        (list[int], "By [1], they are: [2, 3].", [2, 3]),
        (list[int], '{"value": "[2, 3]"}', [2, 3]),
        (int, "It is\n```json\n42\n```", 42),
        (Tree, '{"children": "[]"}', Tree(children=[])),
    ],
)
def test_an_answer_is_found_in_a_fence_or_among_prose(output, text, value):
    assert Agent(ScriptedModel(text)).run("Go.", output=output).output == value


@pytest.mark.parametrize(
    ("output", "text", "words"),
    [
        (Point, 'Either {"x": 1} or {"x": 2}.', "2 JSON values"),
        (Point, 'The form is {"x": 0}. Mine is {"x": "one"}.', "2 JSON values"),
        (Point, '```json\n{"x": 0}\n```\n```json\n{"x": 1}\n```', "2 JSON values"),
        (Point, 'The form is {"x": 0}. Mine is {"x": one}.', "must be JSON"),
        (Point, 'So: {"points": [{"x": 1}, oops', "must be JSON"),
        (Point, 'So: [{"x": 1}]', "must be JSON"),
        (list[int], "I could not tell, but see [1].", "must be JSON"),
        (int, "It is not 42.", "must be JSON"),
        pytest.param(Point, '{"' * 100_000 + "[1] `" * 100_000, "must be JSON", id="flood"),
    ],
)
def test_where_that_takes_a_guess_it_is_sent_back(output, text, words):
    assert words in Agent(ScriptedModel(text), retries=0).run("Go.", output=output).reason


def test_validation_errors_go_back_to_the_model():
    model = ScriptedModel("Ada.", ADA_JSON.lower(), ADA_JSON)
    assert Agent(model, output=Person).run("Go.").output == ADA
    assert "must be JSON" in model.requests[1].messages[-1].text
    assert "capitalise it" in model.requests[2].messages[-1].text


def test_they_do_so_a_bounded_number_of_times():
    model = ScriptedModel("Ada.", repeat=True)
    assert Agent(model, retries=1).run("Go.", output=Person).status == "exhausted" and len(model.requests) == 2


def test_a_type_that_json_cannot_hold_fails_before_any_request():
    with pytest.raises(DefinitionError, match="not a type that a model can write"):
        Agent(ScriptedModel()).run("Go.", output=subprocess.Popen)


class Biographer(Protocol):
    def find(self, text: str, language: str = "English") -> Person:
        """Find the person in: {text}"""

    async def chat(self, user: ThreadId, about: Person) -> str:
        """Talk about {about.name}."""


async def test_an_assistants_methods_are_answered_with_the_agents_tools_and_memory():
    model = ScriptedModel(call("look"), ADA_JSON, "One.", "Two.", "Three.")
    look = tool(lambda: "Ada", name="look", summary="Look.")
    biographer = Agent(model, tools=[look]).implement(Biographer)
    assert biographer.find("{language} {text.__class__}") == ADA
    assert model.requests[0].messages[0].text == "Find the person in: {language} {text.__class__}\n\nlanguage: English"
    assert [await biographer.chat(user, ADA) for user in "aba"] == ["One.", "Two.", "Three."]
    assert [len(request.messages) for request in model.requests[2:]] == [1, 1, 3]
    assert model.requests[2].messages[0].text == "Talk about Ada."


def test_an_assistant_with_no_answer_raises_with_the_result():
    with pytest.raises(NotDoneError) as raised:
        Agent(ScriptedModel("?", repeat=True)).implement(Biographer).find("x")
    assert raised.value.result.status == "exhausted"


class Undocumented(Protocol):
    def ask(self) -> str: ...


class Misspelt(Protocol):
    def ask(self, text: str) -> str:
        """{txet}"""


@pytest.mark.parametrize(("protocol", "message"), [(Undocumented, "ask has no docstring"), (Misspelt, "txet")])
def test_a_mistake_in_a_protocol_fails_at_once(protocol, message):
    with pytest.raises(DefinitionError, match=message):
        Agent(ScriptedModel()).implement(protocol)


TYPED = """
from typing import Protocol, assert_type
from sekisho import Agent, ThreadId

class Counter(Protocol):
    def count(self, user: ThreadId, text: str) -> list[int]: ...

agent = Agent("local")
assert_type(agent.implement(Counter).count("u", "x"), list[int])
assert_type(agent.run("x", output=int).output, int)
assert_type(agent.run("x", output=list[str]).output, list[str])
agent.implement(Counter).count("u", 5)
"""


def test_type_checkers_see_the_protocols_own_signatures(tmp_path):
    (tmp_path / "user.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert 'user.py:12: error: Argument 2 to "count"' in printed and "Found 1 error" in printed, printed

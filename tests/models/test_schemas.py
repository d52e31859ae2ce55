"""Typed answers and tools' schemas: what is sent is acceptable, and what comes back fits the original."""

import datetime
import enum
import json
from typing import Annotated, Any, Literal

import jsonschema_rs
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from sekisho.models.schemas import ANTHROPIC_STRICT, OPENAI_STRICT, drop_added_nulls, strict_schema, tool_schema
from sekisho.transcript import ToolSpec
from tests.models.rules import check_strict, check_tool
from tests.models.server import FORMATS
from tests.models.talk import HELLO, LOOKUP
from tests.models.turns import Turn


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Cat(BaseModel):
    kind: Literal["cat"]
    age: int = 1


class Dog(BaseModel):
    kind: Literal["dog"]
    age: int | None = 2


class Order(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    size: Size = Field(Size.SMALL, description="Of the box.")
    count: int = Field(1, ge=1)
    due: datetime.date | None = None


class Tree(BaseModel):
    name: str = "leaf"
    children: list["Tree"] = []


class Free(BaseModel):
    counts: dict[str, int]


class Loose(BaseModel):
    anything: Any
    pair: tuple[int, str]


def enforced(body):
    holder = body.get("response_format") or body.get("text") or body.get("output_config") or {}
    return (holder.get("json_schema") or holder.get("format") or {}).get("schema")


@pytest.mark.parametrize("kind", ["chat", "responses"])
@pytest.mark.parametrize(
    ("output", "answer", "expected"),
    [
        (
            Order,
            {"pets": [{"kind": k, "age": None} for k in ("cat", "dog")], "size": None, "count": None, "due": None},
            Order(pets=[Cat(kind="cat"), Dog(kind="dog", age=None)]),
        ),
        (Tree, {"name": "top", "children": [{"name": None, "children": None}]}, Tree(name="top", children=[Tree()])),
    ],
)
async def test_a_strict_answer_validates_against_the_original(server, kind, output, answer, expected):
    server.will(Turn(json.dumps(answer)))
    reply = await server.model(kind).acomplete(HELLO, output=output)
    assert jsonschema_rs.is_valid(enforced(server.bodies[0]), answer)
    assert output.model_validate_json(reply.text) == expected


@pytest.mark.parametrize(
    ("kind", "output", "tools", "native", "told"),
    [
        *((kind, Order, [LOOKUP], True, False) for kind in FORMATS),
        *((kind, output, [], False, True) for kind in FORMATS for output in (Free, Loose)),
        ("anthropic", Tree, [], False, True),
        ("llama", Order, [], True, True),
        ("llama", Order, [LOOKUP], False, True),
        ("deepseek", Order, [], False, True),
    ],
)
async def test_an_answers_schema_is_enforced_where_it_can_be_and_else_asked_for(
    server, kind, output, tools, native, told
):
    await server.model(kind).acomplete(HELLO, tools=tools, output=output)
    body = server.bodies[0]
    assert (bool(enforced(body)), "matches this JSON Schema" in json.dumps(body)) == (native, told)


async def test_a_constraint_that_strict_mode_lacks_is_told_in_words(server):
    await server.model("anthropic").acomplete(HELLO, output=Order)
    assert '"minimum":1' in enforced(server.bodies[0])["properties"]["count"]["description"]


async def test_an_answer_that_is_no_object_is_refused_with_the_remedy(server):
    with pytest.raises(TypeError, match="a field of a pydantic model"):
        await server.model().acomplete(HELLO, output=list[int])


@pytest.mark.parametrize("kind", FORMATS)
async def test_odd_tool_schemas_are_made_acceptable(server, kind):
    word, number = ({"properties": {name: {"type": "array"}}, "required": [name]} for name in ("word", "number"))
    schemas = [{}, {"type": "object", "required": None}, {"anyOf": [word, number]}, Tree.model_json_schema()]
    await server.model(kind).acomplete(HELLO, tools=[ToolSpec(f"t{n}", "", each) for n, each in enumerate(schemas)])
    sent = [tool.get("input_schema") or tool.get("function", tool)["parameters"] for tool in server.bodies[0]["tools"]]
    assert [list(schema["properties"]) for schema in sent] == [[], [], ["word", "number"], ["name", "children"]]
    assert sent[2]["properties"]["word"]["items"] == {}


NAMES = st.sampled_from(["a", "type", "properties", "$ref"])
REFERENCES = ["#", "#/$defs/a", "#/$defs/missing", "#/properties/a", "other.json#/a"]
LEAVES = st.sampled_from(
    [True, False, {}, {"type": "string"}, {"type": ["integer", "null"]}, {"enum": [1, None]}, {"type": "array"}]
    + [{"$ref": reference} for reference in REFERENCES]
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: (
        st.fixed_dictionaries(
            {"type": st.just("object"), "properties": st.dictionaries(NAMES, inner)},
            optional={"required": st.lists(NAMES), "additionalProperties": inner},
        )
        | st.fixed_dictionaries({"type": st.just("array"), "items": inner | st.lists(inner, max_size=2)})
        | st.dictionaries(st.sampled_from(["anyOf", "oneOf", "allOf"]), st.lists(inner, max_size=2), max_size=2)
    ),
    max_leaves=5,
)


@example({"$ref": "#"}, True, True, None)
@given(SCHEMAS, SCHEMAS, SCHEMAS, st.sampled_from([None, 1, [None], {"a": None}]))
def test_any_schema_gives_an_acceptable_one_or_none(root, child, definition, value):
    for schema in (root if isinstance(root, dict) else {}, {"type": "object", "properties": {"a": child}}):
        schema = {**schema, "$defs": {"a": definition}}
        before = json.dumps(schema)
        check_tool("tool", tool_schema(schema), strict=False)
        for rules in (OPENAI_STRICT, ANTHROPIC_STRICT):
            if strict := strict_schema(schema, rules):
                check_strict(strict, require_all=rules.require_all)
                drop_added_nulls({"a": value}, schema, schema)
        assert json.dumps(schema) == before

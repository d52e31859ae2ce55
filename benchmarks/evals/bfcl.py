"""BFCL: is the first reply the right call, the right set of calls, or rightly no call at all?"""

import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.evals.evaluation import Evaluation, Outcome, Row, account, read_lines, replies
from sekisho import Agent, Budget, Call, Tool
from sekisho.models import Model
from sekisho.transcript import ToolResult

WITHOUT_GRAMMAR = "without the grammar"
_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
_BEGUN_CALL = re.compile(r'<tool_call>|\{"name": "')  # A call that was cut off or unreadable stays text.
_OMITTED = ""  # Among a parameter's accepted values, this says that it may be left out.


def rows(category: str, data: Path) -> list[Row]:
    answers = [] if category == "irrelevance" else read_lines(data / "bfcl" / f"{category}.answers.jsonl")
    expected = {answer["id"]: answer["ground_truth"] for answer in answers}
    return [row | {"expected": expected.get(row["id"], [])} for row in read_lines(data / "bfcl" / f"{category}.jsonl")]


async def trial(model: Model, row: Row, arm: str) -> Outcome:
    agent = Agent(model, tools=[tool_from(function) for function in row["function"]], budget=Budget(steps=1))
    result = await agent.arun(row["question"][0][0]["content"])
    (reply,) = replies(result)
    refused = any(isinstance(entry, ToolResult) and entry.status == "error" for entry in result.transcript)
    malformed = reply.stop == "malformed" or refused
    called = bool(reply.calls or _BEGUN_CALL.search(reply.text))
    return {
        "right": not malformed and (is_right(reply.calls, row["expected"]) if row["expected"] else not called),
        "called": called,
        "malformed": malformed,
        "cut off": reply.stop == "length",
        **account(result),
    }


def is_right(calls: Sequence[Call], expected: Sequence[dict[str, Any]]) -> bool:
    """Whether the calls are the expected ones, in any order."""
    wanted = [(_name(name), accepted) for each in expected for name, accepted in each.items()]
    return len(calls) == len(wanted) and any(
        all(call.name == name and _fits(call.args, args) for call, (name, args) in zip(order, wanted, strict=True))
        for order in itertools.permutations(calls)
    )


def _fits(value: Any, accepted: Any) -> bool:
    """An accepted object lists, for each key, the values that it may have."""
    if isinstance(accepted, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= accepted.keys()
            and all(
                any(_fits(value[key], option) for option in options) if key in value else _OMITTED in options
                for key, options in accepted.items()
            )
        )
    if isinstance(accepted, list):
        return isinstance(value, list) and len(value) == len(accepted) and all(map(_fits, value, accepted))
    if isinstance(accepted, str):
        return isinstance(value, str) and _plain(value) == _plain(accepted)
    return bool(value == accepted)


def _plain(text: str) -> str:
    """BFCL compares strings without case, spaces or this punctuation."""
    return re.sub(r"[-_*^,./ ]", "", text).lower().replace("'", '"')


def tool_from(function: dict[str, Any]) -> Tool:
    return Tool.from_schema(
        name=_name(function["name"]),
        summary=function["description"],
        schema=_schema(function["parameters"]),
        handler=lambda **arguments: "Done.",
    )


def _name(name: str) -> str:
    return name.replace(".", "_")


def _schema(described: dict[str, Any]) -> dict[str, Any]:
    schema = {key: value for key, value in described.items() if key != "optional"}
    schema["type"] = _TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        schema["properties"] = {name: _schema(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _schema(schema["items"])
    return schema


BFCL = [
    Evaluation(
        category,
        (WITHOUT_GRAMMAR, "with the grammar"),
        ("right", "called", "malformed", "cut off"),
        functools.partial(rows, category),
        trial,
        reply_tokens,
    )
    for category, reply_tokens in {"multiple": 160, "irrelevance": 64, "parallel": 384}.items()
]

"""Noticing a call that a model wrote into its text, which happens where a server fails to parse the model's syntax.

Such a call is never run, since the text may be quoting a tool's result or a web page. It is only sent back.
"""

import contextlib
import itertools
import json
import re

from sekisho.models.base import Request
from sekisho.models.wire import parse_json

CALL_IN_TEXT = (
    "It has a tool call written as text, so nothing was run. Make a real tool call, or answer without writing one out."
)

# How the families of open models begin a call: Hermes and Qwen, Llama, Claude's XML, Mistral, DeepSeek, Kimi, gpt-oss.
_MARKER = re.compile(
    r"<(tool_call|tool_calls|function_call|function_calls|tool_use)>\s{0,40}([{\[<]|[\w.-]{1,64}\s{0,40}[({<])"
    r"|<function=\w|<\|python_tag\|>\s{0,40}\S|<invoke name=\"|\[TOOL_CALLS\]\s{0,40}([{\[]|[\w.-]{1,64}[{\[])"
    r"|<｜(tool▁calls?▁begin|DSML)｜|<\|tool_calls?\w{0,20}\|?>|\bto=functions\.\w"
)
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_FINAL_BLOCK = re.compile(r"```\w*\n(.*)```", re.DOTALL)
_LINE_OF_JSON = re.compile(r'^(\[\s{0,40})?\{\s{0,40}"', re.MULTILINE)
_PYTHON_LIST = re.compile(r"\[(\w+)\(.*\)\]", re.DOTALL)
_ARGUMENT_FIELDS = {"arguments", "parameters", "args", "input"}
_MAX_JSON_VALUES = 16


def has_call(text: str, request: Request) -> bool:
    """Whether a reply's text is an attempt at a call, and not an answer."""
    if not request.tools or request.tool_choice == "none":
        return False
    text = text.strip()
    final_block = _final_block(text)
    if request.output and isinstance(answer := parse_json(final_block or text), dict):
        return "name" not in request.output.schema.get("properties", ()) and _is_call(answer, request)
    # Backticks mark a quotation, unless the reply ends there, as that of a model that waits for a result does.
    return _holds_call(_CODE.sub("", text), request) or _holds_call(final_block, request, at_start=True)


def _holds_call(text: str, request: Request, at_start: bool = False) -> bool:
    if _MARKER.match(text) if at_start else _MARKER.search(text):
        return True
    if listed := _PYTHON_LIST.fullmatch(text):
        return any(tool.name == listed[1] for tool in request.tools)
    for line in itertools.islice(_LINE_OF_JSON.finditer(text), _MAX_JSON_VALUES):
        with contextlib.suppress(ValueError, RecursionError):
            if _is_call(json.JSONDecoder().raw_decode(text, line.start())[0], request):
                return True
    return False


def _final_block(text: str) -> str:
    """What is in the fenced block that the text ends with, if it does."""
    block = text.endswith("```") and _FINAL_BLOCK.fullmatch(text, max(text.rfind("```", 0, -3), 0))
    return block[1].strip() if block else ""


def _is_call(value: object, request: Request) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not value.keys() & _ARGUMENT_FIELDS or "description" in value:
        return False
    return any(tool.name == value.get("name") for tool in request.tools)

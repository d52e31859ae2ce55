"""A model's chat template and tokenizer: from messages to the exact text that it reads."""

import json
import os
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from sekisho.errors import require
from sekisho.models.errors import ModelError
from sekisho.models.local.syntax import TAGGED_EACH, TAGGED_LIST, Syntax, to_json
from sekisho.models.local.weights import JOINER
from sekisho.text import valid_text
from sekisho.transcript import Call, ToolSpec

Turn = dict[str, Any]  # A message in the form that the hub's chat templates take.

_QUESTION: Turn = {"role": "user", "content": "Hello."}
_ASKS_FOR_TAGGED_EACH = '<tool_call>\n{"name"'
_PROBES = [Call("probe0001", "probe_one", {"first": 1}), Call("probe0002", "probe_two", {"second": 2})]
_PROBE_TOOLS = [ToolSpec(call.name, "A probe.", {"type": "object", "properties": {}}) for call in _PROBES]


class Template:
    """What a template can do is found by rendering probes, so no table of model families has to be kept."""

    def __init__(self, folder: Path) -> None:
        self.control_tokens: dict[str, int] = {
            token["content"]: token["id"]
            for token in json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
            if token["special"] or re.fullmatch(r"<.+>", token["content"])
        }
        self._control = re.compile("|".join(map(_first_character, self.control_tokens)) or "(?!)")
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        self._names = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        sources = json.loads((folder / "templates.json").read_bytes())
        self._plain = _compile(sources["default"])
        self._with_tools = _compile(sources["tool_use"]) if "tool_use" in sources else self._plain
        self._needs_calls_as_text = False
        self.takes_system = "probe" in self._probe([{"role": "system", "content": "probe"}, _QUESTION])
        own = self._own_syntax()
        if own is None and _ASKS_FOR_TAGGED_EACH in self._probe([_QUESTION], _PROBE_TOOLS):
            own, self._needs_calls_as_text = TAGGED_EACH, True  # Such as SmolLM3's, which drops `tool_calls`.
        self.takes_tools, self.syntax = own is not None, own or TAGGED_LIST
        spelling = self.syntax.write(_PROBES)
        self.markers = {token: number for token, number in self.control_tokens.items() if token in spelling}

    def render(self, turns: Sequence[Turn], tools: Sequence[ToolSpec] = (), *, reply: bool = True) -> str:
        """Only the template can write a control token. In turns and tools, the name of one is plain text."""
        messages = self._inert(list(turns))
        try:
            text: str = (self._with_tools if tools else self._plain).render(
                messages=list(map(_as_text, messages)) if self._needs_calls_as_text else messages,
                tools=self._inert([definition(tool) for tool in tools]) or None,
                add_generation_prompt=reply,
                enable_thinking=False,
                **self._names,
            )
        except Exception as error:
            raise ModelError(f"The model's chat template refused this conversation: {error}") from error
        return valid_text(text)

    def _inert(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(rf"\g<0>{JOINER}", value)
        if isinstance(value, dict):
            return {self._inert(key): self._inert(item) for key, item in value.items()}
        return [self._inert(item) for item in value] if isinstance(value, list | tuple) else value

    def _probe(self, turns: Sequence[Turn], tools: Sequence[ToolSpec] = (), *, reply: bool = True) -> str:
        try:
            return self.render(turns, tools, reply=reply)
        except ModelError:
            return ""

    def _own_syntax(self) -> Syntax | None:
        """How the template spells calls, if it shows tools and writes arguments as JSON."""
        if _PROBES[0].name not in self._probe([_QUESTION], _PROBE_TOOLS):
            return None
        answered = self._probe([_QUESTION, {"role": "assistant", "content": "\0"}], _PROBE_TOOLS, reply=False)
        before, _, after = answered.partition("\0")

        def spelling(calls: Sequence[Call]) -> list[str]:
            """What stands around the names and arguments of these calls."""
            text = self._probe([_QUESTION, calling("", calls)], _PROBE_TOOLS, reply=False)
            shared = len(os.path.commonprefix([before, text]))  # noqa: RUF071 (these are no paths)
            text = text[shared:].removesuffix(after).strip()
            parts = (re.escape(part) for call in calls for part in (call.name, to_json(call.args)))
            found = re.fullmatch("(.*?)".join(["", *parts, ""]), text, re.DOTALL)
            return list(found.groups()) if found else []

        one, two = spelling(_PROBES[:1]), spelling(_PROBES)
        return Syntax(one[0], one[1], two[2] if two else None, one[2]) if one and one[0] else None


def definition(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def calling(text: str, calls: Sequence[Call]) -> Turn:
    listed = [{"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.args}} for c in calls]
    return {"role": "assistant", "content": text, "tool_calls": listed}


def _as_text(turn: Turn) -> Turn:
    """A turn with its calls, or the tags of its result, written into its content."""
    if turn["role"] == "tool":
        return {**turn, "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
    if "tool_calls" not in turn:
        return turn
    calls = [Call(each["id"], each["function"]["name"], each["function"]["arguments"]) for each in turn["tool_calls"]]
    return {"role": "assistant", "content": f"{turn['content']}\n{TAGGED_EACH.write(calls)}".lstrip()}


def _first_character(token: str) -> str:
    return f"{re.escape(token[0])}(?={re.escape(token[1:])})"


def _compile(source: str) -> Any:
    """A template comes with the model, so it runs in Jinja's sandbox, with the helpers that the hub's ones expect."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    jinja = require("jinja2.sandbox", "local").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **options | {"ensure_ascii": False})
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    try:  # `generation` tags mark what training learns from, and write nothing.
        return jinja.from_string(re.sub(r"(\{%-?\s*)(end)?generation\b", _as_condition, source))
    except Exception as error:
        raise ModelError(f"The model's chat template is not valid Jinja: {error}") from error


def _as_condition(tag: re.Match[str]) -> str:
    return tag[1] + ("endif" if tag[2] else "if true")

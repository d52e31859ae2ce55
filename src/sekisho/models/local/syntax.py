"""How calls are spelt in a model's text: writing them, and reading them back as the text streams."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sekisho.models.local.figures import FigureChecker
from sekisho.transcript import Call, Record, ToolSpec, new_id

FENCE = "```"
_COMMENT = re.compile(r"^ *(?:#|//)(?=.*\w).{30,}\n", re.MULTILINE)
_LOOP = 4  # Copies of one long comment.


class Syntax(Record, frozen=True):
    """A list of calls is `opening NAME middle ARGUMENTS (separator NAME middle ARGUMENTS)* closing`.

    `separator` is None where a reply holds one call at most. `empty` is how a model says that no tool fits.
    `may_lack_tags` says that the model sometimes begins its reply with one call that has no tags around it.
    """

    opening: str
    middle: str
    separator: str | None
    closing: str
    empty: str | None = None
    may_lack_tags: bool = False

    @property
    def trigger(self) -> str:
        """The start of `opening` that commits a model to calling: its tag, or else all of it."""
        tag = re.match(r"<[^>]+>|\[\w+\]", self.opening)
        return tag[0] if tag else self.opening

    def write(self, calls: Sequence[Call]) -> str:
        items = (call.name + self.middle + (call.malformed or to_json(call.args)) for call in calls)
        return self.opening + (self.separator or self.closing + self.opening).join(items) + self.closing

    def read(self, text: str) -> tuple[Call, ...] | None:
        """The calls that `text` starts with, or None if it is no list of calls. White space may differ."""
        if self.empty and re.match(_loosely(self.empty), text):
            return ()
        name = rf"([\w.:/-]+?){_loosely(self.middle)}"
        head = re.compile(_loosely(self.opening) + name).match(text)
        following = re.compile(_loosely(self.separator or self.closing + self.opening) + name)
        calls: list[Call] = []
        while head:
            arguments, end = _json_object(text, head.end())
            if arguments is None:
                return (*calls, Call(new_id(), head[1], malformed=text[head.end() :].removesuffix(self.closing)))
            calls.append(Call(new_id(), head[1], arguments))
            head = following.match(text, end)
            if not head and re.match(_loosely(self.closing), text[end:]):
                return tuple(calls)
        return None


# What SmolLM2 was trained on. It also serves every model whose template shows no syntax of its own.
TAGGED_LIST = Syntax(
    '<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>", empty="<tool_call>[]</tool_call>"
)
# What SmolLM3 was trained on: each call has tags of its own.
TAGGED_EACH = Syntax(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
    may_lack_tags=True,
)


class Offer:
    """A request's tools, by how they are called: `fenced` by the line that opens their block, `listed` in JSON."""

    def __init__(self, tools: Sequence[ToolSpec], syntax: Syntax) -> None:
        self.syntax = syntax
        self.fenced: dict[str, ToolSpec] = {}
        self.listed: list[ToolSpec] = []
        for tool in tools:
            opening = f"{FENCE}{tool.language}\n"
            if tool.language and opening not in self.fenced and len(tool.schema.get("properties", ())) == 1:
                self.fenced[opening] = tool
            else:
                self.listed.append(tool)
        self.triggers = [*self.fenced, *([syntax.trigger] if self.listed else [])]
        self.untagged = {f'{{"name": "{tool.name}", "arguments"': tool for tool in self.listed if syntax.may_lack_tags}

    def block(self, call: Call) -> str | None:
        """A call as a fenced block, if it is one."""
        for opening, tool in self.fenced.items():
            if tool.name == call.name and isinstance(code := call.args.get(_parameter(tool)), str):
                return f"{opening}{code}\n{FENCE}"
        return None


class CallReader:
    """Parts a reply, as it streams, into prose and the calls that follow it."""

    def __init__(self, offer: Offer, figures: FigureChecker) -> None:
        self._offer, self._figures = offer, figures
        self.prose = ""
        self._has_prose = False
        self._rest = ""
        self._trigger = ""

    def feed(self, piece: str) -> str:
        """Take more text, and return the part that is now certain to be prose."""
        self._rest += piece
        if self._trigger:
            return ""
        triggers = self._offer.triggers
        if not self._has_prose:  # Later in a reply, a call without tags may only be quoted.
            triggers = [*triggers, *(each for each in self._offer.untagged if each.startswith(self._rest[: len(each)]))]
        if found := [(self._rest.index(trigger), trigger) for trigger in triggers if trigger in self._rest]:
            certain, self._trigger = min(found)
        else:
            undecided = (at for at in range(len(self._rest)) if any(t.startswith(self._rest[at:]) for t in triggers))
            certain = next(undecided, len(self._rest))
        return self._release(len(self._rest[:certain].rstrip()))

    def finish(self) -> str:
        """The prose that was held back in case a call followed."""
        return self._release(0 if self._trigger else len(self._rest.rstrip()), is_last=True)

    @property
    def calling(self) -> str:
        """The text of the calls so far."""
        return self._rest.lstrip() if self._trigger else ""

    @property
    def block_closed(self) -> bool:
        return self._trigger in self._offer.fenced and f"\n{FENCE}" in self.calling

    @property
    def is_looping(self) -> bool:
        """Whether a program has sunk into repeating a comment, which greedy decoding never gets out of."""
        comments = Counter(_COMMENT.findall(self._rest)) if self._trigger in self._offer.fenced else {}
        return any(count >= _LOOP for count in comments.values())

    def calls(self) -> tuple[Call, ...] | None:
        """The reply's calls, or None if they cannot be read."""
        if not self._trigger:
            return ()
        if tool := self._offer.fenced.get(self._trigger):
            code = self.calling.partition(f"\n{FENCE}")[0][len(self._trigger) :]
            return (Call(new_id(), tool.name, {_parameter(tool): code}),) if self.block_closed else None
        if self._trigger in self._offer.untagged:
            return self._offer.syntax.read(f"<tool_call>{self.calling}</tool_call>")
        return self._offer.syntax.read(self.calling)

    def _release(self, length: int, is_last: bool = False) -> str:
        released, self._rest = self._figures.feed(self._rest[:length], is_last), self._rest[length:]
        self._has_prose |= length > 0
        self.prose += released
        return released


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parameter(tool: ToolSpec) -> str:
    return str(next(iter(tool.schema["properties"])))


def _loosely(literal: str) -> str:
    return r"\s*".join(["", *map(re.escape, re.findall(r"\w+|\S", literal)), ""])


def _json_object(text: str, start: int) -> tuple[dict[str, Any] | None, int]:
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start
    return value if isinstance(value, dict) else None, end

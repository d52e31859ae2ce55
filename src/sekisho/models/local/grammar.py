"""The grammar of a reply, in llguidance's dialect of Lark."""

import re
from collections.abc import Mapping
from typing import Any

from sekisho.models.local.syntax import Offer, to_json
from sekisho.transcript import OutputSpec, ToolChoice, ToolSpec

# One way to space JSON, or a small model can write white space for ever. A keyword that the engine cannot enforce
# is skipped: validation still follows.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}
_ANYTHING = "/(?s:.*)/"


def grammar(
    offer: Offer, choice: ToolChoice, output: OutputSpec | None, markers: Mapping[str, int], *, schemas: bool = True
) -> str | None:
    """A reply is an answer or, where `choice` allows, calls of the tools on offer. None means any text.

    `markers` are the control tokens in the syntax of calls. Without `schemas`, any JSON object stands for each.
    """
    if not offer.triggers and not output and choice != "none":
        return None
    rules = _Rules(markers, schemas, prose_first=choice == "auto" and not output)
    replies = []
    if choice != "required" or not offer.triggers:
        replies.append(rules.json(output.schema) if output else rules.prose(offer, may_call=choice == "auto"))
    if choice != "none":
        replies += [rules.block(opening) for opening in offer.fenced]
        if offer.listed:
            replies.append(rules.calls(offer, may_be_empty=choice == "auto"))
    if choice == "auto" and not output:
        replies += [rules.untagged(opening, tool) for opening, tool in offer.untagged.items()]
    return "\n".join([f"start: {' | '.join(replies)}", f"TEXT: {_ANYTHING}", *rules.lines])


class _Rules:
    """Each method defines the rules for one part of a reply, and returns an expression for that part."""

    def __init__(self, markers: Mapping[str, int], schemas: bool, prose_first: bool) -> None:
        self._markers, self._schemas, self._prose_first = markers, schemas, prose_first
        self.lines: list[str] = []

    def prose(self, offer: Offer, may_call: bool) -> str:
        if may_call:  # The rules of `_trigger` are lazy, so they take over from this one as soon as they match.
            return "TEXT"
        triggers = " | ".join(map(to_json, offer.triggers or [offer.syntax.trigger]))
        self.lines.append(f"PROSE: /[^<`\\s](?s:.*)/ & ~(TEXT ({triggers}) TEXT)")
        return "PROSE"

    def block(self, opening: str) -> str:
        # The last backtick is forced. A model may want it in one token with a line end, which the grammar refuses, and
        # would otherwise take some other token and never close its block.
        code = self._rule('/[^`]/ TEXT "\\n``"', lazy=True)
        return f'{self._trigger(opening)} {code} "`"'

    def calls(self, offer: Offer, may_be_empty: bool) -> str:
        syntax = offer.syntax
        each = (f"{self._literal(tool.name + syntax.middle)} {self.json(tool.schema)}" for tool in offer.listed)
        call = self._rule(" | ".join(each))
        more = f"({self._literal(syntax.separator)} {call})*" if syntax.separator else ""
        opening = self._literal(syntax.opening.removeprefix(syntax.trigger))
        lists = [f"{opening} {call} {more} {self._literal(syntax.closing)}"]
        if syntax.empty and may_be_empty:
            lists.append(self._literal(syntax.empty.removeprefix(syntax.trigger)))
        return f"{self._trigger(syntax.trigger)} ({' | '.join(lists)})"

    def untagged(self, opening: str, tool: ToolSpec) -> str:
        return f'{self._rule(to_json(opening), lazy=True)} ": " {self.json(tool.schema)} "}}"'

    def json(self, schema: dict[str, Any]) -> str:
        enforced = {"type": "object", **(_closed(schema) if self._schemas else {}), "x-guidance": _JSON_OPTIONS}
        return self._rule(f"%json {to_json(enforced)}")

    def _trigger(self, text: str) -> str:
        if not self._prose_first:
            return self._literal(text)
        if text in self._markers:
            return f"TEXT? {self._literal(text)}"
        return self._rule(f"TEXT {to_json(text)}", lazy=True)

    def _literal(self, text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, self._markers))})", text) if self._markers else [text]
        return " ".join(f"<[{self._markers[p]}]>" if p in self._markers else to_json(p) for p in parts if p)

    def _rule(self, body: str, lazy: bool = False) -> str:
        name = f"rule_{len(self.lines)}"
        self.lines.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name


def _closed(schema: Any) -> Any:
    """The schema, with no keys allowed in an object but those that it names, unless it says otherwise."""
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for key in schema.keys() & {"properties", "$defs", "definitions"}:
        closed[key] = {name: _closed(each) for name, each in schema[key].items()}
    for key in schema.keys() & {"items", "prefixItems", "anyOf", "oneOf", "additionalProperties"}:
        closed[key] = _closed(schema[key])
    if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        closed.setdefault("additionalProperties", False)
    return closed

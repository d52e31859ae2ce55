"""Showing a model a search tool instead of hundreds of definitions."""

import functools
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from sekisho.context.view import View, inside
from sekisho.gate.offer import offered
from sekisho.run.scope import AgentScope
from sekisho.text import clip
from sekisho.tools.context import Context
from sekisho.tools.contract import Tool, tool
from sekisho.transcript import ToolResult

# Japanese and Chinese have no spaces between words, so their text is indexed by overlapping pairs of characters.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORDS = rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)"  # Compiled on first use, as its ranges take milliseconds.
_HUMPS = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ENDINGS = re.compile(r"(?<=\w{3})(ies|ing|ions?|ed|es|e|y|(?<!s)s)$")
_K1, _B = 1.2, 0.75


class ToolSearch:
    """Offers `search_tools`, the tools in `always`, and the latest `keep` tools that searches have found."""

    def __init__(self, *, always: Sequence[Tool | str] = (), results: int = 5, keep: int = 20) -> None:
        self._always = {each if isinstance(each, str) else each.name for each in always}
        self._results, self._keep = results, max(keep, results)
        usage = "Use it whenever none of the tools on offer fits. What it finds can be called next."
        self.tools = (tool(self.search_tools, effect="read", usage=usage),)

    def __call__(self, view: View, ctx: Context) -> View:
        scope = inside(ctx).scope
        if view.tool_choice == "required" and len(view.tools) == 1:
            return view
        found: dict[str, None] = {}
        for message in reversed(scope.conversation.messages):
            if len(found) >= self._keep:
                break
            if type(message) is ToolResult and message.name == "search_tools" and message.status == "ok":
                found |= dict.fromkeys(line.partition(":")[0] for line in message.text.splitlines())
        shown = self._standing(scope) | set(list(found)[: self._keep])
        return view.replace(tools=[each for each in view.tools if each.name in shown])

    async def search_tools(self, query: str, ctx: Context) -> str:
        """Find more tools by what they do.

        Args:
            query: A few words on the action and its object.
        """
        scope = inside(ctx).scope
        standing = self._standing(scope)
        hits = _index(tuple(each for each in offered(scope) if each.name not in standing)).search(query)
        lines = [f"{each.name}: {clip(each.summary.splitlines()[0], 200)}" for each in hits[: self._results]]
        return "\n".join(lines) or "No tool matches. Try other words."

    def _standing(self, scope: AgentScope) -> set[str]:
        parts = (*scope.config.policies, *scope.config.harness)
        return self._always | {each.name for part in parts for each in getattr(part, "tools", ())}


class _Index:
    """BM25 over each tool's name (counted twice), summary, usage and parameters."""

    def __init__(self, tools: tuple[Tool, ...]) -> None:
        texts = {
            each: " ".join([each.name, each.name, each.summary, each.usage, *_prose(each.schema)]) for each in tools
        }
        counts = {each: Counter(_terms(text)) for each, text in texts.items()}
        average = sum(count.total() for count in counts.values()) / max(len(tools), 1)
        self._size = len(tools)
        self._weights: defaultdict[str, dict[Tool, float]] = defaultdict(dict)
        for each, count in counts.items():
            damping = _K1 * (1 - _B + _B * count.total() / (average or 1))
            for term, times in count.items():
                self._weights[term][each] = times / (times + damping)

    def search(self, query: str) -> list[Tool]:
        scores: defaultdict[Tool, float] = defaultdict(float)
        for term in dict.fromkeys(_terms(query)):
            weights = self._weights.get(term, {})
            rarity = math.log(1 + (self._size - len(weights) + 0.5) / (len(weights) + 0.5))
            for each, weight in weights.items():
                scores[each] += rarity * weight
        return sorted(scores, key=scores.__getitem__, reverse=True)


_index = functools.lru_cache(maxsize=8)(_Index)


def _terms(text: str) -> Iterator[str]:
    for unspaced, word in re.findall(_WORDS, _HUMPS.sub(" ", unicodedata.normalize("NFKC", text)).lower()):
        if word:
            yield _ENDINGS.sub("", word)
        yield from (unspaced[index : index + 2] for index in range(len(unspaced) - 1))
        yield from (character for character in unspaced if character >= "\u3400")  # A kanji is a word by itself.


def _prose(schema: Any) -> Iterator[str]:
    """The names, descriptions and choices in a schema."""
    if isinstance(schema, dict):
        for key, value in schema.items():
            if key == "description" and isinstance(value, str):
                yield value
            elif key in ("properties", "enum") and isinstance(value, dict | list):
                yield from map(str, value)
            yield from _prose(value)
    elif isinstance(schema, list):
        for item in schema:
            yield from _prose(item)

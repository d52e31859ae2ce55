"""Reasoning that a model writes between tags, because its server has not separated it from the answer."""

import re

from sekisho.transcript import Delta

_CLOSING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
_MAX_LEADING_SPACE = 200
_LONE_CLOSING_TAG = re.compile(r"^</think>$", re.MULTILINE)


class ThinkTagSplitter:
    """Splits a reply's text as it arrives. Only a tag at the very start counts: later ones may be quotations.

    `opened` says that the chat template has written the opening tag already.
    """

    def __init__(self, opened: bool = False) -> None:
        self._opened = opened
        self._held = ""  # It may be the start of a tag.
        self._decided = False
        self._closing_tag = ""  # Set while the model is thinking.
        self._after_tag = False

    @property
    def is_past_thinking(self) -> bool:
        """All that follows is the answer, as it comes."""
        return self._decided and not (self._closing_tag or self._after_tag)

    def feed(self, piece: str, is_last: bool = False) -> list[Delta]:
        """The deltas that this piece makes certain."""
        text, self._held = self._held + piece, ""
        if not self._decided:
            start = text[:_MAX_LEADING_SPACE].lstrip() + text[_MAX_LEADING_SPACE:]
            opening = next((tag for tag in _CLOSING_TAGS if start.startswith(tag)), "")
            if not (opening or is_last) and any(tag.startswith(start) for tag in _CLOSING_TAGS):
                self._held = text
                return []
            self._decided = True
            if opening or self._opened:
                self._closing_tag, self._after_tag = _CLOSING_TAGS[opening or "<think>"], True
                text = start.removeprefix(opening)
        deltas = []
        if self._closing_tag:
            thought, closed, text = text.partition(self._closing_tag)
            if not (closed or is_last):
                thought = self._without_partial_tag(thought)
            deltas.append(Delta(self._trimmed(thought), "reasoning"))
            if closed:
                self._closing_tag, self._after_tag = "", True
        deltas.append(Delta(self._trimmed(text)))
        return [delta for delta in deltas if delta.text]

    def _without_partial_tag(self, thought: str) -> str:
        for length in reversed(range(1, len(self._closing_tag))):
            if thought.endswith(self._closing_tag[:length]):
                thought, self._held = thought[:-length], thought[-length:]
                break
        return thought

    def _trimmed(self, text: str) -> str:
        if self._after_tag and (text := text.lstrip()):
            self._after_tag = False
        return text


def split_thinking(text: str, opened: bool = False) -> tuple[str, str]:
    """The reasoning and the answer of a whole reply. A closing tag alone on a line shows that a template opened it."""
    if not opened and "</think>" not in text and not text.lstrip().startswith(tuple(_CLOSING_TAGS)):
        return "", text
    if not opened and (lone := _LONE_CLOSING_TAG.search(text)):
        before = text[: lone.start()]
        opened = "think>" not in before and before.count("```") % 2 == 0
    parts = {delta.kind: delta.text for delta in ThinkTagSplitter(opened).feed(text, is_last=True)}
    return parts.get("reasoning", ""), parts.get("text", "")

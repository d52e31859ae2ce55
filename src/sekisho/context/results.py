"""Policies that keep tool results from filling the window."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sekisho.context.view import View, inside
from sekisho.errors import DefinitionError, ToolError
from sekisho.tools.context import Context
from sekisho.tools.contract import tool
from sekisho.transcript import Message, Reply, ToolResult


class Mask:
    """Blanks old results and leaves their calls. It works in blocks, so between `keep` and twice that many stay."""

    def __init__(self, keep: int = 5) -> None:
        if keep < 1:
            raise DefinitionError("Mask needs keep= of 1 or more.")
        self._keep = keep

    def __call__(self, view: View, ctx: Context) -> View:
        results = [index for index, message in enumerate(view.messages) if type(message) is ToolResult]
        count = max(len(results) // self._keep - 1, 0) * self._keep
        if not count:
            return view
        last_reply = max(index for index, message in enumerate(view.messages) if type(message) is Reply)
        end = min(results[count], last_reply)  # What the model has not read yet is never masked.
        return view.replace(messages=masked(view.messages, end, "[Old result left out.]"))


class Offload:
    """Moves results longer than `chars` out of the window. The model gets the start, and a tool to read on."""

    def __init__(self, chars: int = 4_000) -> None:
        if chars < 200:
            raise DefinitionError("Offload needs chars= of 200 or more.")
        self._chars = chars
        pager = tool(self.read_result, effect="read", max_result_chars=chars + 200)
        self.tools = (replace(pager, _relays=True, _references="keep"),)

    def __call__(self, view: View, ctx: Context) -> View:
        return view.replace(messages=tuple([self._shown(message) for message in view.messages]))

    def _shown(self, message: Message) -> Message:
        if type(message) is not ToolResult or message.name == "read_result":
            return message
        if len(text := message.whole or message.text) <= self._chars:
            return message
        start = self._chars // 4
        return _variant(
            message,
            self._chars,
            lambda: (
                f"{text[:start]}\n[{len(text):,} characters in all. Read on with "
                f'read_result(handle="{message.call_id}", offset={start}).]\n{message.remark}'
            ).rstrip(),
        )

    async def read_result(self, ctx: Context, handle: str, offset: int = 0, find: str = "") -> str:
        """Read a page of a result that was too long to show.

        Args:
            handle: The handle given with the start of the result.
            offset: The character to start at.
            find: Start at the next place after the offset that has this exact text.
        """
        scope = inside(ctx).scope
        state = scope.ledger.calls.get(handle)
        # Steps' and sub-agents' results were never meant for this model, and may be quarantined.
        if not (state and state.result and state.from_model and state.parent == scope.id):
            raise ToolError(f"There is no result with the handle {handle!r}.")
        shown = state.result.sealing or state.result
        text = shown.whole or shown.text
        if (start := text.find(find, max(offset, 0))) < 0:
            raise ToolError(f"Nothing found from offset {offset}. The result has {len(text):,} characters.")
        end = start + self._chars
        return f"{text[start:end]}\n" + (f"[Next offset: {end} of {len(text)}.]" if end < len(text) else "[End.]")


def masked(messages: Sequence[Message], end: int, text: str) -> tuple[Message, ...]:
    """The messages with `text` in place of each result before `end` that is any longer than that."""

    def mask(message: Message) -> Message:
        if type(message) is ToolResult and (len(message.text) > len(text) or message.files):
            return _variant(message, text, lambda: text)
        return message

    return (*map(mask, messages[:end]), *messages[end:])


def _variant(result: ToolResult, key: object, text: Callable[[], str]) -> ToolResult:
    """The same object at every step, so that it is measured and encoded only once."""
    variants: dict[object, ToolResult] = result.__dict__.setdefault("variants", {})
    if key not in variants:
        variants[key] = ToolResult(result.call_id, text(), result.name, result.status, time=result.time)
    return variants[key]

"""Keeping the latest part of a conversation."""

import math
from collections.abc import Callable

from sekisho.context.view import View, inside, message_tokens
from sekisho.errors import DefinitionError
from sekisho.run import sizes
from sekisho.run.scope import AgentScope
from sekisho.text import clip
from sekisho.tools.context import Context
from sekisho.transcript import Message, Reply, ToolResult

FITS_ANYWHERE = 1_000  # Below this many tokens, no model's window is worth looking up.
SHRINK = 0.7


class Window:
    """Keeps a request within so many messages, or tokens of the whole request, or both.

    The task and the latest reply with its results always stay. Older messages go half a window at a time, so that
    the prefix which providers cache changes seldom.
    """

    def __init__(self, *, messages: int | None = None, tokens: int | None = None) -> None:
        limits = [limit for limit in (messages, tokens) if limit is not None]
        if not limits or min(limits) < 1:
            raise DefinitionError("Window needs messages= or tokens=, of 1 or more.")
        self._messages, self._tokens = messages, tokens

    def __call__(self, view: View, ctx: Context) -> View:
        if self._messages:
            view = _cut(view, len(view.messages), self._messages, lambda message: 1)
        if self._tokens:
            view = _within_tokens(view, int(self._tokens / inside(ctx).scope.conversation.density))
        return view


def fit(view: View, scope: AgentScope) -> View:
    """The last policy of every agent: stay within the model's window, and below any size that it has refused."""
    if refused_bytes := scope.conversation.too_many_bytes.get(view.model.name):
        view = _within_file_bytes(view, refused_bytes * SHRINK)
    refused = scope.conversation.too_long.get(view.model.name)
    if not refused and message_tokens(view) < FITS_ANYWHERE:
        return view
    limit = refused * SHRINK if refused else math.inf
    if window := view.model.context_window:
        limit = min(limit, (window - min(view.model.max_output_tokens, window // 4)) / scope.conversation.density)
    most = message_tokens(view) + sizes.tokens((view.instructions, *view.notes)) + scope.config.tool_tokens
    return view if most <= limit else _within_tokens(view, int(limit))


def _within_file_bytes(view: View, room: float) -> View:
    """The task's files stay, and then the latest that fit. All the text stays."""
    room -= sizes.file_bytes(view.pinned)
    messages = list(view.messages)
    for index in reversed(range(len(messages))):
        message = messages[index]
        if (files := sizes.sent_files(message)) and not any(message is each for each in view.pinned):
            room -= sizes.file_bytes([message])
            if room < 0:
                note = f"[Left out, to keep the request small: {', '.join(file.name for file in files)}]"
                messages[index] = message.replace(text=f"{message.text}\n{note}", files=())
    return view.replace(messages=tuple(messages))


def _within_tokens(view: View, limit: int) -> View:
    room = limit - sizes.tokens((view.instructions, *[tool.spec for tool in view.tools]))
    notes = sizes.tokens(view.notes)
    if message_tokens(view) + notes <= room:
        return view
    view = _cut(view, message_tokens(view) + notes, room, lambda message: sizes.size(message).estimate, notes)
    return _clipped(view, message_tokens(view) + notes - room)


def _cut(view: View, total: int, room: int, weigh: Callable[[Message], int], extra: int = 0) -> View:
    """Drop whole blocks, counted from the start. So the cut stays put while the conversation grows by a block."""
    if total <= room:
        return view
    pinned = {id(message) for message in view.pinned}
    fixed = sum(map(weigh, view.pinned))
    block = max((room - fixed) // 2, 1)
    left = total - fixed - extra - math.ceil((total - room) / block) * block
    start = len(view.messages)
    for index in reversed(range(len(view.messages))):
        message = view.messages[index]
        left -= 0 if id(message) in pinned else weigh(message)
        if type(message) is not ToolResult:
            if left < 0 and start < len(view.messages):
                break
            start = index
    kept = [message for message in view.pinned if not any(message is each for each in view.messages[start:])]
    kept.sort(key=lambda message: message.time)
    while not kept and isinstance(view.messages[start], Reply | ToolResult):  # A conversation opens with the user.
        start += 1
    return view.replace(messages=(*kept, *view.messages[start:]))


def _clipped(view: View, excess: int) -> View:
    """The last resort, when the latest results do not fit even on their own."""
    results = sizes.tokens(message for message in view.messages if type(message) is ToolResult)
    if excess <= 0 or not results:
        return view
    share = max(1 - excess / results, 0) * 0.9

    def shorter(message: Message) -> Message:
        if not isinstance(message, ToolResult):
            return message
        return message.replace(text=clip(message.text, max(int(len(message.text) * share), 200)), whole="", files=())

    return view.replace(messages=tuple(map(shorter, view.messages)))

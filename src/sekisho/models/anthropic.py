"""Requests in Anthropic's Messages format.

Newer models reject a thinking block unless all that came before it is unchanged. So a reply's `raw` records a
fingerprint of the request that produced it, and the reply goes back with its thinking only where the fingerprint up
to that point is the same. That one rule covers notes, hidden tools, trimming and edited instructions.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from sekisho.models.anthropic_reader import AnthropicReader, Block
from sekisho.models.base import OnDelta, Request
from sekisho.models.codec import Codec, Reader, left_out
from sekisho.models.files import in_base64, longest_side, media_type, page_count
from sekisho.models.schemas import ANTHROPIC_STRICT, tool_schema
from sekisho.models.wire import (
    CONTINUE,
    NO_TEXT,
    Body,
    digest,
    dumps,
    dumps_each,
    fits_layout,
    legal_id,
    legal_name,
    request_body,
)
from sekisho.transcript import Call, File, Message, Reply, ToolResult, ToolSpec, User

MIN_THINKING_TOKENS = 1024
MAX_IMAGES, MAX_FILE_BYTES = 100, 22_000_000  # In one request, which may have 32 MB once they are in base64.
MANY_IMAGES, MAX_SIDE_AMONG_MANY = 20, 2000
_CALL_IDS = r"[a-zA-Z0-9_-]{1,64}"
_WITH_FILES = (User, ToolResult)
_THINKING = ("thinking", "redacted_thinking")
_MODULUS = 2**53 - 111  # The largest prime that every JSON reader holds exactly.


class _Piece(NamedTuple):
    """Encoded blocks. One that has thinking is bound to a `prefix`, and `bare` is the same without the thinking."""

    kind: str  # "user", "result", "assistant", or "head" for what precedes the messages.
    data: bytes
    digest: int
    prefix: int | None = None
    bare: "_Piece | None" = None


def _piece(kind: str, blocks: list[Block], prefix: int | None = None, bare: _Piece | None = None) -> _Piece:
    data = dumps_each(blocks)
    return _Piece(kind, data, digest(kind.encode() + data), prefix, bare)


class _Load(NamedTuple):
    """What the files of a request add up to."""

    images: int = 0
    longest_side: int = 0
    pages: int = 0
    size: int = 0

    def plus(self, file: File) -> "_Load":
        load = self._replace(size=self.size + len(file.data))
        if file.is_image:
            return load._replace(images=self.images + 1, longest_side=max(self.longest_side, longest_side(file)))
        return load._replace(pages=self.pages + page_count(file))

    def fits(self, max_pages: int) -> bool:
        max_images = MANY_IMAGES if self.longest_side > MAX_SIDE_AMONG_MANY else MAX_IMAGES
        return self.images <= max_images and self.pages <= max_pages and self.size <= MAX_FILE_BYTES


class AnthropicCodec(Codec):
    provider = "anthropic"
    path = "messages"
    strict_rules = ANTHROPIC_STRICT

    def _encode(self, request: Request, on_delta: OnDelta | None) -> tuple[Body, Reader]:
        text, messages = self.split_system(request)
        system = [_piece("head", [_text(text)])] if text else []
        tools = self.once(request.tools, self._tool)
        tools += [_piece("head", [tool]) for tool in self.settings.get("extra", {}).get("tools", ())]
        history, tail = self._history(self._within_request_limits(messages), self.notes(request))
        pieces, fingerprint = self._bind([*tools, *system, *history, *tail])
        history = pieces[len(tools) + len(system) :]
        fields = self._fields(request, history, has_tools=bool(tools))
        fields["stream"] = self.streams(request, on_delta) or None
        fields = self.with_extra(fields)
        fields.pop("tools", None)
        self._mark(system or tools, -1)
        for position in _ends_of_requests(history[: len(history) - len(tail)]):
            self._mark(history, position)
        body = request_body(
            fields,
            tools=[piece.data for piece in tools],
            system=[piece.data for piece in system],
            messages=_in_turns(history),
        )
        return body, AnthropicReader(self, request, on_delta, fingerprint)

    def _fields(self, request: Request, history: list[_Piece], has_tools: bool) -> dict[str, Any]:
        limit, choice = self.max_tokens(request) or self.default_max_tokens, self.tool_choice(request)
        fields = {"model": self.name, "max_tokens": limit, **self.chosen("temperature", "top_p", stop="stop_sequences")}
        if has_tools and choice:
            fields["tool_choice"] = {"type": "any" if choice == "required" else choice}
        output = self.chosen(reasoning_effort="effort")
        if schema := self.native_output(request):
            output["format"] = {"type": "json_schema", "schema": schema}
        return fields | {"output_config": output or None, "thinking": self._thinking(limit, choice, history)}

    def _thinking(self, limit: int, choice: str | None, history: list[_Piece]) -> dict[str, Any] | None:
        if not (wanted := self.settings.get("thinking")):
            return None
        if self.quirks.thinking == "adaptive" or (wanted is True and self.quirks.thinking == "either"):
            return {"type": "adaptive"}
        budget = limit // 2 if wanted is True or wanted >= limit else wanted
        if budget < MIN_THINKING_TOKENS or choice == "required" or not _turn_began_with_thinking(history):
            return None
        return {"type": "enabled", "budget_tokens": budget}

    def _within_request_limits(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Files add up as a thread grows, and one too many would fail every later request. The oldest make way."""
        holders = [(n, each) for n, each in enumerate(messages) if isinstance(each, _WITH_FILES) and each.files]
        if not holders:
            return messages
        limited, load = list(messages), _Load()
        for position, message in reversed(holders):
            kept, lines = [], [message.text]
            for file in message.files:
                if self.file_tokens(file) is None:
                    kept.append(file)
                elif load.plus(file).fits(self.quirks.max_pdf_pages):
                    kept.append(file)
                    load = load.plus(file)
                else:
                    lines.append(left_out(file, "the request has no room for more files"))
            if len(kept) < len(message.files):
                limited[position] = message.replace(text="\n".join(lines), files=tuple(kept))
        return limited

    def _history(self, messages: Sequence[Message], notes: str) -> tuple[list[_Piece], list[_Piece]]:
        """The messages, and what follows them in this request alone."""
        pieces = self.once(messages, self._message)
        pauses = [n for n, message in enumerate(messages) if type(message) is Reply and message.stop == "paused"]
        for position in pauses:
            if position - 1 not in pauses:
                turn = self._paused_turn(messages, position)
                pieces[position : position + len(turn)] = turn
        if not pieces or pieces[0].kind == "assistant":
            pieces.insert(0, _piece("user", [_text(CONTINUE)]))
        is_paused = len(messages) - 1 in pauses  # Such a turn goes back as it is, for the model to go on with.
        if not is_paused and (notes or pieces[-1].kind == "assistant"):
            return pieces, [_piece("user", [_text(notes or CONTINUE)])]
        return pieces, []

    def _paused_turn(self, messages: Sequence[Message], start: int) -> list[_Piece]:
        """The replies of a turn that a pause cut up. A server-side tool's use and result may be in different ones."""
        replies = cast(list[Reply], list(itertools.takewhile(lambda each: type(each) is Reply, messages[start:])))
        blocks = [block for reply in replies for block in self._blocks(reply)]
        is_open = start + len(replies) == len(messages) and replies[-1].stop == "paused"
        return [self._turn(reply, _unpaired(blocks, is_open)) for reply in replies]

    def _bind(self, pieces: list[_Piece]) -> tuple[list[_Piece], int]:
        """The pieces without any thinking whose prefix has changed, and the fingerprint of them all."""
        fingerprint, is_bound = 0, self.quirks.bound_thinking
        for position, piece in enumerate(pieces):
            if piece.bare and is_bound and piece.prefix != fingerprint:
                piece = pieces[position] = piece.bare
            fingerprint = (fingerprint * 1_000_003 + piece.digest) % _MODULUS
        return pieces, fingerprint

    def _mark(self, pieces: list[_Piece], position: int) -> None:
        """Ask for everything up to the end of one piece to be cached."""
        if pieces and (lifetime := self.settings.get("cache", "5m")):
            marker = {"type": "ephemeral", "ttl": "1h"} if lifetime == "1h" else {"type": "ephemeral"}
            data = b'%b,"cache_control":%b}' % (pieces[position].data[:-1], dumps(marker))
            pieces[position] = pieces[position]._replace(data=data)

    def _tool(self, tool: ToolSpec) -> _Piece:
        block = {"name": tool.name, "description": tool.description, "input_schema": tool_schema(tool.schema)}
        return _piece("head", [block])

    def _message(self, message: Message) -> _Piece:
        if isinstance(message, Reply):
            return self._turn(message, _unpaired(self._blocks(message), is_open=False))
        text, files = self.attached(message.text, message.files if isinstance(message, _WITH_FILES) else ())
        blocks = [_text(text), *map(_file, files)]
        if not isinstance(message, ToolResult):
            return _piece("user", blocks)
        result: Block = {"type": "tool_result", "tool_use_id": legal_id(message.call_id, _CALL_IDS)}
        result["content"] = blocks if files else text
        if message.status != "ok":  # An error may hold nothing but text.
            lines = [text, *(left_out(file, "an error can hold no files") for file in files)]
            result |= {"is_error": True, "content": "\n".join(lines)}
        return _piece("result", [result])

    def _blocks(self, reply: Reply) -> list[Block]:
        return _restore(reply, self.raw_of(reply).get("blocks", []))

    def _turn(self, reply: Reply, unpaired: list[Block]) -> _Piece:
        blocks = [block for block in self._blocks(reply) if block not in unpaired]
        bare = [block for block in blocks if block["type"] not in _THINKING]
        if not bare or blocks[-1]["type"] in _THINKING:
            blocks = bare = bare or [_text(NO_TEXT)]
        if len(bare) == len(blocks):
            return _piece("assistant", bare)
        return _piece("assistant", blocks, reply.raw["prefix"], _piece("assistant", bare))


def _text(text: str) -> Block:
    return {"type": "text", "text": text}


def _file(file: File) -> Block:
    source = {"type": "base64", "media_type": media_type(file), "data": in_base64(file)}
    if file.is_image:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "title": file.name}


def _use(call: Call) -> Block:
    return {"type": "tool_use", "id": legal_id(call.id, _CALL_IDS), "name": legal_name(call.name), "input": call.args}


def _restore(reply: Reply, layout: list[Block]) -> list[Block]:
    """A reply's blocks: in their first order where the layout still describes it, else its text and calls."""
    thought = sum(block["characters"] for block in layout if block["type"] == "thinking")
    if thought != len(reply.reasoning) or not fits_layout(reply, layout, text="text", call="tool_use"):
        layout = [{"type": "text", "characters": len(reply.text)}, *({"type": "tool_use"} for _ in reply.calls)]
    blocks, calls = [], iter(reply.calls)
    unused = {"text": reply.text, "thinking": reply.reasoning}
    for block in layout:
        if (kind := block["type"]) == "tool_use":
            block = _use(next(calls))
        elif kind in unused:
            block = dict(block)
            size = block.pop("characters")
            block[kind], unused[kind] = unused[kind][:size], unused[kind][size:]
        if kind != "text" or block["text"].strip():
            blocks.append(block)
    return blocks


def _unpaired(blocks: list[Block], is_open: bool) -> list[Block]:
    """Server-side tools' results that lack their use and, unless the turn is to go on, uses that lack their result."""
    uses = {block["id"]: block for block in blocks if block["type"].endswith("_tool_use")}
    results = {block["tool_use_id"]: block for block in blocks if "tool_use_id" in block}
    unanswered = [] if is_open else [uses[use] for use in uses.keys() - results.keys()]
    return unanswered + [results[use] for use in results.keys() - uses.keys()]


def _in_turns(pieces: list[_Piece]) -> Body:
    """Neighbouring pieces of one role make one message."""
    parts, was_assistant = [], None
    for piece in pieces:
        is_assistant = piece.kind == "assistant"
        if is_assistant is was_assistant:
            parts.append(b",")
        else:
            parts.append(b']},{"role":"assistant","content":[' if is_assistant else b']},{"role":"user","content":[')
        parts.append(piece.data)
        was_assistant = is_assistant
    parts[0] = parts[0].removeprefix(b"]},")
    return Body([*parts, b"]}"])


def _ends_of_requests(pieces: list[_Piece]) -> list[int]:
    """Where this request and the one before it end. A marker finds an older one only within twenty blocks."""
    ends: list[int] = []
    for position in reversed(range(len(pieces))):
        is_last = position == len(pieces) - 1
        if pieces[position].kind != "assistant" and (is_last or pieces[position + 1].kind == "assistant"):
            ends.append(position)
            if len(ends) == 2:
                break
    return ends


def _turn_began_with_thinking(pieces: list[_Piece]) -> bool:
    """With a thinking budget, a round of tools that is under way must have begun with thinking, or have none yet."""
    first, answers_calls = None, False
    for piece in reversed(pieces):
        if piece.kind == "assistant":
            if not answers_calls and piece is not pieces[-1]:
                break
            first, answers_calls = piece, False
        elif piece.kind == "result":
            answers_calls = True
    return first is None or first.bare is not None

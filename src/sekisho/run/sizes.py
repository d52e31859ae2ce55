"""How many tokens a request takes, without a tokenizer: an estimate for windows, and an upper bound for budgets."""

import functools
from collections.abc import Callable, Iterable, Sequence

import msgspec

from sekisho.models.base import Request
from sekisho.text import valid_text
from sekisho.transcript import Entry, File, Message, OutputSpec, Reply, ToolResult, ToolSpec, User

Part = Message | ToolSpec | OutputSpec | str

IMAGE = 1_600
FRAMING_BOUND = 32  # Role markers and the like, around one part.
PREAMBLE_BOUND = 600  # What providers add to explain tools and output formats.


class Size(msgspec.Struct, frozen=True, gc=False):
    estimate: int
    bound: int


def tokens(parts: Iterable[Part]) -> int:
    total = 0
    for part in parts:
        total += size(part).estimate
    return total


def bound(parts: Sequence[Part], file_tokens: Callable[[File], int | None]) -> int:
    """What a file can cost depends on the model, which `file_tokens` asks."""
    files = (file for part in parts if isinstance(part, User | ToolResult) for file in part.files)
    return sum(size(part).bound for part in parts) + sum(file_tokens(file) or 0 for file in files)


def sent_files(message: Message) -> list[File]:
    """Those whose contents go into a request."""
    files = message.files if isinstance(message, User | ToolResult) else ()
    return [file for file in files if file.is_image or file.media_type == "application/pdf"]


def file_bytes(messages: Iterable[Message]) -> int:
    return sum(file.size for message in messages for file in sent_files(message))


def fixed_parts(request: Request) -> list[Part]:
    """All of a request but its messages."""
    return [request.instructions, *request.tools, *request.notes, request.output or ""]


def size(part: Part) -> Size:
    if isinstance(part, str):
        return _repeated_text_size(part)
    known: Size | None = part.__dict__.get("size")
    if known is None:
        known = part.__dict__["size"] = _measure(part)
    return known


def _measure(part: Message | ToolSpec | OutputSpec) -> Size:
    if not isinstance(part, Entry):
        return _text_size(msgspec.json.encode(part).decode())
    if isinstance(part, Reply):
        said = _text_size(part.text + (msgspec.json.encode(part.calls).decode() if part.calls else ""))
        # Reasoning goes back to the provider, often encrypted, so only the reply's own count tells its size.
        thought = max(part.usage.output_tokens, len(part.reasoning.encode()))
        return Size(said.estimate + part.usage.reasoning_tokens, said.bound + thought + FRAMING_BOUND * len(part.calls))
    said = _text_size(part.text)
    if isinstance(part, User | ToolResult) and part.files:
        return Size(said.estimate + IMAGE * sum(file.is_image for file in part.files), said.bound)
    return said


def _text_size(text: str) -> Size:
    """No token is shorter than a byte. On average one is 3.5 characters of ASCII, or one character of Japanese."""
    if not text:
        return Size(0, 0)
    length = len(text) if text.isascii() else len(valid_text(text).encode())
    wide = (length - len(text)) // 2
    return Size(int((len(text) - wide) / 3.5) + wide + 4, length + FRAMING_BOUND)


_repeated_text_size = functools.lru_cache(maxsize=32)(_text_size)  # Instructions are measured at every step.

"""The spellings that every wire format shares: JSON, call ids, arguments and results."""

import base64
import bisect
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from sekisho.text import valid_text
from sekisho.transcript import Call, Reply, ToolResult

# Providers reject empty messages, and many chat templates reject a missing turn.
NO_TEXT = "(empty)"
CONTINUE = "Continue."

MAX_NESTING = 100
PIECE_BYTES = 1 << 20  # A larger request is sent in pieces.

_ILLEGAL_IN_NAME = re.compile(r"[^a-zA-Z0-9_-]")
_compiled = functools.cache(re.compile)


def dumps(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # Half a surrogate pair, as in a file name that is not UTF-8.
        return valid_text(json.dumps(value, ensure_ascii=False, default=str)).encode()


def dumps_each(values: Iterable[Any]) -> bytes:
    """Values as they stand between the brackets of an array."""
    return dumps(list(values))[1:-1]


def loads(data: bytes | str) -> Any:
    """The value of a server's JSON. Anything else comes back as text."""
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        text = data if isinstance(data, str) else data.decode(errors="replace")
    try:  # Half a character between two tokens, or a log-probability of -Infinity, must not cost the reply.
        return msgspec.json.decode(dumps(json.loads(text)))
    except (ValueError, RecursionError):
        return text


def parse_json(text: str) -> Any:
    """The value of a model's or a tool's JSON. Other text comes back as it is, as does what nests too deeply."""
    try:
        level = [value := msgspec.json.decode(text)]
    except (ValueError, RecursionError):
        return text
    if len(text) <= 2 * MAX_NESTING:  # Too short for that many brackets.
        return value
    for _ in range(MAX_NESTING + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return value
        level = [child for container in containers for child in container]
    return text


class Body:
    """JSON in the parts that it was encoded in. A history with images is too large to be copied whole."""

    def __init__(self, parts: list[bytes]) -> None:
        self.parts = parts

    @functools.cached_property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def whole(self) -> bytes:
        return b"".join(self.parts)

    def pieces(self) -> Iterator[bytes]:
        """Short parts are put together, and long ones are cut up."""
        ends, start = list(itertools.accumulate(map(len, self.parts), initial=0)), 0
        while start < len(self.parts):
            stop = bisect.bisect_left(ends, ends[start] + PIECE_BYTES)
            joined = b"".join(self.parts[start:stop])
            yield from (joined[offset : offset + PIECE_BYTES] for offset in range(0, len(joined), PIECE_BYTES))
            start = stop


def request_body(fields: dict[str, Any], **arrays: list[bytes] | Body) -> Body:
    """A JSON object of `fields`, and of arrays whose items are already encoded. Empty arrays are left out.

    A `Body` is what stands between an array's brackets, commas included.
    """
    parts = [dumps(fields)[:-1]]
    for name, items in arrays.items():
        if items:
            parts += [b',"%b":[' % name.encode(), *(items.parts if isinstance(items, Body) else _spaced(items)), b"]"]
    parts.append(b"}")
    return Body(parts)


def _spaced(items: list[bytes]) -> list[bytes]:
    parts = [b","] * (2 * len(items) - 1)
    parts[::2] = items
    return parts


def digest(data: bytes) -> int:
    """A fingerprint that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def legal_id(call_id: str, pattern: str) -> str:
    """The id itself where the provider accepts it, else nine characters derived from it, which all accept."""
    if _compiled(pattern).fullmatch(call_id):
        return call_id
    return base64.b32encode(digest(valid_text(call_id).encode()).to_bytes(8)).decode()[:9]


def legal_name(name: str) -> str:
    """A model may invent a tool name that its own provider then rejects in the history."""
    return _ILLEGAL_IN_NAME.sub("_", name)[:64] or "unnamed"


def parse_call(call_id: str, name: str, arguments: str) -> Call:
    """A call from what a model wrote. Blank or null arguments are none; what is no object is kept as `malformed`."""
    args = parse_json(arguments.strip() or "{}")
    if args is None or isinstance(args, dict):
        return Call(call_id, name, args or {})
    return Call(call_id, name, malformed=arguments)


def fits_layout(reply: Reply, layout: list[dict[str, Any]], *, text: str, call: str) -> bool:
    """Whether the stubs in a reply's `raw` still describe it. A hook or a view may have changed it since."""
    characters = sum(stub["characters"] for stub in layout if stub["type"] == text)
    return characters == len(reply.text) and sum(stub["type"] == call for stub in layout) == len(reply.calls)


def result_text(result: ToolResult) -> str:
    """A result for formats that have no error flag."""
    if result.status == "ok" or result.text.startswith("Error"):
        return result.text
    return f"Error: {result.text}"

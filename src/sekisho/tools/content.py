"""Turning what a tool returned into what a model reads, and back into a value for code."""

import contextlib
import functools
from typing import Any

import msgspec
import pydantic_core
from pydantic import TypeAdapter

from sekisho.text import clip, valid_text
from sekisho.transcript import File, Record, ToolResult

MAX_KEPT_CHARS = 10_000_000
DONE = "Done."


class Content(Record, frozen=True):
    """A result spelled out. A tool can return one, or any object whose `to_content()` does."""

    text: str
    files: tuple[File, ...] = ()
    failed: bool = False

    def to_content(self) -> "Content":
        return self


def render(value: Any, returns: Any, result: ToolResult, max_chars: int) -> ToolResult:
    """Fill in a result from a returned value."""
    if value is None and returns is type(None):  # Elsewhere None means "not found", which null says better.
        value = DONE
    if isinstance(value, File):
        value = Content(f"File: {value.name}", (value,))
    if isinstance(value, str):
        return with_text(result, value, max_chars)
    if hasattr(value, "to_content"):
        content: Content = value.to_content()
        result = result.replace(files=tuple(content.files), status="error" if content.failed else result.status)
        if result.parent:  # Only code needs the value back, and code makes inner calls.
            result = result.replace(value=msgspec.to_builtins(value, enc_hook=_jsonable))
        return with_text(result, content.text, max_chars)
    text = pydantic_core.to_json(value, fallback=_fallback, bytes_mode="base64", inf_nan_mode="strings").decode()
    return with_text(result.replace(is_json=len(text) <= MAX_KEPT_CHARS), text, max_chars)


def with_text(result: ToolResult, text: str, max_chars: int) -> ToolResult:
    text = valid_text(clip(text, MAX_KEPT_CHARS))
    return result.replace(text=clip(text, max_chars), whole=text if len(text) > max_chars else "")


def restore(result: ToolResult, returns: Any = Any) -> Any:
    """A result as the type that its tool declares or, where it is not of that type, as JSON data or text.

    Code gets this on the first attempt as well as after a resume, so that it behaves the same both times.
    """
    text = result.whole or result.text
    if returns is type(None) and text == DONE:
        return None
    if result.value is not None:
        with contextlib.suppress(msgspec.ValidationError, TypeError):
            return msgspec.convert(result.value, returns)
        return result.value
    if returns is not Any:
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            adapter = _adapter(returns)
            return adapter.validate_json(text, strict=True) if result.is_json else adapter.validate_strings(text)
    return msgspec.json.decode(text) if result.is_json else text


_adapter = functools.lru_cache(maxsize=512)(TypeAdapter[Any])


def _jsonable(value: Any) -> Any:
    return pydantic_core.to_jsonable_python(value, fallback=str)


def _fallback(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)

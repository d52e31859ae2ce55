"""Turning what a tool returned into what a model reads, and back into a value for code."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
import pydantic
import pydantic_core

from sekisho.errors import RestoreError
from sekisho.text import clip, valid_text
from sekisho.tools.classes import adapter_for
from sekisho.tools.data import NoDataError, to_data
from sekisho.tools.shapes import TAG, LostError, MisfitError, Shape
from sekisho.tools.stored import Style, shape_of
from sekisho.transcript import File, Record, ToolResult

MAX_KEPT_CHARS = 10_000_000
DONE = "Done."

_UNTYPED = {TAG: "untyped"}
_IN_FILES = {TAG: "files"}  # Stands in a value for the files of its result, which are not stored a second time.
_TOO_LONG = {TAG: "lost", "why": f"its JSON has over {MAX_KEPT_CHARS:,} characters. Return it in parts, or as a File"}


class Content(Record, frozen=True):
    """A result as text and files. A tool can return one, or any object whose `to_content()` does."""

    text: str
    files: tuple[File, ...] = ()
    failed: bool = False

    def to_content(self) -> "Content":
        return self


def render(value: Any, returns: Any, result: ToolResult, max_chars: int, *, final: bool = False) -> ToolResult:
    """Fill in a result from a returned value. Raises `NoDataError` for one that would tell a model nothing.

    Code needs the value back where the call is an inner one or its tool is `final`. For those, `value` is filled in
    too, if the text is not enough to restore it from.
    """
    if value is None and returns is type(None):  # Elsewhere None means "not found", which null says better.
        value = DONE
    if type(value) is str:
        return with_text(result, value, max_chars)
    if type(value) is int and returns in (int, Any):
        return with_text(result.replace(is_json=True), pydantic_core.to_json(value).decode(), max_chars)
    if isinstance(value, File):
        value = Content(f"File: {value.name}", (value,))
    for_code = final or bool(result.parent)
    if isinstance(value, str):
        return with_text(result, str.__str__(value), max_chars)
    if hasattr(value, "to_content"):
        content: Content = value.to_content()
        result = result.replace(files=tuple(content.files), status="error" if content.failed else result.status)
        if for_code:
            result = result.replace(value=_behind_content(value, returns, content))
        return with_text(result, content.text, max_chars)
    data = to_data(value)
    text = pydantic_core.to_json(data).decode()
    if len(text) > MAX_KEPT_CHARS:
        return with_text(result.replace(value=_TOO_LONG if for_code else None), text, max_chars)
    if for_code and returns is not Any and (record := _record(value, data, returns)) != data:
        result = result.replace(value=record)
    return with_text(result.replace(is_json=True), text, max_chars)


def _record(value: Any, data: Any, returns: Any) -> Any:
    """What is not of the declared type, such as a dict for a model, is validated into it if it can be."""
    with contextlib.suppress(MisfitError):
        return _shape(returns).dump(value if not isinstance(value, Iterator) else data)
    with contextlib.suppress(Exception):
        return shape_of(returns).dump(adapter_for(returns).validate_json(pydantic_core.to_json(data), strict=True))
    return _UNTYPED


def _behind_content(value: Any, returns: Any, content: Content) -> Any:
    if content.files and isinstance(value, Record) and getattr(value, "files", None) is content.files:
        return msgspec.to_builtins(value.replace(files=()), enc_hook=_data_or_text) | {"files": _IN_FILES}
    if isinstance(value, pydantic.BaseModel) and returns is not Any:
        return _record(value, to_data(value), returns)
    return msgspec.to_builtins(value, enc_hook=_data_or_text)


def _data_or_text(value: Any) -> Any:
    try:
        return to_data(value)
    except NoDataError:
        return value.to_content().text if hasattr(value, "to_content") else to_data([value])[0]


def with_text(result: ToolResult, text: str, max_chars: int) -> ToolResult:
    text = valid_text(clip(text, MAX_KEPT_CHARS))
    return result.replace(text=clip(text, max_chars), whole=text if len(text) > max_chars else "")


def restore(result: ToolResult, returns: Any = Any) -> Any:
    """A result as the type that its tool declares or, where it was not of that type, as JSON data or text.

    Code gets this on the first attempt as well as after a resume, so that it behaves the same both times. The one
    exception is what is never stored, such as a secret: once only the journal has the result, `RestoreError` is raised.
    """
    text = result.whole or result.text
    if result.value is None and not result.is_json and (returns is str or returns is Any):
        return text
    if returns is type(None) and text == DONE:
        return None
    try:
        if result.is_json:
            return _from_json(text, result.value, returns)
        return _from_text(text, returns) if result.value is None else _from_content(result, returns)
    except LostError as error:
        raise RestoreError(f"{result.name} ran, but its result cannot be restored: {error}.") from None


def _from_json(text: str, record: Any, returns: Any) -> Any:
    data = msgspec.json.decode(text)
    if returns is Any or record == _UNTYPED or (returns is int and type(data) is int):
        return data
    try:
        return _shape(returns).load(data if record is None else record)
    except MisfitError as error:
        if record is not None:
            raise LostError(f"its type has changed since ({error})") from None
    with contextlib.suppress(ValueError, TypeError, RuntimeError):  # Format 1 has whatever the tool returned.
        return adapter_for(returns).validate_json(text, strict=True)
    return data


def _from_text(text: str, returns: Any) -> Any:
    with contextlib.suppress(MisfitError):
        return _shape(returns).load(text)
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        return adapter_for(returns).validate_strings(text)
    return text


def _from_content(result: ToolResult, returns: Any) -> Any:
    if result.value == _TOO_LONG:
        raise LostError(_TOO_LONG["why"])
    if result.value == _UNTYPED:
        return result.whole or result.text
    if returns in (File, File | None) and len(result.files) == 1:
        return result.files[0]
    if isinstance(result.value, dict) and result.value.get("files") == _IN_FILES:
        with contextlib.suppress(msgspec.ValidationError, TypeError):
            if isinstance(record := msgspec.convert(result.value | {"files": ()}, returns), Record):
                return record.replace(files=result.files)
        result = result.replace(value=result.value | {"files": msgspec.to_builtins(list(result.files))})
    with contextlib.suppress(msgspec.ValidationError, TypeError):
        return msgspec.convert(result.value, returns)
    with contextlib.suppress(MisfitError):
        return _shape(returns).load(result.value)
    return result.value


def _shape(returns: Any) -> Shape:
    return shape_of(returns, Style(loose=True))

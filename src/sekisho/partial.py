"""A typed answer while it is still being written."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import msgspec
import pydantic_core
from typing_extensions import TypeVar

from sekisho.errors import ToolError
from sekisho.run.output import Output
from sekisho.transcript import Delta, Entry, Printed, Requested

T = TypeVar("T", default=Any, covariant=True)

GROWTH = 1.02  # The text is read again once it has grown this much, so that the time taken stays linear.


@dataclass(frozen=True)
class Partial(Generic[T]):
    """A draft of the answer. `data` is its JSON so far, and `output` is that as the answer's type, once it fits."""

    data: Any
    output: T | None = None


class PartialReader:
    """A listener that passes each event on, and after a piece of the answer also what the pieces add up to."""

    def __init__(self, output: Output, report: Callable[[Entry | Delta | Printed | Partial], None]) -> None:
        self._output, self._report = output, report
        self._start_over()

    def _start_over(self) -> None:
        self._pieces: list[str] = []
        self._length = self._read_at = 0
        self._data: Any = None

    def __call__(self, event: Entry | Delta | Printed) -> None:
        self._report(event)
        if event.parent or self._output.spec is None:
            return
        if isinstance(event, Requested):
            self._start_over()
        elif isinstance(event, Delta) and event.kind == "text":
            self._pieces.append(event.text)
            self._length += len(event.text)
            if self._length >= self._read_at * GROWTH:
                self._read_at = self._length
                self._read("".join(self._pieces))

    def _read(self, text: str) -> None:
        try:
            data = pydantic_core.from_json(re.sub(r"^[^{\[]*", "", text), allow_partial="trailing-strings")
        except ValueError:
            return
        if data and data != self._data:
            self._data, output = data, None
            with contextlib.suppress(ToolError):
                output = self._output.parse(msgspec.json.encode(data).decode())
            self._report(Partial(self._output.unwrap(data), output))

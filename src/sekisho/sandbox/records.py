"""What an engine hands back."""

import codecs
import json
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from sekisho.errors import SekishoError
from sekisho.tools import Content
from sekisho.transcript import File, Record

Status = Literal["ok", "error", "timeout", "memory"]

# The most of each part that a model is shown, in characters, so that a flood cannot push the error out of view.
SHOWN = 4000


class SandboxError(SekishoError):
    """The sandbox itself failed or cannot be set up. A fault in the program is an `Execution`, never this."""


class Execution(Record, frozen=True):
    """How a program ended.

    `value` is its last expression: JSON data where it is that, else its repr. `files` are those that it created or
    changed in its workspace. `notes` are the runtime's own remarks, such as that a session's variables were lost.
    """

    status: Status
    stdout: str = ""
    stderr: str = ""
    value: Any = None
    error: str | None = None
    files: tuple[File, ...] = ()
    notes: tuple[str, ...] = ()

    def to_content(self) -> Content:
        """What a model is shown."""
        written = "Files written: " + ", ".join(file.name for file in self.files) if self.files else ""
        shown = [shorten(part) for part in (*self._parts().values(), written) if part]
        text = "\n".join([*(shown or ["It ran, and printed nothing."]), *self.notes])
        return Content(text, self.files, self.status != "ok")

    def _parts(self) -> dict[str, str]:
        plain = self.value is None or isinstance(self.value, str)
        return {
            "stdout": self.stdout.rstrip(),
            "stderr": self.stderr.strip() and f"stderr:\n{self.stderr.rstrip()}",
            "value": (self.value or "") if plain else json.dumps(self.value, ensure_ascii=False),
            "error": self.error or "",
        }


def shorten(text: str) -> str:
    if len(text) <= SHOWN:
        return text
    return f"{text[: SHOWN // 2]}\n[... {len(text) - SHOWN:,} characters left out ...]\n{text[-SHOWN // 2 :]}"


class Guard(Record, frozen=True):
    """One protection: whether it holds for this engine on this host, by what means, and if not, what to do."""

    name: str
    in_force: bool
    detail: str
    remedy: str = ""


class Obstacle(NamedTuple):
    """Why nothing can be run, as a clause, and what to do about it."""

    reason: str
    remedy: str


class OutputBuffer:
    """One stream of a program: its beginning and its end, in bounded memory however much passes through."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._head, self._tail = bytearray(), bytearray()
        self._dropped = self._read_up_to = 0
        self.copy_to: Callable[[bytes], None] | None = None

    def add(self, data: bytes) -> None:
        if self.copy_to:
            self.copy_to(data)
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (over := len(self._tail) - self._half) > 0:
            self._dropped += over
            del self._tail[:over]

    def unread_text(self) -> str:
        """What the beginning has gained since the last time, up to its last whole character."""
        text, used = codecs.utf_8_decode(bytes(self._head[self._read_up_to :]), "replace", False)
        self._read_up_to += used
        return text

    def text(self) -> str:
        gap = f"\n[... {self._dropped:,} bytes left out ...]\n".encode() if self._dropped else b""
        return (self._head + gap + self._tail).decode(errors="replace")

"""One program to run, checked before any engine sees it, and the protocol that an engine's runner keeps."""

import keyword
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import msgspec

from sekisho.sandbox.records import Execution
from sekisho.transcript import File, Printed

MAX_JOB = 64 << 20
TICK = 0.05  # how soon a runner notices `stop`
CONNECT = "<connect>"  # a waiting connection appears as a call of this name, which no function can have

Files = Mapping[str, bytes | str] | Iterable[File | str | os.PathLike[str]]


class CallRequest(msgspec.Struct, tag="call"):
    name: str
    arguments: dict[str, Any]


class Stopped(BaseException):
    """Nobody wants the result any more."""


class StopSignal(threading.Event):
    """Set, from any thread, to stop a program."""

    by_ctrl_c = False  # then the program is interrupted rather than killed

    def check(self) -> None:
        if self.is_set():
            raise Stopped


class OutputRelay:
    """Tells a listener what a program prints. The pieces of a stream add up to what its `Execution` has."""

    def __init__(self, listener: Callable[[Printed], object] | None = None) -> None:
        self.listener = listener
        self._told = {"stdout": 0, "stderr": 0}

    def tell(self, stream: Literal["stdout", "stderr"], text: str) -> None:
        if text and self.listener:
            self._told[stream] += len(text)
            self.listener(Printed(text, stream))

    def finish(self, execution: Execution) -> None:
        """Tell the rest: the end of a flood, or all that a remote engine returned."""
        self.tell("stdout", execution.stdout[self._told["stdout"] :])
        self.tell("stderr", execution.stderr[self._told["stderr"] :])


@dataclass
class SandboxJob:
    code: str
    inputs: dict[str, Any]
    files: tuple[File, ...] = ()
    last: bool = False  # nothing follows in this session
    tools: dict[str, dict[str, Any]] = field(default_factory=dict)
    stop: StopSignal = field(default_factory=StopSignal)
    removed: Collection[str] = ()  # the engine's files that its thread has deleted
    output: OutputRelay = field(default_factory=OutputRelay)
    for_model: bool = False  # a model sees only part of a long output, so the whole is kept in a file


class BlockedProgram(Protocol):
    """A program that waits for the answer to a tool call. The wait does not count against its timeout."""

    call: CallRequest

    def answer(self, reply: dict[str, Any], /) -> "Execution | BlockedProgram":
        """Let it go on, as `SessionRunner.run` does."""

    def pause(self) -> None:
        """The answer will be long in coming, and may never come."""

    def resume(self) -> bool:
        """End the pause. False if the program did not survive it."""


class SessionRunner(Protocol):
    """What stands behind one session. It is called by one thread at a time."""

    def run(self, job: SandboxJob) -> Execution | BlockedProgram:
        """Block until the program ends or calls a tool. If anything is raised, the program has been stopped.

        An earlier program that is still blocked is given up.
        """

    def reset(self) -> None:
        """Where a program can be blocked, end it and forget the variables. The files remain."""

    def suspend(self) -> None:
        """Where a program can be blocked, pause it."""

    def close(self) -> None:
        """Release everything. This may be called twice."""


@runtime_checkable
class LastingRunner(SessionRunner, Protocol):
    """A runner whose files can be carried over to another session. After `close`, it starts afresh."""

    def checkpoint(self, returned: Iterable[File]) -> tuple[tuple[File, ...], tuple[str, ...]]:
        """The files written and the names removed since the last time, given those that a program just returned."""


def new_job(code: str, inputs: Mapping[str, Any] | None, files: Files, *, last: bool = False) -> SandboxJob:
    if not isinstance(code, str):
        raise TypeError(f"The code must be a str, not {type(code).__name__}.")
    checked = {name: _input(name, value) for name, value in (inputs or {}).items()}
    if len(code) + sum(map(len, checked.values())) > MAX_JOB:
        raise ValueError(f"The code and its inputs exceed {MAX_JOB >> 20} MB. Pass large data in files=.")
    # An editor's byte order mark is no part of the program, and a lone surrogate cannot be sent as it is.
    code = code.removeprefix("\ufeff").encode(errors="backslashreplace").decode()
    return SandboxJob(
        code, {name: msgspec.json.decode(text) for name, text in checked.items()}, read_files(files), last
    )


def _input(name: str, value: Any) -> bytes:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"The input {name!r} cannot be a variable. Name it with letters, digits and underscores.")
    try:
        return msgspec.json.encode(value, enc_hook=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The input {name!r} is not JSON data ({error}). Convert it, or pass a file.") from None


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def read_files(files: Files) -> tuple[File, ...]:
    if isinstance(files, str | os.PathLike | File):
        files = [files]
    if isinstance(files, Mapping):
        files = [File(name, data.encode() if isinstance(data, str) else data) for name, data in files.items()]
    read = tuple(each if isinstance(each, File) else File.read(each) for each in files)
    seen = set()
    for file in read:
        path = Path(file.name)
        if not is_relative(file.name):
            raise ValueError(f"The file name {file.name!r} is not inside the workspace. Give a relative path.")
        if path in seen:
            raise ValueError(f"Two files are named {file.name!r}. Name them apart, as in files={{name: data}}.")
        seen.add(path)
    return read


def is_relative(name: str) -> bool:
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name

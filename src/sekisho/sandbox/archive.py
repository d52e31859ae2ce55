"""Output that is too long to show a model, kept in files that its next program can page through or search."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sekisho.sandbox import workspace
from sekisho.sandbox.policy import SandboxPolicy
from sekisho.sandbox.records import SHOWN, Execution, SandboxError
from sekisho.transcript import File

MAX_BYTES, IN_MEMORY = 32 << 20, 1 << 20
REMOVED = b"This output was removed, to make room for later ones.\n"


class Spool:
    """The start of a stream, up to a limit, on its way to the archive."""

    def __init__(self, limit: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115 - it lasts as long as its program
        self._room, self.is_whole = limit, True

    def add(self, data: bytes) -> None:
        kept = data[: self._room]
        self._room -= len(kept)
        try:
            self._file.write(kept)
        except (OSError, ValueError):  # the disk is full, or its program has ended
            self._room = 0
            self.is_whole = False
        self.is_whole &= len(kept) == len(data)

    def read(self) -> bytes:
        with self._file:
            self._file.seek(0)
            return self._file.read()

    def __del__(self) -> None:
        self._file.close()  # a program that was killed never gets as far as `read`


class OutputArchive:
    """It lies in the sandbox's home. It counts as written by the programs, so it takes a quarter of `disk` at most."""

    def __init__(self, home: Path, policy: SandboxPolicy) -> None:
        self._home, self._room, self._output_limit = home, policy.disk // 4, policy.output
        self._sizes: dict[str, int] = {}  # oldest first

    def new_spool(self) -> Spool:
        return Spool(min(MAX_BYTES, self._room // 4))

    def keep(self, execution: Execution, streams: dict[str, Spool]) -> Iterator[str]:
        """Store each part that is cut short, and say where."""
        for part, text in execution._parts().items():
            spool = streams.get(part)
            if not spool:
                (spool := self.new_spool()).add(text.encode(errors="replace"))
            data = spool.read()
            overflowed = part in streams and len(data) > self._output_limit
            if len(text) > SHOWN or overflowed:
                if not spool.is_whole:
                    kept = f"The start ({len(data):,} bytes)"
                else:  # A value or an error may have been shortened in the sandbox already.
                    kept = "The whole" if part in streams else "More"
                with contextlib.suppress(SandboxError):
                    path, lines = self._store(part, data), data.count(b"\n") + (not data.endswith(b"\n"))
                    yield f"{kept} of the {part} is in {path}, in {lines:,} lines. Search it, or print a page of it."

    def _store(self, part: str, data: bytes) -> Path:
        # Named by its content, so that a program which repeats itself has the same result, and is seen to be stuck.
        name = f"output/{part}-{hashlib.sha256(data).hexdigest()[:8]}.txt"
        self._sizes.pop(name, None)
        while sum(self._sizes.values()) + len(data) > self._room:
            del self._sizes[oldest := next(iter(self._sizes))]
            workspace.put(self._home, [File(oldest, REMOVED)])
        workspace.put(self._home, [File(name, data)])
        self._sizes[name] = len(data)
        return self._home / name

"""The engine's process, as its callers see it."""

import asyncio
import contextlib
import itertools
import json
import queue
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from sekisho import forks
from sekisho.models.errors import ContextLengthError, ModelError
from sekisho.models.local import capacity, child
from sekisho.models.local.worker import FULL
from sekisho.transcript import Record

_LONGEST_TOKEN = 128  # In characters. It lets a huge prompt be refused without being tokenised.
_MOST_KEPT_TOKENS = 20_480
_SILENCE = 600  # Ticks. Reading a prompt may take one more for each of its tokens.
_LOADING = child.Activity("loading", _SILENCE)
_WRITING = child.Activity("writing a reply", _SILENCE)


class Job(Record, frozen=True):
    """Text to continue."""

    prompt: str
    window: int
    max_tokens: int
    temperature: float
    grammar: str | None


class End(Record, frozen=True):
    input_tokens: int
    output_tokens: int
    cut_off: bool


class GrammarError(ModelError):
    """The engine cannot compile a job's grammar."""


class InferenceEngine:
    """One loaded model, for any number of threads and event loops. It starts again if its process has died."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ids = itertools.count()
        self._supervisor = forks.PerProcess(lambda: _Supervisor(folder))

    async def generate(self, job: Job, take: Callable[[str], bool]) -> End:
        """Give `take` the text of each token, for as long as it returns True. Cancelling stops the job."""
        _check_size(len(job.prompt) // _LONGEST_TOKEN, job.window)
        while (end := await self._attempt(job, take)) is None:
            pass
        return end

    async def _attempt(self, job: Job, take: Callable[[str], bool]) -> End | None:
        """None if the process retired before the job's turn came."""
        loop, number = asyncio.get_running_loop(), next(self._ids)
        inbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        process = self._supervisor.get().running()
        process.start(number, job, lambda message: loop.call_soon_threadsafe(inbox.put_nowait, message))
        size = tokens = 0
        try:
            while True:
                match await inbox.get():
                    case {"size": size}:
                        _check_size(size, job.window)
                    case {"text": text}:
                        tokens += 1
                        if not take(text):
                            return End(size, tokens, cut_off=False)
                    case {"finish": finish, "tokens": tokens}:
                        return End(size, tokens, cut_off=finish == "length")
                    case {"retired": True}:
                        return None
                    case {"error": error}:
                        kind = GrammarError if not tokens and "grammar" in error.lower() else ModelError
                        raise kind(f"The embedded model in {self._folder} failed: {error}")
        finally:
            process.stop(number)


class _Supervisor:
    """Keeps one worker running. Each process has its own, since a fork gets the pipes but not their threads."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._process: _Process | None = None

    def running(self) -> "_Process":
        with self._lock:
            if self._process is None or not self._process.usable:
                self._process = _Process(self._folder)
                weakref.finalize(self, forks.in_this_process(self._process.kill))
            return self._process


def _check_size(tokens: int, window: int) -> None:
    if tokens >= window:
        raise ContextLengthError(
            f"The prompt has at least {tokens:,} tokens, and the model holds {window:,} with its reply. "
            "Shorten it, or give the agent a context policy."
        )


def _reading(tokens: int) -> child.Activity:
    return child.Activity(f"reading a prompt of {tokens:,} tokens", _SILENCE + tokens)


def _tokens_to_keep(folder: Path) -> int:
    """How much the engine may keep of what it has read: no more than fills half of the memory that it leaves free."""
    needed = capacity.memory_to_run(sum(file.stat().st_size for file in folder.glob("*.uqff")))
    try:
        capacity.check_memory(needed)
    except ModelError as error:
        raise ModelError(f"Cannot load the model in {folder}: {error}") from None
    config = json.loads((folder / "config.json").read_bytes())
    heads = config.get("num_attention_heads", 1)
    width = config.get("hidden_size", 1) / heads * (config.get("num_key_value_heads") or heads)
    bytes_per_token = 2 * 2 * width * config.get("num_hidden_layers", 1)  # Keys and values, as 16-bit floats.
    return int(min(_MOST_KEPT_TOKENS, max(1, (capacity.free_memory() - needed) / 2 / bytes_per_token)))


class _Process:
    """A running `worker.py`. Threads serve its pipes, so that no caller waits on one."""

    def __init__(self, folder: Path) -> None:
        may_keep = _tokens_to_keep(folder)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed when the process has ended)
        self._child = child.start("worker.py", folder, may_keep, stdin=subprocess.PIPE, stderr=self._log.fileno())
        self._watchdog, self._activity = child.Watchdog(self._child), _LOADING
        self._outbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._listeners: dict[int, Callable[[dict[str, Any]], object]] = {}
        self._ending: dict[str, Any] = {}
        for work in (self._write, self._read, self._watch):
            threading.Thread(target=work, name="sekisho-local", daemon=True).start()

    @property
    def usable(self) -> bool:
        return not self._ending

    def start(self, number: int, job: Job, listener: Callable[[dict[str, Any]], object]) -> None:
        self._listeners[number] = listener
        self._outbox.put({"id": number, **msgspec.structs.asdict(job)})
        if self._ending:
            self._deliver({"id": number, **self._ending})

    def stop(self, number: int) -> None:
        del self._listeners[number]
        self._outbox.put({"id": number})

    def kill(self) -> None:
        if self.usable:
            self._child.kill()

    def _write(self) -> None:
        assert self._child.stdin
        with contextlib.suppress(OSError), self._child.stdin as pipe:  # `_read` reports a process that has died.
            while (message := self._outbox.get()) is not None:
                pipe.write(json.dumps(message).encode() + b"\n")
                pipe.flush()

    def _watch(self) -> None:
        while self.usable:
            time.sleep(child.TICK)
            if self._listeners:
                self._watchdog.tick(self._activity)

    def _read(self) -> None:
        assert self._child.stdout
        with self._child.stdout as pipe, self._log as log:
            for line in pipe:
                if line.endswith(b"\n"):
                    message = json.loads(line)
                    self._activity = _reading(message["size"]) if "size" in message else _WRITING
                    self._watchdog.note_progress()
                    self._deliver(message)
            code = self._child.wait()
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        complaint = last_words and f"{last_words} (Delete that folder to have it made again.)"
        self._ending = {"retired": code == FULL, "error": self._watchdog.failure or complaint or child.sudden_end(code)}
        self._outbox.put(None)
        for number in list(self._listeners):
            self._deliver({"id": number, **self._ending})

    def _deliver(self, message: dict[str, Any]) -> None:
        if listener := self._listeners.get(message["id"]):
            with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
                listener(message)

"""The portable worker's loop. This file is sent as text, and runs inside WebAssembly."""

import asyncio
import contextlib
import io
import json
import os
import random
import sys
import time
import types
from collections.abc import Awaitable, Callable, Iterator
from typing import Any


class SleepingSelector:
    """A selector for a loop that has only timers."""

    def select(self, timeout: float | None) -> list[Any]:
        time.sleep(1 if timeout is None else timeout)
        return []


class TimerLoop(asyncio.BaseEventLoop):
    """The usual loop needs a socket pair, which WebAssembly lacks."""

    _selector = SleepingSelector()

    def _process_events(self, events: list[Any]) -> None:
        pass

    def _write_to_self(self) -> None:
        pass


class WholeWriter(io.FileIO):
    """WASI takes 64 KB at a time, and a text stream would drop the rest of a write."""

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:
            rest = rest[super().write(rest) :]
        return len(data)


class MailChannel:
    def __init__(self, mark: str, nap: float) -> None:
        self._mark, self._nap = mark, nap
        self.sent = 0
        self._encode, self._decode = json.JSONEncoder().encode, json.JSONDecoder().decode

    def send(self, message: dict[str, Any]) -> None:
        self.sent += 1
        # The mark on stderr tells the host that the output before it is whole.
        for descriptor, report in (2, ""), (1, self._encode(message)):
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(f"\n{self._mark}{report}\n".encode())

    def receive(self) -> Any:
        pause = 0.001
        while not os.path.exists(path := f"/.mail/{self.sent}"):
            pause = min(pause * 1.2, 0.05)
            time.sleep(self._nap if os.path.exists("/.mail/frozen") else pause)
        with open(path, encoding="utf-8") as file:
            return self._decode(file.read())

    def ask(self, message: dict[str, Any]) -> Any:
        self.send(message)
        return self.receive()


async def serve(
    cell_source: str,
    mark: str,
    nap: float,
    workspace: str,
    env: dict[str, str],
    arrival: Callable[..., Awaitable[None]],
) -> None:
    os.chdir(workspace)
    os.environ.update(env)
    _freshen()
    cell = types.ModuleType("_sekisho_cell")
    exec(compile(cell_source, "<sekisho>", "exec"), vars(cell))
    channel, eryx_main = MailChannel(mark, nap), sys.modules["__main__"]
    notebook = cell.Notebook(channel.ask)
    main, sys.modules["__main__"] = sys.modules["__main__"], eryx_main
    outcome = {"type": "ready"}
    while True:
        channel.send(outcome)
        await arrival(number=channel.sent)
        with _as_a_script(main):
            outcome = notebook.run(channel.receive())


@contextlib.contextmanager
def _as_a_script(main: types.ModuleType) -> Iterator[None]:
    """Step out of eryx's module and event loop, so that the program can have its own."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    outer, sys.modules["__main__"] = sys.modules["__main__"], main
    asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    yield
    asyncio._set_running_loop(loop)
    asyncio._enter_task(loop, task)
    sys.modules["__main__"] = outer


def _freshen() -> None:
    for name, descriptor in ("stdout", 1), ("stderr", 2):  # eryx's own streams would keep all that is printed
        raw = WholeWriter(descriptor, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
    sys.path.insert(0, os.getcwd())
    sys.dont_write_bytecode = True
    sys.set_int_max_str_digits(0)
    random.seed()  # every guest starts from one snapshot
    for module in asyncio, asyncio.events:
        vars(module)["new_event_loop"] = TimerLoop

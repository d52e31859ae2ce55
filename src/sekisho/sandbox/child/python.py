"""The Python worker's loop."""

import contextlib
import io
import os
import signal
import sys
import threading
from typing import Any

from . import libraries
from .cell import Notebook, ToolError
from .channel import Channel


def serve(channel: Channel) -> None:
    _freshen()
    pid = os.getpid()
    turn = threading.Lock()  # held between jobs too, so a thread left running cannot call a tool out of turn
    main_thread, interruptible = threading.current_thread(), False

    def on_ctrl_c(*_: object) -> None:
        """Raise only in a program's own code: between programs, or in a tool call, it would break the channel."""
        if interruptible:
            notebook.interrupted = True
            raise KeyboardInterrupt

    def ask(message: dict[str, Any]) -> dict[str, Any]:
        nonlocal interruptible
        if os.getpid() != pid:
            raise ToolError("Tools cannot be called from a child process.")
        with turn:
            if threading.current_thread() is not main_thread:
                return channel.ask(message)
            before, interruptible = interruptible, False
            answer = channel.ask(message)
            interruptible = before
            return answer

    notebook = Notebook(ask)
    signal.signal(signal.SIGINT, on_ctrl_c)
    outcome: dict[str, Any] = {"type": "ready"}
    while True:
        job = ask(outcome)
        earlier_threads = set(threading.enumerate())
        interruptible = True
        outcome = notebook.run(job)
        interruptible = False
        del job
        if os.getpid() != pid:  # the program forked, and its child ran to the end
            os._exit(0)
        if notebook.interrupted:  # or its threads would go on calling tools in the next program's name
            for thread in set(threading.enumerate()) - earlier_threads:
                thread.join()
        if "matplotlib.pyplot" in sys.modules:
            _save_charts()


def _save_charts() -> None:
    try:
        if sys.modules["matplotlib.pyplot"].get_fignums():
            from . import charts

            charts.show()
    except Exception as error:
        with contextlib.suppress(OSError):
            os.write(2, f"A chart could not be saved: {error}\n".encode(errors="replace"))


def _freshen() -> None:
    """Undo what every child of one server would otherwise share."""
    # Unbuffered, so that what was printed survives a kill.
    for name, descriptor in ("stdout", 1), ("stderr", 2):
        raw = io.FileIO(descriptor, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
    libraries.adapt_on_import()
    sys.argv = ["<code>"]
    sys.path.insert(0, os.getcwd())
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)  # the timeout covers what this limit is for
    threading.stack_size(2 << 20)  # stacks count against RLIMIT_DATA
    if random := sys.modules.get("numpy.random"):
        random.seed(memoryview(os.urandom(32)).cast("I"))  # left to find its own, it copies more pages

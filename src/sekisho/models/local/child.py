"""Running this package's scripts as child processes, and ending one that has stalled.

In a process of its own, the engine cannot write to the user's terminal, hold the GIL or take the program down with
it. It can be killed, and its memory is given back. The scripts import nothing from Sekisho, so that they start fast.
"""

import contextlib
import logging
import os
import subprocess
import sys
import weakref
from pathlib import Path

from sekisho import forks
from sekisho.errors import require
from sekisho.models.errors import ModelError
from sekisho.transcript import Record

TICK = 1.0  # In seconds. Waits are counted in ticks, so the time that a machine spends asleep does not count.
NOTICE_EVERY = 30
_SIGN_OF_WORK = 0.5  # Seconds of CPU. Threads that only wait use a little too.


class Activity(Record, frozen=True):
    """What a child is doing, and for how many ticks it may do it: in all, and without using the CPU."""

    doing: str
    limit: float = 1800
    idle_limit: float = 60
    remedy: str = "Try again. If it stalls again, name another model or quantization."
    shows_progress: bool = False


class Watchdog:
    """Tells the user about a long wait, and kills a child that will never finish."""

    def __init__(self, child: "subprocess.Popen[bytes]") -> None:
        self._child, self._psutil = child, require("psutil", "local")
        self._waited = self._idle = 0
        self._cpu = 0.0
        self.failure = ""  # Why the child was killed.

    def note_progress(self) -> None:
        self._waited = self._idle = 0

    def tick(self, activity: Activity) -> None:
        self._waited += 1
        self._idle = 0 if self._has_worked() else self._idle + 1
        if self._idle >= activity.idle_limit:
            self._kill(activity, f"did no work for {self._idle * TICK:.0f} s")
        elif self._waited >= activity.limit:
            self._kill(activity, f"made no progress for {self._waited * TICK:.0f} s")
        elif self._waited % NOTICE_EVERY == 0 and not activity.shows_progress:
            notice = "The embedded model is still %s (%.0f s)."
            logging.getLogger("sekisho").warning(notice, activity.doing, self._waited * TICK)

    def _has_worked(self) -> bool:
        with contextlib.suppress(self._psutil.Error):  # It has just ended.
            times = self._psutil.Process(self._child.pid).cpu_times()
            if times.user + times.system - self._cpu >= _SIGN_OF_WORK * TICK:
                self._cpu = times.user + times.system
                return True
        return False

    def _kill(self, activity: Activity, symptom: str) -> None:
        self.failure = f"it stalled while {activity.doing}: its process {symptom}, and was ended. {activity.remedy}"
        self._child.kill()


def start(script: str, *arguments: object, stdin: int, stderr: int | None = None) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-X", "utf8", str(Path(__file__).with_name(script)), *map(str, arguments)]
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "RUST_LOG": "off", "RUST_BACKTRACE": "0"}
    return forks.popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, env=environment)


def run(activity: Activity, script: str, *arguments: object) -> str:
    """What a script printed. If it fails, that is its reason."""
    with start(script, *arguments, stdin=subprocess.DEVNULL) as child:
        # Also at exit, which does not wait for this thread.
        kill, output = weakref.finalize(child, forks.in_this_process(child.kill)), None
        try:
            watchdog = Watchdog(child)
            while output is None:
                try:
                    output = child.communicate(timeout=TICK)[0].decode(errors="replace").strip()
                except subprocess.TimeoutExpired:
                    watchdog.tick(activity)
        finally:
            kill()
    if child.returncode:
        raise ModelError(watchdog.failure or output or sudden_end(child.returncode))
    return output


def sudden_end(exit_code: int) -> str:
    return f"its process ended with code {exit_code}. If memory ran out, name a smaller model."

"""The portable tier's process: it holds one WebAssembly interpreter, and is what the host kills.

The guest prints straight to this process's stdout and stderr, so its reports travel among the output, on lines that
start with a mark. It has no stdin, and eryx's callbacks must be awaited while a tool is a plain call. So the host's
messages are left for it as numbered files, in a folder that it can only read.
"""

import importlib
import json
import os
import site
import sys
import threading
from pathlib import Path, PurePath
from typing import Any

from . import meters
from .plan import EXITS, FREEZE, NAP_SECONDS, THAW, SandboxPlan
from .scratch import remove

# What eryx itself may use. It keeps all that is printed through its own streams, which a guest can still reach.
OVERHEAD = 512 << 20


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir()
        self._count = 0
        self._changed = threading.Condition()
        self._frozen = False

    def deliver(self, message: bytes) -> None:
        (self.folder / str(self._count)).unlink(missing_ok=True)
        (draft := self.folder / "draft").write_bytes(message)
        with self._changed:
            self._count += 1
            draft.rename(self.folder / str(self._count))
            self._changed.notify_all()

    def freeze(self, frozen: bool) -> None:
        if frozen:
            (self.folder / "frozen").touch()
        else:
            (self.folder / "frozen").unlink(missing_ok=True)
        with self._changed:
            self._frozen = frozen
            self._changed.notify_all()

    def rest(self) -> None:
        """Wait between two checks of the limits: for longer, while nothing should be running."""
        with self._changed:
            self._changed.wait(1 if self._frozen else 0.05)

    def arrival(self, number: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._count >= number)


def main(*user_site: str) -> None:
    for folder in user_site:
        site.addsitedir(folder)
    mark, network, fields = json.loads(sys.stdin.buffer.readline())
    plan = SandboxPlan(*fields)
    mailbox = Mailbox(Path(plan.scratch, mark))
    threading.Thread(target=_listen, args=[plan, mailbox], daemon=True).start()
    sandbox = _sandbox(plan, network, mailbox)
    threading.Thread(target=_watch, args=[plan, meters.DiskMeter(plan), mailbox], daemon=True).start()
    here = Path(__file__).parent
    cell, guest = ((here / name).read_text("utf-8") for name in ("cell.py", "guest.py"))
    settings = cell, mark, NAP_SECONDS, _inside(plan.workspace), plan.env
    try:
        sandbox.execute(f"{guest}\nawait serve(*{settings!a}, arrival)")
    except Exception as error:  # a trap, such as an overflow of the C stack
        print(str(error).partition("\n")[0][:500], file=sys.stderr, flush=True)
    os._exit(1)


def _sandbox(plan: SandboxPlan, network: bool, mailbox: Mailbox) -> Any:
    eryx = importlib.import_module("eryx")
    limits = eryx.ResourceLimits.unlimited()  # the host keeps the time
    limits.max_memory_bytes = min(plan.memory + (32 << 20), 1 << 32)  # the interpreter's own image comes on top
    limits.max_vfs_bytes = 1 << 20
    volumes = [(path, _inside(path), path in plan.read) for path in plan.read + plan.write]
    return eryx.Sandbox(
        resource_limits=limits,
        network=eryx.NetConfig.permissive() if network else None,
        callbacks=[{"name": "arrival", "fn": mailbox.arrival}],
        volumes=[*volumes, (os.path.join(plan.scratch, "home"), "/tmp", False), (str(mailbox.folder), "/.mail", True)],
    )


def _inside(path: str) -> str:
    """The guest's name for a host path: the same, but that C:\\data becomes /C/data."""
    drive = PurePath(path).drive
    return ("/" + drive.strip(":\\") if drive else "") + PurePath(path[len(drive) :]).as_posix()


def _listen(plan: SandboxPlan, mailbox: Mailbox) -> None:
    for line in sys.stdin.buffer:
        if (word := line.rstrip()) in (FREEZE, THAW):
            mailbox.freeze(word == FREEZE)
        else:
            mailbox.deliver(line)
    remove(plan.scratch)  # the host has died
    os._exit(0)


def _watch(plan: SandboxPlan, disk: meters.DiskMeter, mailbox: Mailbox) -> None:
    while True:
        if disk.exceeded([os.getpid()]):
            os._exit(EXITS["disk"])
        if _peak_memory() > plan.memory + OVERHEAD:
            os._exit(EXITS["memory"])
        mailbox.rest()


def _peak_memory() -> int:
    if sys.platform == "win32":
        return 0
    if sys.platform == "linux":  # there, the figure below starts at the host's own
        return meters.resident("self")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

"""The warden: the one process that outlives the program, and makes sure that nothing else does."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import time

from . import meters, namespaces, worker
from .kernel import PR_SET_CHILD_SUBREAPER, prctl, syscall
from .plan import FREEZE, INTERRUPT, KEEP, THAW, THREADS_PER_PROCESS, WAKE, ConfinementProfile, SandboxPlan
from .scratch import remove

ALERT_MS, IDLE_MS = 20, 1000
ALERT_FOR = 1.5
SIGNALS = {FREEZE: signal.SIGSTOP, THAW: signal.SIGCONT, INTERRUPT: signal.SIGINT}
# How compiled libraries die when they are refused memory.
CRASHES = (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS)


def main(profile: ConfinementProfile, leash: socket.socket, control: list[int]) -> None:
    if profile.namespaces:
        namespaces.become_init()
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 receives only the signals it has handlers for
    if (pid := os.fork()) == 0:
        leash.close()
        worker.main(profile, control)
    for descriptor in control:
        os.close(descriptor)
    try:
        size = int.from_bytes(leash.recv(4, socket.MSG_WAITALL), "big")
        plan = SandboxPlan(*json.loads(leash.recv(size, socket.MSG_WAITALL)))
        verdict = watch(pid, plan, meters.DiskMeter(plan), leash)
    finally:
        kill_all()
    last_command = b""
    with contextlib.suppress(OSError):
        leash.send(json.dumps(verdict).encode())
        while more := leash.recv(4096):  # the host may still want the files
            last_command = more
    if not last_command.endswith(KEEP):
        remove(plan.scratch)
    leash.close()
    os._exit(0)


def watch(pid: int, plan: SandboxPlan, disk: meters.DiskMeter, leash: socket.socket) -> str | int:
    """Wait for the end. Returns the name of the limit that was passed, or the worker's exit code."""
    events = select.poll()
    events.register(leash, select.POLLIN)
    with contextlib.suppress(OSError):  # an image may lack libseccomp, and then the next look finds the worker gone
        events.register(syscall("pidfd_open", pid, 0), select.POLLIN)
    inherited, inherited_data = meters.resident("self"), meters.data_segment()
    allocated, is_python = 0, not plan.command  # only Python has an rlimit on its data segment
    alert_until, last_cpu = time.monotonic() + ALERT_FOR, 0
    while True:
        ready = dict(events.poll(ALERT_MS if time.monotonic() < alert_until else IDLE_MS))
        if leash.fileno() in ready and not _follow_commands(leash):
            return "released"
        if (code := reap().get(pid)) is not None:
            # The allocation that failed cannot be seen. A buffer that doubles fails from about half of the limit on.
            crashed_near_limit = code in CRASHES and allocated > plan.memory * 0.4
            return "crashed near memory" if crashed_near_limit else code
        family = meters.descendants(plan.processes + 1)
        # The worker is the first, under its id in the host's /proc. While it is dying, it shows no size.
        if is_python and family and (data := meters.data_segment(family[0])):
            allocated = data - inherited_data
        threads, cpu = meters.activity(family)
        if len(family) > plan.processes or threads > plan.processes * THREADS_PER_PROCESS:
            return "processes"
        if meters.memory_exceeds(family, plan.memory + inherited):
            return "memory"
        if disk.exceeded(family):
            return "disk"
        if meters.unpinned(plan.pins):
            return "unpinned"
        if ready or cpu != last_cpu:
            alert_until, last_cpu = time.monotonic() + ALERT_FOR, cpu


def _follow_commands(leash: socket.socket) -> bool:
    """Carry out what the host has sent. False if it has closed the leash or asked for a kill."""
    try:
        commands = [bytes([command]) for command in leash.recv(4096)]
    except OSError:
        return False
    for command in commands:
        if command in SIGNALS:
            _signal_all(SIGNALS[command])
        elif command != WAKE:
            return False
    return bool(commands)


def _signal_all(number: int) -> None:
    # As process 1, "everyone" is exactly the sandbox.
    for pid in [-1] if os.getpid() == 1 else meters.descendants(1 << 22):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def reap() -> dict[int, int]:
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def kill_all() -> None:
    """Orphans come to the warden however they detached, so it is done when it has no children."""
    with contextlib.suppress(ChildProcessError):
        while True:
            _signal_all(signal.SIGKILL)
            if os.getpid() == 1:
                os.wait()
            elif not os.waitpid(-1, os.WNOHANG)[0]:  # a wait could hang on a child that the walk missed
                time.sleep(0.0005)
            reap()

"""Process 1 of a container: the same warden and worker as on the native tier, with a link in place of descriptors.

It runs on the image's Python. The container is the confinement, so the worker only sets its limits.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import queue
import select
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from . import link, meters, warden, worker
from .channel import Channel
from .kernel import libc, write
from .plan import PROXY_PORT, ConfinementProfile, SandboxPlan
from .threads import start_thread

PR_SET_DUMPABLE = 4


def main() -> None:
    incoming = link.frames(sys.stdin.buffer, 1 << 31)
    profile_fields, plan_fields = json.loads(next(incoming)[2])
    profile, plan = ConfinementProfile(*profile_fields), _for_this_image(SandboxPlan(*plan_fields))
    libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # or the program, being the same user, could open this one's descriptors
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 receives only the signals it has handlers for
    pid, control, outputs = _start_worker(profile, plan)
    host, (leash, far_leash) = link.ContainerLink(_StdoutWriter().write), socket.socketpair()
    if profile.proxy:
        start_thread("link", _accept, host, socket.create_server(("127.0.0.1", PROXY_PORT)))
    start_thread("link", _listen, incoming, host, control, far_leash)
    forwarding = start_thread("link", _forward, host, *outputs)
    try:
        verdict = warden.watch(pid, plan, meters.DiskMeter(plan), leash)
    finally:
        warden.kill_all()
    forwarding.join()
    host.send(link.VERDICT, json.dumps(verdict).encode())
    os._exit(0)


def _for_this_image(plan: SandboxPlan) -> SandboxPlan:
    """The plan with what only the container knows: its command's path, its variables and its fingerprints."""
    if plan.command and not shutil.which(plan.command[0]):
        sys.exit(f"The image has no {plan.command[0]} on its PATH. Use an image that has.")
    if exposed := [path for kind, path, _ in plan.mounts if kind == "hide" and has_uncovered_spelling(path)]:
        sys.exit(f"hidden= cannot be enforced for {exposed[0]}, as its file system ignores case. Move it elsewhere.")
    return plan._replace(
        command=[shutil.which(each) or each for each in plan.command[:1]] + plan.command[1:],
        env={name: value for name, value in os.environ.items() if value} | plan.env,
        pins={path: meters.fingerprint(path) for path in plan.pins},
    )


def has_uncovered_spelling(path: str) -> bool:
    """A folder shared from macOS or Windows answers to a name in any case, while a mount may cover only one."""
    parts = path.split("/")
    for at, part in enumerate(parts):
        other = "/".join([*parts[:at], part.swapcase(), *parts[at + 1 :]])
        is_uncovered = os.path.exists(other) and not os.path.samefile(other, path)
        if is_uncovered and part.swapcase() not in os.listdir("/".join(parts[:at]) or "/"):  # else it is another file
            return True
    return False


def _start_worker(profile: ConfinementProfile, plan: SandboxPlan) -> tuple[int, socket.socket, list[int]]:
    """Its id, its channel, and the descriptors that its stdout, stderr and reports come from."""
    control, theirs = socket.socketpair()
    stdout, stderr = os.pipe(), os.pipe()
    reports = os.pipe() if profile.language == "javascript" else ()  # deno can write to a socket only asynchronously
    if (pid := os.fork()) == 0:
        nothing = os.open(os.devnull, os.O_RDONLY)
        for descriptor, stream in (nothing, 0), (stdout[1], 1), (stderr[1], 2):
            os.dup2(descriptor, stream)
        for descriptor in nothing, control.detach(), *stdout, *stderr, *reports[:1]:
            os.close(descriptor)
        _become_worker(profile, plan, [theirs.detach(), *reports[1:]])
    for descriptor in theirs.detach(), stdout[1], stderr[1], *reports[1:]:
        os.close(descriptor)
    return pid, control, [stdout[0], stderr[0], reports[0] if reports else control.fileno()]


def _become_worker(profile: ConfinementProfile, plan: SandboxPlan, control: list[int]) -> NoReturn:
    libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # so that the warden can meter it
    os.setsid()
    write("/proc/self/oom_score_adj", "1000")
    worker.limit(profile, plan)
    worker.serve(profile, plan, Channel(socket.socket(fileno=control[0])), control)


class _StdoutWriter:
    def __init__(self) -> None:
        self._turn = threading.Lock()

    def write(self, frame: bytes) -> None:
        with self._turn, contextlib.suppress(OSError):  # the host has gone, as stdin is about to show
            sys.stdout.buffer.write(frame)
            sys.stdout.buffer.flush()


def _listen(
    incoming: Iterator[tuple[int, int, bytes]], host: link.ContainerLink, control: socket.socket, leash: socket.socket
) -> None:
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()  # a worker that reads nothing must not hold up the leash
    start_thread("link", _feed, jobs, control)
    with leash:
        for kind, number, data in incoming:
            if kind == link.JOB:
                jobs.put(data)
            elif kind == link.LEASH:
                leash.sendall(data)
            else:
                host.deliver(kind, number, data)


def _feed(jobs: queue.SimpleQueue[bytes], control: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            control.sendall(jobs.get())


def _accept(host: link.ContainerLink, listener: socket.socket) -> None:
    for number in itertools.count():
        client = listener.accept()[0]
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host.carry(number, client, announce=True)


def _forward(host: link.ContainerLink, stdout: int, stderr: int, reports: int) -> None:
    """Until all three have ended. The worker prints before it reports, and the host hears of it in that order."""
    kinds = {stdout: link.STDOUT, stderr: link.STDERR, reports: link.REPORT}
    while kinds:
        select.select(list(kinds), [], [])
        has_report = reports in kinds and bool(select.select([reports], [], [], 0)[0])
        printed = select.select([each for each in kinds if each != reports], [], [], 0)[0]
        for source in printed + [reports] * has_report:
            data = b""
            with contextlib.suppress(OSError):
                data = os.read(source, 1 << 20)  # the most that a pipe can be made to hold
            host.send(kinds[source] if data else kinds.pop(source), data)

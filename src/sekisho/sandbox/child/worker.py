"""The worker: it confines itself, and only then reads a program."""

import os
import resource
import signal
import socket
from typing import NoReturn

from . import landlock, meters, namespaces, python, seccomp, shell
from .channel import Channel
from .kernel import PR_SET_PDEATHSIG, drop_capabilities, prctl, write
from .plan import DEVICES, GROUPS, HOSTS, PROXY_PORT, THREADS_PER_PROCESS, USERS, ConfinementProfile, SandboxPlan

OPEN_FILES = 1024


def main(profile: ConfinementProfile, control: list[int]) -> NoReturn:
    prepare(profile)
    channel = Channel(socket.socket(fileno=control[0]))
    if profile.proxy:
        channel.hand_over(socket.create_server(("127.0.0.1", PROXY_PORT)))
    plan = SandboxPlan(*channel.receive())
    confine(profile, plan)
    serve(profile, plan, channel, control)


def serve(profile: ConfinementProfile, plan: SandboxPlan, channel: Channel, control: list[int]) -> NoReturn:
    """Run programs. The process is confined by now, here or by its container."""
    os.chdir(plan.workspace)
    os.environ.clear()
    os.environ.update(plan.env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if profile.language == "javascript":
        jobs, reports = control
        os.dup2(jobs, 0)
        os.dup2(reports, 3)
        os.closerange(4, max(control) + 1)
        os.execv(plan.command[0], plan.command)
    os.set_inheritable(control[0], False)
    if profile.language == "bash":
        shell.serve(channel, plan.command)
    else:
        python.serve(channel)
    os._exit(0)


def prepare(profile: ConfinementProfile) -> None:
    """All that needs no plan, and so can be done before anyone is waiting."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setsid()
    write("/proc/self/oom_score_adj", "1000")
    if profile.namespaces:
        namespaces.isolate(profile.network)
    else:
        seccomp.denylist(profile)  # compiled now, and cached for `confine`


def confine(profile: ConfinementProfile, plan: SandboxPlan) -> None:
    limit(profile, plan)
    if profile.namespaces:
        namespaces.enter(plan)
        readable, writable = ["/proc", HOSTS, USERS, GROUPS], namespaces.TEMPORARY
        writable = writable + [path for kind, path, _ in plan.mounts if kind == "memory"]
    else:
        readable, writable = ["/proc/self"], []
    drop_capabilities()
    landlock.restrict(profile, plan.read + readable, plan.write + DEVICES + writable)
    seccomp.restrict(profile)


def limit(profile: ConfinementProfile, plan: SandboxPlan) -> None:
    tasks = plan.processes * THREADS_PER_PROCESS
    if not profile.namespaces:  # then the kernel counts all of the user's tasks, so leave room for the others
        with open("/proc/loadavg", "rb") as load:
            tasks += 2 * int(load.read().split()[3].partition(b"/")[2])
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: plan.disk,
        resource.RLIMIT_NOFILE: OPEN_FILES,
        resource.RLIMIT_NPROC: tasks,
    }
    if profile.language == "python":  # a MemoryError spares the session; V8 and the JVM reserve too much for this
        limits[resource.RLIMIT_DATA] = meters.data_segment() + plan.memory
    for kind, wanted in limits.items():
        ceiling = resource.getrlimit(kind)[1]
        value = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(kind, (value, value))

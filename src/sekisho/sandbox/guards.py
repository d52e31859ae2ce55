"""The report of which protections hold on each tier. A weakened one is reported as not in force."""

import os
import sys

from sekisho.sandbox.child.plan import SIGNALS, ConfinementProfile
from sekisho.sandbox.forkserver import HostAbilities
from sekisho.sandbox.policy import SandboxPolicy
from sekisho.sandbox.records import Guard, Obstacle

ALLOW_NAMESPACES = (
    "Allow unprivileged user namespaces. On Ubuntu, give this Python an AppArmor profile with the rule 'userns,'; "
    "elsewhere, set the sysctl user.max_user_namespaces above 0. Docker's default profile forbids them."
)


def refused(reason: str, remedy: str) -> list[Guard]:
    return [Guard("confinement", False, f"Nothing will run: {reason}.", remedy)]


def unenforceable(policy: SandboxPolicy, why: str) -> Obstacle | None:
    """The obstacle, if the policy asks for something that only namespaces can enforce."""
    if not (policy.hidden or policy.hosts):
        return None
    reason = f"{'hidden=' if policy.hidden else 'network=[...]'} cannot be enforced without namespaces ({why})"
    return Obstacle(reason, f"Pass tier='container'. Or, for the native tier: {ALLOW_NAMESPACES}")


def native(language: str, policy: SandboxPolicy, profile: ConfinementProfile, host: HostAbilities) -> list[Guard]:
    memory = f"{policy.memory >> 20} MB for all processes, checked every 20 ms"
    return [
        Guard("confinement", True, f"Native tier: Landlock ABI {profile.landlock}, seccomp, no capabilities."),
        _namespaces(profile, host),
        *_grants(policy, "the system's software and this Python"),
        _network(policy, "It has only a loopback of its own." if profile.namespaces else "It cannot open one."),
        Guard("signals", True, _signals(profile)),
        _time(policy),
        Guard("memory", True, memory + (", and an rlimit on each." if language == "python" else ".")),
        _processes(policy, profile),
        Guard("disk", True, f"{policy.disk >> 20} MB: an rlimit on each file, and their total checked every 20 ms."),
        _output(policy),
        *_read_only(policy, profile.namespaces, ALLOW_NAMESPACES),
    ]


def portable(policy: SandboxPolicy) -> list[Guard]:
    return [
        Guard("confinement", True, "Portable tier: CPython in WebAssembly, with the standard library only."),
        *_grants(policy, "its own standard library"),
        _network(policy, "It cannot open one."),
        Guard("signals", True, "WebAssembly has none."),
        _time(policy),
        Guard("memory", True, f"{policy.memory >> 20} MB of WebAssembly memory."),
        Guard("processes", True, "It cannot start processes or threads."),
        Guard("disk", True, f"{policy.disk >> 20} MB, checked while the program runs."),
        _output(policy),
        *_read_only(policy, False, "Use the native tier, on Linux with user namespaces."),
    ]


def container(policy: SandboxPolicy, client: str, image: str) -> list[Guard]:
    capped = "checked every 20 ms, with a higher cap by the kernel where the engine can set one"
    return [
        Guard("confinement", True, f"Container tier: {image} under {client}, read-only, with no capabilities."),
        Guard("namespaces", True, "It sees only its own processes, its image and the paths that it was given."),
        *_grants(policy, "its image"),
        _network(policy, "It has only a loopback of its own."),
        _unix_sockets(policy),
        Guard("signals", True, "It can signal only its own processes."),
        _time(policy),
        Guard("memory", True, f"{policy.memory >> 20} MB for all processes, {capped}."),
        Guard("processes", True, f"{policy.processes}, {capped}."),
        Guard("disk", True, f"{policy.disk >> 20} MB: an rlimit on each file, and their total checked every 20 ms."),
        _output(policy),
        # Elsewhere, a shared folder ignores case, so .GIT may lead past the mounts on .git.
        *_read_only(policy, sys.platform == "linux", "Run Sekisho under Linux, in a VM or in WSL 2."),
    ]


def _unix_sockets(policy: SandboxPolicy) -> Guard:
    if policy.read or policy.writable or policy.network:
        detail = "It can connect to one that lies in a granted folder and, with network=True, to abstract ones."
        return Guard("unix sockets", False, detail, "Grant no folder that holds one, or name the socket in hidden=.")
    return Guard("unix sockets", True, "None of the host's is in view.")


def _namespaces(profile: ConfinementProfile, host: HostAbilities) -> Guard:
    if profile.namespaces:
        return Guard("namespaces", True, "It sees only its own processes and the paths that it was given.")
    detail = (
        f"Unavailable ({host.no_namespaces}). A program can learn which host paths exist, Python cannot start "
        "processes, and chmod, chown and touch succeed without changing anything."
    )
    return Guard("namespaces", False, detail, ALLOW_NAMESPACES)


def _grants(policy: SandboxPolicy, software: str) -> list[Guard]:
    read = "".join(f", {path}" for path in policy.read)
    write = "".join(f", {path}" for path in policy.write)
    files = f"Reads {software}{read}. Writes {policy.workspace or 'a temporary workspace'}{write}."
    hidden = f" It cannot open {', '.join(map(str, policy.hidden))}." if policy.hidden else ""
    return [
        Guard("files", True, files + hidden),
        Guard("environment", True, f"Of the host's variables it gets {', '.join(policy.env) or 'none'}."),
    ]


def _network(policy: SandboxPolicy, how: str) -> Guard:
    if policy.network:
        return Guard("network", False, "Granted, local services included.", "Leave out network=True.")
    if policy.hosts:
        return Guard("network", True, f"It reaches only {policy.hosts}, through a proxy outside the sandbox.")
    return Guard("network", True, f"No connection leaves the sandbox. {how}")


def _signals(profile: ConfinementProfile) -> str:
    if profile.namespaces or profile.landlock >= SIGNALS:
        return "It can signal only its own processes."
    return "It can signal only its first process, so kill and timeout fail in a shell."


def _time(policy: SandboxPolicy) -> Guard:
    return Guard("time", True, f"Killed after {policy.timeout:g} s, not counting the time spent in tools.")


def _output(policy: SandboxPolicy) -> Guard:
    return Guard("output", True, f"{policy.output >> 10} KB of each stream is kept: its beginning and its end.")


def _processes(policy: SandboxPolicy, profile: ConfinementProfile) -> Guard:
    counted = f"{policy.processes}, counted every 20 ms" if profile.fork else "It cannot start any; threads are counted"
    if profile.fork and os.getuid() == 0:
        detail = f"{counted}. The kernel's own cap does not bind root, so a burst can overshoot before it is killed."
        return Guard("processes", False, detail, "Run as an ordinary user, or in a container with a limit on pids.")
    return Guard("processes", True, f"{counted}.")


def _read_only(policy: SandboxPolicy, possible: bool, remedy: str) -> list[Guard]:
    """These matter only where a program may write to the user's own folders."""
    if not policy.writable:
        return []
    exposed = "A program can plant a git hook or change git's configuration, which your own git would then run."
    if not policy.protect_git:
        git = Guard("git", False, exposed, "Leave out protect_git=False.")
    elif possible:
        git = Guard("git", True, "Hooks and configuration are read-only; a planted repository is set aside afterwards.")
    else:
        git = Guard("git", False, exposed, remedy)
    paths = ", ".join([*map(str, policy.read_only), "this Python's own files"])
    if possible:
        return [git, Guard("read-only paths", True, f"It cannot change {paths}.")]
    return [git, Guard("read-only paths", False, f"Inside its writable folders, it can change {paths}.", remedy)]

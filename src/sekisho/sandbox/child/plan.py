"""What the host tells a sandbox about itself. Both sides import these."""

from typing import NamedTuple

DEVICES = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"]
HOSTS, USERS, GROUPS = "/etc/hosts", "/etc/passwd", "/etc/group"
TERMINALS = "/dev/pts"
PROXY_PORT = 3128  # on the sandbox's own loopback
THREADS_PER_PROCESS = 16

# A step in building a root: its kind (folder, file, link, or a memory, read, write or hide mount), path and content.
Step = tuple[str, str, str]

# The first Landlock ABI that covers each of these.
TRUNCATION, SIGNALS, UNIX_SOCKETS = 3, 6, 9

# The leash is the socket from the host to the warden, and these are its commands. When it closes, as it does if the
# host dies, the warden ends the sandbox and removes its scratch folder.
KILL = b"x"  # stop every process, then report
WAKE = b"w"  # a program is running: watch closely
FREEZE, THAW = b"f", b"t"  # the program is paused, and goes on
INTERRUPT = b"i"  # pass on a Ctrl-C
KEEP = b"k"  # the host sees to the scratch folder: leave it

# The portable tier's guest cannot block, so while it is frozen it sleeps this long between looks for a message.
NAP_SECONDS = 0.25

# How the portable tier's process says that a limit was passed.
EXITS = {"disk": 86, "memory": 87}


class ConfinementProfile(NamedTuple):
    """The shape of the confinement. It holds no user data, so the fork server may see it."""

    language: str
    landlock: int
    namespaces: bool
    fork: bool
    network: bool
    unix_sockets: bool
    proxy: bool = False


class SandboxPlan(NamedTuple):
    """The paths, variables and limits of one sandbox. They go straight to the warden and the worker.

    `pins` has a fingerprint of each read-only or hidden path. If one changes, its mount is gone and the sandbox ends.
    """

    command: list[str]
    scratch: str
    workspace: str
    read: list[str]
    write: list[str]
    mounts: list[Step]
    pins: dict[str, str]
    env: dict[str, str]
    memory: int
    disk: int
    processes: int
    started: float  # by the host's clock; files that changed earlier do not count against `disk`

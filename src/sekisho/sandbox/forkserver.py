"""The host's handle on its fork servers, and what they found this host to offer."""

import atexit
import contextlib
import errno
import io
import json
import os
import select
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sekisho import forks
from sekisho.sandbox import environment
from sekisho.sandbox.child.plan import ConfinementProfile
from sekisho.sandbox.environment import PythonEnvironment
from sekisho.sandbox.records import SandboxError

CHILD = Path(__file__).resolve().parent / "child"
START_SECONDS, LEASH_SECONDS = 120, 30

# Loads the child package under a name of its own, without the sekisho package around it.
BOOT = """
import sys
sys.path[:] = filter(None, sys.path)  # not the current folder
import importlib, types
package = sys.modules["_sekisho"] = types.ModuleType("_sekisho")
package.__path__ = [sys.argv[1]]
importlib.import_module("_sekisho." + sys.argv[2]).main(*sys.argv[3:])
"""
# A thread pool does not survive a fork, and its stacks would count against the memory limit.
PYTHON_ENV = {
    "LANG": "C.UTF-8",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # its own allocator reserves a gigabyte, which would count as used
}
# A program that runs again after a pause must go through a set in the same order. -I would ignore the seed, so -s, a
# safe path and an environment of our own making take its place.
_ISOLATED_WITH_ONE_ORDER = {"PYTHONHASHSEED": "0", "PYTHONSAFEPATH": "1"}


@dataclass(frozen=True)
class HostAbilities:
    """`landlock` is the ABI, or 0 with a `reason` and a `remedy`. `no_namespaces` is a reason too."""

    landlock: int
    no_namespaces: str = ""
    reason: str = ""
    remedy: str = ""


def command(python: PythonEnvironment, module: str, *arguments: str, isolation: str = "-I") -> list[str]:
    return [python.executable, isolation, "-X", "utf8", "-c", BOOT, str(CHILD), module, *arguments, *python.user_site]


def cache(name: str) -> Path:
    """A place for what takes seconds to make, such as matplotlib's list of fonts."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sekisho", name)


class SandboxPipes:
    """The host's ends of what joins it to one sandbox: the warden's leash, the worker's channel and its output."""

    def __init__(self, server: socket.socket, profile: ConfinementProfile) -> None:
        self.profile = profile
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            (self.leash, leash), (self.control, control) = _sockets(ours, theirs), _sockets(ours, theirs)
            (self.stdout, stdout), (self.stderr, stderr) = _pipe(ours, theirs), _pipe(ours, theirs)
            self.reports, far = self.control.fileno(), [leash.fileno(), stdout, stderr, control.fileno()]
            if profile.language == "javascript":  # deno can write to a socket only asynchronously
                self.reports, reports = _pipe(ours, theirs)
                far.append(reports)
            socket.send_fds(server, [json.dumps(profile).encode()], far)
            self.close = ours.pop_all().close
        self.leash.settimeout(LEASH_SECONDS)
        self.control.setblocking(False)

    def intact(self) -> bool:
        events = select.poll()
        events.register(self.leash, select.POLLIN)
        events.register(self.reports, select.POLLIN)
        return not events.poll(0)


class ForkServer:
    def __init__(self, python: PythonEnvironment, flavour: str) -> None:
        self._python, self._flavour = python, flavour
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket, HostAbilities] | None = None
        self._spare: SandboxPipes | None = None
        atexit.register(forks.in_this_process(self.stop))

    def abilities(self) -> HostAbilities:
        with self._lock:
            return self._ensure()[1]

    def fork(self, profile: ConfinementProfile) -> SandboxPipes:
        """A sandbox that waits for its plan. The next one is forked at once, so that nobody waits for that."""
        with self._lock:
            try:
                server, pipes, self._spare = self._ensure()[0], self._spare, None
                if pipes and not (pipes.profile == profile and pipes.intact()):
                    pipes.close()
                    pipes = None
                pipes = pipes or SandboxPipes(server, profile)
            except OSError as error:
                is_out_of_descriptors = error.errno == errno.EMFILE
                hint = " Raise the limit with ulimit -n, or keep fewer sessions." if is_out_of_descriptors else ""
                raise SandboxError(f"The sandbox could not be started: {error}.{hint}") from error
            with contextlib.suppress(OSError):
                self._spare = SandboxPipes(server, profile)
            return pipes

    def _ensure(self) -> tuple[socket.socket, HostAbilities]:
        if self._running and self._running[0].poll() is not None:
            self.stop()
        self._running = self._running or self._start()
        return self._running[1:]

    def _start(self) -> tuple["subprocess.Popen[bytes]", socket.socket, HostAbilities]:
        loader = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        with forks.postponed():
            ours, theirs = map(forks.close_on_fork, socket.socketpair(type=socket.SOCK_SEQPACKET))
        theirs.setblocking(True)  # whatever socket.setdefaulttimeout says
        with theirs:
            process = forks.popen(
                command(self._python, "server", str(theirs.fileno()), self._flavour, isolation="-s"),
                env=PYTHON_ENV
                | _ISOLATED_WITH_ONE_ORDER
                | loader
                | {"PATH": os.defpath, "MPLCONFIGDIR": str(cache("matplotlib"))},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # away from the terminal, and from its Ctrl-C
            )
        try:
            ours.settimeout(START_SECONDS)
            abilities = HostAbilities(**json.loads(ours.recv(4096)))
        except BaseException as error:
            ours.close()
            process.kill()
            said = process.communicate()[1].decode(errors="replace")[-2000:]
            if isinstance(error, OSError | ValueError):
                raise SandboxError(f"The sandbox's fork server did not start: {said or error}") from None
            raise
        assert process.stderr
        process.stderr.close()
        return process, ours, abilities

    def stop(self) -> None:
        if self._running:
            (process, connection, _), self._running = self._running, None
            connection.close()
            process.kill()
            process.wait()


_servers = forks.PerProcess[dict[tuple[PythonEnvironment, str], ForkServer]](dict)


def server(python: PythonEnvironment, flavour: Literal["plain", "data"]) -> ForkServer:
    """Each Python has two, so that plain code never waits for pandas to load, nor pays for forking it."""
    with forks.postponed():
        if (python, flavour) not in (servers := _servers.get()):
            servers[python, flavour] = ForkServer(python, flavour)
        return servers[python, flavour]


def abilities() -> HostAbilities:
    """What this host offers. SEKISHO_NAMESPACES and SEKISHO_LANDLOCK_ABI lower that, to imitate an older host."""
    if sys.platform != "linux":
        return HostAbilities(0, reason="Landlock exists only on Linux", remedy="Run under Linux, in a VM or in WSL 2.")
    found = server(environment.own(), "plain").abilities()
    if os.environ.get("SEKISHO_NAMESPACES") == "0":
        found = replace(found, no_namespaces="SEKISHO_NAMESPACES is 0")
    if ceiling := os.environ.get("SEKISHO_LANDLOCK_ABI"):
        if not ceiling.isdecimal():
            raise SandboxError(f"SEKISHO_LANDLOCK_ABI is {ceiling!r}. Set it to a whole number, or unset it.")
        found = replace(found, landlock=min(found.landlock, int(ceiling)))
    if not (found.landlock or found.reason):
        found = replace(found, reason="SEKISHO_LANDLOCK_ABI is 0", remedy="Unset it.")
    return found


def _sockets(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, socket.socket]:
    with forks.postponed():
        near, far = map(forks.close_on_fork, socket.socketpair())
    near.setblocking(True)  # whatever socket.setdefaulttimeout says
    far.setblocking(True)
    return ours.enter_context(near), theirs.enter_context(far)


def _pipe(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[int, int]:
    with forks.postponed():
        reader, writer = os.pipe()
        ours.enter_context(forks.close_on_fork(io.FileIO(reader, "r")))
        theirs.enter_context(forks.close_on_fork(io.FileIO(writer, "w")))
    os.set_blocking(reader, False)
    return reader, writer

"""Docker and podman: which of them answers, and the command that makes a container a sandbox."""

import csv
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path, PurePath, PureWindowsPath
from typing import NamedTuple

from sekisho.sandbox.child.plan import THREADS_PER_PROCESS
from sekisho.sandbox.policy import SandboxPolicy
from sekisho.sandbox.records import Obstacle

DEFAULT_IMAGE = "python:3.13"
IMAGE = re.compile(r"\w[\w./:@-]*")
ANSWER_SECONDS, MAX_ULIMIT = 30, 1 << 15
# The kernel's caps are set this far above the warden's limits, to leave room for the warden and its threads.
SPARE_MEMORY, SPARE_TASKS = 256 << 20, 600
# These are blanked, since both clients would pass on the host's values, which may hold a password.
PROXY_VARIABLES = [f"{each}_proxy" for each in ("http", "https", "ftp", "all", "no")]


class Mount(NamedTuple):
    source: str
    target: str
    writable: bool


class ContainerClient(NamedTuple):
    command: list[str]
    rootless: bool

    @property
    def user(self) -> str:
        """What a container writes must belong to the user. A rootless engine maps its root to that user."""
        return "0:0" if self.rootless or not hasattr(os, "getuid") else f"{os.getuid()}:{os.getgid()}"

    def run(self, name: str, image: str, policy: SandboxPolicy, mounts: list[Mount]) -> list[str]:
        """The command, up to the arguments of the image's Python."""
        temporary = min(policy.memory, policy.disk)
        memory = policy.memory + 2 * temporary + SPARE_MEMORY
        options = [
            *("--rm", "--interactive", f"--name={name}", "--label=sekisho", "--pull=never", "--log-driver=none"),
            *("--cap-drop=ALL", "--security-opt=no-new-privileges", f"--user={self.user}", "--read-only"),
            "--security-opt=label=disable",  # under SELinux, the other way is to relabel the user's files
            f"--network={'host' if policy.network else 'none'}",
            *(f"--memory={memory}", f"--memory-swap={memory}", f"--shm-size={temporary}"),
            f"--pids-limit={policy.processes * THREADS_PER_PROCESS + SPARE_TASKS}",
            *ulimits(),
            *([] if any(each.target == "/tmp" for each in mounts) else [f"--tmpfs=/tmp:exec,size={temporary}"]),
            *(f"--env={each}=" for name in PROXY_VARIABLES for each in (name, name.upper())),
            *(f"--mount={_mount_fields(mount)}" for mount in mounts),
            *("--no-healthcheck", "--init=false", "--workdir=/", "--entrypoint=python3"),
        ]
        return [*self.command, "run", *options, image]


def ulimits() -> list[str]:
    """Under root, podman's defaults are above what some hosts allow, and the container would not start."""
    if sys.platform != "linux":
        return []
    import resource

    options = []
    for name, kind in ("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC):
        ceiling = resource.getrlimit(kind)[1]
        most = ceiling if 0 < ceiling < MAX_ULIMIT else MAX_ULIMIT
        options.append(f"--ulimit={name}={most}:{most}")
    return options


def _mount_fields(mount: Mount) -> str:
    """Both clients read --mount as a row of CSV, so quoting keeps a comma in a path from starting a field."""
    fields = [
        "type=bind",
        f"source={mount.source}",
        f"target={mount.target}",
        *([] if mount.writable else ["readonly"]),
    ]
    csv.writer(row := io.StringIO()).writerow(fields)
    return row.getvalue().removesuffix("\r\n")


_found: dict[tuple[str, str], ContainerClient] = {}


def find(image: str) -> ContainerClient | Obstacle:
    """The first client whose engine runs and has the image. Once there is one, it is not looked for again."""
    setting = os.environ.get("SEKISHO_CONTAINER_CLIENT", "")
    found = _found.get((setting, image)) or _search(shlex.split(setting, posix=os.name == "posix"), image)
    if isinstance(found, ContainerClient):
        _found[setting, image] = found
    return found


def _search(chosen: list[str], image: str) -> ContainerClient | Obstacle:
    installed = [each for each in ([chosen] if chosen else [["docker"], ["podman"]]) if shutil.which(each[0])]
    if not installed:
        return Obstacle(f"{chosen[0] if chosen else 'docker or podman'} is not on PATH", "Install Docker or podman.")
    obstacles: list[Obstacle] = []
    for command in installed:
        runs, said = _ask(command, "info", "--format={{json .}}")
        if not runs or '"ServerErrors"' in said:
            reason = f"{command[0]} does not answer ({said.strip()[-300:]})"
            obstacles.append(Obstacle(reason, "Start Docker, or run: podman machine start"))
        elif not _ask(command, "image", "inspect", image)[0]:
            remedy = f"Run: {shlex.join([*command, 'pull', image])}"
            obstacles.insert(0, Obstacle(f"{command[0]} has no image {image}", remedy))
        else:
            return ContainerClient(command, bool(re.search(r'"rootless": ?true|name=rootless', said)))
    return obstacles[0]


def _ask(command: list[str], *arguments: str) -> tuple[bool, str]:
    try:
        done = subprocess.run(
            [*command, *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return not done.returncode, (done.stderr if done.returncode else done.stdout).decode(errors="replace")


def inside(path: PurePath | str) -> str:
    """A container's name for a host path: the same, but that C:\\data becomes /C/data."""
    path = Path(path) if isinstance(path, str) else path
    return f"/{path.as_posix().replace(':', '', 1)}" if path.drive.endswith(":") else path.as_posix()


def outside(path: str) -> str:
    return str(PureWindowsPath(f"{path[1]}:{path[2:]}")) if os.name == "nt" else path

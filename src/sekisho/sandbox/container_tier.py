"""The container tier: what a container is given."""

import os
import shutil
import time
from pathlib import Path

from sekisho.sandbox import container_client, deno, forkserver, guards, layout, native, proxy
from sekisho.sandbox.child.meters import fingerprint
from sekisho.sandbox.child.plan import USERS, ConfinementProfile, SandboxPlan
from sekisho.sandbox.container_client import ContainerClient, Mount, inside, outside
from sekisho.sandbox.container_interpreter import ContainerInterpreter, ContainerProcess
from sekisho.sandbox.interpreter import Interpreter
from sekisho.sandbox.job import SandboxJob
from sekisho.sandbox.packages import ChosenPython
from sekisho.sandbox.policy import SandboxPolicy
from sekisho.sandbox.records import Guard, Obstacle
from sekisho.sandbox.repositories import Repositories

CHILD = "/.sekisho"  # where a container finds the child package


class ContainerTier:
    def __init__(self, language: str, policy: SandboxPolicy, python: ChosenPython, image: str | None) -> None:
        self._language, self._policy, self._python = language, policy, python
        self._image = image or os.environ.get("SEKISHO_IMAGE") or container_client.DEFAULT_IMAGE
        if not isinstance(self._image, str) or not container_client.IMAGE.fullmatch(self._image):
            raise ValueError(f"image is the name of an image, such as 'python:3.13', not {self._image!r}.")

    def obstacle(self) -> Obstacle | None:
        if not self._python.is_default:
            return Obstacle("python= and packages= need the native tier", "Install the packages in your image.")
        found = container_client.find(self._image)
        return found if isinstance(found, Obstacle) else None

    def guards(self) -> list[Guard]:
        return guards.container(self._policy, self._client.command[0], self._image)

    def software(self) -> str:
        place = f"It runs on Linux, in a container of the image {self._image}, with the software of that image."
        return f"{deno.SOFTWARE} {place}" if self._language == "javascript" else place

    @property
    def _client(self) -> ContainerClient:
        found = container_client.find(self._image)
        assert isinstance(found, ContainerClient)  # there was no obstacle, and that is remembered
        return found

    def start(self, scratch: Path, root: Path, job: SandboxJob) -> Interpreter:
        policy, own = self._policy, [root, scratch / "home"]
        read_only = [*layout.host_python_files().values(), *map(str, policy.read_only)]
        repositories = Repositories(
            policy.writable if policy.protect_git else (), skip=read_only, checkout=policy.checkout
        )
        grants = layout.Grants(policy, own, [], repositories.pinned, inside)
        protected = grants.read_only + grants.hidden
        plan = SandboxPlan(
            command=self._command(own),
            scratch="",
            workspace=inside(root),
            read=grants.read,
            write=grants.write,
            mounts=grants.protections(),
            pins=dict.fromkeys(protected, ""),
            env=self._environment(inside(scratch / "home"), inside(root)),
            memory=policy.memory,
            disk=policy.disk,
            processes=policy.processes,
            started=time.time(),
        )
        profile = ConfinementProfile(
            self._language,
            landlock=0,
            namespaces=False,  # the container has its own, so the worker makes none
            fork=True,
            network=policy.network,
            unix_sockets=True,
            proxy=bool(policy.hosts),
        )
        name = f"sekisho-{os.urandom(8).hex()}"
        command = self._client.run(name, self._image, policy, [*_mounts(grants, policy, scratch), self._users(scratch)])
        command += ["-I", "-X", "utf8", "-c", forkserver.BOOT, CHILD, "contained"]
        pins = {outside(path): fingerprint(outside(path)) for path in protected}
        process = ContainerProcess(command, name, scratch)
        return ContainerInterpreter(process, (profile, plan), pins, policy, repositories)

    def _users(self, scratch: Path) -> Mount:
        """The image knows no name for the user's id, and many programs ask for one."""
        entry = f"{layout.USER}:x:{self._client.user}::{inside(scratch / 'home')}:/bin/bash\n"
        (file := scratch / "passwd").write_bytes(entry.encode())
        return Mount(str(file), USERS, writable=False)

    def _command(self, own: list[Path]) -> list[str]:
        if self._language == "javascript":
            return ["deno", *deno.arguments(self._policy, own, CHILD, inside)]
        return ["bash", "--norc"] if self._language == "bash" else []

    def _environment(self, home: str, root: str) -> dict[str, str]:
        """This is laid over the image's own."""
        base = {"HOME": home, "TMPDIR": home, "LANG": "C.UTF-8", "USER": layout.USER, "LOGNAME": layout.USER}
        for_language = native.LANGUAGE_ENV[self._language]
        return base | for_language | proxy.environment(self._policy.hosts) | self._policy.env | {"PWD": root}


def _mounts(grants: layout.Grants, policy: SandboxPolicy, scratch: Path) -> list[Mount]:
    # A copy, since Docker Desktop shares only some of the host's folders, and Sekisho may be installed in another.
    if not (child := scratch / "child").exists():
        shutil.copytree(forkserver.CHILD, child)
    steps = [*(("read", path, "") for path in grants.read), *(("write", path, "") for path in grants.write)]
    mounts = [
        Mount(_cover(scratch, outside(path)) if kind == "hide" else outside(path), path, writable=kind == "write")
        for kind, path, _ in steps + grants.protections()
    ]
    aliased = [
        each for alias in policy.aliases for each in _under_alias(inside(alias), inside(alias.resolve()), mounts)
    ]
    return [Mount(str(child), CHILD, writable=False), *{each.target: each for each in mounts + aliased}.values()]


def _under_alias(alias: str, real: str, mounts: list[Mount]) -> list[Mount]:
    """A grant that was named by way of a link is there under that name too, with all that protects it."""
    if any(f"{alias}/".startswith(f"{each.target}/") for each in mounts):  # then the link itself is in view
        return []
    beneath = (each for each in mounts if f"{each.target}/".startswith(f"{real}/"))
    return [each._replace(target=alias + each.target.removeprefix(real)) for each in beneath]


def _cover(scratch: Path, hidden: str) -> str:
    """Something empty that nobody may open, to mount over a hidden path."""
    is_folder = os.path.isdir(hidden)
    cover = scratch / ("hidden-folder" if is_folder else "hidden-file")
    if is_folder:
        cover.mkdir(0, exist_ok=True)
    elif not cover.exists():
        cover.touch(0o600 if os.name == "nt" else 0)  # Windows could not remove a read-only file
    return str(cover)

"""The ways to confine a program on this machine, behind one protocol, and the choice among them."""

import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from sekisho.errors import SekishoError
from sekisho.sandbox import deno, description, environment, forkserver, guards, layout, native, portable
from sekisho.sandbox.container_tier import ContainerTier
from sekisho.sandbox.environment import PythonEnvironment
from sekisho.sandbox.interpreter import Interpreter
from sekisho.sandbox.job import SandboxJob
from sekisho.sandbox.packages import ChosenPython
from sekisho.sandbox.policy import SandboxPolicy
from sekisho.sandbox.records import Guard, Obstacle, SandboxError
from sekisho.sandbox.repositories import Repositories

USES_DATA = re.compile(r"\b(numpy|pandas|matplotlib|openpyxl|seaborn|scipy|sklearn)\b")


class Tier(Protocol):
    """One way to confine one engine's programs. Sessions, tools from code, pauses and files are the same on all."""

    def obstacle(self) -> Obstacle | None:
        """Why it cannot run this engine with all that the policy asks. If so, `guards` and `start` are not called."""

    def guards(self) -> list[Guard]: ...

    def software(self) -> str:
        """What a model should know of what is installed."""

    def start(self, scratch: Path, root: Path, job: SandboxJob) -> Interpreter:
        """A new interpreter that works in `root`. `job` will be its first."""


class NativeTier:
    _abilities: forkserver.HostAbilities | None = None

    def __init__(self, language: str, policy: SandboxPolicy, python: ChosenPython) -> None:
        self._language, self._policy, self._python = language, policy, python
        follows_user = language == "bash" and policy.workspace and python.is_default
        self._activated = environment.activated(policy.writable) if follows_user else None

    @property
    def _host(self) -> forkserver.HostAbilities:
        # Not a cached_property, whose lock in Python 3.11 a fork could copy while the fork server starts.
        self._abilities = self._abilities or forkserver.abilities()
        return self._abilities

    def obstacle(self) -> Obstacle | None:
        if self._language == "javascript":
            try:
                deno.program()
            except (SekishoError, FileNotFoundError):
                return Obstacle("deno is not installed", "In your clone of Sekisho, run: pip install '.[js]'")
        if not self._host.landlock:
            return Obstacle(self._host.reason, self._host.remedy)
        if self._language == "bash" and not shutil.which("bash"):
            return Obstacle("bash is not on PATH", "Install bash.")
        return guards.unenforceable(self._policy, self._host.no_namespaces) if self._host.no_namespaces else None

    def guards(self) -> list[Guard]:
        profile = native.profile(self._language, self._policy, self._host)
        return guards.native(self._language, self._policy, profile, self._host)

    def software(self) -> str:
        if self._language == "javascript":
            return deno.SOFTWARE
        if self._language == "bash" and self._python.is_default:
            return ""  # a granted folder on the user's PATH may come first, and hold any Python
        python = description.python(self._python.get(), self._python.requirements)
        return f"`python` is {python}" if self._language == "bash" else python

    def start(self, scratch: Path, root: Path, job: SandboxJob) -> Interpreter:
        policy = replace(self._policy, pythons=self._pythons())
        profile = native.profile(self._language, policy, self._host)
        guarded = policy.writable if policy.protect_git and profile.namespaces else ()
        repositories = Repositories(
            guarded, skip=[*layout.host_python_files().values(), *map(str, policy.read_only)], checkout=policy.checkout
        )
        plan = native.plan(profile, self._command(scratch, root), policy, scratch, root, repositories.pinned)
        return native.NativeInterpreter(self._server(job).fork(profile), plan, policy, repositories)

    def _pythons(self) -> tuple[PythonEnvironment, ...]:
        if self._language == "bash":
            return self._activated or self._python.get(), environment.own()  # the worker itself runs on the second
        return (self._python.get(),)

    def _server(self, job: SandboxJob) -> forkserver.ForkServer:
        if self._language != "python":
            return forkserver.server(environment.own(), "plain")
        return forkserver.server(self._python.get(), "data" if USES_DATA.search(job.code) else "plain")

    def _command(self, scratch: Path, root: Path) -> list[str]:
        if self._language == "javascript":
            return [deno.program(), *deno.arguments(self._policy, [root, scratch / "home"], str(forkserver.CHILD))]
        return [shutil.which("bash") or "bash", "--norc"] if self._language == "bash" else []


class PortableTier:
    def __init__(self, policy: SandboxPolicy, python: ChosenPython) -> None:
        self._policy, self._python = policy, python

    def obstacle(self) -> Obstacle | None:
        if not self._python.is_default:
            return Obstacle("python= and packages= need the native tier", "Leave them out, or use that tier.")
        return portable.obstacle() or guards.unenforceable(self._policy, "this is the portable tier")

    def guards(self) -> list[Guard]:
        return guards.portable(self._policy)

    def software(self) -> str:
        return "Python with only the standard library, and no threads or processes."

    def start(self, scratch: Path, root: Path, job: SandboxJob) -> Interpreter:
        return portable.PortableInterpreter(portable.plan(self._policy, scratch, root), self._policy)


class FirstAvailable:
    """The first of some tiers that has no obstacle. Where all have one, it refuses: nothing ever runs unconfined."""

    def __init__(self, tiers: list[Tier]) -> None:
        self._tiers = tiers

    def _choose(self) -> Tier | Obstacle:
        obstacles: list[Obstacle] = []
        for tier in self._tiers:
            if not (obstacle := tier.obstacle()):
                return tier
            obstacles.append(obstacle)
        reasons, remedies = (dict.fromkeys(each) for each in zip(*obstacles, strict=True))
        return Obstacle(", and ".join(reasons), ". Or: ".join(remedy.removesuffix(".") for remedy in remedies))

    def guards(self) -> list[Guard]:
        return guards.refused(*chosen) if isinstance(chosen := self._choose(), Obstacle) else chosen.guards()

    def software(self) -> str:
        # Probing takes a while, so it is done only where it could change the answer.
        possible = [each for each in self._tiers if not (isinstance(each, PortableTier) and each.obstacle())]
        chosen = possible[0] if len(possible) == 1 else self._choose()
        return "" if isinstance(chosen, Obstacle) else chosen.software()

    def start(self, scratch: Path, root: Path, job: SandboxJob) -> Interpreter:
        if isinstance(chosen := self._choose(), Obstacle):
            raise SandboxError(f"No sandbox can be set up, so nothing was run: {chosen.reason}. {chosen.remedy}")
        return chosen.start(scratch, root, job)


def can_copy_work_tree(name: str, image: str | None) -> bool:
    """Whether a copy of a work tree can be put around a subfolder. That needs the native tier with namespaces."""
    if name not in ("auto", "native") or image is not None:
        return False
    host = forkserver.abilities()
    return bool(host.landlock) and not host.no_namespaces


def choose(language: str, name: str, image: str | None, policy: SandboxPolicy, python: ChosenPython) -> FirstAvailable:
    in_wasm = ["portable"] if language == "python" else []
    if name not in (known := ["auto", "native", "container", *in_wasm]):
        raise ValueError(f"tier is {', '.join(map(repr, known[:-1]))} or {known[-1]!r}, not {name!r}.")
    if image is not None and name not in ("auto", "container"):
        raise ValueError(f"image= is for the container tier. Leave out tier={name!r}.")
    if name != "auto" or image is not None:
        names = ["container" if name == "auto" else name]
    elif sys.platform == "linux":
        names = ["native", *in_wasm]
    else:
        names = ["container", *in_wasm] if os.environ.get("SEKISHO_IMAGE") else [*in_wasm, "container"]

    def make(name: str) -> Tier:
        if name == "container":
            return ContainerTier(language, policy, python, image)
        return NativeTier(language, policy, python) if name == "native" else PortableTier(policy, python)

    return FirstAvailable([make(each) for each in names])

"""The engines that run on this machine."""

import contextlib
import functools
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Unpack

from sekisho.errors import DefinitionError
from sekisho.sandbox import checkout, description, tiers, workspace
from sekisho.sandbox.connecting import connect_tool
from sekisho.sandbox.engine import Engine
from sekisho.sandbox.interpreter import Interpreter
from sekisho.sandbox.job import SandboxJob, SessionRunner
from sekisho.sandbox.packages import ChosenPython
from sekisho.sandbox.policy import Options, PathLike, SandboxPolicy, new_policy
from sekisho.sandbox.records import Guard, SandboxError
from sekisho.sandbox.runner import LocalRunner
from sekisho.tools import Tool
from sekisho.transcript import File


class LocalEngine(Engine):
    _returns_files = True

    def __init__(
        self, options: Options, tools: Iterable[Any], tier: str, image: str | None, python: ChosenPython
    ) -> None:
        self._policy = policy = self._extend_policy(new_policy(options))
        self._tier = tiers.choose(self.language, tier, image, policy, python)
        super().__init__(options.get("files", ()))
        self._tools = tuple(tools)
        self._sends = policy.network
        self._effect = "write" if policy.writable or policy.network or policy.hosts else "workflow"
        self._connect = connect_tool(policy.hosts) if policy.hosts else None

    @property
    def connect_to_host(self) -> Tool:
        """The tool that each connection is a call of, where `network` lists hosts. Add your guards to it."""
        if not self._connect:
            raise DefinitionError("Connections pass the gate only where hosts are listed. Pass network=[...].")
        return self._connect

    def _extend_policy(self, policy: SandboxPolicy) -> SandboxPolicy:
        return policy

    def _description(self) -> str:
        return description.describe(self._tier.software(), self._policy, self._returns_files)

    def guards(self) -> list[Guard]:
        return self._tier.guards()

    def _accepts_attachment(self, attachment: File) -> bool:
        """An attachment never replaces one of the user's own files, and never goes into a protected folder."""
        if not super()._accepts_attachment(attachment):
            return False
        folder, name = self._policy.workspace, attachment.name
        return not (folder and os.path.lexists(folder / name)) and not self._policy.protects(name)

    def _runner(self) -> SessionRunner:
        return LocalRunner(self._policy, self._start, self._returns_files)

    def _start(self, scratch: Path, root: Path, job: SandboxJob) -> Interpreter:
        return self._tier.start(scratch, root, job)


class Python(LocalEngine):
    """CPython, with the packages of this environment or of another.

    Args:
        tools: What a program may call as functions, through the gate, when this engine is an agent's tool.
        tier: "native" needs Linux with Landlock. "container" needs docker or podman. "portable" is WebAssembly, and has
            only the standard library.
        image: What the container tier runs. Naming one chooses that tier.
        python: Another interpreter, with its packages: a path, a name on PATH, or an environment's folder.
        packages: Requirements or paths of wheels. uv makes an environment of just these, once, and it is cached.
        allow_builds: Build packages that have no wheel. A build runs the package's code unconfined.
        options: Limits and grants.
    """

    language = "python"
    _summary = "Run Python code. Print what you need to see. Variables persist."

    def __init__(
        self,
        *,
        tools: Iterable[Any] = (),
        tier: Literal["auto", "native", "container", "portable"] = "auto",
        image: str | None = None,
        python: PathLike | None = None,
        packages: Iterable[PathLike] = (),
        allow_builds: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options, tools, tier, image, ChosenPython(python, packages, allow_builds))


class JavaScript(LocalEngine):
    """JavaScript on deno. It takes the same `tools`, `tier`, `image` and `options` as `Python`."""

    language = "javascript"
    _summary = "Run JavaScript code. Use console.log for what you need to see. Variables persist."

    def __init__(
        self,
        *,
        tools: Iterable[Any] = (),
        tier: Literal["auto", "native", "container"] = "auto",
        image: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options, tools, tier, image, ChosenPython())


class Shell(LocalEngine):
    """Bash, with the system's programs. `inputs` are exported variables.

    It takes the arguments of `Python`, which choose the `python` on its PATH. In a `workspace`, that is by default the
    one that the user has activated. With `git`, it commits there under the user's name, and is granted the repository
    of a worktree or a subfolder.
    """

    language = "bash"
    _summary = "Run a bash command in the workspace."

    def __init__(
        self,
        *,
        tier: Literal["auto", "native", "container"] = "auto",
        image: str | None = None,
        python: PathLike | None = None,
        packages: Iterable[PathLike] = (),
        allow_builds: bool = False,
        git: bool = True,
        **options: Unpack[Options],
    ) -> None:
        self._git, self._can_copy = git, functools.partial(tiers.can_copy_work_tree, tier, image)
        super().__init__(options, (), tier, image, ChosenPython(python, packages, allow_builds))
        # What a build changes in the user's own folder stays there, and would only swell the transcript.
        self._returns_files = self._policy.workspace is None

    def _extend_policy(self, policy: SandboxPolicy) -> SandboxPolicy:
        return checkout.granted(policy, self._can_copy) if self._git else policy

    def _start(self, scratch: Path, root: Path, job: SandboxJob) -> Interpreter:
        if self._git and self._policy.workspace:
            # An earlier program may have put something in the way. The shell then runs without these settings.
            with contextlib.suppress(SandboxError, OSError, subprocess.TimeoutExpired):
                workspace.put(scratch / "home", checkout.settings(root))
        return super()._start(scratch, root, job)

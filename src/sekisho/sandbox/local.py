"""The engines that run on this machine."""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

from sekisho.errors import DefinitionError, SekishoError, require
from sekisho.sandbox import description, environment, forkserver, guards, layout, native, portable
from sekisho.sandbox.connecting import connect_tool
from sekisho.sandbox.engine import Engine
from sekisho.sandbox.environment import PythonEnvironment
from sekisho.sandbox.interpreter import Interpreter
from sekisho.sandbox.job import SandboxJob, SessionRunner
from sekisho.sandbox.packages import ChosenPython
from sekisho.sandbox.policy import Options, PathLike, new_policy
from sekisho.sandbox.records import Guard, SandboxError
from sekisho.sandbox.repositories import Repositories
from sekisho.sandbox.runner import LocalRunner
from sekisho.tools import Tool
from sekisho.transcript import File

USES_DATA = re.compile(r"\b(numpy|pandas|matplotlib|openpyxl|seaborn|scipy|sklearn)\b")
DENO_FLAGS = """
    run --quiet --no-prompt --no-remote --no-npm --no-config --no-lock --no-code-cache --deny-import
    --allow-env --allow-sys=inspector
"""


class LocalEngine(Engine):
    _returns_files = True
    _abilities: forkserver.HostAbilities | None = None

    def __init__(self, options: Options, tools: Iterable[Any] = ()) -> None:
        self._policy = policy = new_policy(options)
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

    @property
    def _host(self) -> forkserver.HostAbilities:
        # Not a cached_property, whose lock in Python 3.11 a fork could copy while the fork server starts.
        self._abilities = self._abilities or forkserver.abilities()
        return self._abilities

    def _obstacle(self) -> tuple[str, str] | None:
        """Why nothing can be run, and what to do about it."""
        if not self._host.landlock:
            return self._host.reason, self._host.remedy
        return guards.unenforceable(self._policy, self._host.no_namespaces) if self._host.no_namespaces else None

    def _command(self, scratch: Path, root: Path) -> list[str]:
        return []

    def _server(self, job: SandboxJob) -> forkserver.ForkServer:
        return forkserver.server(environment.own(), "plain")

    def _pythons(self) -> tuple[PythonEnvironment, ...]:
        return (environment.own(),)

    def _software(self) -> str:
        return ""

    def _description(self) -> str:
        return description.describe(self._software(), self._policy, self._returns_files)

    def guards(self) -> list[Guard]:
        if obstacle := self._obstacle():
            return guards.refused(*obstacle)
        profile = native.profile(self.language, self._policy, self._host)
        return guards.native(self.language, self._policy, profile, self._host)

    def _has_room_for(self, attachment: File) -> bool:
        """An attachment never replaces one of the user's own files."""
        folder = self._policy.workspace
        return super()._has_room_for(attachment) and not (folder and os.path.lexists(folder / attachment.name))

    def _runner(self) -> SessionRunner:
        return LocalRunner(self._policy, self._start, self._returns_files)

    def _start(self, scratch: Path, root: Path, job: SandboxJob) -> Interpreter:
        if obstacle := self._obstacle():
            raise SandboxError("No sandbox can be set up, so nothing was run: {}. {}".format(*obstacle))
        return self._interpreter(scratch, root, job)

    def _interpreter(self, scratch: Path, root: Path, job: SandboxJob) -> Interpreter:
        policy = replace(self._policy, pythons=self._pythons())
        profile = native.profile(self.language, policy, self._host)
        guarded = policy.writable if policy.protect_git and profile.namespaces else ()
        repositories = Repositories(guarded, skip=[*layout.interpreter().values(), *map(str, policy.read_only)])
        command = self._command(scratch, root)
        plan = native.plan(profile, command, policy, scratch, root, repositories.pinned)
        return native.NativeInterpreter(self._server(job).fork(profile), plan, policy, repositories)


class Python(LocalEngine):
    """CPython, with the packages of this environment or of another.

    Args:
        tools: What a program may call as functions, through the gate, when this engine is an agent's tool.
        tier: "native" needs Linux with Landlock. "portable" is WebAssembly, and has only the standard library.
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
        tier: Literal["auto", "native", "portable"] = "auto",
        python: PathLike | None = None,
        packages: Iterable[PathLike] = (),
        allow_builds: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if tier not in ("auto", "native", "portable"):
            raise ValueError(f"tier is 'auto', 'native' or 'portable', not {tier!r}.")
        super().__init__(options, tools)
        self._tier = tier
        self._python = ChosenPython(python, packages, allow_builds)

    @property
    def _portable(self) -> bool:
        return self._tier == "portable" or (self._tier == "auto" and not self._host.landlock)

    def _obstacle(self) -> tuple[str, str] | None:
        if not self._portable:
            return super()._obstacle()
        if not self._python.is_default:
            return "python= and packages= need the native tier", self._host.remedy or "Leave out tier=."
        if (missing := portable.obstacle()) and self._tier == "auto":
            return f"{self._host.reason}, and {missing[0]}", f"{missing[1]}. Or: {self._host.remedy}"
        return missing or guards.unenforceable(self._policy, "this is the portable tier")

    def guards(self) -> list[Guard]:
        return guards.portable(self._policy) if self._portable and not self._obstacle() else super().guards()

    def _interpreter(self, scratch: Path, root: Path, job: SandboxJob) -> Interpreter:
        if self._portable:
            return portable.PortableInterpreter(portable.plan(self._policy, scratch, root), self._policy)
        return super()._interpreter(scratch, root, job)

    def _server(self, job: SandboxJob) -> forkserver.ForkServer:
        return forkserver.server(self._python.get(), "data" if USES_DATA.search(job.code) else "plain")

    def _pythons(self) -> tuple[PythonEnvironment, ...]:
        return (self._python.get(),)

    def _software(self) -> str:
        if not portable.obstacle() and self._portable:  # in this order, so that few hosts need to be probed for it
            return "Python with only the standard library, and no threads or processes."
        return description.python(self._python.get(), self._python.requirements)


class JavaScript(LocalEngine):
    """JavaScript on deno. It takes the same `tools` and `options` as `Python`."""

    language = "javascript"
    _summary = "Run JavaScript code. Use console.log for what you need to see. Variables persist."

    def __init__(self, *, tools: Iterable[Any] = (), **options: Unpack[Options]) -> None:
        super().__init__(options, tools)

    def _software(self) -> str:
        return "Deno with its node: modules, and no npm packages."

    def _obstacle(self) -> tuple[str, str] | None:
        try:
            _deno()
        except (SekishoError, FileNotFoundError):
            return "deno is not installed", "In your clone of Sekisho, run: pip install '.[js]'"
        return super()._obstacle()

    def _command(self, scratch: Path, root: Path) -> list[str]:
        policy = self._policy
        # Deno's own permissions stand inside the confinement, as a second wall.
        write = [root, scratch / "home", *policy.write, *policy.aliases]
        return [
            _deno(),
            *DENO_FLAGS.split(),
            f"--v8-flags=--max-old-space-size={max(policy.memory >> 20, 16)}",
            _deno_grant("read", [*write, *policy.read]),
            _deno_grant("write", [*write, Path("/dev/fd/3")]),
            *(["--allow-net"] if policy.network or policy.hosts else []),
            str(forkserver.CHILD / "driver.js"),
        ]


def _deno() -> str:
    return str(require("deno", "js").find_deno_bin())


def _deno_grant(kind: str, paths: list[Path]) -> str:
    if any("," in str(path) for path in paths):  # deno cannot be told of such a path, so Landlock stands alone
        return f"--allow-{kind}"
    return f"--allow-{kind}=" + ",".join(map(str, paths))


class Shell(LocalEngine):
    """Bash, with the system's programs. `inputs` are exported variables.

    It takes the arguments of `Python`, which choose the `python` on its PATH. In a `workspace`, that is by default the
    one that the user has activated.
    """

    language = "bash"
    _summary = "Run a bash command in the workspace."

    def __init__(
        self,
        *,
        python: PathLike | None = None,
        packages: Iterable[PathLike] = (),
        allow_builds: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options)
        self._python = ChosenPython(python, packages, allow_builds)
        follows_user = self._policy.workspace and self._python.is_default
        self._activated = environment.activated(self._policy.writable) if follows_user else None
        # What a build changes in the user's own folder stays there, and would only swell the transcript.
        self._returns_files = self._policy.workspace is None

    def _obstacle(self) -> tuple[str, str] | None:
        return super()._obstacle() or (None if shutil.which("bash") else ("bash is not on PATH", "Install bash."))

    def _pythons(self) -> tuple[PythonEnvironment, ...]:
        return self._activated or self._python.get(), environment.own()  # the worker itself runs on the second

    def _software(self) -> str:
        if self._python.is_default:  # then a granted folder on the user's PATH may come first, and hold any Python
            return ""
        return f"`python` is {description.python(self._python.get(), self._python.requirements)}"

    def _command(self, scratch: Path, root: Path) -> list[str]:
        return [shutil.which("bash") or "bash", "--norc"]

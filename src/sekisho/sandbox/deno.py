"""How deno is started. Its own permissions are a second layer of protection, inside the confinement."""

from collections.abc import Callable
from pathlib import Path

from sekisho.errors import require
from sekisho.sandbox.policy import SandboxPolicy

SOFTWARE = "Deno with its node: modules, and no npm packages."
FLAGS = """
    run --quiet --no-prompt --no-remote --no-npm --no-config --no-lock --no-code-cache --deny-import
    --allow-env --allow-sys=inspector
"""


def program() -> str:
    return str(require("deno", "js").find_deno_bin())


def arguments(policy: SandboxPolicy, own: list[Path], child: str, name: Callable[[Path], str] = str) -> list[str]:
    """`own` are the sandbox's own folders, and `name` says what it calls a path of the host's."""
    write = [name(path) for path in (*own, *policy.write, *policy.aliases)]
    return [
        *FLAGS.split(),
        f"--v8-flags=--max-old-space-size={max(policy.memory >> 20, 16)}",
        _grant("read", [*write, *map(name, policy.read)]),
        _grant("write", [*write, "/dev/fd/3"]),
        *(["--allow-net"] if policy.network or policy.hosts else []),
        f"{child}/driver.js",
    ]


def _grant(kind: str, paths: list[str]) -> str:
    if any("," in path for path in paths):  # deno cannot be told of such a path, so the confinement stands alone
        return f"--allow-{kind}"
    return f"--allow-{kind}=" + ",".join(paths)

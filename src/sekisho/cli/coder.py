"""The agent of `sekisho code`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sekisho import Agent, Harness, Tool
from sekisho.cli import config, places
from sekisho.cli.rules import AskAboutHosts, AskFirst, OffLimits
from sekisho.context import Skills, Summarize
from sekisho.harness import VerifyCommand
from sekisho.models import Model
from sekisho.sandbox import Shell
from sekisho.toolkit import Workspace

INSTRUCTIONS = (
    "You are a careful programmer, working in the user's project. Understand the code before you change it, keep to "
    "its conventions, and make the smallest change that does the job. End by saying what you did and what you checked."
)
LIMITS = {"timeout": 600, "memory_mb": 4096, "processes": 512}
# So that these tools need not write in the workspace just to keep a cache.
NO_CACHES = {"PYTEST_ADDOPTS": "-o cache_dir=$TMPDIR/pytest", "RUFF_NO_CACHE": "true", "MYPY_CACHE_DIR": os.devnull}
MAX_NOTES_CHARS = 100_000


def coder(
    model: str | Model,
    folder: str = ".",
    *,
    verify: str = "",
    ask: bool = True,
    allow: Sequence[str] = (),
    deny: Sequence[str] = (),
    protect: Sequence[str] = (),
    skills: Sequence[str] = (),
    with_read_only_shell: bool = False,
    briefing: str = "",
    guarded_tools: Sequence[Tool] = (),
    **grants: Any,
) -> Agent:
    """A coding agent for one folder. `grants` are options of its shell, and `guarded_tools` ask for their own approval.

    `verify`, `allow`, `deny` and `protect` are the rules of a config file, and `briefing` is added to the instructions.
    """
    workspace, known_skills = Workspace(folder), Skills(*filter(Path.is_dir, map(Path, skills)))
    root, protected = workspace.root, [Path(path) for path in protect]
    settings = [path.resolve() for path in [config.project_file(root)] if path]
    shell: dict[str, Any] = LIMITS | grants
    shell["read"] = [*grants.get("read", ()), *(path for path in known_skills.folders if root not in path.parents)]
    shell["read_only"] = [path for path in protected + settings if path.exists() and path.is_relative_to(root)]
    allow = [*allow, *(tool.name for tool in guarded_tools)]
    harness: list[Harness] = [OffLimits(root, protected, deny), *([AskFirst(workspace, allow)] if ask else [])]
    granted_hosts = shell.get("network", False)
    if isinstance(granted_hosts, list) and "*" in granted_hosts:  # Any other host can be reached, after a question.
        granted_hosts = [host for host in granted_hosts if host != "*"]
        harness.append(AskAboutHosts(granted_hosts))
    if verify:
        harness.append(VerifyCommand(verify, Shell(workspace=root, **shell | {"network": granted_hosts})))
    notes = project_notes(root, [Path(path).resolve() for path in shell.get("hidden", ())])
    shells = [workspace.shell(**shell), *([read_only_shell(root, shell)] if with_read_only_shell else [])]
    return Agent(
        model,
        name="coder",
        instructions="\n\n".join(filter(None, [INSTRUCTIONS, briefing, *notes])),
        tools=[*workspace.tools, *shells, *guarded_tools],
        harness=harness,
        context=[known_skills, Summarize(tokens=100_000)],
    )


def read_only_shell(root: Path, options: dict[str, Any]) -> Tool:
    """It needs no approval because the kernel lets it change nothing and reach nobody, whatever the command."""
    read = [*options["read"], *options.get("write", ())]
    options = {**options, "read": read, "write": [], "read_only": [root], "network": False}
    options["env"] = NO_CACHES | options.get("env", {})
    engine = Shell(workspace=root, **options)
    return engine.as_tool(
        name="read_only_shell",
        summary="Run a bash command with the workspace read-only. Only $TMPDIR can be written.",
        effect="read",
        usage="Prefer it to `shell`, which interrupts the user: for git status, diff and log, for searching, for "
        "trying code out, and for tests and linters. If a command fails because it must write, run it with `shell`.",
    )


def project_notes(root: Path, hidden: Sequence[Path]) -> Iterator[str]:
    """Each AGENTS.md from the repository's root down."""
    folders = places.project_folders(root)
    for folder in folders:
        path = (folder / "AGENTS.md").resolve()
        # A link could have any file sent to the model.
        if path.is_relative_to(folders[0]) and path.is_file() and not any(map(path.is_relative_to, hidden)):
            title = "The project's AGENTS.md" if folder == folders[0] else f"The AGENTS.md of {folder}"
            with path.open(encoding="utf-8-sig", errors="replace") as notes:
                yield f"{title}:\n{notes.read(MAX_NOTES_CHARS)}"

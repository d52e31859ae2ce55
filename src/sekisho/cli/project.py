"""What `sekisho code` finds out at its start. It is kept with each run, so a resumed run has the same sandbox."""

import argparse
import contextlib
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sekisho.cli import config, grants, places
from sekisho.cli.failure import UsageError, as_usage_error
from sekisho.cli.text import clip
from sekisho.sandbox import SandboxError, Shell

ENV_FILE = re.compile(r"\.env(rc|\.(?!(.*\.)?(example|sample|template|dist)$).+)?")
NOT_SEARCHED = {".git", "node_modules", "__pycache__", "site-packages", "target"}
MAX_SEARCHED_FOLDERS = 20_000
SKILL_FOLDERS = (".claude/skills", ".agents/skills")
GIT_STATE = "git --no-optional-locks -c core.quotePath=false status --short --branch | head -20; git log --oneline -5"


class Project:
    """`options` are the keyword arguments for `coder`, and `notices` are the lines to show the user."""

    def __init__(self, args: argparse.Namespace, settings: config.Config) -> None:
        self.folder = Path.cwd()
        self.notices: list[str] = []
        self._has_namespaces = any(guard.name == "namespaces" and guard.in_force for guard in Shell().guards())
        asked = grants.asked_for(args, settings)
        self._grants, programs = grants.with_toolchain(asked, self.folder)
        self._describe_toolchain(programs)
        self._hide_secrets([*args.env_file, *settings.rules.hide], shown=grants.paths_in(asked, "read", "write"))
        self._hide_own_files()
        if self._has_namespaces and sys.stdin.isatty() and not args.yes:
            self._grants["hosts"] = [*self._grants.get("hosts", ()), "*"]
        rules = settings.rules
        self.options: dict[str, Any] = {
            "verify": args.verify or rules.verify or "",
            "ask": not args.yes,
            "allow": rules.allow,
            "deny": rules.deny,
            "protect": self._protected(args.protect, rules.protect),
            "skills": list(map(str, self._skills())),
            "with_read_only_shell": self._has_namespaces,
            "briefing": self._briefing(programs),
            **self._grants,
        }

    def _short(self, paths: list[Path]) -> str:
        return ", ".join(places.short(path, self.folder) for path in paths)

    def _describe_toolchain(self, programs: dict[str, Path]) -> None:
        named = [f"{name} is {self._short([path])}" for name, path in programs.items()]
        if "python" not in programs:
            is_chosen = any(map(self._grants.get, ("python", "packages", "image")))
            named.insert(0, f"python is {'the one that you chose' if is_chosen else 'the one that runs Sekisho'}")
        writable = grants.paths_in(self._grants, "write")
        outside = f"Outside this folder it can change {self._short(writable)}, which undo does not cover."
        outside = outside if writable else "What lies outside this folder is read-only."
        self.notices.append(f"In the sandbox, {', '.join(named)}. {outside}")
        if (repository := places.project_folders(self.folder)[0]) != self.folder:
            above = os.path.relpath(repository)
            self.notices.append(f"Its shell can read the rest of the repository. To edit that too, start it in {above}")
        if places.holds_home(self.folder):
            self.notices.append("All of your home folder is in its reach. Start it in a project's folder instead.")

    def _hide(self, paths: list[Path]) -> list[Path]:
        """Hide the paths that can be hidden, and return the others."""
        hidden = [path for path in paths if self._has_namespaces and (path.is_dir() or path.stat().st_nlink == 1)]
        self._grants["secrets"] = [*self._grants.get("secrets", ()), *map(str, hidden)]
        return [path for path in paths if path not in hidden]

    def _is_in_reach(self, path: Path) -> bool:
        return any(map(path.is_relative_to, [self.folder, *grants.paths_in(self._grants, "read", "write")]))

    def _hide_secrets(self, named: list[str], shown: list[Path]) -> None:
        keys = [Path(path).expanduser().resolve() for path in named]
        found = dict.fromkeys([*keys, *_env_files(places.project_folders(self.folder)[0])])
        secrets = [path for path in found if path.exists() and self._is_in_reach(path)]
        # Without a terminal, only the files that the user has named are hidden.
        wanted = [path for path in secrets if path not in shown and (sys.stdin.isatty() or path in keys)]
        exposed = self._hide(wanted)
        if hidden := [path for path in wanted if path not in exposed]:
            self.notices.append(f"Hidden from the agent: {self._short(hidden)}. --read PATH shows one.")
        if exposed:
            self.notices.append(f"The agent can read {self._short(exposed)}, which this host cannot hide.")
        if left := [path for path in secrets if path not in wanted]:
            self.notices.append(f"The agent can read {self._short(left)}.")

    def _hide_own_files(self) -> None:
        """Checkpoints, trust and the user's settings would be worth nothing if the agent could change them."""
        own = [path.resolve() for path in (places.data_folder(), places.config_folder())]
        for path in (reachable := [path for path in own if self._is_in_reach(path) and path != self.folder]):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if exposed := self._hide(reachable):
            self.notices.append(f"The agent can reach Sekisho's own files in {self._short(exposed)}.")

    def _protected(self, typed: list[str], configured: list[str]) -> list[str]:
        paths = [Path(path).resolve() for path in typed]
        for path in paths:
            if not (path.exists() and path.is_relative_to(self.folder)):
                raise UsageError(f"--protect names {path}, which is not in this folder. Name a file or folder here.")
        # A configured path that contains this folder protects all of it.
        paths += [self.folder if self.folder.is_relative_to(each) else Path(each).resolve() for each in configured]
        if paths and not self._has_namespaces:
            raise UsageError("This host cannot keep a command from changing protected files. See: sekisho doctor")
        return [str(path) for path in paths if path.is_relative_to(self.folder)]

    def _skills(self) -> Iterator[Path]:
        """The user's and then the project's. A link in the project cannot bring in a folder from outside it."""
        for name in SKILL_FOLDERS:
            yield from (path.parent for path in sorted(Path.home().glob(f"{name}/*/SKILL.md")))
        folders = places.project_folders(self.folder)
        entries = (
            path for each in folders for name in SKILL_FOLDERS for path in sorted(each.glob(f"{name}/*/SKILL.md"))
        )
        yield from (path.parent for path in entries if path.parent.resolve().is_relative_to(folders[0]))

    def _briefing(self, programs: dict[str, Path]) -> str:
        lines = [
            f"The folder is {self.folder}, on {platform.system()} {platform.machine()}.",
            f"Today is {time.strftime('%Y-%m-%d')}.",
            *(f"`{name}` is {path}." for name, path in programs.items()),
            "Commands run in a sandbox, with bash. They can change only this folder, $TMPDIR and what the tool's "
            "description lists. In each shell tool, `cd` and exports persist from one call to the next.",
            "The file tools reach only this folder. Read anything outside it with a shell.",
            "A folder further down may have an AGENTS.md of its own. Read it before you change files there.",
        ]
        if "*" in self._grants.get("hosts", ()) and not self._grants.get("network"):
            lines.append("The `shell` tool can reach any public host, once the user has agreed to that host.")
        if hidden := grants.paths_in(self._grants, "hidden", "secrets"):
            lines.append(f"The user has hidden {self._short(hidden)}. Do without them.")
            lines.append("`git add -A` fails on a hidden file that git does not ignore. Then name the files to add.")
        state = self._git_state()
        lines.append(
            f"Git's status and last commits, at the start:\n{state}" if state else "Git has no repository here."
        )
        return "\n".join(lines)

    def _git_state(self) -> str:
        """Asked in the sandbox, since a repository's own config can make git run anything."""
        with contextlib.suppress(SandboxError), as_usage_error(ValueError):
            options: dict[str, Any] = {**grants.engine_options(self._grants), "network": False, "timeout": 20}
            shell = Shell(workspace=self.folder, read_only=[self.folder], **options)
            return clip(shell.execute(GIT_STATE).stdout.strip(), 3000)
        return ""


def _env_files(top: Path) -> Iterator[Path]:
    for _, (folder, children, names) in zip(range(MAX_SEARCHED_FOLDERS), os.walk(top), strict=False):
        children[:] = sorted(set(children) - NOT_SEARCHED)
        yield from (Path(os.path.realpath(Path(folder, name))) for name in sorted(names) if ENV_FILE.fullmatch(name))

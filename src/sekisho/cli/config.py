"""The user's config file and the project's. Anyone may have written the latter, so it is used only once trusted."""

import hashlib
import logging
import os
import shlex
import sys
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sekisho.cli import attachments, places
from sekisho.cli.failure import UsageError
from sekisho.cli.screen import Screen
from sekisho.cli.text import exact

PROJECT_FILE = "sekisho.toml"
MAX_BYTES = 1 << 20
Words = Annotated[str, msgspec.Meta(pattern=r"\S")]


class _Table(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Sandbox(_Table):
    read: list[str] = []
    write: list[str] = []
    env: list[str] = []
    hosts: list[str] = []
    packages: list[str] = []
    image: str | None = None
    python: str | None = None
    network: bool | None = None
    timeout: float | None = None
    memory_mb: int | None = None


class Rules(_Table):
    allow: list[Words] = []
    deny: list[Words] = []
    protect: list[str] = []
    hide: list[str] = []
    verify: str | None = None


class McpServer(_Table):
    """`env` and `token` name variables, so that no secret is in the file or kept with a run."""

    command: list[str] = []
    url: str = ""
    env: list[str] = []
    token: str = ""
    only: list[str] | None = None
    allow: list[str] = []

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("A server has either a command or a url")


class Config(_Table):
    model: str = ""
    sandbox: Sandbox = msgspec.field(default_factory=Sandbox)
    rules: Rules = msgspec.field(default_factory=Rules)
    mcp: dict[str, McpServer] = {}

    @property
    def default_model(self) -> str:
        return os.environ.get("SEKISHO_MODEL") or self.model or "local"


def load(folder: Path) -> Config:
    """The project's settings laid over the user's. Lists add up."""
    settings: dict[str, Any] = {}
    if (own := places.config_folder() / "config.toml").exists():
        settings = parse(own, read(own))
    if (path := project_file(folder)) and _confirm_trust(path, content := read(path)):
        project = parse(path, content)
        if path.parent != folder and (verify := project.get("rules", {}).get("verify")):
            project["rules"]["verify"] = f"cd {shlex.quote(str(path.parent))} && {verify}"
        servers = settings.get("mcp", {}) | project.get("mcp", {})
        settings = merged(settings, project) | {"mcp": servers}
    return msgspec.convert(settings, Config)


def merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in over.items():
        if isinstance(value, dict):
            result[key] = merged(base.get(key, {}), value)
        else:
            result[key] = [*base.get(key, ()), *value] if isinstance(value, list) else value
    return result


def project_file(folder: Path) -> Path | None:
    paths = (each / PROJECT_FILE for each in reversed(places.project_folders(folder)))
    return next((path for path in paths if path.is_file()), None)


def read(path: Path) -> bytes:
    return attachments.read_bytes(str(path), MAX_BYTES)


def parse(path: Path, content: bytes) -> dict[str, Any]:
    """The settings in a file, with its paths made absolute."""
    try:
        config = msgspec.convert(tomllib.loads(content.decode("utf-8-sig")), Config)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be used: {error}. Correct it, or move it away.") from None
    sandbox = config.sandbox
    for paths in (sandbox.read, sandbox.write, config.rules.hide, config.rules.protect):
        paths[:] = [os.path.normpath(path.parent / os.path.expanduser(each)) for each in paths]
    if sandbox.python and os.sep in sandbox.python:
        sandbox.python = str(path.parent / os.path.expanduser(sandbox.python))
    return dict(msgspec.to_builtins(config))


def trust(path: Path, content: bytes) -> None:
    places.private_file("trusted", _digest(os.fsencode(path))).write_text(_digest(content))


def show(path: Path, content: bytes, screen: Screen) -> None:
    screen.line(("◆ ", "yellow"), (exact(str(path)), "bold"))
    screen.quote(exact(content.decode("utf-8-sig").replace("\r\n", "\n")).rstrip().split("\n"), "  │ ")


def _confirm_trust(path: Path, content: bytes) -> bool:
    """Whether the user has trusted this content. If they have not and there is a terminal, they are asked."""
    from sekisho.cli.review import choose

    record = places.data_folder() / "trusted" / _digest(os.fsencode(path))
    if record.exists() and record.read_text() == _digest(content):
        return True
    if (screen := Screen(sys.stderr)).is_terminal and sys.stdin.isatty():
        parse(path, content)
        show(path, content, screen)
        screen.line(("  It can grant your files and the network, and start programs as you.", "yellow"))
        if choose(screen, "Trust it?", {"y": "yes", "n": "no"}) == "y":
            trust(path, content)
            return True
    logging.getLogger("sekisho").warning(
        "%s is ignored, because it is new or has changed. To use it, run: sekisho trust", path
    )
    return False


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()

"""What a command's sandbox may use. Grants are plain data, so that they can be saved with a run."""

import argparse
import os
from pathlib import Path
from typing import Any

import msgspec

from sekisho.cli import config, places, toolchain

FLAGS = ("timeout", "memory_mb", "read", "write", "env", "hidden", "network", "hosts", "image", "python", "packages")


def from_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in FLAGS if (value := getattr(args, name))}


def asked_for(args: argparse.Namespace, settings: config.Config) -> dict[str, Any]:
    return config.merged(msgspec.to_builtins(settings.sandbox), from_flags(args))


def with_toolchain(grants: dict[str, Any], folder: Path) -> tuple[dict[str, Any], dict[str, Path]]:
    """Add read access to the project's toolchain and repository. Also return the programs that were found."""
    if grants.get("image"):  # An image has its own toolchain.
        return grants, {}
    has_chosen_python = bool(grants.get("python") or grants.get("packages"))
    found = toolchain.find(folder, with_python=not has_chosen_python)
    repository = places.project_folders(folder)[0]
    variables = found.variables
    if not has_chosen_python:  # Else the sandbox puts that one first, and the others are on the user's PATH.
        variables["PATH"] = found.search_path([repository, *paths_in(grants, "read", "write")])
    # Where an agent can write, it may have left a link to anywhere. Those places are in reach as they are.
    writable = [repository, *paths_in(grants, "write")]
    read = [str(path) for path in dict.fromkeys(found.read) if not any(map(path.is_relative_to, writable))]
    read += [str(repository)] if repository != folder else []
    return config.merged(grants, {"read": read, "variables": variables}), found.programs


def paths_in(grants: dict[str, Any], *keys: str) -> list[Path]:
    return [Path(path).expanduser().resolve() for key in keys for path in grants.get(key, ())]


def engine_options(grants: dict[str, Any]) -> dict[str, Any]:
    options = dict(grants)
    passed = {name: os.environ[name] for name in options.get("env", ()) if name in os.environ}
    options["env"] = options.pop("variables", {}) | passed
    hosts = options.pop("hosts", [])
    options["network"] = options.get("network") or hosts
    # These were found, not named by the user, so one that has gone since is no mistake.
    options["hidden"] = [*options.get("hidden", ()), *filter(os.path.exists, options.pop("secrets", ()))]
    return options

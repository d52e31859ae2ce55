"""What a model is told about a local sandbox, so that it need not find out by failing."""

import re
from collections.abc import Iterable
from pathlib import Path

from sekisho.sandbox import workspace
from sekisho.sandbox.environment import PythonEnvironment
from sekisho.sandbox.policy import SandboxPolicy

MAX_LISTED = 20
# In a large environment, these are the ones that a model will want to know of.
COMMON = """
    numpy pandas matplotlib openpyxl pyarrow scipy scikit-learn polars duckdb seaborn statsmodels sympy pillow torch
    requests beautifulsoup4 pypdf python-docx pytest
"""
DISTRIBUTION = re.compile(r"([^-]+)-([^-]+?)(?:-py[\d.]+)?\.(?:dist|egg)-info")


def describe(software: str, policy: SandboxPolicy, returns_files: bool) -> str:
    limits = f"Limits: {policy.timeout:g} s a call, {policy.memory >> 20} MB of memory, {policy.disk >> 20} MB of disk."
    return " ".join(filter(None, [software, limits, _network(policy), *_files(policy, returns_files)]))


def python(environment: PythonEnvironment, requirements: Iterable[str]) -> str:
    installed = _installed(environment)
    named = [_normal(re.split(r"[^\w.-]|-(?=\d)", Path(each).name)[0]) for each in requirements]
    others = sorted(installed) if len(installed) <= MAX_LISTED else []
    listed = [name for name in dict.fromkeys([*named, *COMMON.split(), *others]) if name in installed]
    packages = [f"{name} {installed[name]}" for name in listed]
    if unlisted := len(installed) - len(listed):
        packages.append(f"{unlisted} packages that importlib.metadata can list")
    version = ".".join(map(str, environment.version[:2]))
    return f"Python {version} with {', '.join(packages) or 'only the standard library'}."


def _installed(environment: PythonEnvironment) -> dict[str, str]:
    """Read from the names of folders, as parsing every package's metadata would be felt at each start."""
    folders = (folder for site in environment.sites for folder in Path(site).glob("*-info"))
    matches = (DISTRIBUTION.fullmatch(folder.name) for folder in folders if not _is_editable(folder))
    return {_normal(match[1]): match[2] for match in matches if match}


def _is_editable(folder: Path) -> bool:
    """Then its code lies outside the environment, where a sandbox may not be able to read it."""
    origin = folder / "direct_url.json"
    return origin.is_file() and bool(re.search(rb'"editable":\s*true', origin.read_bytes()))


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _network(policy: SandboxPolicy) -> str:
    if policy.hosts:
        return f"The network reaches only {policy.hosts}, through the proxy in HTTP_PROXY."
    return "It has the network." if policy.network else "No network, so nothing can be downloaded."


def _files(policy: SandboxPolicy, returns_files: bool) -> Iterable[str]:
    if policy.workspace:
        yield "The current folder is the user's own, and changes to it stay."
    elif returns_files:
        most = f"{workspace.MAX_FILES} files and {policy.disk / 2**20:g} MB a call"
        yield f"Files written in the current folder reach the user (up to {most}, no dot files); others do not."
    if policy.checkout and policy.checkout.is_copied:
        yield "The rest of the work tree is a throwaway copy: a checkout or a merge changes the user's files only here."
    grants = {"Also readable": policy.read, "Also writable": policy.write, "Read-only": policy.read_only}
    grants["Hidden by the user, so not to be opened"] = policy.hidden
    yield from (f"{label}: {', '.join(map(str, paths))}." for label, paths in grants.items() if paths)

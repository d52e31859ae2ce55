"""What git says of a workspace: which files it ignores, and which decide the commands that it runs."""

import os
from collections.abc import Iterator
from pathlib import Path

from sekisho.git import query

GIT_NAMES = {".git", ".gitconfig"}


def ignored(root: Path) -> set[Path]:
    names = query(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return {root / name for name in names.split("\0") if name}


def controls(root: Path, path: Path) -> bool:
    """Whether writing a real path could change what the user's own git runs, outside any sandbox."""
    # A file named HEAD is what turns a plain folder into a repository, with whatever config lies beside it.
    if GIT_NAMES & {part.casefold() for part in path.parts} or path.name.casefold() == "head":
        return True
    folders = [folder for folder in path.parents if folder.is_relative_to(root)]
    if any(_is_repository(folder) for folder in folders):
        return True
    tops = {root, *(folder for folder in folders if os.path.lexists(folder / ".git"))}
    # Compared without case, as some file systems do.
    folded = Path(str(path).casefold())
    return any(folded.is_relative_to(os.path.realpath(each).casefold()) for top in tops for each in _sources(top))


def _is_repository(folder: Path) -> bool:
    return os.path.isfile(folder / "HEAD") and any(os.path.exists(folder / name) for name in ("refs", "commondir"))


def _sources(folder: Path) -> Iterator[Path]:
    """The hooks and configuration that git uses in a folder, whether or not they exist yet."""
    yield Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")
    if hooks := query(folder, "rev-parse", "--git-path", "hooks").removesuffix("\n"):
        yield folder / hooks
        yield from (folder / hooks).glob("*")  # These are often links into the work tree.
        if Path(hooks).name == "_":  # Husky's hooks only call the scripts one folder up.
            yield (folder / hooks).parent
    top = folder / query(folder, "rev-parse", "--show-cdup").strip()
    fields = query(folder, "config", "--list", "--show-origin", "-z").split("\0")
    for origin, setting in zip(fields[::2], fields[1::2], strict=False):
        key, _, value = setting.partition("\n")
        if origin.startswith("file:"):
            yield (file := top / origin.removeprefix("file:"))
            if value and key.startswith("include") and key.endswith(".path"):
                yield file.parent / os.path.expanduser(value)
            elif value and key == "core.fsmonitor":
                yield top / os.path.expanduser(value)

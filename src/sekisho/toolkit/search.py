"""Finding files by name, and lines by pattern."""

import fnmatch
import stat
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pydantic_core import SchemaError, SchemaValidator, core_schema

from sekisho import ToolError
from sekisho.toolkit import git
from sekisho.toolkit.folder import Folder
from sekisho.toolkit.text import BinaryError, Document

MAX_SECONDS = 30
MAX_MATCH_CHARS = 300
SUFFIXES = {stat.S_IFDIR: "/", stat.S_IFLNK: "@"}


def children(folder: Folder, top: Path) -> list[str]:
    return [folder.name(path) + SUFFIXES.get(kind, "") for path, kind in folder.entries(top)]


def files(folder: Folder, top: Path, glob: str) -> Iterator[Path]:
    """The files under `top` that git does not ignore. A glob without "/" is for names, and one with it for paths."""
    deadline, ignored = time.monotonic() + MAX_SECONDS, git.ignored(folder.root)
    glob = _composed(glob).removeprefix("./")
    # A "*" crosses folders already, so all that "**/" adds is that there may be none.
    globs = {glob, glob.replace("**/", "")}
    for path in folder.walk(top, () if ignored & {top, *top.parents} else ignored):
        if time.monotonic() > deadline:
            raise ToolError(f"This took over {MAX_SECONDS} s. Narrow it down with path or glob.")
        names = (folder.name(path), path.relative_to(top).as_posix()) if "/" in glob else (path.name,)
        if any(fnmatch.fnmatchcase(_composed(name), each) for name in names for each in globs):
            yield path


def matches(folder: Folder, paths: Iterable[Path], pattern: str, encoding: str) -> Iterator[str]:
    """Each matching line as `path:number:text`, then a note of the files that could not be searched in full."""
    is_match, incomplete = _matcher(pattern), []
    # One pass over a whole file rules most files out. That would be wrong for \A and \z, which here mean a line's ends.
    might_match = (lambda _: True) if r"\A" in pattern or r"\z" in pattern else _matcher(f"(?mR){pattern}")
    for path in paths:
        try:
            document, is_exact = _decoded(folder.name(path), folder.read(path), encoding)
        except BinaryError:
            continue
        except ToolError:
            incomplete.append(folder.name(path))
            continue
        if not is_exact:
            incomplete.append(document.name)
        for number, line in enumerate(document.lines if might_match(document.text) else (), 1):
            if is_match(line):
                yield f"{document.name}:{number}:{shortened(line, MAX_MATCH_CHARS)}"
    if incomplete:
        names = ", ".join(incomplete[:5]) + (f" and {len(incomplete) - 5} more" if incomplete[5:] else "")
        yield f"[These files were not searched in full, as they are too large, unreadable or not {encoding}: {names}]"


def _decoded(name: str, data: bytes, encoding: str) -> tuple[Document, bool]:
    """As much as can be read of a file, and whether that is all of it."""
    try:
        return Document.decode(name, data, encoding), True
    except ToolError:
        return Document.decode(name, data, encoding, "replace"), False


def shortened(line: str, limit: int) -> str:
    return line if len(line) <= limit else f"{line[:limit]}[... {len(line) - limit:,} more characters]"


def _matcher(pattern: str) -> Callable[[str], bool]:
    """Rust's engine, which pydantic brings, takes linear time. A careless pattern in `re` would freeze the process."""
    try:
        validator = SchemaValidator(core_schema.str_schema(pattern=_composed(pattern), regex_engine="rust-regex"))
    except SchemaError as error:
        problem = str(error).splitlines()[-1].strip().removeprefix("error: ")
        raise ToolError(f"The pattern is not valid: {problem}. Put \\ before a literal ( [ {{ . * + ? or |.") from None
    return lambda text: validator.isinstance_python(_composed(text))


def _composed(text: str) -> str:
    """Text from a Mac often has its accents and voicing marks apart from their letters."""
    return unicodedata.normalize("NFC", text)

"""Saving the files that a run returns. A model's program chose their names, so the names are not trusted."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from sekisho import File
from sekisho.cli.screen import Screen

_UNSAFE = re.compile(r'[<>:"|?*]|^[.\-~]|[. ]$')
MAX_NAME_BYTES, MAX_DEPTH = 200, 10


def save(files: Iterable[File], folder: Path, screen: Screen) -> list[Path]:
    """Save the last version of each file inside `folder`, replacing no file there, and say where."""
    saved = []
    for file in {file.name: file for file in files}.values():
        try:
            saved.append(_save(file, folder))
            screen.line(("Saved ", "dim"), str(saved[-1]))
        except OSError as error:
            screen.line((f"Could not save {file.name!r} in {folder}: {error.strerror}.", "red"))
    return saved


def _save(file: File, folder: Path) -> Path:
    parts = [_safe_name(part) for part in re.split(r"[/\\]", file.name) if part.strip(".")] or ["file"]
    folder.mkdir(parents=True, exist_ok=True)
    for part in parts[:-1][:MAX_DEPTH]:
        folder = next(each for each in _names(folder / part) if _is_own_folder(each))
    return next(each for each in _names(folder / parts[-1]) if _write_unless_taken(each, file))


def _safe_name(name: str) -> str:
    """A name that any system can store, and that is neither hidden nor taken for an option."""
    name = _UNSAFE.sub("_", "".join(each if each.isprintable() else "_" for each in name))
    return name.encode()[-MAX_NAME_BYTES:].decode(errors="ignore")


def _names(path: Path) -> Iterable[Path]:
    return itertools.chain([path], (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2)))


def _is_own_folder(path: Path) -> bool:
    try:
        path.mkdir()
    except FileExistsError:
        return path.is_dir() and not path.is_symlink()
    return True


def _write_unless_taken(path: Path, file: File) -> bool:
    """Create `path` with the file's data. False if it exists already with other contents."""
    try:
        with path.open("xb") as target:
            target.writelines(file.chunks())
    except FileExistsError:
        if not path.is_file() or path.stat().st_size != file.size:
            return False
        with path.open("rb") as there:
            return all(there.read(len(chunk)) == chunk for chunk in file.chunks())
    return True

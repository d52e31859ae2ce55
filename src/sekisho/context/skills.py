"""Agent Skills: the model sees a line about each, and reads the rest when it needs it."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sekisho.context.view import View
from sekisho.errors import DefinitionError, ToolError
from sekisho.text import clip, valid_text
from sekisho.tools.context import Context
from sekisho.tools.contract import tool

ENTRY = "SKILL.md"
MAX_FILE_BYTES, MAX_DESCRIPTION_CHARS = 256 << 10, 1024
INTRODUCTION = "When one of these skills fits the task, read it with load_skill first, and follow it."


@dataclass(frozen=True)
class _Skill:
    name: str
    description: str
    folder: Path


class Skills:
    """Lists skills in the instructions, and offers `load_skill` to read one.

    Each path is a skill's folder, which holds SKILL.md, or a folder of those. Of two with one name, the later is used.
    """

    def __init__(self, *paths: str | os.PathLike[str]) -> None:
        self._skills = {skill.name: skill for path in paths for skill in _skills_in(Path(path).expanduser())}
        self.tools = (tool(self.load_skill, effect="read"),) if self._skills else ()

    @property
    def folders(self) -> list[Path]:
        """Give these to a sandbox as `read=`, so that it can run the skills' scripts."""
        return [skill.folder for skill in self._skills.values()]

    def __call__(self, view: View, ctx: Context) -> View:
        if not any(each.name == "load_skill" for each in view.tools):
            return view
        lines = "".join(f"\n- {skill.name}: {skill.description}" for skill in self._skills.values())
        return view.replace(instructions=f"{view.instructions}\n\n{INTRODUCTION}{lines}".lstrip())

    def load_skill(self, name: str, file: str = ENTRY) -> str:
        """Read a skill's instructions, or another of its files.

        Args:
            file: Relative to the skill's folder.
        """
        if not (skill := self._skills.get(name)):
            raise ToolError(f"There is no skill {name!r}. Choose from: {', '.join(self._skills)}.")
        return f"[This skill's files and scripts are in {skill.folder}]\n{_read(skill.folder, file)}"


def _skills_in(path: Path) -> Iterator[_Skill]:
    if not path.is_dir():
        raise DefinitionError(f"Skills names {path}, which is not a folder. Name one that holds skills.")
    for entry in [path / ENTRY] if (path / ENTRY).exists() else sorted(path.glob(f"*/{ENTRY}")):
        try:
            yield _described(entry.parent.resolve())
        except ToolError as error:  # One broken skill should not cost the others.
            logging.getLogger("sekisho").warning("The skill in %s is left out. %s", entry.parent, error)


def _described(folder: Path) -> _Skill:
    header = re.match(r"---[ \t]*\n(.*?\n)---", _read(folder, ENTRY), re.DOTALL)
    if not (header and (description := _field(header[1], "description"))):
        raise ToolError(f"Begin its {ENTRY} with a name and a description, between two lines of ---.")
    return _Skill(
        _field(header[1], "name") or valid_text(folder.name), clip(description, MAX_DESCRIPTION_CHARS), folder
    )


def _field(header: str, key: str) -> str:
    """A top-level YAML text, plain, quoted or in a block, as one line."""
    found = re.search(rf"^{key}:[ \t]*(?:[>|][+-]?)?(.*\n(?:[ \t].*\n|\n)*)", header, re.MULTILINE)
    text = " ".join(found[1].split()) if found else ""
    if quoted := re.fullmatch(r"""(["'])(.*)\1""", text):
        return quoted[2].replace('\\"', '"') if quoted[1] == '"' else quoted[2].replace("''", "'")
    return text


def _read(folder: Path, name: str) -> str:
    try:
        path = Path(os.path.realpath(folder / name))
        is_inside = path.is_relative_to(folder) and not any(part[0] == "." for part in path.relative_to(folder).parts)
        if not (is_inside and path.is_file()):
            raise ToolError(f"The skill has no file {name}. Dot files and links that lead out of it do not count.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ToolError(f"{name} is over {MAX_FILE_BYTES >> 10} KB. Read parts of it in the sandbox.")
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ToolError(f"{name} cannot be read as UTF-8 text: {error}") from None

"""Splitting a docstring into what it says of each parameter, and all the rest.

Only the entries for parameters are taken out. Docstring parsers keep the sections that they know and drop the others,
with any prose between them, and that is often where a warning stands.
"""

import inspect
import re
from collections.abc import Collection
from typing import NamedTuple

_HEADING = re.compile(r"(?:Keyword |Other )?(?:Args|Arguments|Parameters|Params)\s*(?P<colon>:?)", re.IGNORECASE)
_UNDERLINE = re.compile(r"\s*-{3,}\s*")
_NAME = r"\\?\*{0,2}[^\W\d]\w*"
_GOOGLE = re.compile(rf"(?P<bullet>[-*] +)?`?(?P<names>{_NAME})`?\s*(?:\(.*?\))?\s*:(?P<text>.*)")
_NUMPY = re.compile(rf"(?P<names>{_NAME}(?:, *{_NAME})*)\s*(?::.*)?(?P<text>)")
_SPHINX = re.compile(rf"[:@](?:param|parameter|arg|argument|key|keyword) +(?:[^:]* )?(?P<names>{_NAME}) *:(?P<text>.*)")
_SPHINX_TYPE = re.compile(r"[:@](?:type +\S+|rtype) *:.*")


class Docstring(NamedTuple):
    """`unknown` has the names that are described as parameters, but that the function does not take."""

    description: str
    parameters: dict[str, str]
    unknown: list[str]


def read_docstring(docstring: str, names: Collection[str]) -> Docstring:
    """Google's, NumPy's and Sphinx's styles are understood."""
    lines, kept = docstring.splitlines(), list[str]()
    parameters: dict[str, str] = {}
    unknown: list[str] = []
    section, heading_indent, position = None, 0, 0
    while position < len(lines):
        line, end = lines[position].strip(), _end_of_entry(lines, position)
        underlined = bool(line and _UNDERLINE.fullmatch("".join(lines[position + 1 : position + 2])))
        if (heading := _HEADING.fullmatch(line)) and (underlined or heading["colon"]):
            section, heading_indent = _NUMPY if underlined else _GOOGLE, _indent(lines[position])
            position += 1 + underlined
            continue
        entry = _SPHINX.fullmatch(line) or (section.fullmatch(line) if section and not underlined else None)
        named = [name.strip(" \\*") for name in entry["names"].split(",")] if entry else []
        indented = _indent(lines[position]) > heading_indent
        if entry and all(name in names for name in named):
            rest = inspect.cleandoc("\n".join(["", *lines[position + 1 : end]]))
            parameters |= dict.fromkeys(named, f"{entry['text'].strip()}\n{rest}".strip())
        elif entry and _is_surely_an_entry(entry, indented):
            unknown += [name for name in named if name not in names]
        elif not _SPHINX_TYPE.fullmatch(line):
            section = None if line and not indented else section
            kept.append(lines[position])
            end = position + 1
        position = end
    return Docstring(re.sub(r"\n\s*\n", "\n\n", "\n".join(kept)).strip(), parameters, unknown)


def _is_surely_an_entry(entry: re.Match[str], indented: bool) -> bool:
    """Prose such as "Note: ..." has the same form."""
    if entry.re is _SPHINX:
        return True
    is_lower_case = not entry["names"][0].isupper()
    return is_lower_case and (" :" in entry[0] if entry.re is _NUMPY else indented and not entry["bullet"])


def _end_of_entry(lines: list[str], start: int) -> int:
    end = start + 1
    for position in range(start + 1, len(lines)):
        if lines[position].strip():
            if _indent(lines[position]) <= _indent(lines[start]):
                break
            end = position + 1
    return end


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())

"""The part of a tool's description that Sekisho words, and that is therefore no difference in a replay."""

import inspect
import re
from typing import Any

from sekisho.tools.contract import Tool
from sekisho.tools.docstring import read_docstring
from sekisho.transcript import ToolSpec

# The release that wrote format 1 ended a description at a section in Google's, NumPy's, Sphinx's or Epydoc's style.
_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Params|Raises|Exceptions|Except|Attributes|Examples?|Returns|Yields): *$"
    r"|\w[\w ]*\n-{3,} *$|[:@]\w|\.\. deprecated)",
    re.MULTILINE,
)


def without_remark(spec: ToolSpec) -> ToolSpec:
    """What the runtime says of the host changes from one host to the next."""
    if not spec.remark:
        return spec
    return spec.replace(description=spec.description.replace(f"\n{spec.remark}", "", 1), remark="")


def is_reworded(tool: Tool, now: ToolSpec, then: ToolSpec, journal_format: int) -> bool:
    """Whether two descriptions of a tool differ only because two versions of Sekisho made them."""
    if _docstring(tool) and getattr(tool.handler.function, "__module__", "").startswith("sekisho."):
        return True
    if journal_format > 1:
        return False
    description, recorded = _words(now.description), _words(then.description)
    for each in (tool, *tool.inner):
        description = description.replace(_words(each.summary), _summary_in_format_1(each, recorded))
    return description == recorded and _schema_in_format_1(now, then) == then.schema


def _docstring(tool: Tool) -> str:
    """The docstring that a tool's summary was read from, if it was."""
    function = tool.handler.function
    docstring = inspect.getdoc(inspect.unwrap(getattr(function, "func", function))) or ""
    names = [*tool.schema.get("properties", ()), tool.handler.context or "", *getattr(function, "keywords", ())]
    return docstring if read_docstring(docstring, names).description == tool.summary else ""


def _summary_in_format_1(tool: Tool, recorded: str) -> str:
    """The docstring up to a section or, where that release understood none, all of it."""
    docstring = _docstring(tool)
    ends = [*(section.start() for section in _SECTION.finditer(docstring)), len(docstring)]
    readings = (_words(docstring[:end]) for end in reversed(ends))
    return next((reading for reading in readings if reading and reading in recorded), _words(tool.summary))


def _schema_in_format_1(now: ToolSpec, then: ToolSpec) -> dict[str, Any]:
    """What a docstring said of a parameter stayed in the description, if its section was not understood."""
    properties = dict(now.schema.get("properties", {}))
    for name, schema in properties.items():
        about = schema.get("description") if isinstance(schema, dict) else None
        if about and f"{name}: {_words(about)}" in _words(then.description):
            properties[name] = {key: value for key, value in schema.items() if key != "description"}
    return now.schema | {"properties": properties} if properties else now.schema


def _words(text: str) -> str:
    return " ".join(text.split())

"""Keys from a file of NAME=value lines."""

import os
import re

from sekisho.cli import attachments
from sekisho.cli.failure import UsageError

MAX_BYTES = 1 << 20
LINE = re.compile(
    r"""[ \t]* (?: (?:export[ \t]+)? (?P<name>[A-Za-z_]\w*) [ \t]*=[ \t]*+
        (?: "(?P<double>(?:[^"\\\0]|\\.)*)" | '(?P<single>[^'\0]*)' | (?!["'])(?P<bare>(?:[^\s\0]|[ \t]++(?!\#))*+) )
    )? [ \t]* (?:\#[^\n]*)? \n""",
    re.VERBOSE,
)


def load(path: str) -> None:
    """Variables that are set already are kept. An error never quotes the file."""
    text = attachments.read_bytes(path, MAX_BYTES).decode("utf-8-sig", "replace").replace("\r\n", "\n") + "\n"
    position, values = 0, {}
    while position < len(text):
        if not (line := LINE.match(text, position)):
            number = text.count("\n", 0, position) + 1
            raise UsageError(f"Line {number} of {path} is not NAME=value. Correct it.")
        if line["name"]:
            unescaped = re.sub(r'\\([n"\\])', lambda escape: escape[1].replace("n", "\n"), line["double"] or "")
            values[line["name"]] = unescaped or line["single"] or (line["bare"] or "").rstrip()
        position = line.end()
    os.environ.update({name: value for name, value in values.items() if name not in os.environ})

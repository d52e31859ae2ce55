"""Files going in, and the preview of them that the model gets with the prompt."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

from sekisho import Agent, File
from sekisho.cli.failure import UsageError
from sekisho.cli.text import clip, counted, visible

MAX_BYTES, MAX_JOURNALLED_BYTES = 512 << 20, 64 << 20
MAX_SHOWN_PDF_BYTES = 20_000_000
LINES, LINE_CHARS, HEAD_BYTES = 5, 300, 1 << 16

# A workbook is a zip file of XML from anywhere, so it is opened in the sandbox.
_READ_WORKBOOK = """
import csv, itertools, sys, openpyxl
book = openpyxl.load_workbook(name, read_only=True, data_only=True)
for sheet in book.worksheets[:5]:
    print(f"Sheet {sheet.title!r}:")
    sheet.reset_dimensions()
    rows = itertools.islice(sheet.iter_rows(values_only=True), lines)
    csv.writer(sys.stdout, lineterminator="\\n").writerows(row[:50] for row in rows)
if book.worksheets[5:]:
    print("Other sheets:", [sheet.title for sheet in book.worksheets[5:]])
"""


def read(paths: Sequence[str]) -> list[File]:
    """The files, byte for byte, each under the last part of its path."""
    files: dict[str, File] = {}
    for path in paths:
        file = File(Path(path).name, read_bytes(path, MAX_BYTES))
        if (name := file.name) in files:
            raise UsageError(f"Two files are named {name}, and the workspace is one folder. Rename one.")
        files[name] = file
    return list(files.values())


def read_bytes(path: str, limit: int) -> bytes:
    try:
        with open(Path(path).expanduser(), "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise UsageError(f"{path} is larger than {limit >> 20} MB, the most that this command takes.")
    return data


def attach(prompt: str, files: Sequence[File], own_agent: Agent | None) -> tuple[str, list[File]]:
    """The prompt with what the model needs to know of the files, and the files that travel with it.

    The interpreter's sandbox was made with the files. The user's `own_agent` gets them with the prompt, and so in its
    journal: for its sandbox if it has one, else as text.
    """
    if own_agent:
        check(files, own_agent)
    in_sandbox = not own_agent or _has_sandbox(own_agent)
    described = [preview(file) if in_sandbox or is_shown(file, own_agent) else whole(file) for file in files]
    sends_every_file = own_agent is not None and in_sandbox
    return "\n\n".join([*described, prompt]), [file for file in files if sends_every_file or is_shown(file, own_agent)]


def check(files: Sequence[File], own_agent: Agent) -> None:
    """Refuse what could not travel with a prompt to this agent."""
    if sum(len(file.data) for file in files) > MAX_JOURNALLED_BYTES:
        raise UsageError(
            f"Files for your own agent are kept in its journal, so the most is {MAX_JOURNALLED_BYTES >> 20} MB. "
            "Give larger ones to its sandbox: Python(files=[...])."
        )
    if _has_sandbox(own_agent):
        return
    for file in files:
        if not is_shown(file, own_agent) and not fits_in_prompt(file):
            raise UsageError(
                f"Your agent has no sandbox, so {file.name} would go into the prompt, which takes only UTF-8 text "
                f"of up to {HEAD_BYTES >> 10} KB. Add Python() to its tools."
            )


def is_shown(file: File, own_agent: Agent | None) -> bool:
    """Whether a model can be shown the file itself."""
    if file.is_image:
        return True
    if own_agent:
        return own_agent.model.file_tokens(file) is not None
    return file.media_type == "application/pdf" and len(file.data) <= MAX_SHOWN_PDF_BYTES


def _has_sandbox(agent: Agent) -> bool:
    return any(tool.language for tool in agent.tools)


def fits_in_prompt(file: File) -> bool:
    return len(file.data) <= HEAD_BYTES and b"\0" not in file.data


def _remark_on_encoding(head: bytes) -> str:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head, final=len(head) < HEAD_BYTES)
    except UnicodeDecodeError:
        return " It is not UTF-8, so find its encoding first, such as cp932 (Shift JIS) or cp1252. Bytes show as \\x.."
    return ""


def whole(file: File) -> str:
    return (
        f"The file {file.name!r}:{_remark_on_encoding(file.data)}\n{file.data.decode('utf-8-sig', 'backslashreplace')}"
    )


def preview(file: File) -> str:
    intro = f"The file {file.name!r} ({counted(len(file.data), 'byte')}) is in the current folder."
    if file.is_image or not file.data:
        return intro
    head = file.data[:HEAD_BYTES]
    if file.name.lower().endswith((".xlsx", ".xlsm")) and (sheets := _sheets(file)):
        lines = sheets
    elif b"\0" in head:
        return f"{intro} It begins with the bytes {head[:48]!r}."
    else:
        intro += _remark_on_encoding(head)
        lines = re.split(r"\r\n|\r|\n", head.decode("utf-8-sig", "backslashreplace").rstrip(), maxsplit=LINES)[:LINES]
    return "\n".join([f"{intro} It begins:", *(clip(visible(line), LINE_CHARS) for line in lines)])


def _sheets(file: File) -> list[str]:
    from sekisho.sandbox import Python

    execution = Python().execute(_READ_WORKBOOK, {"name": file.name, "lines": LINES}, files=[file])
    return execution.stdout.splitlines()[:50] if execution.status == "ok" else []

"""What a transcript says that a sandbox's workspace holds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from sekisho.transcript import Entry, File, ToolResult, User


@dataclass
class ThreadFiles:
    attached: list[File] = field(default_factory=list)  # those of the prompts, in order
    current: dict[str, File] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)  # at any time, so an engine's own file of that name is out of date
    changes: set[str] = field(default_factory=set)


def thread_files(transcript: Iterable[Entry], tool: str, agent: str) -> ThreadFiles:
    found = ThreadFiles()
    for entry in transcript:
        if isinstance(entry, User) and entry.parent == agent:
            found.attached += entry.files
            found.current |= {Path(file.name).as_posix(): file for file in entry.files}
        elif (
            isinstance(entry, ToolResult)
            and (change := entry.workspace)
            and (change.tool, change.agent) == (tool, agent)
        ):
            found.changes.add(change.id)
            found.removed.update(change.removed)
            for name in change.removed:
                found.current.pop(name, None)
            found.current |= {file.name: file for file in change.files}
    return found

"""What an evaluation is, which rows it reports, and where its results are kept."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sekisho import Result
from sekisho.models import Model
from sekisho.transcript import Reply, ToolResult

SAMPLE = 100

Row = dict[str, Any]  # A question, with its "id".
Outcome = dict[str, Any]  # The measures of one trial, by name.


@dataclass(frozen=True)
class Evaluation:
    """Every row is tried in each arm: the baseline, if there is one, and then with all the runtime's help.

    `measures` name the outcomes that are reported. They are booleans, or else counts. `reply_tokens` is the
    most that the embedded model may write in one reply, in either arm.
    """

    name: str
    arms: tuple[str, ...]
    measures: tuple[str, ...]
    rows: Callable[[Path], list[Row]]
    trial: Callable[[Model, Row, str], Awaitable[Outcome]]
    reply_tokens: int

    def sample(self, data: Path, development: bool) -> list[Row]:
        """Rows in the order of their ids' hashes, so that the start of a sample is a random sample too."""
        rows = sorted(self.rows(data), key=lambda row: hashlib.sha256(row["id"].encode()).digest())
        return rows[SAMPLE:] if development else rows[:SAMPLE]


class Results:
    """One line of JSON per finished trial. It holds measures only, and none of a data set's text."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.by_arm: dict[str, dict[str, Outcome]] = {}
        for line in read_lines(file) if file.exists() else ():
            self.by_arm.setdefault(line["arm"], {})[line["id"]] = line

    def has(self, row: Row, arm: str) -> bool:
        return row["id"] in self.by_arm.get(arm, ())

    def add(self, row: Row, arm: str, outcome: Outcome) -> None:
        self.by_arm.setdefault(arm, {})[row["id"]] = {"id": row["id"], "arm": arm, **outcome}
        lines = (json.dumps(line) + "\n" for outcomes in self.by_arm.values() for line in outcomes.values())
        self._file.parent.mkdir(parents=True, exist_ok=True)
        (draft := self._file.with_suffix(".draft")).write_text("".join(lines), "utf-8")
        draft.replace(self._file)  # So that a kill at any moment leaves a whole file.


def read_lines(file: Path) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def replies(result: Result[Any]) -> Sequence[Reply]:
    return [entry for entry in result.transcript if isinstance(entry, Reply)]


def account(result: Result[Any]) -> Outcome:
    """What every trial records: its cost, and what was said, so that a score can be checked."""
    said = [
        {"reply": entry.text, "calls": [[call.name, call.malformed or call.args] for call in entry.calls]}
        if isinstance(entry, Reply)
        else {entry.status: entry.text[:2000]}
        for entry in result.transcript
        if isinstance(entry, Reply | ToolResult)
    ]
    usage = result.usage
    return {"prompt tokens": usage.input_tokens, "output tokens": usage.output_tokens, "said": said}

"""The tables that find runs by their metadata and questions by their role. They only point at runs and entries.

Metadata and roles are kept as digests, since PostgreSQL indexes no long text and stores no NUL.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from sekisho.errors import JournalError
from sekisho.journal import rows
from sekisho.journal.info import RunFilter, RunInfo
from sekisho.journal.questions import OpenQuestion, QuestionFilter, ThreadQuestions, asked_by

if TYPE_CHECKING:
    from sekisho.journal.store import Store

SINCE_FORMAT = 2

# Few runs have these, and a server keeps asking for them, so their index leads to them sooner than a tag's does.
_RARE = ("unfinished", "cancelled")

Condition = tuple[str, *tuple[Any, ...]]  # SQL, then its parameters.


def add_run(store: Store, run: RunInfo) -> None:
    if tags := [(run.run_id, _digest(*item), run.started) for item in run.metadata.items()]:
        store.execute_many("INSERT INTO sekisho_metadata (run, tag, run_started) VALUES (?, ?, ?)", tags)


def update_questions(store: Store, stored: Mapping[int, OpenQuestion], now: ThreadQuestions) -> None:
    if closed := [(now.thread, position) for position in stored if position not in now.open]:
        store.execute_many("DELETE FROM sekisho_questions WHERE thread = ? AND position = ?", closed)
    if opened := [
        (now.thread, position, each.run_id, _digest(each.pending.role), each.asked, each.pending.expires)
        for position, each in now.open.items()
        if position not in stored
    ]:
        columns = "thread, position, run, role, asked, expires"
        store.execute_many(f"INSERT INTO sekisho_questions ({columns}) VALUES (?, ?, ?, ?, ?, ?)", opened)


def replace_questions(store: Store, now: ThreadQuestions) -> None:
    store.execute("DELETE FROM sekisho_questions WHERE thread = ?", [now.thread])
    update_questions(store, {}, now)


def cut(store: Store, thread: str, position: int) -> None:
    """Before a thread loses its runs from this position on. A question that only they had closed is open again."""
    runs = "SELECT id FROM sekisho_runs WHERE thread = ? AND start >= ?"
    store.execute(f"DELETE FROM sekisho_metadata WHERE run IN ({runs})", [thread, position])
    replace_questions(store, _read_questions(store, thread, 0, position))


def fill(store: Store) -> None:
    """Index what format 1 stored. It had no metadata."""
    for questions in _questions_of_format_1(store):
        update_questions(store, {}, questions)


def find_runs(store: Store, wanted: RunFilter) -> Iterator[RunInfo]:
    tags = [_digest(*item) for item in wanted.metadata.items()]
    if tags and store.format < SINCE_FORMAT:
        return iter(())
    conditions: list[Condition] = []
    join, started, run_id = "", "started", "id"
    if wanted.thread:
        conditions.append(("thread = ?", wanted.thread))
    elif tags and wanted.status not in _RARE:  # One tag's index gives its runs in order, with no sorting.
        join, started, run_id = "JOIN sekisho_metadata ON run = id", "run_started", "run"
        conditions.append(("tag = ?", tags.pop()))
    conditions += [_has_tag("sekisho_runs.id", tag) for tag in tags]
    if wanted.status:
        conditions.append(("status = ?", wanted.status))
    if wanted.before:
        conditions.append((f"({started}, {run_id}) < (?, ?)", wanted.before.started, wanted.before.run_id))
    where, values = _all_of(conditions)
    if wanted.limit is None:
        return rows.read_summaries(store, f"{join} {where}", *values)
    order = f"ORDER BY {started} DESC, {run_id} DESC LIMIT ?"
    return rows.read_summaries(store, f"{join} {where} {order}", *values, wanted.limit)


def find_questions(store: Store, wanted: QuestionFilter) -> list[OpenQuestion]:
    if store.format < SINCE_FORMAT:
        return wanted.choose(_questions_of_format_1(store))
    conditions: list[Condition] = [("(expires IS NULL OR expires > ?)", wanted.now)]
    if wanted.thread:
        conditions.append(("thread = ?", wanted.thread))
    if wanted.roles is not None:
        conditions.append((f"role IN ({', '.join('?' * len(wanted.roles))})", *map(_digest, wanted.roles)))
    conditions += [_has_tag("sekisho_questions.run", _digest(*item)) for item in wanted.metadata.items()]
    where, values = _all_of(conditions)
    page = f"""SELECT thread, position, run, asked FROM sekisho_questions {where}
        ORDER BY asked, thread, position LIMIT ?"""
    query = f"""SELECT checksum, entry, {rows.RUN_COLUMNS}
        FROM ({page}) AS page JOIN sekisho_entries USING (thread, position) JOIN sekisho_runs ON id = run
        ORDER BY asked, page.thread, position"""
    found = []
    for checksum, stored, *run_row in store.execute(query, [*values, wanted.limit]).fetchall():
        # A damaged question cannot be answered, and must not hide the others.
        if (entry := rows.intact_entry(checksum, stored)) and (pending := asked_by(entry)):
            run = rows.summary(store, run_row)
            found.append(OpenQuestion(run.run_id, run.thread, pending, entry.time, run.metadata))
    return found


def _questions_of_format_1(store: Store) -> Iterator[ThreadQuestions]:
    """There, no question outlived its run."""
    query = "SELECT thread, start, stop FROM sekisho_runs WHERE status NOT IN ('done', 'terminated', 'exhausted')"
    for thread, start, stop in store.execute(query).fetchall():
        if isinstance(start, int) and isinstance(stop, int):
            yield _read_questions(store, rows.as_text(thread), start, stop)


def _read_questions(store: Store, thread: str, start: int, stop: int) -> ThreadQuestions:
    """A damaged thread cannot be resumed, so it has none."""
    with contextlib.suppress(JournalError):
        return ThreadQuestions(thread, start).after(rows.read_entries(store, thread, start, stop))
    return ThreadQuestions(thread)


def _has_tag(run: str, tag: str) -> Condition:
    return f"EXISTS (SELECT 1 FROM sekisho_metadata AS other WHERE other.run = {run} AND other.tag = ?)", tag


def _all_of(conditions: list[Condition]) -> tuple[str, list[Any]]:
    tests = " AND ".join(test for test, *_ in conditions)
    return tests and f"WHERE {tests}", [value for _, *values in conditions for value in values]


def _digest(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]

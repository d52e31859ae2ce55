"""Getting a thread's ledger without folding the whole thread for every turn.

The process keeps the ledger as it stood before the thread's latest run. That one is only ever given entries which were
read back from the journal, and a run gets a copy of it. A new process starts from a checkpoint of it, if there is one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sekisho import forks
from sekisho.concurrency import in_thread
from sekisho.journal.base import Writer
from sekisho.journal.cache import collector_paused
from sekisho.run.ledger import Ledger
from sekisho.transcript import Entry, begins_run

# A checkpoint takes time in proportion to its thread, so a longer thread gets one less often.
MIN_CHECKPOINT_GAP = 500
CHECKPOINT_GAP_SHARE = 0.05


@dataclass
class _Fold:
    ledger: Ledger
    checkpointed: int  # How many entries the latest checkpoint covers.


async def ledger_of(writer: Writer) -> Ledger:
    """Equal to `Ledger(writer.entries)`."""
    entries, known = writer.entries, writer.known
    if not (latest_run := _start_of_latest_run(entries)):
        return Ledger(entries)
    fold, known.fold = known.fold, None  # If folding fails midway, nothing is kept.
    if not isinstance(fold, _Fold):
        fold = _first_fold(writer)
    ledger = fold.ledger
    ledger.extend(entries[len(ledger.entries) : latest_run])
    if not ledger.open:
        known.fold = fold
        if writer.keeps_checkpoints and _is_checkpoint_due(fold):
            await _save_checkpoint(writer, fold)
        ledger = ledger.copy()
    ledger.extend(entries[len(ledger.entries) :])
    return ledger


def through(ledger: Ledger, run_id: str) -> Ledger:
    """The ledger of a thread up to the end of one of its runs; an empty one if it has no such run."""
    if run_id not in ledger.runs:
        return Ledger()
    end = next((start for start in ledger.runs.values() if start > ledger.runs[run_id]), None)
    return ledger if end is None else Ledger(ledger.entries[:end])


def _start_of_latest_run(entries: Sequence[Entry]) -> int:
    return next((position for position in reversed(range(len(entries))) if begins_run(entries[position])), 0)


def _first_fold(writer: Writer) -> _Fold:
    data, writer.known.checkpoint = writer.known.checkpoint, b""
    if not data:
        return _Fold(Ledger(), 0)
    from sekisho.run import checkpoint

    with forks.postponed(), collector_paused():  # Or a child would be left with no collector.
        ledger = checkpoint.load(data, writer.entries) or Ledger()
    return _Fold(ledger, len(ledger.entries))


def _is_checkpoint_due(fold: _Fold) -> bool:
    length = len(fold.ledger.entries)
    return length - fold.checkpointed >= max(MIN_CHECKPOINT_GAP, length * CHECKPOINT_GAP_SHARE)


async def _save_checkpoint(writer: Writer, fold: _Fold) -> None:
    from sekisho.run import checkpoint

    fold.checkpointed = len(fold.ledger.entries)
    if data := await in_thread(checkpoint.dump, fold.ledger):
        await writer.save_checkpoint(data)

"""Where labelled content has been: in results, in the state, and in the files that tools share."""

from collections import defaultdict
from collections.abc import Iterable

from sekisho.run.calls import CallState, CallTree
from sekisho.transcript import Label, Started, StateChange, ToolResult

Labels = frozenset[Label]
NO_LABELS: Labels = frozenset()


class LabelLedger:
    """Only the ledger changes one. Values are replaced and never changed in place, since threads may be reading."""

    def __init__(self, calls: CallTree) -> None:
        self.in_files = NO_LABELS
        self._calls = calls
        self._read: dict[str, Labels] = {}  # By parent id.
        self._in_state: defaultdict[str, dict[str, Labels]] = defaultdict(dict)  # By parent id, then key.

    def reaching(self, parent: str) -> Labels:
        """All that may have influenced what happens under a parent: what it, and each call above it, has read."""
        labels = NO_LABELS
        for each in self._calls.lineage(parent):
            labels |= self._within(each)
        return labels

    def read_by(self, parent: str) -> Labels:
        """Those of the results and the state that a call or an agent has itself read."""
        return self._read.get(parent, NO_LABELS)

    def of_result(self, state: CallState) -> Labels:
        """A result carries its contract's labels, and those of all that was read to make it."""
        if state.called and state.called.quarantined:
            return frozenset(state.called.labels)
        return self._within(state.call.id)

    def in_state(self, parent: str, keys: Iterable[str] | None = None) -> Labels:
        """Those of some keys of an agent's state, or of all. A private state began as a copy of the one above it."""
        labels = NO_LABELS
        for each in self._calls.lineage(parent) if self._in_state else ():
            by_key = self._in_state.get(each, {})
            labels = labels.union(*(by_key.get(key, ()) for key in (by_key if keys is None else keys)))
        return labels

    def note_read(self, parent: str, labels: Iterable[Label]) -> None:
        self._read[parent] = self.read_by(parent).union(labels)

    def note_result(self, state: CallState, result: ToolResult) -> None:
        if result.labels:
            self.note_read(result.parent, result.labels)
        if state.called and state.called.shares_files and state.called.effect != "read":
            self.in_files |= self.reaching(state.call.id)

    def note_state(self, entry: StateChange | Started) -> None:
        """A key that is set afresh has only the labels of its new value."""
        keys, labels = (entry.state, ()) if isinstance(entry, Started) else (entry.changes, entry.labels)
        if labels or entry.parent in self._in_state:
            self._in_state[entry.parent] = self._in_state[entry.parent] | dict.fromkeys(keys, frozenset(labels))

    def _within(self, parent: str) -> Labels:
        labels = self.read_by(parent)
        if (state := self._calls.get(parent)) and (called := state.called):
            return labels.union(called.labels, self.in_files if called.shares_files else ())
        return labels

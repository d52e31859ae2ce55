"""Where labelled content has been: in results, in the state, and in the files that tools share."""

from collections import defaultdict
from collections.abc import Iterable

from sekisho.run.calls import CallState, CallTree
from sekisho.tools.marks import Mark, Private, Untrusted
from sekisho.transcript import Label, Started, StateChange, ToolResult

Labels = frozenset[Label]
NO_LABELS: Labels = frozenset()

_OF_MARKS: dict[Mark, Label] = {Untrusted: "untrusted", Private: "private"}


def labels_of(marks: Iterable[Mark]) -> Labels:
    return frozenset(_OF_MARKS[mark] for mark in marks if mark in _OF_MARKS)


class LabelLedger:
    """Only the ledger changes one. Values are replaced and never changed in place, since threads may be reading."""

    def __init__(self, calls: CallTree) -> None:
        self.in_files = NO_LABELS
        self._calls = calls
        self._read: dict[str, Labels] = {}  # By parent id.
        self._given: dict[str, Labels] = {}  # By the id of a call that has started.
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

    def given_to(self, call_id: str) -> Labels:
        """What rules have put into a call. Unlike `read_by`, it leaves out what its tool has read since it started."""
        has_started = (state := self._calls.get(call_id)) and state.called
        return self._given.get(call_id, NO_LABELS) if has_started else self.read_by(call_id)

    def of_result(self, state: CallState) -> Labels:
        """A result carries its contract's labels, and those of all that was read to make it."""
        if state.called and state.called.quarantined:
            return _of_origins(state).union(state.called.labels)
        return self._within(state.call.id)

    def taken_in(self, call_id: str) -> Labels:
        """All that a call has got from elsewhere, which its contract cannot tell of."""
        state = self._calls[call_id]
        in_files = self.in_files if state.called and state.called.shares_files else NO_LABELS
        return self.read_by(call_id) | _of_origins(state) | in_files

    def in_arguments(self, call_id: str) -> Labels:
        state = self._calls[call_id]
        return self.reaching(state.parent) | self.read_by(call_id) | _of_origins(state)

    def accounted_for(self, parent: str) -> Labels:
        """Those that need no new entry. A call's contract and origins do not count: they are about single fields."""
        state = self._calls.get(parent)
        return self.read_by(parent) | self.reaching(state.parent) if state else self.reaching(parent)

    def in_state(self, parent: str, keys: Iterable[str] | None = None) -> Labels:
        """Those of some keys of an agent's state, or of all. A private state began as a copy of the one above it."""
        labels = NO_LABELS
        for each in self._calls.lineage(parent) if self._in_state else ():
            by_key = self._in_state.get(each, {})
            labels = labels.union(*(by_key.get(key, ()) for key in (by_key if keys is None else keys)))
        return labels

    def note_read(self, parent: str, labels: Iterable[Label]) -> None:
        self._read[parent] = self.read_by(parent).union(labels)

    def note_given(self, call_id: str, labels: Iterable[Label]) -> None:
        self._given[call_id] = self._given.get(call_id, NO_LABELS).union(labels)

    def note_result(self, state: CallState, result: ToolResult) -> None:
        if shown := (result.sealing or result).labels:
            self.note_read(result.parent, shown)
        may_keep_sealed = bool(result.sealing and state.children)  # In a program's variables, if not in files.
        if state.called and state.called.shares_files and (state.called.effect != "read" or may_keep_sealed):
            self.in_files |= self.reaching(state.call.id)

    def note_start(self, state: CallState) -> None:
        if state.attempts == 1 and (read := self.read_by(state.call.id)):
            self.note_given(state.call.id, read)
        # Sealed content that a program was given stays in its variables, whatever its contract says of files.
        if state.origins and state.called and state.called.shares_files:
            self.in_files |= _of_origins(state)

    def note_state(self, entry: StateChange | Started) -> None:
        """A key that is set afresh has only the labels of its new value."""
        keys, labels = (entry.state, ()) if isinstance(entry, Started) else (entry.changes, entry.labels)
        if labels or entry.parent in self._in_state:
            self._in_state[entry.parent] = self._in_state[entry.parent] | dict.fromkeys(keys, frozenset(labels))

    def _within(self, parent: str) -> Labels:
        labels = self.read_by(parent)
        if (state := self._calls.get(parent)) and state.origins:
            labels |= _of_origins(state)
        if state and (called := state.called):
            return labels.union(called.labels, self.in_files if called.shares_files else ())
        return labels


def _of_origins(state: CallState) -> Labels:
    return frozenset(label for origin in state.origins for label in origin.labels)

"""What a transcript adds up to.

Everything that the loop and the gate know about a run is folded from its entries, here and nowhere else. So a run that
is resumed in another process knows exactly what the first one knew.
"""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Self

from sekisho import transcript as t
from sekisho.models.base import Request
from sekisho.run import sizes
from sekisho.run.account import charge
from sekisho.run.calls import ASIDE, CallState, CallTree, Question, WaitingCall
from sekisho.run.conversation import Conversation, with_remark
from sekisho.run.labels import LabelLedger


@functools.cache
def _handler(kind: type) -> Callable[["Ledger", t.Entry], None]:
    return getattr(Ledger, f"_on_{kind.__name__.lower()}")  # type: ignore[no-any-return]


def _fill(new: object, parts: dict[str, Any]) -> None:
    """Each container stays the object's own, and keeps its class."""
    for name, part in parts.items():
        if isinstance(own := getattr(new, name), dict | set):
            own.update(part)
        else:
            setattr(new, name, list(part) if isinstance(part, list) else part)


class Ledger:
    def __init__(self, entries: Iterable[t.Entry] = ()) -> None:
        self.entries: list[t.Entry] = []
        self.runs: dict[str, int] = {}  # By id, the position at which each begins.
        self.conversations: defaultdict[str, Conversation] = defaultdict(Conversation)
        self.calls = CallTree()
        self.labels = LabelLedger(self.calls)
        self.questions: dict[str, Question] = {}
        self.waiting: dict[str, WaitingCall] = {}  # By id, until they are made again.
        self.seals = False  # An agent with `Seal` has made a call, so there may be content that no model has seen.
        self.sealed: dict[str, t.Sealed] = {}
        self.sealed_files: dict[str, tuple[t.File, ...]] = {}  # By the id of the value that stands for their result.
        self.succeeded: set[str] = set()
        self.specs: dict[str, t.ToolSpec] = {}
        self.changes = 0  # Goes up whenever a rule might now answer differently.
        self._completed: dict[str, t.Call] = {}
        self._unresolved: list[t.Call] = []  # Writes that ended uncertain, and of which nothing has been said since.
        self._shown: dict[int, t.Message] = {}  # By position, the messages that differ from their entries.
        self._positions: dict[int, int] = {}  # By a message's `id`.
        self._begin_run()
        self.extend(entries)

    def parts(self) -> dict[str, Any]:
        """All that has been folded from the entries, for `from_parts`."""
        parts = {name: part for name, part in vars(self).items() if name not in ("entries", "_positions")}
        return parts | {"labels": {name: part for name, part in vars(self.labels).items() if part is not self.calls}}

    @classmethod
    def from_parts(cls, entries: Iterable[t.Entry], parts: dict[str, Any]) -> Self:
        ledger = cls()._filled_with(entries, parts)
        ledger._positions = {
            id(each): position for position, each in enumerate(ledger.entries) if type(each) in _MESSAGES
        }
        ledger._positions.update((id(message), position) for position, message in ledger._shown.items())
        return ledger

    def copy(self) -> Self:
        """A ledger to which the next run can be added, and which shares all that no later entry can change.

        That is so of calls that have ended, and of the sub-agents inside them. No call may be open.
        """
        twin = type(self)()._filled_with(self.entries, self.parts())
        twin._positions = self._positions.copy()
        lasting = [parent for parent in self.conversations if not parent or parent.startswith(ASIDE)]
        twin.conversations.update((parent, self.conversations[parent].copy()) for parent in lasting)
        for call_id, waiting in self.waiting.items():
            twin.waiting[call_id] = waiting._replace(state=(state := waiting.state.copy()))
            twin.questions.update((question.id, question) for question in state.open_questions)
        return twin

    def _filled_with(self, entries: Iterable[t.Entry], parts: dict[str, Any]) -> Self:
        self.entries.extend(entries)
        _fill(self.labels, parts.pop("labels"))
        _fill(self, parts)
        return self

    def _begin_run(self) -> None:
        self.open: dict[str, CallState] = {}
        self.starts: Counter[str] = Counter()
        self.disabled: dict[str, set[str]] = {}  # By tool: the ids of the calls that disabled it.
        self.usage: defaultdict[str, t.Usage] = defaultdict(t.Usage)
        self.charged: defaultdict[str, t.Usage] = defaultdict(t.Usage)
        self.termination: t.Verdict | None = None
        self.seconds = 0.0

    def add(self, entry: t.Entry) -> None:
        if type(entry) is t.Started and not entry.parent:
            self._begin_run()
            self.runs[entry.run_id] = len(self.entries)
        elif self.entries and type(entry) is not t.Resumed:
            self.seconds += max(entry.time - self.entries[-1].time, 0.0)
        self.entries.append(entry)
        _handler(type(entry))(self, entry)

    def extend(self, entries: Iterable[t.Entry]) -> None:
        for entry in entries:
            self.add(entry)

    def open_within(self, parent: str) -> list[CallState]:
        """The calls with no result yet, at any depth under a parent."""
        return [state for state in self.open.values() if parent in self.calls.lineage(state.parent)]

    def open_questions(self, parent: str = "") -> list[Question]:
        """Those under a parent. At the top, that includes the ones that earlier steps and runs left open."""
        left_open = [] if parent else [each.state for each in self.waiting.values()]
        return [question for state in (*self.open_within(parent), *left_open) for question in state.open_questions]

    def answered_calls(self) -> list[WaitingCall]:
        """The waiting calls that need no more answers."""
        return [each for each in self.waiting.values() if not each.state.open_questions]

    def asker(self, call_id: str) -> CallState:
        """The state that holds a call's questions."""
        return self.waiting[call_id].state if call_id in self.waiting else self.calls[call_id]

    def calls_made(self, apart_from: t.Call | None = None) -> list[t.Call]:
        """The calls that completed, or may have. No call is counted against itself, or against its own repeat."""
        states = (state for state in self.open.values() if state.phase in _MAY_HAVE_HAPPENED)
        unsettled = (state.call for state in states if not state.is_repeat)
        made = [*self._completed.values(), *unsettled]
        if apart_from is None:
            return made
        same = {apart_from.id, *(each.id for each in self.unresolved_like(apart_from))}
        return [call for call in made if call.id not in same]

    def unresolved_like(self, call: t.Call) -> list[t.Call]:
        """The writes with this tool and these arguments that ended uncertain."""
        return [each for each in self._unresolved if (each.name, each.args) == (call.name, call.args)]

    def position(self, message: t.Message) -> int | None:
        """Where this very message stands in the transcript, if it does."""
        position = self._positions.get(id(message))
        return position if position is not None and self._message_at(position) is message else None

    def request(self, parent: str) -> Request:
        """The latest request under a parent, exactly as it was sent."""
        side = self.conversations[parent]
        sent = side.requested or t.Requested("")
        output = side.started.output if sent.typed and side.started else None
        return Request(
            tuple(side.sent), side.instructions, side.tools, sent.notes, output, sent.tool_choice, sent.max_tokens
        )

    @property
    def _latest(self) -> int:
        return len(self.entries) - 1

    def _message_at(self, position: int) -> t.Message:
        return self._shown.get(position) or self.entries[position]  # type: ignore[return-value]

    def _keep(self, message: t.Message, position: int | None = None) -> Conversation:
        position = self._latest if position is None else position
        self._positions[id(message)] = position
        if message is not self.entries[position]:
            self._shown[position] = message
        return self.conversations[message.parent]

    def _track(self, call: t.Call, parent: str, *, from_model: bool = False) -> CallState:
        if call.id not in self.calls:
            self.calls[call.id] = self.open[call.id] = CallState(call, parent, from_model)
            if parent in self.calls:
                self.calls[parent].children.append(self.calls[call.id])
                self.calls[call.id].made_in = self.calls[parent].attempts
        return self.calls[call.id]

    # Runs and sub-agents

    def _on_started(self, entry: t.Started) -> None:
        self.conversations[entry.parent].begin_turn(entry, self.seconds)
        self.labels.note_state(entry)

    def _on_resumed(self, entry: t.Resumed) -> None:
        self.conversations[entry.parent].finished = None
        for state in () if entry.parent else self.open.values():
            state.happen("resume")

    def _on_finished(self, entry: t.Finished) -> None:
        self.conversations[entry.parent].finished = entry

    # Messages

    def _on_user(self, entry: t.User) -> None:
        side = self._keep(shown := with_remark(entry))
        side.add(shown)
        side.prompt = entry

    def _on_imported(self, entry: t.Imported) -> None:
        message = entry.message.replace(time=entry.time)
        side = self._keep(message)
        side.add(message)
        side.turn_start += 1
        self.labels.note_read("", getattr(message, "labels", ()))

    def _on_feedback(self, entry: t.Feedback) -> None:
        side = self._keep(entry)
        side.add(entry)
        was_our_limit = bool(side.open_reply and side.open_reply.raised_limit)
        side.open_reply = None
        side.setbacks += not was_our_limit

    def _on_revised(self, entry: t.Revised) -> None:
        old = self._message_at(entry.position)
        new = old.replace(text=entry.text)
        if isinstance(new, t.User) and not entry.filtered:
            new = with_remark(new)
        self._keep(new, entry.position).swap(old, new)

    def _on_summary(self, entry: t.Summary) -> None:
        self.conversations[entry.parent].summary = entry

    # What rules and tools change

    def _on_prepared(self, entry: t.Prepared) -> None:
        self.conversations[entry.parent].prepare_step(self._latest, entry.disabled)

    def _on_disabled(self, entry: t.Disabled) -> None:
        self.disabled.setdefault(entry.name, set()).add(entry.call_id)

    def _on_statechange(self, entry: t.StateChange) -> None:
        side = self.conversations[entry.parent]
        side.state = {key: value for key, value in (side.state | entry.changes).items() if key not in entry.removed}
        self.labels.note_state(entry)
        self.changes += 1

    def _on_labelled(self, entry: t.Labelled) -> None:
        self.labels.note_read(entry.parent, entry.labels)
        if entry.rewritten:
            self.labels.note_given(entry.parent, entry.labels)
        self.changes += bool(entry.labels)
        if entry.origins:
            state = self.calls[entry.parent]
            state.origins = tuple(dict.fromkeys((*state.origins, *entry.origins)))

    # Requests to models

    def _on_requested(self, entry: t.Requested) -> None:
        side = self.conversations[entry.parent]
        side.send(entry.keep, [self._message_at(each) if isinstance(each, int) else each for each in entry.add])
        if entry.instructions is not None:
            side.instructions = entry.instructions
        if entry.tools is not None:
            self.specs |= {spec.name: spec for spec in entry.tools if not isinstance(spec, str)}
            side.tools = tuple(self.specs[spec] if isinstance(spec, str) else spec for spec in entry.tools)
            side.tool_names, side.tool_tokens = frozenset(spec.name for spec in side.tools), sizes.tokens(side.tools)
        side.requested, side.answered_with, side.offered = entry, None, side.tool_names
        side.open_reply, side.accepted, side.awaits_reply = None, True, True
        side.prepare_step(self._latest, entry.disabled)
        if entry.reserved:  # Counts as spent until a reply or an error says otherwise.
            self._charge(entry.parent, entry.reserved)

    def _on_failed(self, entry: t.Failed) -> None:
        side = self.conversations[entry.parent]
        side.awaits_reply = False
        if not entry.possibly_billed:
            self._refund(side)
        if entry.file_bytes and side.requested:
            side.too_many_bytes[side.requested.model] = entry.file_bytes
        elif entry.too_long and side.requested:
            side.too_long[side.requested.model] = entry.too_long

    def _on_exhausted(self, entry: t.Exhausted) -> None:
        self.conversations[entry.parent].exhausted = entry.reason

    def _on_reply(self, entry: t.Reply) -> None:
        side = self._keep(entry)
        side.awaits_reply = False
        if entry.usage.requests:
            self._charge(entry.parent, charge(self._refund(side), entry.usage))
            for parent in self.calls.lineage(entry.parent):
                self.usage[parent] += entry.usage
            side.answered_with = entry.usage
            side.calibrate(entry.usage.input_tokens)
        for old_id, call in zip(entry.repeats, entry.calls, strict=False):  # Each brings its answers along.
            side.prepared_at = side.prepared_at or self._latest
            _, state, side.agent = self.waiting.pop(old_id)
            state.call, side.offered = state.call.replace(id=call.id), None
            self.calls[call.id] = self.open[call.id] = state
        side.add_reply(entry, [self._track(call, entry.parent, from_model=True) for call in entry.calls])

    def _charge(self, parent: str, usage: t.Usage) -> None:
        for each in self.calls.lineage(parent):
            self.charged[each] += usage

    def _charge_unanswered(self, parent: str) -> None:
        """A sub-agent that is ended in the middle of a request has still taken that step."""
        side = self.conversations.get(parent)
        if side and side.awaits_reply and side.requested and not side.requested.reserved:
            self._charge(parent, t.Usage(requests=1))

    def _refund(self, side: Conversation) -> t.Usage | None:
        if side.requested is None or (held := side.requested.reserved) is None:
            return None
        refund = t.Usage(-held.requests, -held.input_tokens, -held.output_tokens, usd=held.usd and -held.usd)
        self._charge(side.requested.parent, refund)
        return held

    # Calls

    def _on_verdict(self, entry: t.Verdict) -> None:
        if entry.kind == "terminate":
            self.termination = self.termination or entry
        if entry.call is None:
            return
        state = self._track(entry.call, entry.parent)
        if entry.kind not in ("deny", "terminate"):
            question = Question(entry.id or entry.call.id, entry.call, entry)  # Format 1 gave questions no ids.
            self.questions[question.id] = question
            state.ask(question, is_like_a_lost_write=bool(self.unresolved_like(entry.call)))
            self.changes += state.in_doubt

    def _on_decision(self, entry: t.Decision) -> None:
        state, question = self.asker(entry.call_id), self.questions[entry.question or entry.call_id]
        step = state
        while caller := self.calls.get(step.parent):
            step.answered_in, step = caller.attempts, caller
        if state.phase == "duplicate":  # The answer is about the earlier write. From here on, this call stands for it.
            state.is_repeat = entry.answer and not self.unresolved_like(question.call)
            for earlier in self.unresolved_like(question.call):
                self._unresolved.remove(earlier)
                del self._completed[earlier.id]
        state.close_question(question, entry)
        self.changes += 1

    def _on_withdrawn(self, entry: t.Withdrawn) -> None:
        self.asker(entry.call_id).close_question(self.questions[entry.question], entry)
        self.waiting.pop(entry.call_id, None)  # Only a fork withdraws such a question. The call stays the original's.

    def _on_called(self, entry: t.Called) -> None:
        state = self._track(entry.call, entry.parent)
        self.starts[entry.call.name] += state.called is None
        state.start(entry, self._latest)
        self.labels.note_start(state)
        self.seals |= entry.seals
        if state.from_model:
            self.conversations[entry.parent].accepted = True

    def _on_suspended(self, entry: t.Suspended) -> None:
        self.calls[entry.call_id].happen("suspend")

    def _on_toolresult(self, entry: t.ToolResult) -> None:
        state = self._track(t.Call(entry.call_id, entry.name), entry.parent)
        del self.open[entry.call_id]
        self._charge_unanswered(entry.call_id)
        if entry.status == "waiting" and state.open_questions:
            self._leave_waiting(state)
        state.end(entry, self._latest)
        if entry.status in ("ok", "withheld", "uncertain") and not state.is_repeat:
            self._completed[entry.call_id] = state.call
        if entry.status == "uncertain":
            self._unresolved.append(state.call)
        elif entry.status == "ok":
            self.succeeded.add(entry.name)
            if state.called and state.called.handoff:
                self.conversations[entry.parent].next_agent = state.called.handoff
        self.labels.note_result(state, entry)
        for sealed in entry.sealing.values if entry.sealing else ():
            self.seals, self.sealed[sealed.id], self.sealed_files[sealed.id] = True, sealed, entry.files
        self.changes += state.called is not None or entry.status == "ok"
        if state.from_model:
            shown = with_remark(entry)
            self._keep(shown).add_result(shown)

    def _leave_waiting(self, state: CallState) -> None:
        side = self.conversations[state.parent]
        assert side.open_reply
        asked = next(call for call in side.open_reply.calls if call.id == state.call.id)
        self.waiting[asked.id] = WaitingCall(asked, dataclasses.replace(state, children=[]), side.agent)
        state.questions = ()


_MESSAGES = frozenset({t.User, t.Feedback, t.Reply, t.ToolResult})
_MAY_HAVE_HAPPENED = ("interrupted", "uncertain", "confirmed")

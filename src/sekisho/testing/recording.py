"""A recorded run, sorted into what a replay looks up: replies, decisions, and what became of each call."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from sekisho.models import ContentFilterError, ContextLengthError, ModelError, Request
from sekisho.run.calls import ASIDE, Question
from sekisho.run.ledger import Ledger
from sekisho.transcript import (
    Call,
    Called,
    Decision,
    Disabled,
    Entry,
    Failed,
    Feedback,
    Finished,
    Labelled,
    Pending,
    Reply,
    Requested,
    Revised,
    StateChange,
    ToolResult,
    Verdict,
)


@dataclass
class Exchange:
    """A request, with only the messages after the `keep` that it shares with the exchange before it."""

    step: int
    keep: int
    request: Request
    outcome: Reply | ModelError
    lost: int = 0  # Attempts before this one that gave nothing, and were charged all the same.
    refusal: Verdict | None = None  # Of the reply as an answer.
    feedback: str = ""  # With which the reply was sent back.


class Recording:
    """The run that begins at `start`. Requests that were lost to a crash or an outage are left out."""

    def __init__(self, transcript: Sequence[Entry], start: int) -> None:
        self.ledger = Ledger(transcript[:start])
        self.exchanges: defaultdict[str, deque[Exchange]] = defaultdict(deque)
        self.effects: dict[str, list[tuple[int, Entry]]] = {}  # By call: what came with its result, and where.
        self.held: set[str] = set()  # Calls that a rule held for approval before they began.
        self.refusals: dict[str, Verdict] = {}  # By call.
        self.marks: defaultdict[str, list[Entry]] = defaultdict(list)  # By call: what it disabled and read as it ran.
        self.answers: defaultdict[tuple[str, str, str], deque[Question]] = defaultdict(deque)  # By call, kind and role.
        self.starts: defaultdict[str, list[Call]] = defaultdict(list)  # By call. An edit may come between two.
        self.lost: Counter[str] = Counter()  # By parent: charged attempts that no exchange has followed.
        self.late_answers: list[tuple[int, str, Decision]] = []  # To waiting calls: after how many replies, and role.
        self._step = 0
        self._keep: dict[str, int] = {}
        effects: list[tuple[int, Entry]] = []
        for position, entry in enumerate(transcript[start:]):
            self._note(entry, effects)
            self.ledger.add(entry)
            if _comes_with_a_result(entry):
                effects.append((position, entry))
            else:
                effects = []
        self.replies = len(self.exchanges[""])

    def _note(self, entry: Entry, effects: list[tuple[int, Entry]]) -> None:
        scope, calls = entry.parent, self.ledger.calls
        match entry:
            case Requested():
                self._step += not scope
                self._keep[scope] = min(self._keep.get(scope, entry.keep), entry.keep)
            case Reply() if entry.usage.requests:
                self._exchange(scope, entry)
            case Failed(retried=False) if entry.too_long or ASIDE in scope:  # The errors that a run goes on from.
                error = (ContextLengthError if entry.too_long else ModelError)(entry.error)
                error.possibly_billed, error.status = entry.possibly_billed, 413 if entry.file_bytes else None
                self._exchange(scope, error)
            case Failed(possibly_billed=True):
                self.lost[scope] += 1
            case Revised() if entry.filtered and type(failed := self.ledger.entries[-1]) is Failed:
                self._exchange(scope, ContentFilterError(failed.error))
            case ToolResult():
                self.effects[entry.call_id] = [each for each in effects if not _of_another(each[1], entry.call_id)]
            case Verdict(kind="approval", call=call) if call and not (call.id in calls and calls[call.id].called):
                self.held.add(call.id)
            case Verdict(kind="deny" | "terminate", call=call) if call:
                self.refusals[call.id] = entry
            case Disabled(call_id=call_id) | Labelled(parent=call_id) if call_id in calls and calls[call_id].called:
                self.marks[call_id].append(entry)
            case Feedback() if self.exchanges[scope]:
                self.exchanges[scope][-1].feedback = entry.text
            case Verdict(call=None) if self.exchanges[scope] and self.ledger.conversations[scope].open_reply:
                self.exchanges[scope][-1].refusal = self.exchanges[scope][-1].refusal or entry
            case Decision():
                asked = (question := self.ledger.questions[entry.question or entry.call_id]).verdict
                if entry.call_id in self.ledger.waiting:
                    if not self.ledger.conversations[""].finished:  # Else it is for the next run.
                        self.late_answers.append((len(self.exchanges[""]), asked.role, entry))
                elif asked.kind != "uncertain" or not calls[entry.call_id].called:  # No write is cut short in a replay.
                    self.answers[entry.call_id, asked.kind, asked.role].append(question)
            case Called(call=call):
                self.starts[call.id].append(call)

    def _exchange(self, scope: str, outcome: Reply | ModelError) -> None:
        keep, request = self._keep.pop(scope, 0), self.ledger.request(scope)
        request = request.replace(messages=request.messages[keep:])
        self.exchanges[scope].append(Exchange(self._step, keep, request, outcome, self.lost.pop(scope, 0)))

    @property
    def ending(self) -> str:
        """How the run ended; nothing if it was cut short from outside, or waits on a write that was."""
        finished = self.ledger.conversations[""].finished
        if not finished or finished.status in ("cancelled", "failed") or finished.cause in ("new_prompt", "time"):
            return ""
        return "" if any(each.kind == "uncertain" for each in finished.pending) else ending_text(finished)

    def result(self, call_id: str) -> ToolResult | None:
        """A call's result, unless all that it says is that the call was cut short."""
        result = self.ledger.calls[call_id].result if call_id in self.ledger.calls else None
        return None if result and result.status in ("cancelled", "uncertain") else result

    def take_answer(self, pending: Pending) -> Decision | None:
        """The next one. Where a rule's reason changed during a pause, an approval of the old reason is passed over."""
        waiting = self.answers[pending.call.id, pending.kind, pending.role]
        reasons = [question.verdict.reason for question in waiting]
        for _ in range(
            reasons.index(pending.reason) if pending.kind == "approval" and pending.reason in reasons else 0
        ):
            waiting.popleft()
        return waiting.popleft().decision if waiting else None

    def fate(self, call_id: str, replayed: Call | None = None) -> str:
        """What the gate made of a call; nothing if the run was cut short before that was settled."""
        state = self.ledger.calls.get(call_id)
        if state and state.called:
            call = replayed if replayed and replayed in self.starts[call_id] else state.called.call
            return runs_text(call.args, approved=call_id in self.held)
        if state and state.result and (self.ending or self.result(call_id)):
            return result_text(state.result)
        if call_id in self.held and state and state.open_questions:
            return "waits for approval"
        return "not made" if self.ending else ""


def _comes_with_a_result(entry: Entry) -> bool:
    if isinstance(entry, Verdict):
        return entry.call is not None and entry.kind in ("deny", "terminate")
    return isinstance(entry, StateChange) or (isinstance(entry, Disabled) and not entry.call_id)  # As format 1 had it.


def _of_another(entry: Entry, call_id: str) -> bool:
    return type(entry) is Verdict and entry.call is not None and entry.call.id != call_id


def _json(value: Any) -> str:
    return msgspec.json.encode(value, order="sorted").decode()


def runs_text(args: dict[str, Any], *, approved: bool) -> str:
    return f"runs {'once approved ' if approved else ''}with {_json(args)}"


def result_text(result: ToolResult) -> str:
    return f"{result.status}: {result.text}"


def ending_text(finished: Finished) -> str:
    return f"{finished.status}: {_json(finished.output) if finished.status == 'done' else finished.reason}"


def request_text(request: Request) -> str:
    def lines() -> Iterator[str]:
        yield f"instructions: {request.instructions}"
        yield from (f"tool {spec.name}: {spec.description}\n{_json(spec.schema)}" for spec in request.tools)
        for message in request.messages:
            yield f"{type(message).__name__}: {message.text}"
            yield from (f"call {call.name} {_json(call.args)}" for call in getattr(message, "calls", ()))
            yield from (f"file {file!r}" for file in getattr(message, "files", ()))
        yield from (f"note: {note}" for note in request.notes)
        yield f"output: {_json(request.output)}, tool choice: {request.tool_choice}"

    return "\n".join(lines())

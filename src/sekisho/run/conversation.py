"""One agent's side of a transcript: the messages that it has exchanged, and where its turn stands."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import msgspec

from sekisho.run import sizes
from sekisho.run.calls import CallState
from sekisho.transcript import Finished, Message, Reply, Requested, Started, Summary, ToolResult, ToolSpec, Usage, User

TELLING_TOKENS = 500  # In a smaller request, what a provider adds of its own would pass for dense text.
MAX_DENSITY = 4.0
MAX_SAME_FAILURES = 4


Remarked = TypeVar("Remarked", User, ToolResult)


def as_sealed(result: Remarked) -> Remarked:
    """A message with nothing left of what is sealed in it."""
    if not isinstance(result, ToolResult) or (shown := result.sealing) is None:
        return result
    kept = {"text": shown.text, "whole": shown.whole, "labels": shown.labels}
    return result.replace(
        **kept, files=result.files if shown.shows_files else (), value=None, is_json=False, sealing=None
    )


def with_remark(message: Remarked) -> Remarked:
    """A message as models see it."""
    shown = as_sealed(message)
    return shown.replace(text=f"{shown.text}\n{shown.remark}") if shown.remark else shown


@dataclass(slots=True)
class Conversation:
    """Only the ledger changes one."""

    messages: list[Message] = field(default_factory=list)
    tokens: int = 0
    state: dict[str, Any] = field(default_factory=dict)  # Replaced on each change, never changed in place.
    summary: Summary | None = None
    too_long: dict[str, int] = field(default_factory=dict)  # By model: the smallest request that did not fit.
    too_many_bytes: dict[str, int] = field(default_factory=dict)  # The same, for the files in a request.
    density: float = 1.0  # The provider's count of tokens for each that we estimate, where that is more.
    agent: str = ""  # Whose step this is, after a hand-off; "" for the agent that the thread began with.
    next_agent: str = ""

    # The current turn.
    started: Started | None = None
    finished: Finished | None = None
    prompt: User | None = None  # As it was given.
    turn_start: int = 0
    accepted: bool = False  # The prompt got past `before_prompt`.
    seconds_before: float = 0.0  # What the run had taken when the turn began.
    exhausted: str = ""  # Why its budget allows no more, once that is so.
    setbacks: int = 0  # Replies sent back since a call last succeeded.
    failures: Counter[bytes] = field(default_factory=Counter)  # By tool and arguments, since the last write.
    raised_limits: dict[str, int] = field(default_factory=dict)  # By model: the limit on output, after a cut-off.
    asked_again: bool = False  # The latest reply was empty, and was sent back.
    stuck_on: ToolResult | None = None  # The result of a call that has failed too often.

    # The current step, which lasts until its reply's calls have their results.
    prepared_at: int | None = None  # The position at which it began.
    disabled: frozenset[str] = frozenset()
    open_reply: Reply | None = None  # The reply whose calls or answer are being dealt with.
    offered: frozenset[str] | None = None  # What `open_reply` could choose from; None if no model wrote it.
    calls: list[CallState] = field(default_factory=list)  # Those of `open_reply`.
    results_due: int = 0

    # The latest request.
    requested: Requested | None = None
    sent: list[Message] = field(default_factory=list)
    sent_tokens: int = 0
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    tool_names: frozenset[str] = frozenset()
    tool_tokens: int = 0
    answered_with: Usage | None = None
    awaits_reply: bool = False

    @property
    def task(self) -> Message:
        """The turn's prompt, as models see it."""
        return self.messages[self.turn_start]

    def copy(self) -> "Conversation":
        parts = (getattr(self, each.name) for each in fields(self))
        copies: list[Any] = [part.copy() if isinstance(part, list | dict) else part for part in parts]
        return Conversation(*copies)

    def begin_turn(self, started: Started, seconds: float) -> None:
        if not self.accepted:  # A prompt that was refused must not reach the model as history.
            self.tokens -= sizes.tokens(self.messages[self.turn_start :])
            del self.messages[self.turn_start :]
        self.started, self.finished, self.open_reply, self.offered = started, None, None, None
        self.turn_start, self.accepted, self.seconds_before = len(self.messages), False, seconds
        self.setbacks, self.failures, self.stuck_on = 0, Counter(), None
        self.raised_limits, self.asked_again = {}, False
        self.agent, self.exhausted = self.next_agent, ""
        self._end_step()
        self.state = self.state | started.state

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self.tokens += sizes.size(message).estimate

    def prepare_step(self, position: int, disabled: tuple[str, ...]) -> None:
        self.prepared_at = self.prepared_at or position
        if not self.results_due:
            self.agent = self.next_agent
        if disabled:
            self.disabled = self.disabled.union(disabled)

    def add_reply(self, reply: Reply, calls: list[CallState]) -> None:
        self.add(reply)
        self.open_reply, self.calls, self.results_due = reply, calls, len(calls)
        self.asked_again = reply.ask_again
        if reply.raised_limit and self.requested:
            self.raised_limits[self.requested.model] = reply.raised_limit
        if not calls:
            self._end_step()

    def add_result(self, result: ToolResult) -> None:
        self.add(result)
        self.results_due -= 1
        if result.status == "ok":
            self.setbacks = 0
        if not self.results_due:
            self._order_results()
            self._count_failures()
            self._end_step()

    def _order_results(self) -> None:
        """Reads finish in any order, but some providers pair results with calls by position."""
        if (count := len(self.calls)) > 1:
            results = {each.call_id: each for each in self.messages[-count:] if isinstance(each, ToolResult)}
            self.messages[-count:] = [results[state.call.id] for state in self.calls]

    def _count_failures(self) -> None:
        assert self.open_reply
        failed = {}
        for call, state in zip(self.open_reply.calls, self.calls, strict=True):
            if state.result and state.result.status in ("error", "denied", "waiting"):
                failed[msgspec.json.encode([call.name, call.args, call.malformed], order="sorted")] = state.result
            elif state.called and state.called.effect != "read":  # The world has changed, so a failed call may work.
                self.failures.clear()
        for key, result in failed.items():
            self.failures[key] += 1
            if self.failures[key] >= MAX_SAME_FAILURES:
                self.stuck_on = as_sealed(result)

    def _end_step(self) -> None:
        self.prepared_at, self.disabled = None, frozenset()

    def send(self, keep: int, added: list[Message]) -> None:
        self.sent_tokens += sizes.tokens(added) - sizes.tokens(self.sent[keep:])
        self.sent[keep:] = added

    def calibrate(self, counted: int) -> None:
        """Digits and code take more tokens than prose. It moves in jumps, since each move shifts a window's cut."""
        if self.sent_tokens < TELLING_TOKENS or not (counted and self.requested):
            return
        density = counted / (
            self.sent_tokens + self.tool_tokens + sizes.tokens((self.instructions, *self.requested.notes))
        )
        if not 0.8 * self.density <= density <= self.density:
            self.density = min(max(density * 1.05, 1.0), MAX_DENSITY)

    def swap(self, old: Message, new: Message) -> None:
        index = next(index for index in reversed(range(len(self.messages))) if self.messages[index] is old)
        self.messages[index] = new
        self.tokens += sizes.size(new).estimate - sizes.size(old).estimate

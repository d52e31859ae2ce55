"""One agent's side of a transcript: the messages that it has exchanged, and where its turn stands."""

from dataclasses import dataclass, field
from typing import Any

from sekisho.harness import sizes
from sekisho.transcript import Finished, Message, Reply, Requested, Started, Summary, ToolResult, ToolSpec, Usage, User

TELLING_TOKENS = 500  # In a smaller request, what a provider adds of its own would pass for dense text.
MAX_DENSITY = 4.0


@dataclass(slots=True)
class Conversation:
    """Only the ledger changes one."""

    messages: list[Message] = field(default_factory=list)
    tokens: int = 0
    state: dict[str, Any] = field(default_factory=dict)  # Replaced on each change, never changed in place.
    summary: Summary | None = None
    too_long: dict[str, int] = field(default_factory=dict)  # By model: the smallest request that did not fit.
    density: float = 1.0  # The provider's count of tokens for each that we estimate, where that is more.

    # The current turn.
    started: Started | None = None
    finished: Finished | None = None
    prompt: User | None = None  # As it was given.
    turn_start: int = 0
    accepted: bool = False  # The prompt got past `before_prompt`.
    open_reply: Reply | None = None  # The reply whose calls or answer are being dealt with.
    offered: tuple[ToolSpec, ...] | None = None  # What `open_reply` could choose from; None if no model wrote it.
    setbacks: int = 0  # Replies sent back since a call last succeeded.
    disabled: set[str] = field(default_factory=set)

    # The latest request.
    requested: Requested | None = None
    sent: list[Message] = field(default_factory=list)
    sent_tokens: int = 0
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    tool_tokens: int = 0
    answered_with: Usage | None = None

    @property
    def task(self) -> Message:
        """The turn's prompt, as models see it."""
        return self.messages[self.turn_start]

    def begin_turn(self, started: Started) -> None:
        if not self.accepted:  # A prompt that was refused must not reach the model as history.
            self.tokens -= sizes.tokens(self.messages[self.turn_start :])
            del self.messages[self.turn_start :]
        self.started, self.finished, self.open_reply, self.offered = started, None, None, None
        self.turn_start, self.accepted, self.setbacks, self.disabled = len(self.messages), False, 0, set()
        self.state = self.state | started.state

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self.tokens += sizes.size(message).estimate

    def add_result(self, result: ToolResult) -> None:
        """Reads finish in any order, but some providers pair results with calls by position."""
        self.add(result)
        if self.open_reply and len(self.open_reply.calls) > 1:
            ids = [call.id for call in self.open_reply.calls]
            count = next(n for n, message in enumerate(reversed(self.messages)) if type(message) is not ToolResult)
            if count == len(ids):
                results = {each.call_id: each for each in self.messages[-count:] if isinstance(each, ToolResult)}
                self.messages[-count:] = [results[call_id] for call_id in ids]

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

"""What every model is: something that answers a request with a reply."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from sekisho.concurrency import block_on, events_of
from sekisho.transcript import Delta, Message, OutputSpec, Record, Reply, ToolChoice, ToolSpec, Usage

OnDelta = Callable[[Delta], None]


class Request(Record, frozen=True):
    """All that a model is sent.

    `notes` go after the messages, in this request alone. `max_tokens` is a budget's clamp on the output, reasoning
    included, and overrides the model's own setting.
    """

    messages: Sequence[Message]
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    notes: tuple[str, ...] = ()
    output: OutputSpec | None = None
    tool_choice: ToolChoice = "auto"
    max_tokens: int | None = None


class HasSpec(Protocol):
    @property
    def spec(self) -> ToolSpec: ...


class Model(ABC):
    """A language model. A subclass implements `respond`; the rest has defaults."""

    name: str = "model"

    @property
    def context_window(self) -> int | None:
        """Tokens of input and output that fit together, where that is known."""
        return None

    @property
    def max_output_tokens(self) -> int:
        """The most output that a budget reserves for one reply. The provider must accept it as `max_tokens`."""
        return 4096

    @abstractmethod
    async def respond(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        """Answer, streaming to `on_delta` if it is given. Failures raise `ModelError`."""

    def price(self, usage: Usage) -> float | None:
        """Dollars for this usage, or None where the price is unknown."""
        return None

    def complete(self, messages: Sequence[Message], *, tools: Sequence[ToolSpec | HasSpec] = ()) -> Reply:
        """Answer a plain list of messages, with no agent."""
        return block_on(self.acomplete(messages, tools=tools))

    async def acomplete(self, messages: Sequence[Message], *, tools: Sequence[ToolSpec | HasSpec] = ()) -> Reply:
        return await self.respond(_request(messages, tools))

    def stream(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec | HasSpec] = ()
    ) -> AsyncIterator[Delta | Reply]:
        """Yield each `Delta`, then the `Reply`."""
        return events_of(lambda on_delta: self.respond(_request(messages, tools), on_delta))


def _request(messages: Sequence[Message], tools: Sequence[ToolSpec | HasSpec]) -> Request:
    return Request(tuple(messages), tools=tuple(tool if isinstance(tool, ToolSpec) else tool.spec for tool in tools))

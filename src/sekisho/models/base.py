"""What every model is: something that answers a request with a reply."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from sekisho.concurrency import block_on, events_of
from sekisho.models.files import IMAGE_TOKENS
from sekisho.transcript import Delta, File, Message, OutputSpec, Record, Reply, ToolChoice, ToolSpec, Usage

OnDelta = Callable[[Delta], None]

# While the fuzzer plays, it answers in place of every model, however deep in a tool or a policy that one was made.
stand_in: "ContextVar[Model | None]" = ContextVar("stand_in", default=None)


class Request(Record, frozen=True):
    """All that a model is sent.

    `notes` go after the messages, in this request alone. `max_tokens` is a budget's clamp on the output, reasoning
    included: the smaller of it and the model's own setting counts.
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


Tools = Sequence[ToolSpec | HasSpec]
OutputType = type | dict[str, Any] | None


class Model(ABC):
    """A language model. A subclass implements `respond`; the rest has defaults."""

    name: str = "model"
    _one_tokenizer = True  # Whether its count of one request says anything about the next.

    @property
    def context_window(self) -> int | None:
        """Tokens of input and output that fit together, where that is known."""
        return None

    @property
    def max_output_tokens(self) -> int:
        """The output that a budget reserves for one reply. The provider must accept it as `max_tokens`."""
        return 4096

    @property
    def max_output_ceiling(self) -> int:
        """How far an agent may raise that limit after it has cut a reply off. By default, not at all."""
        return self.max_output_tokens

    def file_tokens(self, file: File) -> int | None:
        """The most input tokens that a file can cost, or None if the model is not shown it."""
        return IMAGE_TOKENS if file.is_image else None

    @abstractmethod
    async def respond(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        """Answer, streaming to `on_delta` if it is given. Failures raise `ModelError`."""

    def price(self, usage: Usage) -> float | None:
        """Dollars for this usage, or None where the price is unknown."""
        return None

    def complete(self, messages: Sequence[Message], *, tools: Tools = (), output: OutputType = None) -> Reply:
        """Answer a plain list of messages, with no agent. Nothing is run or validated: check `Reply.stop` first.

        `output` is a pydantic model, dataclass, TypedDict or JSON Schema that the reply's text should match.
        """
        return block_on(self.acomplete(messages, tools=tools, output=output))

    async def acomplete(self, messages: Sequence[Message], *, tools: Tools = (), output: OutputType = None) -> Reply:
        return await (stand_in.get() or self).respond(_request(messages, tools, output))

    def stream(
        self, messages: Sequence[Message], *, tools: Tools = (), output: OutputType = None
    ) -> AsyncIterator[Delta | Reply]:
        """Yield each `Delta`, then the `Reply`."""
        request = _request(messages, tools, output)
        return events_of(lambda on_delta: (stand_in.get() or self).respond(request, on_delta))


def _request(messages: Sequence[Message], tools: Tools, output: OutputType) -> Request:
    messages = tuple(messages)
    for message in messages:
        if not isinstance(message, Message):
            raise TypeError(
                f"A model takes a list of System, User, Reply and ToolResult, not of {type(message).__name__}. "
                'Write, for example, [User("Hello")].'
            )
    specs = tuple(tool if isinstance(tool, ToolSpec) else tool.spec for tool in tools)
    return Request(messages, tools=specs, output=None if output is None else _output_spec(output))


def _output_spec(output: Any) -> OutputSpec:
    if not isinstance(schema := output, dict):
        from pydantic import TypeAdapter

        schema = TypeAdapter(output).json_schema()
    if schema.get("type") != "object" and "$ref" not in schema:
        raise TypeError(f"output= must describe a JSON object. Make {output!r} a field of a pydantic model.")
    return OutputSpec(schema.get("title", "answer"), schema)

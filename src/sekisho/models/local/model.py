"""`Local`: a request becomes a prompt and a grammar, and the engine's text becomes a reply."""

import contextlib
import json
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

from sekisho import forks
from sekisho.concurrency import in_thread
from sekisho.errors import require
from sekisho.models.base import Model, OnDelta, Request
from sekisho.models.local import prepare, prompt, weights
from sekisho.models.local.capacity import BITS_PER_WEIGHT
from sekisho.models.local.engine import End, GrammarError, InferenceEngine, Job
from sekisho.models.local.figures import FigureChecker
from sekisho.models.local.grammar import grammar
from sekisho.models.local.syntax import CallReader, Offer
from sekisho.models.local.template import Template
from sekisho.models.think_tags import ThinkTagSplitter
from sekisho.transcript import Delta, Message, Reply, ToolResult, ToolSpec, Usage, User

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
NO_NEW_CALL = "It makes no new call. Answer in plain words."


class Local(Model):
    """A model that runs on this machine. It is downloaded, quantised and loaded at its first use.

    Args:
        name: A repository on the Hugging Face hub, or a folder in the same layout.
        quantization: "Q4K", "Q5K", "Q6K" or "Q8_0", from smallest to most exact. By default it is "Q4K" for
            the default model, so that it runs in 8 GB of memory, and "Q6K" for any other.
        temperature: 0 takes the likeliest token every time.
        max_tokens: The most tokens in one reply.
        grammar: Whether calls and typed answers are decoded under a grammar, so that they cannot be malformed.
    """

    def __init__(
        self,
        name: str | Path = DEFAULT_MODEL,
        *,
        quantization: str | None = None,
        temperature: float = 0.0,
        max_tokens: int = 1024,
        grammar: bool = True,
    ) -> None:
        if quantization is None:
            quantization = "Q4K" if name == DEFAULT_MODEL else "Q6K"
        if quantization not in BITS_PER_WEIGHT:
            raise ValueError(f"quantization is one of {', '.join(BITS_PER_WEIGHT)}, not {quantization!r}.")
        if not temperature >= 0:
            raise ValueError(f"temperature is 0 or more, not {temperature!r}.")
        if max_tokens < 1:
            raise ValueError(f"max_tokens is 1 or more, not {max_tokens!r}.")
        self.name = str(name)
        self._source, self._quantization = weights.locate(self.name), quantization
        self._temperature, self._max_tokens, self._grammar = temperature, max_tokens, grammar
        self._loaded: _Loaded | None = None

    @property
    def context_window(self) -> int | None:
        """None until the model has been downloaded."""
        if self._loaded:
            return self._loaded.window
        with contextlib.suppress(OSError, ImportError):
            return _window(weights.cache_folder(self._source, self._quantization))
        return None

    @property
    def max_output_tokens(self) -> int:
        return self._max_tokens

    def price(self, usage: Usage) -> float:
        return 0.0

    async def respond(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        loaded = self._loaded = self._loaded or await in_thread(_load, self._source, self._quantization)
        last, may_answer = _last_reply(request.messages), request.tool_choice == "auto"
        if may_answer and last.error == NO_NEW_CALL:
            request = request.replace(tools=())
        reply = await self._attempt(loaded, request, on_delta)
        if may_answer and not loaded.template.takes_tools:
            reply = _without_repeats(reply, last, request.tools)
        if request.tools and reply.stop == "done" and not reply.calls and not reply.text:
            # No call is left to make. The question is still owed an answer.
            if request.max_tokens:  # A budget has reserved one reading of the prompt. The loop asks for another.
                return reply.replace(stop="malformed", error=NO_NEW_CALL)
            spent = reply.usage
            reply = await self._attempt(loaded, request.replace(tools=()), on_delta)
            reply = reply.replace(usage=(spent + reply.usage).replace(requests=1))
        return reply

    async def _attempt(self, loaded: "_Loaded", request: Request, on_delta: OnDelta | None) -> Reply:
        has_called = any(isinstance(message, ToolResult) for message in request.messages)
        if has_called and not request.tools and not loaded.template.takes_tools:
            request = request.replace(tool_choice="none")  # Or it copies an earlier call into its answer, as text.
        offer = Offer(request.tools, loaded.template.syntax)
        text = prompt.render(request, offer, loaded.template)
        limit = request.max_tokens or self._max_tokens

        async def generate(schemas: bool) -> Reply:
            markers = loaded.template.markers if offer.listed else {}
            rules = grammar(offer, request.tool_choice, request.output, markers, schemas=schemas)
            job = Job(text, loaded.window, limit, self._temperature, rules if self._grammar else None)
            figures = FigureChecker(prompt.last_output(request, offer), text)
            reader = CallReader(offer if request.tool_choice != "none" else Offer((), offer.syntax), figures)
            end, reasoning = await _stream(loaded.engine, job, reader, on_delta)
            return self._reply(reader, end).replace(reasoning=reasoning)

        try:
            return await generate(schemas=True)
        except GrammarError:  # A schema that the engine cannot compile is left to validation.
            return await generate(schemas=False)

    def _reply(self, reader: CallReader, end: End) -> Reply:
        usage = Usage(requests=1, input_tokens=end.input_tokens, output_tokens=end.output_tokens, usd=0.0)
        reply = Reply(reader.prose, usage=usage, model=self.name, provider="local")
        if reader.is_looping:  # Shown its own loop, it would only go on with it.
            return reply.replace(stop="malformed", error="It kept repeating a comment. Write code with no comments.")
        if not end.cut_off and (calls := reader.calls()) is not None:
            return reply.replace(calls=calls)
        reply = reply.replace(text=f"{reader.prose}\n{reader.calling}".strip())
        if end.cut_off:
            return reply.replace(stop="length", error=f"The reply was cut off after {end.output_tokens} tokens.")
        return reply.replace(stop="malformed", error="The call is not in the required format.")


def _last_reply(messages: Sequence[Message]) -> Reply:
    """The latest one since the user's last prompt, or else an empty one."""
    last = next((message for message in reversed(messages) if isinstance(message, Reply | User)), None)
    return last if isinstance(last, Reply) else Reply()


def _without_repeats(reply: Reply, last: Reply, tools: Sequence[ToolSpec]) -> Reply:
    """A model that was never trained on results copies its last calls, whatever came of them, and would pay twice."""
    code = {tool.name for tool in tools if tool.language}
    made = [(call.name, call.args, call.malformed) for call in last.calls if call.name not in code]
    new = (call for call in reply.calls if (call.name, call.args, call.malformed) not in made)
    return reply.replace(calls=tuple(new))


async def _stream(engine: InferenceEngine, job: Job, reader: CallReader, on_delta: OnDelta | None) -> tuple[End, str]:
    """Feed the answer to the reader. Gives how it ended, and the reasoning before it, where no call counts."""
    splitter, reasoning = ThinkTagSplitter(opened=job.prompt.rstrip().endswith("<think>")), []

    def show(delta: Delta) -> None:
        if delta.text and on_delta:
            on_delta(delta)

    def take(piece: str, is_last: bool = False) -> bool:
        for delta in splitter.feed(piece, is_last):
            if delta.kind == "reasoning":
                reasoning.append(delta.text)
            show(delta if delta.kind == "reasoning" else Delta(reader.feed(delta.text)))
        if reader.is_looping:
            return False
        # A grammar ends the reply there itself, and the engine keeps only a finished reply for the next request.
        return bool(job.grammar) or not reader.block_closed

    end = await engine.generate(job, take)
    take("", is_last=True)
    show(Delta(reader.finish()))
    return end, "".join(reasoning)


class _Loaded:
    """What every `Local` of one model shares."""

    def __init__(self, folder: Path) -> None:
        self.template, self.engine, self.window = Template(folder), InferenceEngine(folder), _window(folder)


_models: weakref.WeakValueDictionary[Path, _Loaded] = weakref.WeakValueDictionary()
_loading = forks.PerProcess(threading.Lock)


def _load(source: str, quantization: str) -> _Loaded:
    require("mistralrs", "local")
    with _loading.get():
        folder = prepare.quantised(source, quantization)
        return _models.get(folder) or _models.setdefault(folder, _Loaded(folder))


def _window(folder: Path) -> int:
    return int(json.loads((folder / "config.json").read_bytes()).get("max_position_embeddings", 4096))

"""Replies in Anthropic's Messages format.

A reply's `raw` lists its blocks in order. Text, thinking and calls stand there as stubs, since the reply holds their
content; other blocks stand whole.
"""

from typing import Any

from sekisho.models.base import OnDelta, Request
from sekisho.models.codec import CallDraft, Codec, Reader
from sekisho.models.errors import ModelError, error_from
from sekisho.models.wire import dumps, loads
from sekisho.transcript import Stop, Usage

Block = dict[str, Any]

_STOPS: dict[str, Stop] = {
    **dict.fromkeys(("end_turn", "tool_use", "stop_sequence"), "done"),
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    "pause_turn": "paused",
    "schema_enforcement_failed": "malformed",
}


class AnthropicReader(Reader):
    """A whole message is read as a stream of blocks that each start complete."""

    def __init__(self, codec: Codec, request: Request, on_delta: OnDelta | None, fingerprint: int) -> None:
        super().__init__(codec, request, on_delta)
        self._fingerprint = fingerprint
        self._layout: dict[int, Block] = {}
        self._inputs: dict[int, CallDraft] = {}
        self._counts: dict[str, Any] = {}

    def whole(self, body: dict[str, Any]) -> None:
        if body.get("error"):
            self.fail(error_from(body))
        elif "content" not in body:
            raise ModelError(f"The answer is not in the Messages format: {dumps(body).decode()}")
        else:
            self._update(body, body.get("usage"))
            for index, block in enumerate(body["content"]):
                self._start(index, block)
            self.done()

    def event(self, event: dict[str, Any]) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._extend(event["index"], event["delta"])
            case "content_block_start":
                self._start(event["index"], event["content_block"])
            case "message_start":
                self._update(event["message"], event["message"].get("usage"))
            case "message_delta":
                self._update(event["delta"], event.get("usage"))
            case "message_stop":
                self.done()
            case "error":
                self.fail(error_from(event))

    def done(self) -> None:
        super().done()
        self.stop = self.stop or "done"

    def _update(self, message: dict[str, Any], usage: dict[str, Any] | None) -> None:
        self.model = message.get("model") or self.model
        if reason := message.get("stop_reason"):
            self.stop = _STOPS.get(reason, "error")
            self.error = (message.get("stop_details") or {}).get("explanation") or ""
            if self.stop == "error":
                self.error = f"The reply ended with the reason {reason!r}."
        self._counts |= {name: count for name, count in (usage or {}).items() if count}  # They are running totals.
        self.usage = _usage(self._counts)

    def _start(self, index: int, block: Block) -> None:
        kind = block["type"]
        self.progress += 1
        if kind in ("text", "thinking"):
            self._layout[index] = {"type": kind, "characters": 0} | ({"signature": ""} if kind == "thinking" else {})
            self._extend(index, block)
        elif kind == "tool_use":
            self._layout[index] = {"type": kind}
            self.calls.append(draft := CallDraft(block.get("id") or "", block.get("name") or ""))
            draft.add(block.get("input") or None)
            self._inputs[index] = draft
        else:
            self._layout[index] = block

    def _extend(self, index: int, delta: Block) -> None:
        stub = self._layout[index]
        self.progress += bool(delta.get("signature") or delta.get("partial_json"))
        if text := delta.get("text"):
            stub["characters"] += len(text)
            self.say(text)
        if thinking := delta.get("thinking"):
            stub["characters"] += len(thinking)
            self.think(thinking)
        if signature := delta.get("signature"):
            stub["signature"] += signature
        if fragment := delta.get("partial_json"):
            self._inputs.setdefault(index, CallDraft()).add(fragment)

    def raw(self) -> dict[str, Any]:
        if all(block["type"] in ("text", "tool_use") for block in self._layout.values()):
            return {}
        for index, draft in self._inputs.items():
            if (block := self._layout[index])["type"] != "tool_use":  # A tool that the server ran.
                block["input"] = loads("".join(draft.arguments))
        return {"prefix": self._fingerprint, "blocks": list(self._layout.values())}


def _usage(counts: dict[str, Any]) -> Usage:
    read, written = counts.get("cache_read_input_tokens", 0), counts.get("cache_creation_input_tokens", 0)
    return Usage(
        requests=1,
        input_tokens=counts.get("input_tokens", 0) + read + written,
        output_tokens=counts.get("output_tokens", 0),
        cached_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=counts.get("output_tokens_details", {}).get("thinking_tokens") or 0,
    )

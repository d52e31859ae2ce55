"""OpenAI's Responses format.

A reply's `raw` lists its output items in order. Messages and calls stand there as stubs, since the reply holds their
content; reasoning and hosted tools' items stand whole.
"""

from collections.abc import Sequence
from typing import Any

from sekisho.models.base import OnDelta, Request
from sekisho.models.codec import CallDraft, Codec, Reader
from sekisho.models.errors import ModelError, error_from
from sekisho.models.files import data_url
from sekisho.models.wire import (
    CONTINUE,
    NO_TEXT,
    Body,
    dumps,
    dumps_each,
    fits_layout,
    legal_id,
    legal_name,
    request_body,
    result_text,
)
from sekisho.transcript import Call, Delta, Feedback, File, Message, Reply, Stop, System, ToolResult, Usage, User

Item = dict[str, Any]

MIN_OUTPUT_TOKENS = 16
_CALL_IDS = r".{1,64}"
_INCOMPLETE: dict[str, Stop] = {"max_output_tokens": "length", "content_filter": "filtered"}


class ResponsesCodec(Codec):
    provider = "openai-responses"
    path = "responses"

    def _encode(self, request: Request, on_delta: OnDelta | None) -> tuple[Body, Reader]:
        system, messages = self.split_system(request)
        fields = self.with_extra(self._fields(request, system, self.streams(request, on_delta)))
        tools = self.once(request.tools, lambda tool: dumps({"type": "function", **self.function(tool)}))
        tools += map(dumps, fields.pop("tools", ()))
        if tools and (choice := self.tool_choice(request)):
            fields["tool_choice"] = choice
        items = self.once(messages, lambda message: dumps_each(self._items(message)))
        if (notes := self.notes(request)) or not messages or isinstance(messages[-1], Reply):
            items.append(dumps(_said("user", notes or CONTINUE)))
        return request_body(fields, tools=tools, input=items), ResponsesReader(self, request, on_delta)

    def _fields(self, request: Request, system: str, stream: bool) -> dict[str, Any]:
        limit, store = self.max_tokens(request), self.settings.get("store", False)
        include = ["reasoning.encrypted_content"] if self.quirks.encrypted_reasoning and not store else []
        fields = {
            "model": self.name,
            "instructions": system or None,
            "store": store,
            "stream": stream or None,
            "max_output_tokens": limit and max(limit, MIN_OUTPUT_TOKENS),
            "reasoning": self.chosen(reasoning_effort="effort", reasoning_summary="summary") or None,
            **self.chosen("temperature", "top_p"),
        }
        if self.settings.get("code_interpreter"):
            fields["tools"] = [{"type": "code_interpreter", "container": {"type": "auto"}}]
            include.append("code_interpreter_call.outputs")
        if request.output and (schema := self.native_output(request)):
            name = legal_name(request.output.name)
            fields["text"] = {"format": {"type": "json_schema", "name": name, "schema": schema, "strict": True}}
        return fields | {"include": include or None}

    def _items(self, message: Message) -> list[Item]:
        match message:
            case Reply():
                return self._turn(message)
            case ToolResult():
                output = _content(*self.attached(result_text(message), message.files))
                call_id = legal_id(message.call_id, _CALL_IDS)
                return [{"type": "function_call_output", "call_id": call_id, "output": output}]
            case System() if self.quirks.system_messages == "anywhere":
                return [_said("system", message.text or NO_TEXT)]
            case User():
                return [_said("user", *self.attached(message.text, message.files))]
            case System() | Feedback():
                return [_said("user", message.text or NO_TEXT)]

    def _turn(self, reply: Reply) -> list[Item]:
        layout = self.raw_of(reply).get("items")
        if not layout or not fits_layout(reply, layout, text="message", call="function_call"):
            # Without item ids, the server expects no reasoning to go with the turn.
            said = [_said("assistant", reply.text or NO_TEXT)] if reply.text or not reply.calls else []
            return said + [_call(call) for call in reply.calls]
        items, calls, start = [], iter(reply.calls), 0
        for item in layout:
            if item["type"] == "function_call":
                item = item | _call(next(calls))
            elif item["type"] == "message":
                item = _message(item, reply.text[start : (start := start + item["characters"])])
            items.append(item)
        return items


def _content(text: str, files: Sequence[File] = ()) -> str | list[Item]:
    return [{"type": "input_text", "text": text}, *map(_file, files)] if files else text


def _file(file: File) -> Item:
    if file.is_image:
        return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}
    return {"type": "input_file", "filename": file.name, "file_data": data_url(file)}


def _said(role: str, text: str, files: Sequence[File] = ()) -> Item:
    return {"type": "message", "role": role, "content": _content(text, files)}


def _call(call: Call) -> Item:
    call_id, name, arguments = legal_id(call.id, _CALL_IDS), legal_name(call.name), dumps(call.args).decode()
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}


def _message(stub: Item, text: str) -> Item:
    message = _said("assistant", text) | {key: value for key, value in stub.items() if key != "characters"}
    if "id" in stub:
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        message |= {"status": "completed", "content": [part]}
    return message


class ResponsesReader(Reader):
    """Deltas are only passed on. The reply is built from finished items, whose encrypted reasoning is whole."""

    def __init__(self, codec: Codec, request: Request, on_delta: OnDelta | None) -> None:
        super().__init__(codec, request, on_delta)
        self._finished: list[Item] = []
        self._unfinished_text: list[str] = []
        self._layout: list[Item] = []
        self._streamed = False

    def whole(self, body: dict[str, Any]) -> None:
        if "output" not in body and not body.get("error"):
            raise ModelError(f"The answer is not in the Responses format: {dumps(body).decode()}")
        self._end(body, body.get("status") or "completed")

    def event(self, event: dict[str, Any]) -> None:
        kind = event.get("type", "")
        self.progress += bool(event.get("delta")) or kind.startswith("response.output_item.")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self._unfinished_text.append(event["delta"])
            self._relay(Delta(event["delta"]))
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            self._relay(Delta(event["delta"], "reasoning"))
        elif kind == "response.output_item.done":
            self._finished.append(event["item"])
            if event["item"]["type"] == "message":
                self._unfinished_text.clear()
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._end(event["response"], event["response"].get("status") or kind.removeprefix("response."))
        elif kind == "error" or event.get("error"):
            self._end({"error": event.get("error") or event}, "failed")

    def _relay(self, delta: Delta) -> None:
        self._streamed = self._streamed or bool(delta.text)
        self.emit(delta)

    def _end(self, response: dict[str, Any], status: str) -> None:
        self.closed = True
        self.model = response.get("model") or self.model
        self.usage = _usage(response.get("usage") or {})
        if self._streamed:  # What has streamed is not said again.
            self.end_deltas()
        output = response.get("output") or []
        for item in output if len(output) > len(self._finished) else self._finished:
            self._item(item)
        if not self.text:
            self.text = self._unfinished_text
        if response.get("error") or status == "failed":
            self.fail(error_from(response.get("error") or "The response failed."))
        elif status != "completed":
            reason = (response.get("incomplete_details") or {}).get("reason") or status
            self.stop = _INCOMPLETE.get(reason, "error")
            self.error = f"The reply ended with the reason {reason!r}." if self.stop == "error" else ""
        elif not self.codec.quirks.reports_cut_off and self.usage.output_tokens == self.codec.max_tokens(self.request):
            self.stop = "length"
        else:
            self.stop = self.stop or "done"

    def _item(self, item: Item) -> None:
        kept = {key: value for key, value in item.items() if value is not None}
        stub: Item = {key: kept[key] for key in ("type", "id", "phase") if key in kept}
        if item["type"] == "message":
            parts = item.get("content") or ()
            text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
            if any(part.get("type") == "refusal" for part in parts):
                self.stop, self.error = "refusal", text
            self.say(text)
            kept = stub | {"characters": len(text)}
        elif item["type"] == "function_call":
            self.calls.append(draft := CallDraft(item.get("call_id") or "", item.get("name") or ""))
            draft.add(item.get("arguments"))
            if item.get("status") == "incomplete":
                self.stop = "length"
            kept = stub
        elif item["type"] == "reasoning":
            for part in item.get("summary") or item.get("content") or ():
                self.think("\n\n" * bool(self.reasoning) + part["text"])
            kept = {"summary": []} | {key: value for key, value in kept.items() if value and key != "status"}
        elif item["type"] == "code_interpreter_call":
            kept = {"code": None, "outputs": None} | kept
        self._layout.append(kept)

    def raw(self) -> dict[str, Any]:
        """Reasoning travels with the item after it, or not at all. Calls go last, as DeepSeek demands."""
        turns: list[list[Item]] = [[]]
        for item in self._layout:
            turns[-1].append(item)
            if item["type"] != "reasoning":
                turns.append([])
        turns = sorted(turns[:-1], key=lambda turn: turn[-1]["type"] == "function_call")
        items = [item for turn in turns for item in turn]
        reasoning = [item for item in items if item["type"] == "reasoning"]
        stored = self.codec.settings.get("store")
        if not all(stored or "encrypted_content" in item or "content" in item for item in reasoning):
            # The server has forgotten this reasoning, and would miss it beside any item that has an id.
            stubs = [item for item in items if item["type"] in ("message", "function_call")]
            items = [{key: value for key, value in stub.items() if key != "id"} for stub in stubs]
        is_plain = all(item["type"] in ("message", "function_call") and "phase" not in item for item in items)
        return {} if is_plain else {"items": items}


def _usage(usage: dict[str, Any]) -> Usage:
    inputs, outputs = usage.get("input_tokens_details") or {}, usage.get("output_tokens_details") or {}
    return Usage(
        requests=1,
        input_tokens=usage.get("input_tokens") or 0,
        output_tokens=usage.get("output_tokens") or 0,
        cached_tokens=inputs.get("cached_tokens") or 0,
        cache_write_tokens=inputs.get("cache_write_tokens") or 0,
        reasoning_tokens=outputs.get("reasoning_tokens") or 0,
    )

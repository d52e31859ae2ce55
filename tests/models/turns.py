"""A model's turn, written out in each wire format, whole and as a stream."""

import itertools
import json
from dataclasses import dataclass

from tests.models.rules import sign

serial = itertools.count()


@dataclass
class Turn:
    """`calls` holds (name, arguments) or (name, arguments, id). Arguments given as text are sent as they are."""

    text: str = ""
    calls: tuple | list = ()
    thought: str = ""
    stop: str = "done"

    def each_call(self):
        for name, arguments, *given in self.calls:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            yield given[0] if given else f"call_{next(serial)}", name, text


def halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def chat(turn, body, issued):
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in turn.each_call()
    ]
    if "gemini" in body["model"]:
        calls = [call | {"extra_content": {"google": {"thought_signature": "signed"}}} for call in calls]
    reason = {"length": "length", "filtered": "content_filter"}.get(turn.stop, "tool_calls" if calls else "stop")
    rest = {"refusal": "No."} if turn.stop == "refusal" else {}
    if turn.thought and not body["model"].startswith(("gpt", "mistral", "gemini")):
        rest["reasoning_content"] = turn.thought
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 60}}
    usage["completion_tokens_details"] = {"reasoning_tokens": 5}
    error = {"error": {"message": "It broke.", "code": 502}} if turn.stop == "error" else {}
    message = {"role": "assistant", "content": turn.text or None, "tool_calls": calls, **rest}
    deltas = [rest, *({"content": half} for half in halves(turn.text))]
    for index, call in enumerate(calls):
        deltas.append({"tool_calls": [call | {"index": index, "function": {"name": call["function"]["name"]}}]})
        for half in halves(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": half}}]})
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [{"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}, {"usage": usage, **error}, "[DONE]"]
    return {"choices": [{"index": 0, "message": message, "finish_reason": reason}], "usage": usage, **error}, events


def responses(turn, body, issued):
    items, events = [], []
    if turn.text or turn.stop == "refusal":
        part = {"type": "output_text", "text": turn.text, "annotations": []}
        content = [{"type": "refusal", "refusal": "No."} if turn.stop == "refusal" else part]
        items.append({"type": "message", "id": f"msg_{next(serial)}", "role": "assistant", "content": content})
        events += [{"type": "response.output_text.delta", "delta": half} for half in halves(turn.text)]
    for call_id, name, arguments in turn.each_call():
        call = {"type": "function_call", "id": f"fc_{next(serial)}", "call_id": call_id, "name": name}
        items.append(call | {"arguments": arguments, "status": "completed"})
    if turn.thought:
        item = {"type": "reasoning", "id": f"rs_{next(serial)}", "status": None}
        item["summary"] = [{"type": "summary_text", "text": turn.thought}]
        if "reasoning.encrypted_content" in body.get("include", ()):
            item["encrypted_content"] = f"sealed {item['id']}"
        issued[item["id"]] = items[0]["id"] if items else "nothing"
        items.insert(0, item)
        events.insert(0, {"type": "response.reasoning_summary_text.delta", "delta": turn.thought})
    usage = {"input_tokens": 100, "output_tokens": 20, "input_tokens_details": {"cached_tokens": 60}}
    whole = {
        "status": "completed",
        "output": items,
        "usage": usage | {"output_tokens_details": {"reasoning_tokens": 5}},
    }
    if reason := {"length": "max_output_tokens", "filtered": "content_filter"}.get(turn.stop):
        whole |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    elif turn.stop == "error":
        whole |= {"status": "failed", "error": {"code": "server_error", "message": "It broke."}}
    events += [{"type": "response.output_item.done", "item": item} for item in items]
    return whole, [*events, {"type": f"response.{whole['status']}", "response": whole}]


def anthropic(turn, body, issued):
    blocks = []  # Each is the whole block, how it opens in a stream, and its deltas.
    if turn.thought:
        signature = sign(body, body["messages"], turn.thought)
        deltas = [{"type": "thinking_delta", "thinking": half} for half in halves(turn.thought)]
        whole = {"type": "thinking", "thinking": turn.thought, "signature": signature}
        deltas.append({"type": "signature_delta", "signature": signature})
        blocks.append((whole, {"thinking": "", "signature": ""}, deltas))
    if turn.text:
        deltas = [{"type": "text_delta", "text": half} for half in halves(turn.text)]
        blocks.append(({"type": "text", "text": turn.text}, {"text": ""}, deltas))
    for call_id, name, arguments in turn.each_call():
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(arguments)]
        given = json.loads(arguments) if arguments.endswith("}") else arguments
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": given}, {"input": {}}, deltas))
    reasons = {"length": "max_tokens", "refusal": "refusal", "filtered": "refusal", "paused": "pause_turn"}
    reasons |= {"malformed": "schema_enforcement_failed", "error": "a_new_reason"}
    ending = {"stop_reason": reasons.get(turn.stop, "tool_use" if turn.calls else "end_turn")}
    issued["paused"] = turn.stop == "paused"
    usage = {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 20}
    usage["output_tokens_details"] = {"thinking_tokens": 5}
    events = [{"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}}, {"type": "ping"}]
    for index, (whole, opening, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": whole | opening})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": ending, "usage": {"output_tokens": 20}}, {"type": "message_stop"}]
    return {"type": "message", "content": [block[0] for block in blocks], "usage": usage, **ending}, events


WRITERS = {"chat": chat, "responses": responses, "anthropic": anthropic}

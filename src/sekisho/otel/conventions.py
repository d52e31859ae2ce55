"""Usage and messages, as the GenAI conventions spell them."""

import json
from typing import Any

from sekisho import transcript as t

PROVIDERS = {"openai-chat": "openai", "openai-responses": "openai"}
FINISH_REASONS = {"done": "stop", "filtered": "content_filter", "malformed": "error"}

Attributes = dict[str, Any]


def non_empty(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value}


def usage(used: t.Usage) -> Attributes:
    parts = {
        "gen_ai.usage.cache_read.input_tokens": used.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": used.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": used.reasoning_tokens,
        "sekisho.usd": used.usd,
    }
    totals = {"gen_ai.usage.input_tokens": used.input_tokens, "gen_ai.usage.output_tokens": used.output_tokens}
    return totals | non_empty(parts)


def finish_reason(reply: t.Reply) -> str:
    return "tool_call" if reply.calls and reply.stop == "done" else FINISH_REASONS.get(reply.stop, reply.stop)


def message(entry: t.Message) -> Attributes:
    if isinstance(entry, t.ToolResult):
        part = {"type": "tool_call_response", "id": entry.call_id, "response": result_text(entry)}
        return {"role": "tool", "parts": [part]}
    if not isinstance(entry, t.Reply):
        return {"role": "user", "parts": [{"type": "text", "content": entry.text}]}
    said = {"reasoning": entry.reasoning, "text": entry.text}
    parts: list[Attributes] = [{"type": kind, "content": text} for kind, text in said.items() if text]
    parts += ({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.args} for call in entry.calls)
    return {"role": "assistant", "parts": parts}


def result_text(result: t.ToolResult) -> str:
    """As the model gets it."""
    return f"{result.text}\n{result.remark}" if result.remark else result.text


def output(reply: t.Reply) -> str:
    return as_json([message(reply) | {"finish_reason": finish_reason(reply)}])


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)

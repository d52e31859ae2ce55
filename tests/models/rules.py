"""What real providers answer with a 400, beyond the types of the fields. Each function asserts one format's rules."""

import hashlib
import json
import re

NAME = r"[a-zA-Z0-9_-]{1,64}"
THINKING = ("thinking", "redacted_thinking")
BOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


def check_strict(node, *, require_all, root=True):
    assert not root or node.get("type") == "object", "the root of a strict schema is an object"
    banned = {"allOf", "oneOf", "not", "if", "default", "minimum", "maximum", "minLength", "maxLength", "prefixItems"}
    assert not node.keys() & banned, f"{node.keys() & banned} in a strict schema"
    assert "$ref" not in node or (len(node) == 1 and require_all), "a $ref with siblings, or recursion"
    assert node.keys() & {"type", "anyOf", "$ref"}, "a strict schema without a type"
    if node.get("type") == "object":
        assert node.get("additionalProperties") is False, "an open object in a strict schema"
        assert not require_all or set(node["required"]) == set(node["properties"]), "an optional property"
    children = [*node.get("properties", {}).values(), *node.get("$defs", {}).values(), *node.get("anyOf", ())]
    for child in children + ([node["items"]] if "items" in node else []):
        check_strict(child, require_all=require_all, root=False)


def check_tool(name, schema, strict):
    assert re.fullmatch(NAME, name), f"bad tool name {name}"
    assert schema.get("type") == "object" and "properties" in schema, "a tool's schema is an object with properties"
    assert not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref"}, "a union at a tool's root"
    if strict:
        check_strict(schema, require_all=True)


def check_chat(body, issued):
    model, open_calls, last = body["model"], set(), None
    mistral = "mistral" in model
    for tool in body.get("tools", ()):
        check_tool(tool["function"]["name"], tool["function"]["parameters"], tool["function"].get("strict"))
    assert body.get("tools") != [] and ("tool_choice" not in body or "tools" in body), "a choice among no tools"
    assert "stream_options" not in body or body.get("stream"), "stream_options without a stream"
    assert not (model.startswith(("gpt-5", "o3")) and "max_tokens" in body), "this model's limit has another name"
    if "response_format" in body:
        check_strict(body["response_format"]["json_schema"]["schema"], require_all=True)
    for position, message in enumerate(body["messages"]):
        role = message["role"]
        if role == "tool":
            assert message["tool_call_id"] in open_calls, "a tool message without its call"
            open_calls.remove(message["tool_call_id"])
        else:
            assert not open_calls, "a call without its tool message"
            assert message["content"] or message.get("tool_calls"), "an empty message"
        if not model.startswith("gpt"):  # The rules of chat templates.
            assert role != "system" or position == 0, "a late system message"
            assert (last, role) not in (("user", "user"), ("system", "assistant"), (None, "assistant")), "out of turn"
        assert not (mistral and (last, role) == ("tool", "user")), "a user's turn straight after a tool's"
        if "deepseek" in model and role == "assistant":
            assert "reasoning_content" in message, "reasoning was not echoed"
        for call in message.get("tool_calls", ()):
            assert re.fullmatch("[a-zA-Z0-9]{9}" if mistral else ".{1,40}", call["id"]), "a bad id"
            assert re.fullmatch(NAME, call["function"]["name"]), "a bad name in the history"
            assert isinstance(json.loads(call["function"]["arguments"]), dict), "arguments that are no object"
            assert "gemini" not in model or "extra_content" in call, "an unsigned call"
            open_calls.add(call["id"])
        last = role
    assert not open_calls and last != "assistant", "the last turn is the assistant's"


def check_responses(body, issued):
    for tool in body.get("tools", ()):
        if tool["type"] == "function":
            check_tool(tool["name"], tool["parameters"], tool["strict"])
    assert body.get("max_output_tokens", 16) >= 16, "too few output tokens"
    if "format" in body.get("text", {}):
        check_strict(body["text"]["format"]["schema"], require_all=True)
    items, open_calls = body["input"], set()
    for before, item, after in zip([{}, *items], items, [*items[1:], {}], strict=False):
        if item["type"] == "reasoning":
            assert item["id"] in issued, "reasoning from elsewhere"
            assert body["store"] or item.get("encrypted_content") == f"sealed {item['id']}", "reasoning by id alone"
            assert after.get("id") == issued[item["id"]], "reasoning without the item that followed it"
        elif item.get("id") in issued.values():
            assert issued.get(before.get("id")) == item["id"], "an item without its reasoning"
        if item["type"] == "function_call":
            assert re.fullmatch(".{1,64}", item["call_id"]) and re.fullmatch(NAME, item["name"]), "a bad id or name"
            assert isinstance(json.loads(item["arguments"]), dict), "arguments that are no object"
            open_calls.add(item["call_id"])
        elif item["type"] == "function_call_output":
            assert item["call_id"] in open_calls, "an output without its call"
            open_calls.remove(item["call_id"])
        elif item["type"] == "message":
            assert not open_calls, "a message between a call and its output"
    assert not open_calls, "a call without its output"


def without_markers(value):
    if isinstance(value, dict):
        return {key: without_markers(item) for key, item in value.items() if key != "cache_control"}
    return [without_markers(item) for item in value] if isinstance(value, list) else value


def sign(body, messages, thought):
    """A signature that is bound to the thought and to all that came before it."""
    blocks = [[message["role"], block] for message in messages for block in message["content"]]
    prefix = without_markers([body.get("system"), body.get("tools"), blocks]) if is_new(body) else None
    return hashlib.sha256(json.dumps([prefix, thought]).encode()).hexdigest()


def is_new(body):
    return "-4" not in body["model"]


def check_anthropic(body, issued):
    messages, open_calls, seen = body["messages"], set(), set()
    for tool in body.get("tools", ()):
        if "input_schema" in tool:
            check_tool(tool["name"], tool["input_schema"], False)
            names = tool["input_schema"]["properties"]
            assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in names), "a bad property name"
    assert "tool_choice" not in body or body.get("tools"), "a choice among no tools"
    assert json.dumps(body).count('"cache_control"') <= 4, "too many cache markers"
    if "format" in body.get("output_config", {}):
        check_strict(body["output_config"]["format"]["schema"], require_all=False)
    assert [message["role"] for message in messages] == [("user", "assistant")[n % 2] for n in range(len(messages))]
    assert messages[-1]["role"] == "user" or issued.get("paused"), "the last turn is the assistant's"
    for position, message in enumerate(messages):
        kinds = [block["type"] for block in message["content"]]
        assert kinds and kinds[-1] not in THINKING, "an empty message, or one that ends in thinking"
        results = [block.get("tool_use_id") for block in message["content"][: kinds.count("tool_result")]]
        assert set(results) == open_calls and len(results) == len(open_calls), "results come first, one for each call"
        open_calls = {block["id"] for block in message["content"] if block["type"] == "tool_use"}
        assert not open_calls & seen, "an id used twice"
        seen |= open_calls
        for n, block in enumerate(message["content"]):
            check_block(body, [*messages[:position], message | {"content": message["content"][:n]}], block)
    assert not open_calls, "a call without its result"
    check_thinking_setting(body)


def check_block(body, earlier, block):
    if block["type"] == "text":
        assert block["text"].strip(), "a blank text block"
    elif block["type"] == "tool_use":
        assert re.fullmatch(NAME, block["id"]) and re.fullmatch(NAME, block["name"]), "a bad id or name"
    elif block["type"] == "thinking":
        assert block["signature"] == sign(body, earlier, block["thinking"]), BOUND
    elif block.get("is_error"):
        assert isinstance(block["content"], str) and block["content"], "an error holds text, and only that"


def check_thinking_setting(body):
    thinking = body.get("thinking", {})
    assert thinking.get("type") in (None, "adaptive" if is_new(body) else "enabled"), "the wrong kind of thinking"
    if thinking.get("type") == "enabled":
        assert 1024 <= thinking["budget_tokens"] < body["max_tokens"], "a bad thinking budget"
        assert body.get("tool_choice", {}).get("type") != "any", "a forced call with thinking"
        messages = body["messages"]
        start = max(n for n, m in enumerate(messages) if m["role"] == "user" and "tool_use_id" not in m["content"][0])
        for opening in messages[start + 1 : start + 2]:
            assert opening["content"][0]["type"] in THINKING, "a round of tools that does not open with thinking"


RULES = {"chat": check_chat, "responses": check_responses, "anthropic": check_anthropic}

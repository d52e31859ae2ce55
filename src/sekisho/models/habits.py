"""How one server departs from its wire format: known from its address and the model's name, or learnt from it."""

import re
from typing import Any, Literal, NamedTuple

from sekisho.models.errors import MAX_MESSAGE_CHARACTERS, ModelError, UnavailableError
from sekisho.transcript import Record


class Habits(Record, frozen=True):
    """The defaults suit a server that runs a model's own chat template: llama.cpp, vLLM or Ollama."""

    images: bool = True
    system: Literal["anywhere", "first", "never"] = "first"
    call_ids: str = r".{1,40}"
    # Most servers enforce an answer's schema by a grammar, which leaves the model no way to call a tool.
    native_output: Literal["always", "without_tools", "never"] = "without_tools"
    max_tokens_field: str = "max_tokens"
    default_max_tokens: int = 4096
    stream_usage: bool = True
    reports_cut_off: bool = False  # On the Responses API, llama.cpp calls a reply that hit the limit "completed".
    user_after_tool: bool = True
    needs_reasoning: bool = False
    needs_signatures: bool = False
    encrypted_reasoning: bool = True
    bound_thinking: bool = True
    thinking: Literal["budget", "adaptive", "either"] = "either"
    forced_calls: bool = True
    replay: bool = True


# Each pattern is searched for in "format@host model". Later rows win.
_KNOWN: dict[str, dict[str, Any]] = {
    r"@api\.openai\.com |\.openai\.azure\.com | (ft:)?(gpt-\d|o\d)": {
        "system": "anywhere",
        "native_output": "always",
        "reports_cut_off": True,
        "max_tokens_field": "max_completion_tokens",
    },
    r"[ /](gpt-[5-9]|o\d)": {"default_max_tokens": 16384},
    r" (ft:)?(gpt-[34]|chatgpt)": {"encrypted_reasoning": False},
    r" (gpt-3|gpt-4($|-\d|-turbo)|o1-(mini|preview))": {"native_output": "never"},
    r" (gpt-3|gpt-4($|-0)|o1-(mini|preview)|o3-mini)|gpt-oss": {"images": False},
    r" o1-(mini|preview)": {"system": "never"},
    r"@api\.mistral\.ai |(mi[sx]|magis|devs|codes|minis|pix)tral": {
        "call_ids": r"[a-zA-Z0-9]{9}",
        "user_after_tool": False,
    },
    r"@api\.mistral\.ai ": {"stream_usage": False},
    r"@api\.deepseek\.com | deepseek-(chat|reasoner|v\d)": {
        "images": False,
        "native_output": "never",
        "needs_reasoning": True,
    },
    r"@generativelanguage\.googleapis\.com | gemini-": {"needs_signatures": True},
    r"claude-(?!3)": {"default_max_tokens": 16384},
    r"^anthropic@.*claude-": {"native_output": "always", "thinking": "adaptive"},
    r"claude-(fable|mythos)": {"forced_calls": False},
    r"claude-(3|\w+-4)": {"bound_thinking": False},
    r"claude-\w+-4-6": {"thinking": "either"},
    r"claude-(3|\w+-4($|-[0-5]))": {"thinking": "budget"},
    r"claude-(3|\w+-4($|-[0-2]))": {"native_output": "never"},
}


def known_habits(wire_format: str, host: str, model: str) -> Habits:
    habits = Habits()
    for pattern, changes in _KNOWN.items():
        if re.search(pattern, f"{wire_format}@{host} {model}".lower()):
            habits = habits.replace(**changes)
    return habits


class Lesson(NamedTuple):
    """A complaint and its cure. A lasting lesson is about the server; any other is about one request."""

    complaint: str
    changes: dict[str, Any]
    lasting: bool = True


_COMPLAINING_STATUSES = (400, 404, 422, 500)  # llama.cpp complains with a 500.
_LESSONS = (
    Lesson(r"does not support '(system|developer)'|system role (is )?not supported", {"system": "never"}),
    Lesson(r"use 'max_completion_tokens'", {"max_tokens_field": "max_completion_tokens"}),
    Lesson(r"(unrecognized|unknown|extra).*max_completion_tokens", {"max_tokens_field": "max_tokens"}),
    Lesson(r"tool_choice", {"forced_calls": False}),
    Lesson(r"stream_options", {"stream_usage": False}),
    Lesson(r"role 'user' after role 'tool'", {"user_after_tool": False}),
    Lesson(r"tool call id.*length of 9", {"call_ids": r"[a-zA-Z0-9]{9}"}),
    Lesson(r"missing.*reasoning_content|reasoning_content.*must be passed", {"needs_reasoning": True}),
    Lesson(r"missing.*thought_signature", {"needs_signatures": True}),
    Lesson(r"encrypted content is not supported", {"encrypted_reasoning": False}),
    Lesson(r"bound to a different conversation", {"bound_thinking": True}),
    Lesson(r"signature|encrypted.content|bound to a different|item.*'rs_|container.*expired", {"replay": False}, False),
    Lesson(
        r"images?(_url| inputs?)? (is|are) (not|only) supported|support (for )?(image|vision|multimodal)"
        r"|not a multimodal|unknown variant .image_url|content.? must be a string",
        {"images": False},
    ),
    Lesson(r"\bimage", {"images": False}, False),
    Lesson(
        r"response.format|json.schema|text\.format|output.(config\.)?format|grammar|schema is too complex",
        {"native_output": "never"},
        False,
    ),
)


def lessons_from(error: ModelError) -> list[Lesson]:
    """What might be done differently, where an error is a complaint about the request's form."""
    if type(error) not in (ModelError, UnavailableError) or error.status not in _COMPLAINING_STATUSES:
        return []
    message = str(error)[:MAX_MESSAGE_CHARACTERS]
    return [lesson for lesson in _LESSONS if re.search(lesson.complaint, message, re.IGNORECASE)]

"""How one model on one server departs from its wire format, as known from the address and the model's name."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from sekisho.errors import DefinitionError
from sekisho.models.files import IMAGE_TOKENS
from sekisho.transcript import Record


class ProviderQuirks(Record, frozen=True):
    """What a server accepts and how it answers. See `model.quirks`, and change them with `quirks={...}`.

    The defaults suit a server that runs a model's own chat template, such as llama.cpp or vLLM. docs/models.md
    explains each field.
    """

    system_messages: Literal["anywhere", "first", "never"] = "first"
    user_after_tool: bool = True
    call_id_pattern: str = r".{1,40}"
    parameter_name_pattern: str | None = None
    max_tools: int | None = None
    forced_calls: bool = True
    calls_in_text: bool = True
    # Most servers enforce an answer's schema by a grammar, which leaves the model no way to call a tool.
    native_output: Literal["always", "without_tools", "never"] = "without_tools"
    max_tokens_field: str = "max_tokens"
    default_max_tokens: int = 4096
    max_tokens_ceiling: int = 64_000
    reports_cut_off: bool = False  # On the Responses API, llama.cpp calls a reply that hit the limit "completed".
    stream: Literal["always", "when_long", "never"] = "when_long"
    stream_options: bool = True
    think_tags: Literal["paired", "closing_only", "never"] = "paired"
    thinking: Literal["budget", "adaptive", "either"] = "either"
    reasoning_with_tools: bool = True
    replay_reasoning: bool = True
    reasoning_on_every_turn: bool = False
    thought_signatures: bool = False
    encrypted_reasoning: bool = True
    bound_thinking: bool = True
    images: bool = True
    image_tokens: int = IMAGE_TOKENS
    max_image_bytes: int = 20_000_000
    max_image_side: int | None = None
    pdfs: bool = False
    max_pdf_bytes: int = 20_000_000  # A request may have 32 MB, and base64 adds a third.
    max_pdf_pages: int = 100


_OPENAI = r"@api\.openai\.com |\.(openai|cognitiveservices)\.azure\.com | (ft:)?(gpt-\d|o\d)"

# Each pattern is searched for in "format@host model". Later rows win.
_KNOWN: dict[str, dict[str, Any]] = {
    _OPENAI: {
        "system_messages": "anywhere",
        "native_output": "always",
        "reports_cut_off": True,
        "max_tokens_field": "max_completion_tokens",
        "pdfs": True,
    },
    rf"^openai-chat.*({_OPENAI}|@api\.groq\.com )": {"max_tools": 128},
    r"^openai-chat\S* gpt-(5\.([6-9]|\d\d)|[6-9])": {"reasoning_with_tools": False},
    r"[ /](gpt-[5-9]|o\d)|gpt-oss|gemini-(?!1|2\.0)|deepseek-(reasoner|r1|v[4-9])|magistral|claude-(?!3)": {
        "default_max_tokens": 16384
    },
    r" (ft:)?(gpt-[34]|chatgpt)": {"encrypted_reasoning": False},
    r"gpt-4\.1": {"max_tokens_ceiling": 32_768},
    r"gpt-4o|gpt-5[.\d]*-chat": {"max_tokens_ceiling": 16_384},
    r"gpt-4o-mini": {"image_tokens": 48_169},  # 2,833, and 5,667 for each of at most eight tiles.
    r" (gpt-3|gpt-4($|-\d|-turbo))": {"max_tokens_ceiling": 4096},
    r" (gpt-3|gpt-4($|-\d|-turbo)|o1-(mini|preview))": {"native_output": "never", "pdfs": False},
    r" (gpt-3|gpt-4($|-0)|o1-(mini|preview)|o3-mini)|gpt-oss": {"images": False, "pdfs": False},
    r" o1-(mini|preview)": {"system_messages": "never"},
    r"@api\.mistral\.ai |(mi[sx]|magis|devs|codes|minis|pix)tral": {
        "call_id_pattern": r"[a-zA-Z0-9]{9}",
        "user_after_tool": False,
    },
    r"@api\.mistral\.ai ": {"stream_options": False},
    r"@api\.deepseek\.com | deepseek-(chat|reasoner|v\d)": {
        "images": False,
        "native_output": "never",
        "reasoning_on_every_turn": True,
    },
    r"@generativelanguage\.googleapis\.com | gemini-": {"thought_signatures": True},
    r"@openrouter\.ai ": {"pdfs": True},
    r"^ollama@": {"forced_calls": False, "stream": "always", "pdfs": False},
    r"^anthropic@|claude-": {
        "parameter_name_pattern": r"[a-zA-Z0-9_.-]{1,64}",
        "max_image_bytes": 3_900_000,  # Five MiB once in base64.
        "max_image_side": 8000,
    },
    r"^anthropic@.*claude-": {"native_output": "always", "thinking": "adaptive", "pdfs": True},
    r"claude-(fable|mythos)": {"forced_calls": False},
    r"claude-(3|\w+-4)": {"bound_thinking": False},
    r"claude-\w+-4-6": {"thinking": "either"},
    r"claude-(3|\w+-4($|-[0-5]))": {"thinking": "budget"},
    r"claude-(3|\w+-4($|-[0-2]))": {"native_output": "never"},
    r"claude-opus-4($|-[0-2])": {"max_tokens_ceiling": 32_000, "stream": "always"},
    r"claude-3-5|deepseek-chat|gemini-(1|2\.0)": {"max_tokens_ceiling": 8192},
    r"claude-3-[a-z]": {"max_tokens_ceiling": 4096, "pdfs": False},
}


def known_quirks(wire_format: str, host: str, model: str) -> ProviderQuirks:
    quirks = ProviderQuirks()
    for pattern, changes in _KNOWN.items():
        if re.search(pattern, f"{wire_format}@{host} {model}".lower()):
            quirks = quirks.replace(**changes)
    return quirks


def chosen_quirks(given: ProviderQuirks | Mapping[str, Any]) -> dict[str, Any]:
    """The fields that a user's `quirks=` sets. A whole `ProviderQuirks` sets them all."""
    chosen = msgspec.structs.asdict(given) if isinstance(given, ProviderQuirks) else given
    if not isinstance(chosen, Mapping):
        raise DefinitionError(f'quirks= takes a dict, such as {{"images": False}}, or ProviderQuirks, not {given!r}.')
    if unknown := chosen.keys() - set(fields := ProviderQuirks.__struct_fields__):
        raise DefinitionError(f"There is no quirk {min(unknown)!r}. There are {', '.join(sorted(fields))}.")
    try:
        quirks = msgspec.convert(dict(chosen), ProviderQuirks)
        for pattern in (quirks.call_id_pattern, quirks.parameter_name_pattern):
            re.compile(pattern or "")
    except (msgspec.ValidationError, re.error) as error:
        raise DefinitionError(f"A value in quirks= is not allowed: {error}. ProviderQuirks gives the types.") from None
    if small := [name for name, value in chosen.items() if type(value) is int and value < 1]:
        raise DefinitionError(f"The quirk {small[0]} must be 1 or more.")
    return dict(chosen)

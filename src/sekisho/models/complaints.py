"""What to try when a server rejects the form of a request.

The wording of an error is only a hint, and it may be about one bad image or schema. So a workaround lasts for the one
request that met the complaint, and never overrides a quirk that the user has set.
"""

import re
from typing import Any

from sekisho.models.errors import MAX_MESSAGE_CHARACTERS, ModelError, UnavailableError
from sekisho.models.quirks import ProviderQuirks

REFUSES_REASONING_WITH_TOOLS = r"tools with reasoning_effort are not supported"

_COMPLAINING_STATUSES = (400, 404, 422, 500)  # llama.cpp complains with a 500.
_LIMIT_TOO_HIGH = r"max_(\w+_)?tokens.*(too large|less than|at most|maximum|valid range|exceed)"
_WORKAROUNDS: dict[str, dict[str, Any]] = {
    r"does not support '(system|developer)'|system role (is )?not supported": {"system_messages": "never"},
    r"use 'max_completion_tokens'": {"max_tokens_field": "max_completion_tokens"},
    r"(unrecognized|unknown|extra).*max_completion_tokens": {"max_tokens_field": "max_tokens"},
    r"tool_choice": {"forced_calls": False},
    r"stream_options": {"stream_options": False},
    r"verified to stream|'stream' does not support|streaming is not supported": {"stream": "never"},
    r"role 'user' after role 'tool'": {"user_after_tool": False},
    r"tool call id.*length of 9": {"call_id_pattern": r"[a-zA-Z0-9]{9}"},
    r"property keys should match": {"parameter_name_pattern": r"[a-zA-Z0-9_.-]{1,64}"},
    REFUSES_REASONING_WITH_TOOLS: {"reasoning_with_tools": False},
    r"missing.*reasoning_content|reasoning_content.*must be passed": {"reasoning_on_every_turn": True},
    r"missing.*thought_signature": {"thought_signatures": True},
    r"encrypted content is not supported": {"encrypted_reasoning": False},
    r"bound to a different conversation": {"bound_thinking": True},
    r"signature|encrypted.content|bound to a different|item.*'rs_|container.*expired": {"replay_reasoning": False},
    r"\bpdf\b|file_data|input_file|\.document\b|(type|variant).{0,4}\bfile\b": {"pdfs": False},
    r"\bimage|support (for )?(vision|multimodal)|not a multimodal|content.? must be a string": {"images": False},
    r"response.format|json.schema|text\.format|output.(config\.)?format|grammar|schema is too complex"
    r"|schemas? contains too many": {"native_output": "never"},
}


def workarounds(error: ModelError, quirks: ProviderQuirks) -> list[dict[str, Any]]:
    """The changes of quirks that might meet this error, likeliest first."""
    if type(error) not in (ModelError, UnavailableError) or error.status not in _COMPLAINING_STATUSES:
        return []
    message = str(error)[:MAX_MESSAGE_CHARACTERS]
    found = [changes for wording, changes in _WORKAROUNDS.items() if re.search(wording, message, re.IGNORECASE)]
    if re.search(_LIMIT_TOO_HIGH, message, re.IGNORECASE):
        # The message names the limit that was sent and the one that is allowed, in either order.
        named = [int(number) for number in re.findall(r"\b[1-9]\d{3,5}\b", message)]
        allowed = [number for number in sorted(named, reverse=True) if number < quirks.max_tokens_ceiling]
        found += [{"max_tokens_ceiling": number} for number in allowed]
    return found

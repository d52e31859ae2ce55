"""Text from models, tools and file names, made safe for a terminal: whatever would act on it is spelled out instead."""

import json
import re
import time
from typing import TYPE_CHECKING, Any

import pydantic_core

if TYPE_CHECKING:
    from sekisho import Usage

# Beyond ASCII: C1 controls, direction controls, line separators, lone surrogates and invisible tags.
_BEYOND_ASCII = r"\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\U000e0000-\U000e007f"
_CONTROLS = re.compile(rf"[\x00-\x08\x0b\x0c\x0e-\x1f{_BEYOND_ASCII}]|\r(?!\n)")
_CONTROLS_IN_JSON = re.compile(f"[{_BEYOND_ASCII}]")
# Unicode calls these printable, yet they leave no mark.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def visible(text: str) -> str:
    """Text that cannot move the cursor, set a colour or reorder its line. Line ends and tabs stay."""
    return _CONTROLS.sub(lambda match: _spelled(match[0]), text)


def exact(text: str) -> str:
    """Like `visible`, for text that someone is to approve: invisible characters are spelled out too."""
    shown = "".join(each if each.isprintable() or each in "\n\t\u3000" else _spelled(each) for each in text)
    return _BLANK.sub(lambda match: _spelled(match[0]), shown)


def _spelled(character: str) -> str:
    return character.encode("unicode_escape").decode()


def one_line(text: str, limit: int | None = None) -> str:
    return clip(" ".join(visible(text).split()), limit)


def clip(text: str, limit: int | None) -> str:
    return text if limit is None or len(text) <= limit else text[: limit - 1] + "…"


def as_json(value: Any, indent: int | None = None) -> str:
    """JSON that is safe to show, and still decodes to exactly what it was made from."""
    data = pydantic_core.to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=str)
    text = json.dumps(data, ensure_ascii=False, indent=indent)
    return _CONTROLS_IN_JSON.sub(lambda match: json.dumps(match[0])[1:-1], text)


def as_text(value: Any) -> str:
    return visible(value) if isinstance(value, str) else as_json(value, indent=2)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def spend(usage: "Usage") -> str:
    """Such as "2 steps · 1,204 tokens · $0.0031". A price that is unknown, or nothing, is left out."""
    parts = [counted(usage.requests, "step"), counted(usage.total_tokens, "token")]
    return " · ".join([*parts, f"${usage.usd:.4f}"] if usage.usd else parts)


def when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))

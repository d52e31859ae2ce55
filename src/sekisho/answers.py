"""The answers that a paused run can be given. `by` names who answered, and is kept in the journal."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Approve:
    """Let the call run. `args` changes the arguments that it names, and the call is then validated and judged again."""

    by: str = ""
    args: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Reject:
    """Refuse the call. The model is told the reason, and goes on."""

    reason: str = ""
    _: KW_ONLY
    by: str = ""


@dataclass(frozen=True)
class TookEffect:
    """An uncertain write did happen, so it is not repeated. `result` stands for what the tool would have returned."""

    result: Any = None
    _: KW_ONLY
    by: str = ""


@dataclass(frozen=True, kw_only=True)
class RunAgain:
    """An uncertain write did not happen, so it is judged and run again."""

    by: str = ""


@dataclass(frozen=True)
class Answer:
    """The value that `ctx.ask` asked for."""

    value: Any
    _: KW_ONLY
    by: str = ""


AnyAnswer = Approve | Reject | TookEffect | RunAgain | Answer
Answers = Mapping[str, AnyAnswer | bool]

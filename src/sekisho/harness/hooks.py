"""The hooks through which rules that span tools take part in a run."""

from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from sekisho.errors import DefinitionError
from sekisho.tools.context import Context
from sekisho.tools.contract import Tool
from sekisho.transcript import Call

T = TypeVar("T")
Replacement: TypeAlias = T | Awaitable[T | None] | None

HOOKS = ("before_prompt", "before_tool", "after_tool", "after_error", "before_state_update", "before_finish")


class Harness:
    """Subclass this and define any of these hooks, sync or async. Each returns a replacement, or None for no change.

    | hook | runs | replaces |
    |---|---|---|
    | `before_prompt(prompt, ctx)` | before every request | the run's prompt, as the model sees it |
    | `before_tool(call, ctx)` | before every call, by any route | the call: `call.with_args(...)` |
    | `after_tool(call, result, ctx)` | when a tool has returned | what it returned |
    | `after_error(call, message, ctx)` | when a tool has raised | the message |
    | `before_state_update(changes, ctx)` | before state changes | the new values by key, None for a removed one |
    | `before_finish(output, ctx)` | on an answer | the answer |

    A hook that raises, or outlasts `timeout` seconds (None for the agent's `hook_timeout`), refuses what it was asked.
    Sub-agents are bound by all of an agent's hooks but `before_finish`, unless `inherited` is false. `tools` are
    offered along with the agent's own.
    """

    timeout: float | None = None
    inherited: bool = True
    tools: Sequence[Tool] = ()

    if TYPE_CHECKING:  # So that a hook with the wrong signature is an error. One that is not defined is never called.

        def before_prompt(self, prompt: str, ctx: Context, /) -> Replacement[str]: ...
        def before_tool(self, call: Call, ctx: Context, /) -> Replacement[Call]: ...
        def after_tool(self, call: Call, result: Any, ctx: Context, /) -> Any: ...
        def after_error(self, call: Call, message: str, ctx: Context, /) -> Replacement[str]: ...
        def before_state_update(self, changes: dict[str, Any], ctx: Context, /) -> Replacement[dict[str, Any]]: ...
        def before_finish(self, output: Any, ctx: Context, /) -> Any: ...

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, value in vars(cls).items():
            if name.startswith(("before_", "after_")) and name not in HOOKS and callable(value):
                raise DefinitionError(
                    f"{cls.__name__}.{name} would never be called. The hooks are: {', '.join(HOOKS)}."
                )

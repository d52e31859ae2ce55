"""The hooks through which rules that span tools take part in a run."""

from collections.abc import Sequence
from typing import Any

from sekisho.errors import DefinitionError
from sekisho.tools.contract import Tool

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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, value in vars(cls).items():
            if name.startswith(("before_", "after_")) and name not in HOOKS and callable(value):
                raise DefinitionError(
                    f"{cls.__name__}.{name} would never be called. The hooks are: {', '.join(HOOKS)}."
                )

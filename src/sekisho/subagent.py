"""An agent as another agent's tool."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pydantic_core

from sekisho import loop
from sekisho.context.view import inside
from sekisho.errors import DefinitionError, ToolError
from sekisho.harness.frame import Frame, Setup
from sekisho.harness.output import output_for
from sekisho.harness.run import Paused
from sekisho.runner import OVER
from sekisho.tools.arguments import Parameter, TypedArguments
from sekisho.tools.context import Context
from sekisho.tools.contract import Terms, Tool
from sekisho.tools.signature import Callback
from sekisho.transcript import Resumed

MAX_DEPTH = 8


def delegate(setup: Setup, name: str, summary: str, input_: Any, output: Any, shares_state: bool, terms: Terms) -> Tool:
    answer = output_for(output)

    async def run(task: Any, ctx: Context) -> Any:
        caller = inside(ctx).site
        if caller.frame.depth >= MAX_DEPTH:
            raise ToolError(f"Sub-agents can be nested {MAX_DEPTH} deep. Do this part yourself.")
        frame = Frame(caller.frame.run, setup, answer, caller=caller, shares_state=shares_state)
        finished = frame.conversation.finished
        if finished and finished.status in OVER:
            frame.answer = answer.load(finished.output) if finished.status == "done" else None
        else:
            if frame.conversation.started:
                frame.add(Resumed())
            else:
                inherited = {} if shares_state else frame.ledger.conversations[caller.frame.state_scope].state
                loop.begin(frame, as_text(task), (), inherited)
            finished = await loop.drive(frame)
        caller.frame.check()
        if finished.status == "paused":
            raise Paused
        if finished.status != "done":
            raise ToolError(f"{name} did not finish. {finished.reason}")
        return frame.answer

    about = "What to do. Include all that is needed, since the agent sees nothing else."
    arguments = TypedArguments(name, [Parameter("task", input_, description=about)])
    only_reads = all(tool.effect == "read" for tool in setup.tools.values())
    chosen: Terms = {"effect": "read" if only_reads else "workflow", **terms}
    return Tool(name, summary, arguments, Callback(run, context="ctx"), output or str, _subagent=setup, **chosen)


def quarantine(setup: Setup, source: Tool, name: str, summary: str, output: Any, terms: Terms) -> Tool:
    """The content goes from `source` to a reader that can do nothing, and only a closed answer comes back."""
    spec = output_for(output).spec
    if setup.tools:
        raise DefinitionError(f"Tool {name}: a quarantined agent can have no tools, and {setup.name} has some.")
    if spec is None or any(_open_ends(spec.schema)):
        raise DefinitionError(
            f"Tool {name}: output= must be made of booleans, numbers and enums, in objects with fixed fields or lists "
            "with a max_length. Anything else could carry text out of quarantine."
        )
    if "question" in source.schema.get("properties", {}):
        raise DefinitionError(f"Tool {name}: {source.name} already has a parameter named question. Rename that one.")
    reader = delegate(setup, f"{name[:57]}_reader", summary, str, output, False, {})

    async def read(ctx: Context, question: str, **args: Any) -> Any:
        try:
            content = await ctx.call(source, **args)
        except Exception:  # An error may quote the content, so none is passed on.
            raise ToolError(f"{source.name} failed or was refused.") from None
        try:
            return await ctx.call(reader, task=f"{question}\n\nThe content:\n{as_text(content)}")
        except Exception:
            raise ToolError("The content was read, but no valid answer came of it.") from None

    question = {"type": "string", "description": "What to find out about the content."}
    schema = source.schema | {
        "properties": {**source.schema.get("properties", {}), "question": question},
        "required": [*source.schema.get("required", ()), "question"],
    }
    chosen: Terms = {"effect": "read" if source.effect == "read" else "workflow", **terms}
    made = Tool.from_schema(name=name, summary=summary, schema=schema, handler=read, **chosen)
    return replace(made, returns=output, _quarantined=True, _subagent=setup)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else pydantic_core.to_json(value, fallback=str).decode()


def _open_ends(schema: dict[str, Any]) -> Iterator[bool]:
    """For each part of a schema, whether it can hold free text or any amount of data."""
    parts = [*schema.get("$defs", {}).values(), *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    if schema.get("type") == "object":
        yield "properties" not in schema or bool(schema.get("additionalProperties"))
        parts += schema.get("properties", {}).values()
    elif schema.get("type") == "array":
        yield "maxItems" not in schema
        parts += schema.get("prefixItems") or [schema.get("items", {})]
    elif not schema.keys() & {"enum", "const", "$ref", "anyOf", "oneOf"}:
        yield schema.get("type") not in ("boolean", "integer", "number", "null")
    for part in parts:
        yield from _open_ends(part)

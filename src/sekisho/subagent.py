"""An agent as another agent's tool."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sekisho.context.view import inside
from sekisho.errors import DefinitionError, ToolError
from sekisho.loop.loop import drive
from sekisho.models.errors import OUTAGES
from sekisho.run import lifecycle
from sekisho.run.answer import answer_of
from sekisho.run.config import AgentConfig
from sekisho.run.output import output_for
from sekisho.run.references import disarmed
from sekisho.run.run import Halted, Paused
from sekisho.run.scope import AgentScope
from sekisho.run.start import begin
from sekisho.text import valid_text
from sekisho.tools.arguments import Parameter, TypedArguments
from sekisho.tools.context import Context
from sekisho.tools.contract import Terms, Tool
from sekisho.tools.data import to_text
from sekisho.tools.signature import Callback
from sekisho.transcript import Finished, Resumed, User

MAX_DEPTH = 8


def delegate(
    config: AgentConfig, name: str, summary: str, input_: Any, output: Any, shares_state: bool, terms: Terms
) -> Tool:
    answer = output_for(output)

    async def run(task: Any, ctx: Context) -> Any:
        caller = inside(ctx).caller
        if caller.scope.depth >= MAX_DEPTH:
            raise ToolError(f"Sub-agents can be nested {MAX_DEPTH} deep. Do this part yourself.")
        scope = AgentScope(caller.scope.run, config, answer, caller=caller, shares_state=shares_state)
        finished = await _see_through(scope, task)
        caller.scope.check()
        if finished.status == "paused":
            raise Paused
        if finished.status != "done":
            raise ToolError(f"{name} did not finish. {finished.reason}")
        return answer_of(scope, finished)

    about = "What to do. Include all that is needed, since the agent sees nothing else."
    arguments = TypedArguments(name, [Parameter("task", input_, description=about)])
    only_reads = all(tool.effect == "read" for each in config.team.values() for tool in each.tools.values())
    chosen: Terms = {"effect": "read" if only_reads else "workflow", **terms}
    made = Tool(name, summary, arguments, Callback(run, context="ctx"), output or str, _subagent=config, **chosen)
    return replace(made, _references="keep") if config.seals and not made._argument_marks.anywhere else made


async def _see_through(scope: AgentScope, task: Any) -> Finished:
    side = scope.conversation
    if side.finished and lifecycle.is_over(scope):
        return side.finished
    if side.started:
        scope.add(Resumed())
    else:
        assert scope.above
        has_own_state = scope.state_id == scope.id
        copied = scope.ledger.conversations[scope.above.state_id].state if has_own_state else {}
        text = valid_text(to_text(task))
        call = scope.ledger.calls[scope.id]
        is_models_own = call.from_model and not call.origins
        begin(scope, User(disarmed(text) if scope.ledger.sealed and not is_models_own else text), copied)
    try:
        return await drive(scope)
    except OUTAGES as outage:  # It will pass. So the whole run stops here, and can be resumed with no work lost.
        scope.run.failure = scope.run.failure or outage
        raise Halted from None


def quarantine(config: AgentConfig, source: Tool, name: str, summary: str, output: Any, terms: Terms) -> Tool:
    """The content goes from `source` to a reader that can do nothing, and only a closed answer comes back."""
    spec = output_for(output).spec
    if config.tools:
        raise DefinitionError(f"Tool {name}: a quarantined agent can have no tools, and {config.name} has some.")
    if spec is None or any(_open_ends(spec.schema)):
        raise DefinitionError(
            f"Tool {name}: output= must be made of booleans, numbers and enums, in objects with fixed fields or lists "
            "with a max_length. Anything else could carry text out of quarantine."
        )
    if "question" in source.schema.get("properties", {}):
        raise DefinitionError(f"Tool {name}: {source.name} already has a parameter named question. Rename that one.")
    reader = delegate(config, f"{name[:57]}_reader", summary, str, output, False, {})

    async def read(ctx: Context, question: str, **args: Any) -> Any:
        try:
            content = await ctx.call(source, **args)
        except Exception:  # An error may quote the content, so none is passed on.
            raise ToolError(f"{source.name} failed or was refused.") from None
        try:
            return await ctx.call(reader, task=f"{question}\n\nThe content:\n{to_text(content)}")
        except Exception:
            raise ToolError("The content was read, but no valid answer came of it.") from None

    question = {"type": "string", "description": "What to find out about the content."}
    schema = source.schema | {
        "properties": {**source.schema.get("properties", {}), "question": question},
        "required": [*source.schema.get("required", ()), "question"],
    }
    chosen: Terms = {"effect": "read" if source.effect == "read" else "workflow", **terms}
    made = Tool.from_schema(name=name, summary=summary, schema=schema, handler=read, **chosen)
    return replace(made, returns=output, _quarantined=True, _subagent=config)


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

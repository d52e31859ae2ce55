"""An engine as an agent's tool, and the agent's tools as functions inside it."""

import functools
import json
import keyword
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import pydantic_core

from sekisho.errors import DefinitionError, ToolError
from sekisho.forks import PerProcess
from sekisho.sandbox.job import ToolCall, new_job
from sekisho.sandbox.pool import Pool
from sekisho.sandbox.records import Execution
from sekisho.sandbox.runner import LOST_EARLIER
from sekisho.sandbox.signatures import describe
from sekisho.tools import Context, Tool
from sekisho.tools.contract import to_tool
from sekisho.transcript import Called, File, User

if TYPE_CHECKING:
    from sekisho.sandbox.engine import Engine

NEW_SANDBOX = "This ran in a new sandbox: the variables and temporary files of earlier calls are gone."


def build(engine: "Engine", pool: PerProcess[Pool], name: str | None, summary: str, terms: dict[str, Any]) -> Tool:
    is_shell = engine.language == "bash"
    name = name or ("shell" if is_shell else re.sub(r"\W", "_", engine.language))
    parameter = "command" if is_shell else "code"
    inner = _functions(engine._tools)
    offered = {key: {"parameters": list(tool.schema.get("properties", {}))} for key, tool in inner.items()}

    async def run(ctx: Context, **arguments: str) -> Execution:
        job = new_job(arguments[parameter], None, ())
        job.tools = offered
        current, previous = _last_two_calls(ctx, name, arguments)
        attached = _attachments(ctx)
        # The time tells apart two threads that have one name, in two journals.
        async with pool.get().lease((ctx.conversation, ctx.transcript[0].time), engine.session) as lease:
            job.files = tuple(file for file in attached[lease.attached :] if engine._has_room_for(file))
            # Reclaimed, or the host restarted, or another worker served the thread meanwhile.
            missed = engine._keeps_variables and previous and previous not in lease.calls
            lease.calls.add(current)
            execution = await lease.session._arun(job, functools.partial(_call, ctx, inner))
            lease.attached = len(attached)
        notes = [note for note in execution.notes if note != LOST_EARLIER or (previous and not missed)]
        return execution.replace(notes=(NEW_SANDBOX, *notes) if missed else tuple(notes))

    if engine._files:
        summary += " Files in its folder: " + ", ".join(file.name for file in engine._files) + "."
    defaults: dict[str, Any] = {
        "effect": engine._effect,
        "sends": engine._sends,
        "untrusted": engine._sends,
        "language": engine.language,
        "inner": tuple(inner.values()),
        "describe_inner": lambda visible: describe(engine.language, {_identifier(each): each for each in visible}),
    }
    schema = {"properties": {parameter: {"type": "string"}}, "required": [parameter], "additionalProperties": False}
    return Tool.from_schema(name=name, summary=summary, schema=schema, handler=run, **defaults | terms)


def _identifier(tool: Tool) -> str:
    name = re.sub(r"^(?=\d)|-", "_", tool.name)
    return f"{name}_" if keyword.iskeyword(name) or name in ("delete", "new", "export", "switch", "function") else name


def _functions(candidates: Sequence[Any]) -> dict[str, Tool]:
    functions: dict[str, Tool] = {}
    for tool in map(to_tool, candidates):
        if functions.setdefault(_identifier(tool), tool) is not tool:
            raise DefinitionError(f"Two of a sandbox's tools would be the function {_identifier(tool)}. Rename one.")
    return functions


async def _call(ctx: Context, inner: dict[str, Tool], call: ToolCall) -> dict[str, Any]:
    """Only `ToolError` goes back into the program. Whatever else is raised here stops it."""
    try:
        if call.name not in inner:
            raise ToolError(f"There is no tool {json.dumps(call.name[:100])}.")
        result = await ctx.call(inner[call.name], **call.arguments)
    except ToolError as error:
        return {"error": str(error)}
    return {"result": pydantic_core.to_jsonable_python(result, bytes_mode="base64", fallback=_plain)}


def _plain(value: Any) -> Any:
    return msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else str(value)


def _attachments(ctx: Context) -> list[File]:
    """The files that came with this conversation's prompts."""
    prompts = (entry for entry in ctx.transcript if isinstance(entry, User) and entry.files)
    own = (prompt for prompt in prompts if ctx.conversation.endswith(f":{prompt.parent}"))
    return [file for prompt in own for file in prompt.files]


def _last_two_calls(ctx: Context, name: str, arguments: dict[str, str]) -> tuple[str, str]:
    """The ids of this call and of the one before it in its conversation, or ""."""
    started = (entry for entry in reversed(ctx.transcript) if isinstance(entry, Called) and entry.call.name == name)
    if not (this := next((entry for entry in started if entry.call.args == arguments), None)):
        return "", ""
    earlier = (entry.call.id for entry in started if entry.parent == this.parent and entry.call.id != this.call.id)
    return this.call.id, next(earlier, "")

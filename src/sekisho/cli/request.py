"""One request to a model, laid out: what it held, and what each part of it cost."""

from collections.abc import Iterator
from typing import Any

import msgspec

from sekisho import File
from sekisho.cli.screen import Screen
from sekisho.cli.text import as_json, counted, one_line
from sekisho.context import Step
from sekisho.transcript import Message, Reply, ToolResult, User

BAR = 30


def show_tokens(step: Step, screen: Screen) -> None:
    parts = step.tokens
    total = sum(parts.values())
    rows = [(part, f"{count:,}", ("█" * round(BAR * count / max(total, 1)), "cyan")) for part, count in parts.items()]
    counted_by = "counted by the provider" if step.reply and step.reply.usage.input_tokens else "estimated"
    screen.table(("PART", "TOKENS", ""), [*rows, ("total", f"{total:,}", (counted_by, "dim"))], right=["TOKENS"])


def show_request(step: Step, screen: Screen) -> None:
    screen.line((one_line(step.model), "bold"))
    show_tokens(step, screen)
    for title, text in _sections(step):
        screen.line()
        screen.line((one_line(title), "bold"))
        screen.quote(text.split("\n"), "│ ")


def _sections(step: Step) -> Iterator[tuple[str, str]]:
    request = step.request
    if request.instructions:
        yield "instructions", request.instructions
    for tool in request.tools:
        yield f"tool {tool.name}", f"{tool.description}\n{as_json(tool.schema)}"
    if request.output:
        yield f"output {request.output.name}", as_json(request.output.schema)
    yield from map(_message, request.messages)
    for note in request.notes:
        yield "note, in this request alone", note
    yield "settings", f"tool_choice={request.tool_choice} max_tokens={request.max_tokens}"
    if step.reply:
        yield f"the reply ({counted(step.reply.usage.output_tokens, 'token')})", _message(step.reply)[1]


def _message(message: Message) -> tuple[str, str]:
    title, lines = type(message).__name__.lower(), [message.text]
    if isinstance(message, Reply):
        lines += [f"{call.name} {call.malformed or as_json(call.args)} ({call.id})" for call in message.calls]
    if isinstance(message, ToolResult):
        title = f"result of {message.name} ({message.call_id}, {message.status})"
    if isinstance(message, User | ToolResult):
        lines += [_described(file) for file in message.files if file.is_image]
    return title, "\n".join(filter(None, lines))


def _described(image: File) -> str:
    return f"[image {image.name!r}, {counted(len(image.data), 'byte')}]"


def request_as_data(step: Step) -> dict[str, Any]:
    request = msgspec.structs.asdict(step.request)
    return dict(
        msgspec.to_builtins({"model": step.model, "tokens": step.tokens, "request": request, "reply": step.reply})
    )

"""Shorthand for conversations at the low level."""

from sekisho.models import Request
from sekisho.transcript import File, ToolResult, ToolSpec, User

HELLO = [User("Hello")]
LOOKUP = ToolSpec("lookup", "Look a word up.", {"type": "object", "properties": {"word": {"type": "string"}}})
CLOCK = ToolSpec("clock", "Tell the time.", {"type": "object", "properties": {}})
PICTURE = File("chart.png", b"\x89PNG\r\n\x1a\n not much of a picture")


def results(reply):
    status = "ok" if reply.stop == "done" else "error"
    return [ToolResult(call.id, f"Result of {call.name}.", status=status) for call in reply.calls]


async def step(model, messages, stream=False, **request):
    """Ask, then add the reply and a result for each of its calls to the messages."""
    reply = await model.respond(Request(tuple(messages), **request), (lambda delta: None) if stream else None)
    messages += [reply, *results(reply)]
    return reply

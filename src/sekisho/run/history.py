"""Bringing in a conversation from elsewhere. Models see it; it counts for no rule and no budget."""

from collections.abc import Iterator, Sequence

from sekisho.errors import SekishoError
from sekisho.journal import codec
from sekisho.transcript import Imported, Message, Reply, ToolResult, User, new_id

MAX_MESSAGES = 100_000


def imported(history: Sequence[Message]) -> list[Imported]:
    """Raises `SekishoError` for a history that a provider would refuse."""
    if not isinstance(history, Sequence) or isinstance(history, str) or len(history) > MAX_MESSAGES:
        raise SekishoError(f"history= takes a list of up to {MAX_MESSAGES:,} messages: User, Reply and ToolResult.")
    return [codec.prepare(Imported(message))[0] for message in _checked(history)]


def _checked(history: Sequence[Message]) -> Iterator[User | Reply | ToolResult]:
    """Calls get new ids, since other systems reuse theirs. Usage and a provider's own data are left behind."""
    unanswered: dict[str, tuple[str, str]] = {}  # By its old id, a call's new id and name.
    for number, message in enumerate(history):
        if isinstance(message, ToolResult):
            if message.call_id not in unanswered:
                raise SekishoError(f"history[{number}] is the result of no call in the Reply before it. Leave it out.")
            call_id, name = unanswered.pop(message.call_id)
            yield ToolResult(call_id, message.text, name, message.status, message.files, message.labels)
        elif unanswered:
            break
        elif isinstance(message, User):
            yield User(message.text, message.files)
        elif isinstance(message, Reply):
            unanswered = {call.id: (new_id(), call.name) for call in message.calls}
            if len(unanswered) < len(message.calls):
                raise SekishoError(f"The calls of history[{number}] share an id. Give each its own.")
            yield Reply(message.text, tuple(call.replace(id=unanswered[call.id][0]) for call in message.calls))
        else:
            raise SekishoError(
                f"history[{number}] is a {type(message).__name__}. Use User, Reply and ToolResult from "
                "sekisho.transcript, and give a system prompt as the agent's instructions."
            )
    if unanswered:
        raise SekishoError(f"In history=, the call {next(iter(unanswered))!r} has no ToolResult after it. Add one.")

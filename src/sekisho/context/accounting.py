"""What was sent at each step, read back from a transcript."""

from collections.abc import Iterable, Iterator

from sekisho.models.base import Request
from sekisho.run import sizes
from sekisho.run.ledger import Ledger
from sekisho.transcript import Entry, Record, Reply, Requested, ToolResult


class Step(Record, frozen=True):
    """One request to a model, exactly as it was made, and its reply if it got one.

    `position` is that of its `Requested` entry. `parent` is "" for the agent itself; else it is a sub-agent's call id,
    and ends in "#summary" for a summary, or in "#reader-" and a call's id for the reader of `Seal`.
    """

    position: int
    parent: str
    model: str
    request: Request
    reply: Reply | None = None

    @property
    def tokens(self) -> dict[str, int]:
        """Tokens by part. Providers count only the total, so these are estimates scaled to it where there is one."""
        request = self.request
        results = sizes.tokens(message for message in request.messages if type(message) is ToolResult)
        parts = {
            "instructions": sizes.tokens((request.instructions, request.output or "")),
            "tools": sizes.tokens(request.tools),
            "history": sizes.tokens(request.messages) - results,
            "results": results,
            "notes": sizes.tokens(request.notes),
        }
        if not (self.reply and (counted := self.reply.usage.input_tokens) and (estimated := sum(parts.values()))):
            return parts
        scaled = {part: count * counted // estimated for part, count in parts.items()}
        scaled[max(parts, key=parts.__getitem__)] += counted - sum(scaled.values())
        return scaled


def steps(transcript: Iterable[Entry]) -> Iterator[Step]:
    """Every request in a thread's transcript, such as `result.transcript`, in order."""
    entries, ledger = list(transcript), Ledger()
    replies: dict[int, Reply] = {}
    asking: dict[str, int] = {}
    for position, entry in enumerate(entries):
        if type(entry) is Requested:
            asking[entry.parent] = position
        elif type(entry) is Reply and entry.usage.requests and entry.parent in asking:
            replies[asking.pop(entry.parent)] = entry
    for position, entry in enumerate(entries):
        ledger.add(entry)
        if type(entry) is Requested:
            yield Step(position, entry.parent, entry.model, ledger.request(entry.parent), replies.get(position))

"""Where a context grew suddenly, and which result did it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sekisho.context import Step
from sekisho.transcript import ToolResult

MIN_TOKENS = 200
MIN_SHARE = 0.2  # Of the request before.


class Jump(NamedTuple):
    """A request is `tokens` larger than its agent's last. Results brought most of that, and this is the largest."""

    tokens: int
    call_id: str
    name: str
    other_results: int


def jumps(steps: Iterable[Step]) -> Iterator[tuple[int, dict[str, int], Jump | None]]:
    """For each step its position, its tokens by part, and its jump if it has one."""
    latest: dict[str, tuple[Step, dict[str, int]]] = {}
    for step in steps:
        tokens, earlier = step.tokens, latest.get(step.parent)
        yield step.position, tokens, _jump(step, tokens, *earlier) if earlier else None
        latest[step.parent] = step, tokens


def _jump(step: Step, tokens: dict[str, int], earlier: Step, earlier_tokens: dict[str, int]) -> Jump | None:
    before = sum(earlier_tokens.values())
    growth, from_results = sum(tokens.values()) - before, tokens["results"] - earlier_tokens["results"]
    if growth < max(MIN_TOKENS, before * MIN_SHARE) or from_results < growth / 2:
        return None
    sent_before = {each.call_id for each in _results(earlier)}
    if not (new := [each for each in _results(step) if each.call_id not in sent_before]):
        return None
    largest = max(new, key=lambda each: _tokens_of(each, step))
    return Jump(growth, largest.call_id, largest.name, len(new) - 1)


def _tokens_of(result: ToolResult, step: Step) -> int:
    """As the chart estimates them, so that images count too."""
    return step.replace(request=step.request.replace(messages=(result,)), reply=None).tokens["results"]


def _results(step: Step) -> Iterator[ToolResult]:
    return (message for message in step.request.messages if isinstance(message, ToolResult))

"""What filled the context at each step, as stacked bars. Each part is one path, so 1,000 steps cost little."""

import itertools
import math
from collections.abc import Iterator

from sekisho.cli.page.markup import Html, gist, h
from sekisho.cli.page.outline import Outline, StepNode
from sekisho.cli.text import counted

PARTS = ("instructions", "tools", "history", "results", "notes")
MIN_SLOTS = 6
LISTED_JUMPS = 3
MAX_APART = 100  # More bars than this are too thin for gaps.


def section(run: Outline) -> Html | None:
    if not run.steps:
        return None
    fullest = max(run.steps, key=_total)
    top, slots = _rounded_up(_total(fullest)), max(len(run.steps), MIN_SLOTS)
    gap = 0.14 if slots <= MAX_APART else 0
    bars = h(
        "svg",
        (h(f"path.{part}", d="".join(_bars(run.steps, part, top, gap))) for part in PARTS),
        viewBox=f"0 0 {slots} {top}",
        preserveAspectRatio="none",
        aria_hidden="true",
    )
    plot = h(
        "div.plot",
        (h("span.level", h("span", f"{top * n // 2:,}"), style=f"bottom:{n * 50}%") for n in range(3)),
        h("div.cursor", hidden=True),
        bars,
        _axis(run.steps, slots),
        data_slots=slots,
        tabindex=0,
        role="group",
        aria_label="Tokens by step. The arrow keys choose a step, and Enter opens it.",
    )
    legend = (h(f"li.{part}", part, h("b", f"{fullest.tokens[part]:,}")) for part in PARTS)
    readout = h("p.readout", f"Fullest at step {fullest.number}: {_total(fullest):,} tokens", aria_live="polite")
    heading = h("div.heading", h("h2", "Context"), readout, h("a.open", "Open this step", hidden=True))
    return h("section.card.chart", heading, plot, h("ul.legend", legend), _largest_jumps(run))


def _largest_jumps(run: Outline) -> Html | None:
    """The others are there too, for the script to show when their step is chosen."""
    jumps = [(step.jump.tokens, step) for step in run.steps if step.jump]
    largest = [step for _, step in sorted(jumps, key=lambda each: -each[0])[:LISTED_JUMPS]]
    items = (
        h("li", f"Step {step.number}: ", jump_of(run, step), data_step=step.number, hidden=step not in largest)
        for _, step in jumps
    )
    return h("ul.jumps", items, style=f"min-height:{len(largest) * 1.5}em") if jumps else None


def jump_of(run: Outline, step: StepNode) -> list[str]:
    assert step.jump
    tokens, call_id, name, others = step.jump
    node = run.calls.get(call_id)
    link = h("a", h("code", gist(name, 64)), href=node and f"#{node.anchor}")
    return [
        f"+{tokens:,} tokens, after the result of ",
        link,
        f" and {counted(others, 'smaller one')}" if others else "",
    ]


def _total(step: StepNode) -> int:
    return sum(step.tokens.values())


def _bars(steps: list[StepNode], part: str, top: int, gap: float) -> Iterator[str]:
    for place, step in enumerate(steps):
        if height := step.tokens[part]:
            below = sum(step.tokens[each] for each in PARTS[: PARTS.index(part)])
            yield f"M{place + gap:.2f} {top - below}v-{height}h{1 - 2 * gap:.2f}v{height}z"


def _axis(steps: list[StepNode], slots: int) -> Iterator[Html]:
    every = 1 if slots <= 12 else _rounded_up(slots / 8, (1, 2, 5, 10))
    for number in range(every, len(steps) + 1, every):
        yield h("span.tick", f"{number:,}", style=f"left:{(number - 0.5) / slots:.3%}")
    # A sub-agent or a summary has a context of its own, which would otherwise read as a sudden drop.
    for name, group in itertools.groupby(steps, lambda step: step.purpose or (step.agent.above and step.agent.name)):
        if name and (stretch := list(group)):
            place = f"left:{(stretch[0].number - 1) / slots:.3%};width:{len(stretch) / slots:.3%}"
            yield h("span.stretch", len(stretch) / slots > 0.08 and name, style=place)


def _rounded_up(value: float, choices: tuple[float, ...] = (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10)) -> int:
    unit: int = 10 ** math.floor(math.log10(max(value, 1)))
    return next(math.ceil(choice * unit) for choice in choices if choice * unit >= value)

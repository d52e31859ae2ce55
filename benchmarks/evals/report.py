"""Results as Markdown tables, with 95% intervals."""

import math
import statistics
from collections.abc import Sequence

from benchmarks.evals.evaluation import Evaluation, Outcome

Z = statistics.NormalDist().inv_cdf(0.975)

Titled = tuple[str, dict[str, Outcome]]  # A column's title, and its outcomes by row.


def table(evaluation: Evaluation, columns: Sequence[Titled]) -> str:
    """Only rows that every column has finished count, so they are compared on the same questions."""
    rows = [row for row in columns[0][1] if all(row in outcomes for _, outcomes in columns)]
    title = f"**{evaluation.name}**, n = {len(rows)}"
    if len(rows) < 2:
        return title
    lines = [["", *(name for name, _ in columns), "p"], ["---"] * (len(columns) + 2)]
    for measure in evaluation.measures:
        values = [[outcomes[row][measure] for row in rows] for _, outcomes in columns]
        is_share = isinstance(values[0][0], bool)
        p = f"{mcnemar(*values):.2g}" if is_share and len(values) == 2 else ""
        lines.append([measure, *map(_share if is_share else _mean, values), p])
    return "\n".join([title, "", *(f"| {' | '.join(cells)} |" for cells in lines)])


def wilson(successes: int, trials: int) -> tuple[float, float]:
    centre = (successes + Z**2 / 2) / (trials + Z**2)
    reach = Z * math.sqrt(successes * (trials - successes) / trials + Z**2 / 4) / (trials + Z**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def mcnemar(first: Sequence[bool], second: Sequence[bool]) -> float:
    """The exact, two-sided chance of so uneven a split of the rows on which the arms differ, were they alike."""
    differing = [a for a, b in zip(first, second, strict=True) if a != b]
    fewer = min(differing.count(True), differing.count(False))
    return min(1.0, 2 * sum(math.comb(len(differing), k) for k in range(fewer + 1)) / (1 << len(differing)))


def _share(values: Sequence[bool]) -> str:
    low, high = wilson(sum(values), len(values))
    return f"{sum(values) / len(values):.0%} ({low * 100:.0f}–{high * 100:.0f})"


def _mean(values: Sequence[int]) -> str:
    return f"{statistics.mean(values):.0f} ± {Z * statistics.stdev(values) / math.sqrt(len(values)):.0f}"

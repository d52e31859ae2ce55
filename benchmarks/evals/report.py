"""Results as Markdown tables, with 95% intervals."""

import math
import statistics
from collections.abc import Sequence

from benchmarks.evals.evaluation import SAMPLE, Evaluation, Results

Z = statistics.NormalDist().inv_cdf(0.975)


def table(evaluation: Evaluation, results: Results) -> str:
    """Only rows that both arms have finished count, so the arms are compared on the same questions."""
    baseline, helped = (results.by_arm.get(arm, {}) for arm in evaluation.arms)
    rows = [row for row in baseline if row in helped]
    title = f"**{evaluation.name}**, n = {len(rows)}" + (f" of {SAMPLE} (unfinished)" if len(rows) < SAMPLE else "")
    if len(rows) < 2:
        return title
    lines = [title, "", f"| | {' | '.join(evaluation.arms)} | p |", "|---|---|---|---|"]
    for measure in evaluation.measures:
        first, second = ([arm[row][measure] for row in rows] for arm in (baseline, helped))
        if isinstance(first[0], bool):
            lines.append(f"| {measure} | {_share(first)} | {_share(second)} | {mcnemar(first, second):.2g} |")
        else:
            lines.append(f"| {measure} | {_mean(first)} | {_mean(second)} | |")
    return "\n".join(lines)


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

"""The table and the chart."""

import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.runtime.rows import CONTENDERS, PEERS, ROWS, Figure

Samples = dict[str, list[dict[str, float]]]

NAMES = {"sekisho": "Sekisho", "bare": "bare loop", "langchain": "LangChain"}
COLOURS = {"sekisho": "#c8402f", "bare": "#d0d4d9"}


class Line(NamedTuple):
    figure: Figure
    medians: dict[str, float]
    failed: list[str]
    baseline: float | None

    @property
    def ratio(self) -> float | None:
        peers = [value for name, value in self.medians.items() if name in PEERS]
        return min(peers) / self.medians["sekisho"] if peers and "sekisho" in self.medians else None

    @property
    def times_baseline(self) -> float | None:
        return self.medians["sekisho"] / self.baseline if self.baseline and "sekisho" in self.medians else None

    @property
    def comparison(self) -> str:
        if self.ratio:
            return self._against_peer(self.ratio)
        return f"{self.times_baseline:.1f} times {self.figure.baseline.words}" if self.times_baseline else ""

    @property
    def missed(self) -> str | None:
        """The target, if it is missed."""
        target, at_most = self.figure.target, self.figure.baseline and self.figure.baseline.at_most
        if self.ratio and target and self.ratio < target:
            return self._against_peer(target)
        if self.times_baseline and at_most and self.times_baseline > at_most:
            return f"{at_most} times at most"
        return None

    def shown(self, name: str) -> str:
        if (value := self.medians.get(name)) is None:
            return "FAILED" if name in self.failed else ""
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {self.figure.unit}"

    def _against_peer(self, ratio: float) -> str:
        return f"{1 / ratio:.0%} of the best peer's" if self.figure.measure == "memory" else f"{ratio:.1f} times less"


def lines(rows: dict[str, Samples]) -> list[Line]:
    def medians(key: str, figure: Figure) -> dict[str, float]:
        taken = {name: samples for name, samples in rows.get(key, {}).items() if samples}
        return {name: statistics.median(each[figure.measure] for each in samples) for name, samples in taken.items()}

    return [
        Line(
            figure,
            medians(key, figure),
            [name for name, taken in row.items() if not taken],
            figure.baseline and medians(figure.baseline.row, figure).get(figure.baseline.contender),
        )
        for key, row in rows.items()
        for figure in ROWS[key].figures
        if row
    ]


def table(found: list[Line]) -> str:
    names = [name for name in CONTENDERS if any(name in (*line.medians, *line.failed) for line in found)]
    cells = [["Work", *(NAMES.get(name, name) for name in names), "Sekisho against the best peer"]]
    cells += [[line.figure.title, *map(line.shown, names), line.comparison] for line in found]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def draw(found: list[Line], path: Path) -> None:
    """A panel for each figure in which Sekisho met a peer. Scales are linear and start at zero."""
    import matplotlib
    from matplotlib.figure import Figure as Chart

    panels = [line for line in found if line.ratio][:6] or [line for line in found if line.medians]
    matplotlib.rcParams.update({"font.size": 9, "svg.hashsalt": "runtime"})
    chart = Chart(figsize=(9, 1.9 * (height := (len(panels) + 1) // 2)), layout="constrained")
    for number, line in enumerate(panels, 1):
        axes, names = chart.add_subplot(height, 2, number), sorted(line.medians, key=line.medians.get, reverse=True)
        bars = axes.barh(
            [NAMES.get(name, name) for name in names],
            [line.medians[name] for name in names],
            color=[COLOURS.get(name, "#7d8996") for name in names],
        )
        axes.bar_label(bars, [line.shown(name) for name in names], padding=3)
        axes.set_title(line.figure.title, loc="left", fontweight="bold", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.2 * max(line.medians.values())))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    chart.savefig(path, metadata={"Date": None, "Creator": None})

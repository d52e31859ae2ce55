"""What is measured, of whom, and what Sekisho must reach."""

from typing import NamedTuple

from benchmarks.runtime.work import Job

PEERS = ("agno", "openai-agents", "pydantic-ai", "langchain")
CONTENDERS = ("sekisho", "bare", *PEERS)
_FRAMEWORKS = ("sekisho", *PEERS)


class Baseline(NamedTuple):
    """What a figure is compared with where no peer takes part. Sekisho's may be `at_most` so many times this."""

    row: str
    contender: str
    words: str
    at_most: float | None = None


class Figure(NamedTuple):
    """`measure` is a key of a sample. `target` is the least that the best peer's figure over Sekisho's may be."""

    title: str
    measure: str
    unit: str
    target: float | None = None
    baseline: Baseline | None = None


class Row(NamedTuple):
    job: Job
    figures: tuple[Figure, ...]
    contenders: tuple[str, ...] = CONTENDERS


def _cpu(what: str, target: float | None = None, baseline: Baseline | None = None) -> Figure:
    return Figure(f"CPU per step, {what}", "cpu_per_step", "ms", target, baseline)


def _bare(row: str, at_most: float | None = None) -> Baseline:
    return Baseline(row, "bare", "the bare loop's", at_most)


ROWS = {
    "plain": Row(Job(100, blocking=True), (_cpu("plain functions", 12),), _FRAMEWORKS),
    "plain-stream": Row(Job(100, blocking=True, stream=True), (_cpu("plain functions, streamed", 12),), _FRAMEWORKS),
    "100": Row(Job(100), (_cpu("async", 16),)),
    "start": Row(Job(2, warm=False), (Figure("Process start to first answer", "start", "s", 3.3),)),
    "crowd": Row(
        Job(3, runs=500, latency=0.2),
        (
            Figure("500 concurrent runs, time", "wall", "s", 5),
            Figure("500 concurrent runs, peak memory", "memory", "MB", 1 / 0.6),
        ),
    ),
    "400": Row(Job(400), (_cpu("async, 400 steps", 30),)),
    "stream": Row(Job(100, stream=True), (_cpu("async, streamed", 12),), _FRAMEWORKS),
    "responses": Row(Job(100, responses=True), (_cpu("async, Responses API"),), _FRAMEWORKS),
    "sqlite": Row(
        Job(100, journal=True),
        (
            _cpu("async, SQLite journal", baseline=Baseline("100", "sekisho", "that with no journal", 1.8)),
            Figure("Time per step, async, SQLite journal", "wall_per_step", "ms"),
        ),
        ("sekisho",),
    ),
    # A peer would need many minutes for either of these.
    "4000": Row(Job(4000), (_cpu("async, 4,000 steps", baseline=_bare("4000")),), ("sekisho", "bare")),
    "5000": Row(
        Job(3, runs=5000, latency=0.2),
        (
            Figure("5,000 concurrent runs, time", "wall", "s", baseline=_bare("5000", 1.7)),
            Figure("5,000 concurrent runs, peak memory", "memory", "MB", baseline=_bare("5000")),
        ),
        ("sekisho", "bare"),
    ),
}

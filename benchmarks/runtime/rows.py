"""What is measured, of whom, and what Sekisho must reach."""

from typing import NamedTuple

from benchmarks.runtime.work import Job

PEERS = ("agno", "openai-agents", "pydantic-ai", "langchain")
CONTENDERS = ("sekisho", "bare", *PEERS)
_FRAMEWORKS = ("sekisho", *PEERS)


class Figure(NamedTuple):
    """`measure` is a key of a sample. `target` is the least that the best peer's figure over Sekisho's may be."""

    title: str
    measure: str
    unit: str
    target: float | None = None


class Row(NamedTuple):
    job: Job
    figures: tuple[Figure, ...]
    contenders: tuple[str, ...] = CONTENDERS


def _cpu(what: str, target: float | None = None) -> Figure:
    return Figure(f"CPU per step, {what}", "cpu_per_step", "ms", target)


def _crowd(runs: int, time: float | None = None, memory: float | None = None) -> tuple[Figure, ...]:
    what = f"{runs:,} concurrent runs"
    return Figure(f"{what}, time", "wall", "s", time), Figure(f"{what}, peak memory", "memory", "MB", memory)


ROWS = {
    "start": Row(Job(2, warm=False), (Figure("Process start to first answer", "start", "s", 3),)),
    "100": Row(Job(100), (_cpu("100 steps", 10),)),
    "400": Row(Job(400), (_cpu("400 steps", 15),)),
    "crowd": Row(Job(3, runs=500, latency=0.2), _crowd(500, time=5, memory=1 / 0.6)),
    "stream": Row(Job(100, stream=True), (_cpu("100 steps, streamed"),), _FRAMEWORKS),
    "responses": Row(Job(100, responses=True), (_cpu("100 steps, Responses"),), _FRAMEWORKS),
    "blocking": Row(Job(100, blocking=True), (_cpu("100 steps, blocking functions"),), _FRAMEWORKS),
    "sqlite": Row(
        Job(100, journal=True),
        (_cpu("100 steps, SQLite journal"), Figure("Time per step, 100 steps, SQLite journal", "wall_per_step", "ms")),
        ("sekisho",),
    ),
    # A peer would need many minutes for either of these.
    "4000": Row(Job(4000), (_cpu("4,000 steps"),), ("sekisho", "bare")),
    "5000": Row(Job(3, runs=5000, latency=0.2), _crowd(5000), ("sekisho", "bare")),
}

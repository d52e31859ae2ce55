"""The observer, which knows where each run begins and ends."""

import threading

from opentelemetry import trace

from sekisho import forks
from sekisho import transcript as t
from sekisho.otel.spans import RunTrace, current_task

MAX_REMEMBERED = 10_000


class Tracing:
    """An observer that traces runs: `Agent(..., observers=[Tracing()])`. One serves any number of agents and threads.

    Args:
        provider: Where spans go. Left out, the global tracer provider.
        content: Also record prompts, replies, arguments, results, who answered, and the words of verdicts and errors.
    """

    def __init__(self, provider: trace.TracerProvider | None = None, *, content: bool = False) -> None:
        self._tracer, self._content = trace.get_tracer("sekisho", tracer_provider=provider), content
        self._live: dict[str, RunTrace] = {}
        self._resumable: dict[str, tuple[str, trace.SpanContext]] = {}
        self._lock = forks.PerProcess(threading.Lock)

    def __call__(self, run_id: str, entry: t.Entry) -> None:
        if isinstance(entry, t.Started | t.Resumed) and not entry.parent:
            self._begin(run_id, entry)
        elif run := self._live.get(run_id):
            if isinstance(entry, t.Finished) and not entry.parent:
                self._end(run_id, entry)
            else:
                run.add(entry)
        elif isinstance(entry, t.Decision):
            RunTrace(self._tracer, self._content, run_id, None).add_late(entry)

    def _begin(self, run_id: str, entry: t.Started | t.Resumed) -> None:
        self._abandon(run_id)
        with self._lock.get():
            name, earlier = self._resumable.pop(run_id, ("", None))
        run = self._live[run_id] = RunTrace(self._tracer, self._content, run_id, current_task())
        run.begin_agent(entry, name, [trace.Link(earlier)] if earlier else [])
        if run.task:  # A run whose end is never announced must not be held for ever.
            run.on_task_done = lambda _: self._abandon(run_id)
            run.task.add_done_callback(run.on_task_done)

    def _abandon(self, run_id: str) -> None:
        if run_id in self._live:
            self._end(run_id, t.Finished("cancelled"))

    def _end(self, run_id: str, entry: t.Finished) -> None:
        run = self._live.pop(run_id)
        if run.task:
            run.task.remove_done_callback(run.on_task_done)
        if entry.status in ("paused", "cancelled", "failed"):
            with self._lock.get():
                self._resumable[run_id] = run.agents[""].name, run.agents[""].span.get_span_context()
                if len(self._resumable) > MAX_REMEMBERED:
                    del self._resumable[next(iter(self._resumable))]
        run.add(entry)

"""The script that holds a loaded model and generates text: `worker.py FOLDER TOKENS_TO_KEEP`.

Each line of stdin is a job, `{"id", "prompt", ...}`, or the cancellation of one, `{"id"}`. Each line of stdout is an
`id` with the prompt's `size`, a token's `text`, the `finish` or an `error`. The process ends when stdin does.
"""

import itertools
import json
import math
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# On a CPU the engine keeps what it has read of every request, in blocks, and never lets go. When it holds as many
# tokens as it may, the process ends with the code FULL, and another takes the jobs that wait.
BLOCK = 512
FULL = 75
TOGETHER = 4

Job = dict[str, Any]


class ModelProcess:
    """Does one prompt at a time. The engine would copy its whole cache at each token to take turns between two."""

    def __init__(self, folder: Path, may_keep: int) -> None:
        self._replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)  # Whatever the engine prints must stay out of the replies.
        import mistralrs

        self._request: Any = mistralrs.ChatCompletionRequest
        self._runner: Any = mistralrs.Runner(
            mistralrs.Which.Plain(model_id=str(folder), from_uqff=sorted(map(str, folder.glob("*.uqff")))),  # type: ignore[arg-type]
            jinja_explicit=str(Path(__file__).with_name("verbatim.jinja")),
            token_source="none",
        )
        self._kept, self._may_keep = 0, may_keep
        self._wanted: dict[int, Job] = {}
        self._changed = threading.Condition()

    def serve(self) -> None:
        threading.Thread(target=self._work, daemon=True).start()
        for line in sys.stdin:
            job = json.loads(line)
            with self._changed:
                if "prompt" in job:
                    self._wanted[job["id"]] = job
                    self._changed.notify()
                else:
                    self._wanted.pop(job["id"], None)

    def _work(self) -> None:
        while self._kept < self._may_keep:
            jobs = self._next()
            try:
                self._generate(jobs)
            except BaseException as error:  # A panic in the engine is no Exception.
                for job in jobs:
                    self._send(job, error=str(error) or repr(error))
            with self._changed:
                for job in jobs:
                    self._wanted.pop(job["id"], None)
        os._exit(FULL)

    def _next(self) -> list[Job]:
        """The oldest job, and those that wait with the same prompt."""
        with self._changed:
            self._changed.wait_for(lambda: self._wanted)
            oldest = next(iter(self._wanted.values()))
            return [job for job in self._wanted.values() if job["prompt"] == oldest["prompt"]][:TOGETHER]

    def _generate(self, jobs: list[Job]) -> None:
        first = jobs[0]
        size = len(self._runner.tokenize_text(first["prompt"], False, None))
        for job in jobs:
            self._send(job, size=size)
        if size >= first["window"]:
            return
        if len(jobs) > 1:  # Read the prompt once. The engine reuses what it has read only if something is left to read.
            start = {"prompt": first["prompt"][:-1], "max_tokens": 1, "grammar": None}
            list(self._chunks(first | start, size))
        # Each has its first token before the next is sent: the engine fails to read two prompts of one length at once.
        for _ in itertools.zip_longest(*(self._relay(job, size) for job in jobs)):
            pass

    def _relay(self, job: Job, size: int) -> Iterator[None]:
        """Pass on one token at each turn."""
        try:
            for chunk in self._chunks(job, size):
                if job["id"] not in self._wanted:
                    return  # The engine stops generating for a stream that is dropped.
                choice = chunk.choices[0]
                self._send(job, text=choice.delta.content or "")
                if choice.finish_reason:
                    self._send(job, finish=choice.finish_reason, tokens=chunk.usage.completion_tokens)
                yield
        except ValueError as error:  # Such as a grammar that does not compile, which is this job's alone.
            self._send(job, error=str(error))

    def _chunks(self, job: Job, size: int) -> Iterator[Any]:
        request = self._request(
            model="default",
            messages=[{"role": "user", "content": job["prompt"]}],
            stream=True,
            max_tokens=min(job["max_tokens"], job["window"] - size),
            temperature=job["temperature"],
            top_k=40 if job["temperature"] else 1,
            grammar=job["grammar"],
            grammar_type=job["grammar"] and "lark",
        )
        for chunk in self._runner.send_chat_completion_request(request):
            if chunk.choices[0].finish_reason:
                self._kept += math.ceil((size + chunk.usage.completion_tokens) / BLOCK) * BLOCK
            yield chunk

    def _send(self, job: Job, **fields: object) -> None:
        print(json.dumps({"id": job["id"], **fields}), file=self._replies, flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C cancels a reply. The model stays loaded.
    ModelProcess(Path(sys.argv[1]), int(sys.argv[2])).serve()
    os._exit(0)  # Without waiting for the engine's threads.

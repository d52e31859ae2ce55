"""The script that holds a loaded model and generates text. It imports nothing from Sekisho.

Each line of stdin is a job, `{"id", "prompt", ...}`, or the cancellation of one, `{"id"}`. Each line of stdout is an
`id` with the prompt's `size`, a token's `text`, the `finish` or an `error`. The process ends when stdin does.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SEQUENCES = 8  # Generated at once. Further jobs wait.


class Worker:
    def __init__(self, folder: Path) -> None:
        self._replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)  # Whatever the engine prints must stay out of the replies.
        import mistralrs

        self._request: Any = mistralrs.ChatCompletionRequest
        self._runner: Any = mistralrs.Runner(
            mistralrs.Which.Plain(model_id=str(folder), from_uqff=sorted(map(str, folder.glob("*.uqff")))),  # type: ignore[arg-type]
            jinja_explicit=str(folder / "verbatim.jinja"),
            max_seqs=SEQUENCES,
            prefix_cache_n=SEQUENCES,
            token_source="none",
        )
        self._wanted: set[int] = set()
        self._slots = threading.Semaphore(SEQUENCES)
        self._reading = threading.Lock()
        self._writing = threading.Lock()

    def serve(self) -> None:
        for line in sys.stdin:
            job = json.loads(line)
            if "prompt" in job:
                self._wanted.add(job["id"])
                threading.Thread(target=self._run, args=(job,), daemon=True).start()
            else:
                self._wanted.discard(job["id"])

    def _run(self, job: dict[str, Any]) -> None:
        try:
            with self._slots:
                for chunk in self._chunks(job):
                    choice = chunk.choices[0]
                    self._send(job, text=choice.delta.content or _marker(choice, job["markers"]))
                    if choice.finish_reason:
                        self._send(job, finish=choice.finish_reason, tokens=chunk.usage.completion_tokens)
        except BaseException as error:  # A panic in the engine is no Exception.
            self._send(job, error=str(error) or repr(error))
        finally:
            self._wanted.discard(job["id"])

    def _chunks(self, job: dict[str, Any]) -> Iterator[Any]:
        """The job's chunks, while it is wanted. The engine stops generating for a stream that is dropped."""
        with self._reading:  # On a CPU, the engine fails if it reads two prompts of one length together.
            if job["id"] not in self._wanted:
                return
            size = len(self._runner.tokenize_text(job["prompt"], False, None))
            self._send(job, size=size)
            if size >= job["window"]:
                return
            request = self._request(
                model="default",
                messages=[{"role": "user", "content": job["prompt"]}],
                stream=True,
                max_tokens=min(job["max_tokens"], job["window"] - size),
                temperature=job["temperature"],
                top_k=40 if job["temperature"] else 1,
                grammar=job["grammar"],
                grammar_type=job["grammar"] and "lark",
                logprobs=bool(job["markers"]),
                top_logprobs=1,
            )
            stream = self._runner.send_chat_completion_request(request)
            chunk = next(stream, None)
        while chunk is not None and job["id"] in self._wanted:
            yield chunk
            chunk = next(stream, None)

    def _send(self, job: dict[str, Any], **fields: object) -> None:
        with self._writing:
            print(json.dumps({"id": job["id"], **fields}), file=self._replies, flush=True)


def _marker(choice: Any, markers: list[str]) -> str:
    """The engine leaves control tokens out of the text. Those that mark a call are read from the log-probabilities."""
    token = bytes(choice.logprobs.bytes or b"").decode(errors="replace") if choice.logprobs else ""
    return token if token in markers else ""


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C cancels a reply. The model stays loaded.
    Worker(Path(sys.argv[1])).serve()
    os._exit(0)  # Without waiting for the engine's threads.

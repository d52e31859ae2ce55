"""The embedded model's prompts, grammar and reading of replies, with a llama.cpp server doing the arithmetic.

The server decodes many different prompts in one batch, which the embedded engine cannot do on a CPU.
"""

import asyncio
import weakref
from collections.abc import Callable
from typing import Any

import aiohttp

from sekisho.models import Local
from sekisho.models.local import model, weights
from sekisho.models.local.engine import End, Job

_reading: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


class Served(Local):
    """`url` names a server that holds the same model, and was built with llguidance."""

    def __init__(self, url: str, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self._url = url
        self._loaded = model._Loaded(weights.quantised(self._source, self._quantization))
        self._loaded.engine = self

    async def generate(self, job: Job, take: Callable[[str], bool]) -> End:
        request = {
            "prompt": job.prompt,
            "n_predict": job.max_tokens,
            "temperature": job.temperature,
            "grammar": f"%llguidance {{}}\n{job.grammar}" if job.grammar else "",
        }
        async with (
            _reading.setdefault(job.prompt, asyncio.Lock()),  # So that the second arm finds the prompt already read.
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), raise_for_status=True) as session,
            session.post(f"{self._url}/completion", json=request) as response,
        ):
            reply = await response.json()
        take(reply["content"])
        return End(reply["tokens_evaluated"], reply["tokens_predicted"], cut_off=reply["stop_type"] == "limit")

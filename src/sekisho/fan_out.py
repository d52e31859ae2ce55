"""Many runs at once, on one budget."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from sekisho.errors import DefinitionError
from sekisho.result import Result
from sekisho.run.start import NewRun

Prompts = Iterable[str | Mapping[str, Any]]
Outcome = Result[Any] | Exception


async def fan_out(
    run: Callable[[NewRun], Awaitable[Result[Any]]],
    prompts: Prompts,
    shared: dict[str, Any],
    concurrency: int,
    on_result: Callable[[int, Outcome], object] | None,
) -> list[Outcome]:
    if concurrency < 1 or isinstance(prompts, str | Mapping):
        raise DefinitionError("map takes a list of prompts, and a concurrency of 1 or more.")
    waiting = enumerate(prompts)
    outcomes: dict[int, Outcome] = {}

    async def work() -> None:
        for index, item in waiting:
            try:
                outcomes[index] = await run(_request(item, shared))
            except Exception as error:
                outcomes[index] = error
            if on_result:
                on_result(index, outcomes[index])

    async with asyncio.TaskGroup() as workers:
        for _ in range(concurrency):
            workers.create_task(work())
    return [outcomes[index] for index in range(len(outcomes))]


def _request(item: str | Mapping[str, Any], shared: dict[str, Any]) -> NewRun:
    own: dict[str, Any] = dict(item) if isinstance(item, Mapping) else {"prompt": item}
    if "prompt" not in own or own.keys() - NewRun.__dataclass_fields__.keys():
        names = ", ".join(NewRun.__dataclass_fields__)
        raise DefinitionError(f"An item of map needs a prompt and can have: {names}. It has: {', '.join(own)}.")
    own["metadata"] = {**(shared["metadata"] or {}), **(own.get("metadata") or {})}
    return NewRun(**shared | own)

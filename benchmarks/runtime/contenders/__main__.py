"""One contender doing one job, in a process of its own. It prints what it measured, as a line of JSON."""

import asyncio
import gc
import importlib
import json
import sys
import time

from benchmarks.runtime import work


def peak_megabytes() -> float:
    """Not `ru_maxrss`, which starts from the size of the parent process."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


async def measure(module, url: str, job: work.Job) -> None:
    ask = module.build(url, job)
    if job.warm:
        await ask(work.prompt(job.runs, 2))
        gc.collect()  # Or the first sweep of all that was imported falls, by chance, on some contenders' steps.
    wall, cpu = time.perf_counter(), time.process_time()
    answers = await asyncio.gather(*(ask(work.prompt(run, job.steps)) for run in range(job.runs)))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    if wrong := [answer for answer in answers if not str(answer).endswith(work.ANSWER)]:
        sys.exit(f"A run answered {wrong[0]!r}.")
    print(json.dumps({"wall": wall, "cpu": cpu, "memory": peak_megabytes()}), flush=True)


if __name__ == "__main__":
    name, url, job = sys.argv[1:]
    module = importlib.import_module(f"benchmarks.runtime.contenders.{name.replace('-', '_')}")
    asyncio.run(measure(module, url, work.Job(*json.loads(job))))

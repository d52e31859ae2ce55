"""Simulated time and seeded randomness, for all that the runtime reads."""

import asyncio
import contextlib
import itertools
import logging
import os
import random
import secrets
import selectors
import time

import looptime
import pytest

from sekisho.tools import arguments

EPOCH = 1_800_000_000


class IdleSelector(selectors.SelectSelector):
    """Nothing here does I/O, so the loop is spared a system call in each of its turns."""

    def select(self, timeout=None):
        return [] if timeout == 0 else super().select(timeout)


class SimulatedLoop(looptime.LoopTimeEventLoop, asyncio.SelectorEventLoop):
    def __init__(self, **options):
        super().__init__(IdleSelector(), **options)
        self._clock_resolution = 1e-7  # After 194 days a nanosecond is lost in rounding, and no timer would fire.


def run_simulated(seed, coroutine):
    with asyncio.Runner(loop_factory=lambda: SimulatedLoop(start=0, noop_cycles=0)) as runner:
        loop, ticks, randomness = runner.get_loop(), itertools.count(), random.Random(seed)
        with pytest.MonkeyPatch.context() as patch, _without_logging():
            patch.setattr(time, "monotonic", loop.time)
            # As on a real machine, no two entries get the same time.
            patch.setattr(time, "time", lambda: EPOCH + loop.time() + next(ticks) * 1e-6)
            patch.setattr(secrets, "token_bytes", lambda count=32: randomness.randbytes(count))
            patch.setattr(os, "urandom", randomness.randbytes)
            # Simulated time would run on while a real thread read an export, by as much as that thread was late.
            patch.setattr("sekisho.journal.base.in_thread", _at_once)
            patch.setattr(arguments, "_build", _build_once)
            return loop.run_until_complete(coroutine)


async def _at_once(function, *args):
    return function(*args)


def _build_once(tool, parameters, build=arguments._build, built={}):  # noqa: B006
    """Each process defines its tools anew, and pydantic would work out the same few schemas for each."""
    if (key := (tool, repr(parameters))) not in built:
        built[key] = build(tool, parameters)
    return built[key]


@contextlib.contextmanager
def _without_logging():
    """Rules and tools fail on purpose here, and each failure would be logged with its traceback."""
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)

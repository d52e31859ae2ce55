"""Runs on many machines: the journal holds each run, and Temporal makes sure that a worker carries it out."""

from sekisho.errors import require

require("temporalio", "temporal")

from sekisho.distributed.client import Client  # noqa: E402
from sekisho.distributed.worker import Worker  # noqa: E402

__all__ = ["Client", "Worker"]

"""Whether this machine has the memory and the disk for a model."""

import contextlib
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from sekisho.errors import require
from sekisho.models.errors import ModelError

BITS_PER_WEIGHT = {"Q4K": 4.8, "Q5K": 5.8, "Q6K": 6.8, "Q8_0": 8.5}
SMALLER = "name a smaller model or quantization, or use a hosted model."

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By a cgroup's controllers (version 2 names none): its limit's file, and the statistic of what cannot be reclaimed.
_MEMORY_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def memory_to_run(quantised_bytes: float) -> float:
    """The engine holds the weights, and a copy of them that is packed for the CPU's kernels."""
    return 2.5 * quantised_bytes + 0.5e9


def check_memory(needed: float) -> None:
    if needed > (free := free_memory()):
        raise ModelError(f"it needs about {size(needed)} of memory, and {size(free)} is free. Free some, {SMALLER}")


def check_disk(needs: Sequence[tuple[Path, float]]) -> None:
    """Each need is a folder that exists, and the bytes to be written under it."""
    by_device: Counter[int] = Counter()
    for folder, needed in needs:
        device = folder.stat().st_dev
        by_device[device] += round(needed)
        if by_device[device] > (free := shutil.disk_usage(folder).free):
            raise ModelError(
                f"it needs about {size(by_device[device])} on the disk of {folder}, and {size(free)} is free. "
                f"Free some, set HF_HOME and XDG_CACHE_HOME to folders on another disk, {SMALLER}"
            )


def free_memory() -> int:
    psutil = require("psutil", "local")
    if sys.platform != "linux":  # Other systems grow their swap as it is needed.
        return int(psutil.virtual_memory().total)
    return min([int(psutil.virtual_memory().available + psutil.swap_memory().free), *_free_in_cgroups()])


def _free_in_cgroups() -> Iterator[int]:
    """What is left under the limit of this process's cgroup, as in a container, and of each one above it."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _MEMORY_FILES:
            continue
        limit, statistic = _MEMORY_FILES[controllers]
        own = Path(path.lstrip("/"))
        for group in (_CGROUPS / controllers / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # It is not mounted here, or has no limit.
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))[statistic]
                yield max(0, int((group / limit).read_text()) - int(used))


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB"

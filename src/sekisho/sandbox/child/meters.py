"""What a family of processes uses in all. An rlimit sees one process or one file, and root escapes some."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator

from .plan import SandboxPlan

MAX_FILES = 200_000


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:  # the process has gone
        return b""


def _list(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _kilobytes(text: bytes, fields: bytes) -> int:
    rows = (text.partition(b"\n%b:" % field)[2].partition(b"kB")[0] for field in fields.split(b"|"))
    return 1024 * sum(int(row) for row in rows if row)


def descendants(at_most: int) -> list[int]:
    found: list[int] = []
    parents = ["self"]
    while parents and len(found) < at_most:
        parent = parents.pop()
        for thread in _list(f"/proc/{parent}/task"):
            children = _read(f"/proc/{parent}/task/{thread}/children").decode().split()
            parents += children
            found += map(int, children)
    return found


def activity(family: list[int]) -> tuple[int, int]:
    """The family's threads, and the clock ticks that it has used."""
    rows = [fields for pid in family if (fields := _read(f"/proc/{pid}/stat").rpartition(b")")[2].split())]
    return sum(int(row[17]) for row in rows), sum(int(ticks) for row in rows for ticks in row[11:15])


def resident(pid: int | str) -> int:
    return _kilobytes(_read(f"/proc/{pid}/status"), b"RssAnon|RssShmem|VmSwap")


def data_segment(pid: int | str = "self") -> int:
    return _kilobytes(_read(f"/proc/{pid}/status"), b"VmData")


def memory_exceeds(family: list[int], limit: int) -> bool:
    if sum(map(resident, family)) <= limit:
        return False
    # That sum counts a page once for each process that shares it. The exact figure is slow, so it comes second.
    shares = (_kilobytes(_read(f"/proc/{pid}/smaps_rollup"), b"Pss_Anon|Pss_Shmem|SwapPss") for pid in family)
    return sum(share or resident(pid) for pid, share in zip(family, shares)) > limit


def _size(status: os.stat_result) -> int:
    return status.st_blocks * 512 if hasattr(status, "st_blocks") else status.st_size


class DiskMeter:
    """What was written since the start. The folders are walked only once their file system has lost enough room."""

    def __init__(self, plan: SandboxPlan) -> None:
        self._paths, self._limit, self._started = plan.write, plan.disk, plan.started
        self._volumes = list({os.stat(path).st_dev: path for path in plan.write}.values())
        self._most_free = self._free()
        self._headroom = 1.0

    def _free(self) -> float:
        """Free room as a multiple of the limit, in which files count as well as bytes."""
        total = 0.0
        for path in self._volumes:
            with contextlib.suppress(OSError):
                total += shutil.disk_usage(path).free / self._limit
                total += os.statvfs(path).f_ffree / MAX_FILES if hasattr(os, "statvfs") else 0
        return total

    def exceeded(self, family: list[int]) -> bool:
        free = self._free()
        self._most_free = max(self._most_free, free)
        if self._most_free - free < self._headroom:
            return False
        sizes = {(each.st_dev, each.st_ino): _size(each) for each in self._written(family)}
        used = max(sum(sizes.values()) / self._limit, len(sizes) / MAX_FILES)
        self._most_free, self._headroom = free, max(1 - used, 0.05)
        return used > 1

    def _changed_since_start(self, status: os.stat_result) -> bool:
        changed = max(status.st_ctime, status.st_mtime)
        rounding = 2 if changed.is_integer() else 0  # some file systems round times down, by up to two seconds
        return changed + rounding >= self._started

    def _written(self, family: list[int]) -> Iterator[os.stat_result]:
        pending = list(self._paths)
        while pending:
            path = pending.pop()
            with contextlib.suppress(OSError):
                if self._changed_since_start(status := os.lstat(path)):
                    yield status
                if not os.path.islink(path):
                    pending += (os.path.join(path, name) for name in _list(path))
        for pid in family:
            for name in _list(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if (status := os.stat(f"/proc/{pid}/fd/{name}")).st_nlink == 0:  # deleted, but still open
                        yield status


def fingerprint(path: str) -> str:
    """This changes when the path is replaced. An inode's number alone is soon used again."""
    try:
        status = os.lstat(path)
    except OSError:
        return ""
    return f"{status.st_ino}:{0 if stat.S_ISDIR(status.st_mode) else status.st_ctime_ns}"


def unpinned(pins: dict[str, str]) -> bool:
    """When the host replaces a read-only path, as `git config` does, the kernel drops the mount that protected it."""
    return any(fingerprint(path) != was for path, was in pins.items())

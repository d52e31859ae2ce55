"""Making a fork harmless to both sides.

A forked child has a copy of every object and descriptor, and none of the threads. One rule covers it: the child leaves
what it inherited alone, and makes its own. So whatever holds a thread, a lock, a connection or a process is kept in a
`PerProcess`, its descriptors are marked with `close_on_fork`, and its clean-up is wrapped in `in_this_process`.
"""

import contextlib
import logging  # noqa: F401 - its fork hook must be older than ours, since `make` may log while a fork waits
import os
import subprocess
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


F = TypeVar("F", bound=_HasDescriptor)

_forking = threading.RLock()
_files: weakref.WeakSet[_HasDescriptor] = weakref.WeakSet()
_made: "weakref.WeakSet[PerProcess[object]]" = weakref.WeakSet()


class PerProcess(Generic[T]):
    """A value that each process makes for itself, at its first use. `make` must be quick, since forks wait for it.

    In a child, `disown` is given the parent's value, which is then neither used nor finalised.
    """

    def __init__(self, make: Callable[[], T], disown: Callable[[T], None] | None = None) -> None:
        self._make, self._disown = make, disown
        self._owner: int | None = None

    def get(self) -> T:
        if self._owner != os.getpid():
            with _forking:
                if self._owner != os.getpid():
                    self._value = self._make()
                    self._owner = os.getpid()
                    _made.add(self)  # type: ignore[arg-type]
        return self._value

    def _abandon(self) -> None:
        import ctypes

        # The reference is never given back, not even at exit. A finaliser would act on what the parent still uses.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._value))
        self._owner = None
        if self._disown:
            self._disown(self._value)


def postponed() -> contextlib.AbstractContextManager[object]:
    """Other threads' forks wait for this block, so that none falls between opening a descriptor and marking it."""
    return _forking


def close_on_fork(file: F) -> F:
    """Keep a socket or pipe from children. While one held it open, the far end would not learn that we had gone."""
    with _forking:
        _files.add(file)
    return file


def popen(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start a process whose pipes are closed on fork."""
    with _forking:
        process = subprocess.Popen(command, **options)
        _files.update(filter(None, (process.stdin, process.stdout, process.stderr)))
    return process


def in_this_process(clean_up: Callable[[], object]) -> Callable[[], object]:
    """For `atexit` and `weakref.finalize`, which a child inherits."""
    owner = os.getpid()
    return lambda: clean_up() if os.getpid() == owner else None


def disconnect(descriptor: int) -> None:
    """Close a descriptor but keep its number taken, since an inherited object may yet write to it or close it."""
    with open(os.devnull, "r+b", buffering=0) as nothing:
        os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _after_fork_in_child() -> None:
    global _forking
    _forking = threading.RLock()
    files, made = list(_files), list(_made)
    _files.clear()
    _made.clear()
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # It was closed already.
            disconnect(file.fileno())
    for each in made:
        each._abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _forking.acquire(),
        after_in_parent=lambda: _forking.release(),
        after_in_child=_after_fork_in_child,
    )

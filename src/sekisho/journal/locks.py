"""Locks on single bytes of an empty file. One descriptor holds any number, and they end with the process."""

import os
import sys
import threading

if sys.platform == "win32":
    import msvcrt

    def _set(descriptor: int, byte: int, *, locked: bool) -> None:
        os.lseek(descriptor, byte, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _set(descriptor: int, byte: int, *, locked: bool) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN, 1, byte)


# POSIX locks belong to a process, and closing any descriptor of a file drops them all. So the process has one
# descriptor for each file, and keeps track of the bytes that it has locked.
_files: dict[str, tuple[int, set[int]]] = {}
_mutex = threading.Lock()


def acquire(path: str, byte: int) -> bool:
    with _mutex:
        if path not in _files:
            _files[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600), set()
        descriptor, held = _files[path]
        try:
            if byte in held:
                return False
            _set(descriptor, byte, locked=True)
            held.add(byte)
            return True
        except (BlockingIOError, PermissionError):
            return False
        finally:
            _close_if_unused(path)


def release(path: str, byte: int) -> None:
    with _mutex:
        descriptor, held = _files[path]
        held.remove(byte)
        _set(descriptor, byte, locked=False)
        _close_if_unused(path)


def forget() -> None:
    """Close the descriptors in a forked child, which inherits them but not their locks."""
    while _files:
        os.close(_files.popitem()[1][0])


def _close_if_unused(path: str) -> None:
    if not _files[path][1]:
        os.close(_files.pop(path)[0])

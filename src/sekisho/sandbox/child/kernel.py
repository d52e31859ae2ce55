"""The few system calls that the standard library lacks.

A Python that was built against an old libc, as conda's is, also lacks `os.memfd_create` and `os.pidfd_open`.
"""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import struct

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
_locked_libc = ctypes.PyDLL(None, use_errno=True)  # its calls keep the interpreter's lock

MFD_CLOEXEC = 1
PR_SET_PDEATHSIG = 1
PR_SET_SECCOMP = 22
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38


@functools.cache
def libseccomp() -> ctypes.CDLL:
    return ctypes.CDLL("libseccomp.so.2")


@functools.cache
def number(name: str) -> int:
    """A system call's number on this architecture; negative where it has none."""
    return int(libseccomp().seccomp_syscall_resolve_name(name.encode()))


def syscall(name: str, *arguments: int | str | bytes | None) -> int:
    # Variadic arguments are not widened for us, and the kernel reads whole registers.
    encoded = (os.fsencode(each) if isinstance(each, str) else each for each in arguments)
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in encoded]
    result: int = libc.syscall(ctypes.c_long(number(name)), *widened)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}", *[each for each in arguments if isinstance(each, str)][:1])
    return result


def prctl(option: int, first: int, second: int | bytes = 0) -> None:
    syscall("prctl", option, first, second, 0, 0)


def bare_fork() -> int:
    """Fork without the hooks of Python's libraries, which copy pages that a warden has no use for.

    This is sound only in a process with one Python thread, whose child runs no program.
    """
    pid: int = _locked_libc.fork()
    if pid < 0:
        raise OSError(code := ctypes.get_errno(), f"fork: {os.strerror(code)}")
    return pid


def bare_clone(flags: int) -> int:
    """Fork straight into new namespaces. Not even libc's hooks run, so the process must have no other thread."""
    arguments = struct.pack("8Q", flags, 0, 0, 0, signal.SIGCHLD, 0, 0, 0)
    pid: int = _locked_libc.syscall(ctypes.c_long(number("clone3")), arguments, ctypes.c_long(len(arguments)))
    if pid < 0:
        raise OSError(code := ctypes.get_errno(), f"clone3: {os.strerror(code)}")
    return pid


def drop_capabilities() -> None:
    """Give up every capability for good: without new privileges, not even root regains them on exec."""
    version_3 = 0x20080522
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    syscall("capset", bytes((ctypes.c_uint32 * 2)(version_3, 0)), bytes(24))


def write(path: str, text: str, flags: int = 0) -> None:
    descriptor = os.open(path, os.O_WRONLY | flags)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)

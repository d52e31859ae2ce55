"""The system call allowlist.

A call that is not named here fails with ENOSYS, so a kernel newer than this file adds nothing, and C libraries fall
back to older calls (clone3 to clone, whose flags a filter can read).
"""

import ctypes
import errno
import fcntl
import functools
import os
import socket
import struct
import termios

from .kernel import MFD_CLOEXEC, PR_SET_SECCOMP, libseccomp, number, prctl, syscall
from .plan import SIGNALS, TRUNCATION, ConfinementProfile

ALWAYS = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 close close_range lseek dup dup2 dup3
    pipe pipe2 sendfile splice tee copy_file_range flock fsync fdatasync sync_file_range ftruncate fadvise64 fcntl
    ioctl readahead creat stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink
    readlinkat getdents getdents64 getcwd chdir fchdir mkdir mkdirat rmdir rename renameat renameat2 link linkat
    symlink symlinkat unlink unlinkat mknod mknodat umask getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
    mmap munmap mremap mprotect madvise msync mincore brk membarrier pkey_alloc pkey_free pkey_mprotect
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 eventfd
    eventfd2 signalfd signalfd4 timerfd_create timerfd_settime timerfd_gettime
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack pause alarm
    getitimer setitimer timer_create timer_settime timer_gettime timer_getoverrun timer_delete restart_syscall
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times
    futex futex_waitv set_robust_list set_tid_address rseq arch_prctl prctl execve execveat exit exit_group wait4 waitid
    getpid getppid gettid getuid geteuid getgid getegid getresuid getresgid getgroups getpgid getpgrp getsid setsid
    setpgid setuid setgid setreuid setregid setresuid setresgid setfsuid setfsgid capget pidfd_open
    getrlimit setrlimit getrusage getpriority getcpu getrandom sysinfo uname sched_yield sched_getaffinity
    sched_getparam sched_getscheduler sched_getattr sched_get_priority_min sched_get_priority_max
    connect bind listen accept accept4 shutdown getsockname getpeername getsockopt setsockopt
    sendto recvfrom sendmsg recvmsg sendmmsg recvmmsg
    landlock_create_ruleset landlock_add_rule landlock_restrict_self
"""
# Landlock does not cover these. Read-only mounts do, where there are namespaces.
METADATA = """
    chmod fchmod fchmodat chown fchown lchown fchownat utime utimes futimesat utimensat
    setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr
"""
# These take the target process as their first argument.
SIGNALLING = "kill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
TUNING = "prlimit64 sched_setaffinity"

ALLOW, ERRNO = 0x7FFF0000, 0x00050000
PRETEND, REFUSE = ERRNO | 0, ERRNO | errno.EPERM
MASKED_EQUAL, INT = 7, 0xFFFFFFFF
CLONE_THREAD, CLONE_NAMESPACES = 0x00010000, 0x7E020000
F_SETOWN_EX, FIOSETOWN, SIOCSPGRP = 15, 0x8901, 0x8902


class ArgumentMatch(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


def argument(index: int, value: int, mask: int = INT) -> ArgumentMatch:
    return ArgumentMatch(index, MASKED_EQUAL, mask, value)


class SeccompFilter:
    def __init__(self, default: int) -> None:
        libseccomp().seccomp_init.restype = ctypes.c_void_p
        self._context = ctypes.c_void_p(libseccomp().seccomp_init(ctypes.c_uint32(default)))

    def add(self, action: int, names: str, *matches: ArgumentMatch) -> None:
        array = (ArgumentMatch * len(matches))(*matches)
        for name in names.split():
            if (call := number(name)) >= 0:  # ARM lacks the older calls
                _check(
                    libseccomp().seccomp_rule_add_array(self._context, ctypes.c_uint32(action), call, len(array), array)
                )

    def compile(self) -> bytes:
        with open(syscall("memfd_create", "filter", MFD_CLOEXEC), "rb") as program:
            _check(libseccomp().seccomp_export_bpf(self._context, program.fileno()))
            libseccomp().seccomp_release(self._context)
            program.seek(0)
            return program.read()


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, f"libseccomp: {os.strerror(-result)}")


@functools.cache
def allowlist(profile: ConfinementProfile) -> bytes:
    """Compiling takes milliseconds, so the fork server does it once for each profile."""
    rules = SeccompFilter(ERRNO | errno.ENOSYS)
    rules.add(ALLOW, ALWAYS + SIGNALLING)
    _processes(rules, profile)
    _files(rules, profile)
    _sockets(rules, profile)
    return rules.compile()


def _processes(rules: SeccompFilter, profile: ConfinementProfile) -> None:
    if profile.fork:
        rules.add(ALLOW, "fork vfork")
        rules.add(ALLOW, "clone", argument(0, 0, CLONE_NAMESPACES))
    else:
        rules.add(REFUSE, "fork vfork")
        rules.add(REFUSE, "clone", argument(0, 0, CLONE_THREAD))
        rules.add(ALLOW, "clone", argument(0, CLONE_THREAD, CLONE_THREAD | CLONE_NAMESPACES))
    if profile.namespaces or profile.landlock >= SIGNALS:
        rules.add(ALLOW, "tkill pidfd_send_signal")
    # Only on itself: even inside a PID namespace, the warden is within reach.
    rules.add(ALLOW, TUNING, argument(0, 0))
    rules.add(ALLOW, "setpriority", argument(0, os.PRIO_PROCESS), argument(1, 0))


def _files(rules: SeccompFilter, profile: ConfinementProfile) -> None:
    # Pretending keeps git, cp and tar working, which all give up when chmod fails.
    rules.add(ALLOW if profile.namespaces else PRETEND, METADATA)
    rules.add(ERRNO | errno.EOPNOTSUPP, "fallocate")  # it could fill a disk between two looks of the warden
    if profile.namespaces or profile.landlock >= TRUNCATION:
        rules.add(ALLOW, "open openat truncate")
        return
    # Old Landlock lets a file that may only be read be emptied, by truncate or by O_TRUNC.
    for name, flags in ("open", 1), ("openat", 2):
        rules.add(ALLOW, name, argument(flags, 0, os.O_TRUNC))
        for mode in os.O_WRONLY, os.O_RDWR:
            rules.add(ALLOW, name, argument(flags, os.O_TRUNC | mode, os.O_TRUNC | os.O_ACCMODE))


def _sockets(rules: SeccompFilter, profile: ConfinementProfile) -> None:
    online = profile.network or profile.namespaces  # a network namespace holds only its own loopback
    for family, allowed in (socket.AF_UNIX, profile.unix_sockets), (socket.AF_INET, online), (socket.AF_INET6, online):
        rules.add(ALLOW if allowed else REFUSE, "socket", argument(0, family))
    # One of a datagram pair could send to any socket that has a path.
    for kind in socket.SOCK_STREAM, socket.SOCK_SEQPACKET, *([socket.SOCK_DGRAM] if profile.unix_sockets else []):
        rules.add(ALLOW, "socketpair", argument(0, socket.AF_UNIX), argument(1, kind, 0xF))


@functools.cache
def denylist(profile: ConfinementProfile) -> bytes:
    """Exceptions to calls that the allowlist admits whole. It names this process, so the worker compiles it."""
    rules = SeccompFilter(ALLOW)
    set_flags, set_attributes = 0x40086602, 0x401C5820  # chattr, which works on a file that is open for reading
    for request in termios.TIOCSTI, set_flags, set_attributes:
        rules.add(REFUSE, "ioctl", argument(1, request))
    if profile.landlock < SIGNALS:
        not_equal = 1
        rules.add(REFUSE, SIGNALLING, ArgumentMatch(0, not_equal, os.getpid(), 0))
        for name, request in (
            ("fcntl", fcntl.F_SETOWN),
            ("fcntl", F_SETOWN_EX),
            ("ioctl", FIOSETOWN),
            ("ioctl", SIOCSPGRP),
        ):
            rules.add(REFUSE, name, argument(1, request))  # SIGIO to a process of the caller's choice
    return rules.compile()


def restrict(profile: ConfinementProfile) -> None:
    for program in [allowlist(profile)] if profile.namespaces else [denylist(profile), allowlist(profile)]:
        instructions = ctypes.create_string_buffer(program)
        prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(program) // 8, ctypes.addressof(instructions)))

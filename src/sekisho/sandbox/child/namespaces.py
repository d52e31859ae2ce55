"""A world of the sandbox's own: its processes, a loopback, and a root that holds only the granted paths."""

import fcntl
import os
import socket
import struct

from .kernel import syscall, write
from .plan import Plan

NEWNS, NEWUTS, NEWIPC, NEWUSER, NEWPID, NEWNET = 0x20000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_BIND, MS_REC, MS_PRIVATE = 2, 4, 8, 0x1000, 0x4000, 0x40000
AT_FDCWD, AT_RECURSIVE, MNT_DETACH = -100, 0x8000, 2

TEMPORARY = ["/tmp", "/dev/shm"]
LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}


def become_init() -> None:
    """Return as process 1 of a new PID namespace. The calling process exits."""
    _own_users_and_processes()
    if os.fork():
        os._exit(0)


def _own_users_and_processes() -> None:
    uid, gid = os.geteuid(), os.getegid()
    syscall("unshare", NEWUSER | NEWPID)
    write("/proc/self/setgroups", "deny")
    write("/proc/self/uid_map", f"{uid} {uid} 1")
    write("/proc/self/gid_map", f"{gid} {gid} 1")


def isolate(plan: Plan, devices: list[str], network: bool) -> None:
    _unshare(network)
    root = os.path.join(plan.scratch, "root")
    _mount_tmpfs(root, 1 << 20)
    for folder in TEMPORARY:
        os.makedirs(root + folder)
        _mount_tmpfs(root + folder, min(plan.memory, plan.disk))
    os.mkdir(root + "/proc")
    _mount_proc(root + "/proc")
    _populate(root, plan, devices)
    os.chdir(root)
    syscall("pivot_root", ".", ".")
    syscall("umount2", ".", MNT_DETACH)


def _populate(root: str, plan: Plan, devices: list[str]) -> None:
    real = {path: os.path.realpath(path) for path in plan.read + devices + plan.write}
    writable = {real[path] for path in plan.write}
    links = LINKS | {path: target for path, target in real.items() if path != target}
    # All that is created is created first, while the new root holds nothing of the host's.
    for path in set(real.values()):
        os.makedirs(root + (path if os.path.isdir(path) else os.path.dirname(path)), exist_ok=True)
    for path in set(real.values()):
        if not os.path.exists(root + path):
            os.close(os.open(root + path, os.O_CREAT))
    for path, target in links.items():
        if not _beneath(path, set(links)):
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            os.symlink(target, root + path)
    bound: set[str] = set()
    for path in sorted(set(real.values())):
        if not _beneath(path, writable if path in writable else bound):
            _bind(path, root + path, writable=path in writable)
            bound.add(path)
    # A mount point cannot be renamed, replaced or removed: that is all that anchoring is.
    for path in sorted(plan.anchored):
        _bind(root + path, root + path, writable=True)
    for path in sorted(plan.read_only):
        _bind(root + path, root + path, writable=False)


def _beneath(path: str, folders: set[str]) -> bool:
    return any(path.startswith(folder + "/") for folder in folders)


def _unshare(network: bool) -> None:
    syscall("unshare", NEWNS | NEWUTS | NEWIPC | (0 if network else NEWNET))
    syscall("mount", None, "/", None, MS_REC | MS_PRIVATE, None)
    if not network:
        set_flags, up = 0x8914, 1
        with socket.socket() as handle:
            fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def _mount_tmpfs(target: str, size: int) -> None:
    syscall("mount", "tmpfs", target, "tmpfs", MS_NOSUID | MS_NODEV, f"size={size},nr_inodes=65536")


def _mount_proc(target: str) -> None:
    syscall("mount", "proc", target, "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, "subset=pid")


def _bind(source: str, target: str, *, writable: bool) -> None:
    syscall("mount", source, target, None, MS_BIND | MS_REC, None)
    if not writable:
        read_only = struct.pack("QQQQ", 1, 0, 0, 0)
        syscall("mount_setattr", AT_FDCWD, target, AT_RECURSIVE, read_only, len(read_only))


def probe() -> str:
    """Why namespaces cannot be used here, or nothing. Hosts forbid different steps, so each is really taken."""
    answer, report = os.pipe()
    if os.fork() == 0:
        try:
            _own_users_and_processes()
            if os.fork() == 0:
                _unshare(network=False)
                _mount_proc("/proc")
                _mount_tmpfs("/dev", 4096)
                _bind("/dev", "/dev", writable=False)
                os.chdir("/dev")
                syscall("pivot_root", ".", ".")
                os.write(report, b"ok")
        except OSError as error:
            os.write(report, str(error).encode())
        finally:
            os._exit(0)
    os.close(report)
    with open(answer, encoding="utf-8") as pipe:
        outcome = pipe.read() or "the probe was killed"
    return "" if outcome == "ok" else outcome

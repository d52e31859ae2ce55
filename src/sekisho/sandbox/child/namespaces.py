"""The sandbox's namespaces: its own processes, a loopback, and a root that holds only the granted paths."""

import contextlib
import fcntl
import os
import socket
import struct

from .kernel import bare_clone, bare_fork, syscall, write
from .plan import TERMINALS, SandboxPlan

NEWNS, NEWUTS, NEWIPC, NEWUSER, NEWPID, NEWNET = 0x20000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_BIND, MS_REC, MS_PRIVATE = 2, 4, 8, 0x1000, 0x4000, 0x40000
AT_FDCWD, AT_RECURSIVE, MNT_DETACH = -100, 0x8000, 2

TEMPORARY = ["/tmp", "/dev/shm"]
ROOT = "/proc/fs"  # where the new root is built: a folder that always exists, and can hide nothing that is granted
IDS = os.geteuid(), os.getegid()  # in a new namespace they cannot be asked for, until they are mapped


def fork_towards_init() -> int:
    """Fork a child that will call `become_init`. Where it can be born as process 1, that saves the cost of a fork."""
    if len(os.listdir("/proc/self/task")) == 1:
        with contextlib.suppress(OSError):  # containers often forbid clone3
            return bare_clone(NEWUSER | NEWPID)
    return bare_fork()


def become_init() -> None:
    """Return as process 1 of a new PID namespace. Unless it is that already, the calling process exits."""
    if os.getpid() == 1:
        _map_ids()
        return
    _own_users_and_processes()
    if bare_fork():
        os._exit(0)


def _own_users_and_processes() -> None:
    syscall("unshare", NEWUSER | NEWPID)
    _map_ids()


def _map_ids() -> None:
    uid, gid = IDS
    write("/proc/self/setgroups", "deny")
    write("/proc/self/uid_map", f"{uid} {uid} 1")
    write("/proc/self/gid_map", f"{gid} {gid} 1")


def isolate(network: bool) -> None:
    syscall("unshare", NEWUTS | NEWIPC | (0 if network else NEWNET))
    if not network:
        set_flags, up = 0x8914, 1
        with socket.socket() as handle:
            fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def enter(plan: SandboxPlan) -> None:
    _begin_root()
    for folder in TEMPORARY:
        _mount_tmpfs(ROOT + folder, min(plan.memory, plan.disk))
    _mount_terminals()
    for kind, path, content in plan.mounts:
        if kind == "folder":
            with contextlib.suppress(FileExistsError):
                os.mkdir(ROOT + path)
        elif kind == "file":
            write(ROOT + path, content, os.O_CREAT)
        elif kind == "link":
            os.symlink(content, ROOT + path)
        elif kind == "memory":
            os.makedirs(ROOT + path, exist_ok=True)
            _mount_tmpfs(ROOT + path, min(plan.memory, plan.disk))
        elif kind == "hide":
            _hide(ROOT + path)
        else:
            _bind(path, ROOT + path, writable=kind == "write")
    os.chdir(ROOT)
    syscall("pivot_root", ".", ".")
    syscall("umount2", ".", MNT_DETACH)


def _begin_root() -> None:
    syscall("unshare", NEWNS)
    syscall("mount", None, "/", None, MS_REC | MS_PRIVATE, None)
    _mount_tmpfs(ROOT, 1 << 20)
    for folder in "/proc", "/dev", *TEMPORARY:
        os.mkdir(ROOT + folder)
    syscall("mount", "proc", ROOT + "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, "subset=pid")


def _mount_terminals() -> None:
    """Pseudo-terminals of its own: none of the host's is among them."""
    os.mkdir(ROOT + TERMINALS)
    write(f"{ROOT}/dev/tty", "", os.O_CREAT)
    with contextlib.suppress(OSError):  # few programs need one, so a host that refuses loses only those
        syscall("mount", "devpts", ROOT + TERMINALS, "devpts", MS_NOSUID | MS_NOEXEC, "ptmxmode=0666,max=32")
        _bind("/dev/tty", f"{ROOT}/dev/tty", writable=True)


def _mount_tmpfs(target: str, size: int) -> None:
    syscall("mount", "tmpfs", target, "tmpfs", MS_NOSUID | MS_NODEV, f"size={size},nr_inodes=65536")


def _bind(source: str, target: str, *, writable: bool) -> None:
    syscall("mount", source, target, None, MS_BIND | MS_REC, None)
    if not writable:
        read_only = struct.pack("QQQQ", 1, 0, 0, 0)
        syscall("mount_setattr", AT_FDCWD, target, AT_RECURSIVE, read_only, len(read_only))


def _hide(target: str) -> None:
    """Cover a path with an empty one that nobody may open, so that a program gets an error and not a wrong answer."""
    cover = f"{ROOT}/dev/.hidden-{'folder' if os.path.isdir(target) else 'file'}"
    with contextlib.suppress(FileExistsError):
        if os.path.isdir(target):
            os.mkdir(cover, 0)
        else:
            os.mknod(cover, 0)
    _bind(cover, target, writable=False)
    # The cover's first name is on a writable mount, where a program could give itself the right to open it.
    _bind(cover, cover, writable=False)


def probe() -> str:
    """Why namespaces cannot be used here, or nothing. Hosts forbid different steps, so each is really taken."""
    answer, report = os.pipe()
    if os.fork() == 0:
        try:
            _own_users_and_processes()
            if os.fork() == 0:
                isolate(network=False)
                _begin_root()
                _bind("/dev", ROOT + "/dev", writable=False)
                os.chdir(ROOT)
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

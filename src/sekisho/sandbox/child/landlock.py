"""The file allowlist."""

import os
import stat
import struct
from collections.abc import Iterable

from .kernel import syscall
from .plan import SIGNALS, TERMINALS, TRUNCATION, UNIX_SOCKETS, ConfinementProfile

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
MAKE_CHAR, MAKE_BLOCK = 1 << 6, 1 << 11
REFER, TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
RIGHTS_BY_ABI = {1: REFER - 1, 2: REFER, TRUNCATION: TRUNCATE, 5: IOCTL_DEV, UNIX_SOCKETS: RESOLVE_UNIX}

READ = EXECUTE | READ_FILE | READ_DIR
# Sockets that the sandbox made itself need no right, so none is given: the host's stay shut in every folder.
WRITE = ~(MAKE_CHAR | MAKE_BLOCK | IOCTL_DEV | RESOLVE_UNIX)
FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV
SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11


def abi() -> int:
    return syscall("landlock_create_ruleset", None, 0, 1)


def restrict(profile: ConfinementProfile, read: Iterable[str], write: Iterable[str]) -> None:
    handled = sum(rights for since, rights in RIGHTS_BY_ABI.items() if profile.landlock >= since)
    scoped = SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if profile.landlock >= SIGNALS else 0
    attributes = struct.pack("QQQ", handled, 0, scoped)
    ruleset = syscall("landlock_create_ruleset", attributes, len(attributes), 0)
    for paths, rights in (read, READ), (write, WRITE):
        for path in paths:
            _allow(ruleset, path, rights & handled)
    if profile.namespaces:  # the worker has left the host's session, so /dev/tty is never the user's terminal
        for path in TERMINALS, "/dev/tty":
            _allow(ruleset, path, (READ_FILE | READ_DIR | WRITE_FILE | TRUNCATE | IOCTL_DEV) & handled)
    syscall("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        rights &= FILE_RIGHTS
    syscall("landlock_add_rule", ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
    os.close(descriptor)

"""The fork server: a warm interpreter that becomes a sandbox for the price of a fork."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import io
import json
import os
import signal
import site
import socket
import sys
import traceback
from typing import Any

from . import landlock, libraries, namespaces, seccomp, warden
from .kernel import PR_SET_CHILD_SUBREAPER, bare_fork, libseccomp, number, prctl
from .plan import ConfinementProfile

DATA_LIBRARIES = """
    numpy numpy.random pandas pandas.io.formats.format pandas.io.formats.string pandas.io.formats.csvs
    matplotlib.pyplot _sekisho.charts PIL.PngImagePlugin openpyxl
"""


def main(descriptor: str, flavour: str, *user_site: str) -> None:
    host = socket.socket(fileno=int(descriptor))
    for folder in user_site:
        site.addsitedir(folder)
    # Wardens come to this process when their parent exits, and are reaped without a wait.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    abilities = probe()
    if abilities["landlock"]:
        prctl(PR_SET_CHILD_SUBREAPER, 1)
    libraries.adapt_on_import()
    if flavour == "data":
        preload()
    gc.collect()
    gc.freeze()  # or each child's collector would touch, and so copy, every page
    sys._clear_type_cache()  # and each entry that a child evicted would write to the page of its name
    _fill_holes()
    host.send(json.dumps(abilities).encode())
    while True:
        request, descriptors, _, _ = socket.recv_fds(host, 1024, 5)
        if not request:
            os._exit(0)
        profile = ConfinementProfile(*json.loads(request))
        try:
            seccomp.allowlist(profile)
            if (namespaces.fork_towards_init() if profile.namespaces else bare_fork()) == 0:
                host.close()
                _become_warden(profile, descriptors)
        except Exception as error:
            _report(error, stderr=descriptors[2])
        for each in descriptors:
            os.close(each)


def _become_warden(profile: ConfinementProfile, descriptors: list[int]) -> None:
    leash, stdout, stderr, *control = descriptors
    try:
        for pipe, stream in (stdout, 1), (stderr, 2):
            os.dup2(pipe, stream)
            os.close(pipe)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        warden.main(profile, socket.socket(fileno=leash), control)
    except BaseException as error:
        _report(error, stderr=2)
    finally:
        os._exit(1)


def _report(error: BaseException, stderr: int) -> None:
    """What a sandbox prints before it is ready, the host shows as the reason why it could not be set up."""
    with contextlib.suppress(OSError):  # the host has let go of it
        os.write(stderr, "".join(traceback.format_exception_only(error)).encode(errors="replace"))


def probe() -> dict[str, int | str]:
    try:
        libseccomp()
    except OSError:
        return _unable("libseccomp is not installed", "Install the package libseccomp2 (or libseccomp).")
    if min(number("landlock_create_ruleset"), number("mount_setattr")) < 0:
        return _unable("libseccomp is too old to know Landlock", "Install libseccomp 2.5.2 or later.")
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        return _unable("/proc does not list a process's children", "Use a kernel built with CONFIG_PROC_CHILDREN.")
    try:
        return {"landlock": landlock.abi(), "no_namespaces": namespaces.probe()}
    except OSError as error:
        remedy = "Use Linux 5.13 or later, with landlock in its lsm= boot option."
        return _unable(f"the kernel offers no Landlock ({error.strerror})", remedy)


def _unable(reason: str, remedy: str) -> dict[str, int | str]:
    return {"landlock": 0, "reason": reason, "remedy": remedy}


def preload() -> None:
    for name in DATA_LIBRARIES.split():
        # One that is absent or broken says so when a program imports it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    with contextlib.suppress(Exception):
        _exercise(sys.modules["pandas"])
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None  # each child has its own


def _exercise(pandas: Any) -> None:
    """pandas loads and caches much on first use. Done here, that is done once and shared."""
    for _ in range(10):  # often enough for the interpreter to specialise the code, which also writes to it
        table = pandas.read_csv(io.StringIO("kind,size,price\na,1,0.5\nb,2,1.5\n"))
        table = pandas.DataFrame(table.to_dict("list"))
        str((table, table["size"].sum(), table.groupby("kind")["price"].mean(), table[table["size"] > 1]))


def _fill_holes() -> None:
    """Use up the free blocks scattered over the heap. Each that a child allocated would cost it a copy of a page."""
    allocate = ctypes.pythonapi.PyObject_Malloc
    allocate.restype, allocate.argtypes = ctypes.c_size_t, [ctypes.c_size_t]
    for size in 4096, 528, *range(512, 0, -16):
        previous = run = 0
        for _ in range(100_000):
            address = allocate(size)
            previous, run = address, run + size if 0 < address - previous <= 2 * size + 64 else 0
            if run >= 64_000:  # side by side for so long, they come from fresh pages
                break

"""A container image made of this machine's own programs, in a store of its own. No registry or daemon is asked."""

import atexit
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from sekisho import forks

NAME = "localhost/sekisho-test"
PYTHON = "/usr/bin/python3"
PROGRAMS = "sh bash cat chmod cp env git grep head ln ls mkdir mv nohup rm seq setsid sleep tail touch true"


@functools.cache
def client():
    """The command for `SEKISHO_CONTAINER_CLIENT`, once the image is there. None if podman cannot be used."""
    if not (shutil.which("podman") and shutil.which("runc") and os.path.exists(PYTHON) and os.getuid() == 0):
        return None
    store = tempfile.mkdtemp(prefix="podman-", dir="/tmp")
    options = f"--root {store}/root --runroot {store}/run --tmpdir {store}/tmp --runtime runc --cgroup-manager cgroupfs"
    command = ["podman", *options.split(), "--events-backend", "none"]
    if subprocess.run([*command, "--storage-driver", "overlay", "info"], capture_output=True).returncode:
        shutil.rmtree(f"{store}/root", ignore_errors=True)
        command += ["--storage-driver", "vfs"]  # which copies the image for every container
    else:
        command += ["--storage-driver", "overlay"]
    atexit.register(forks.in_this_process(lambda: _remove(command, store)))
    settings = ["--change", "ENV PATH=/usr/bin", "--change", "ENV FROM_THE_IMAGE=yes"]
    with subprocess.Popen([*command, "import", "-q", *settings, "-", NAME], stdin=-1, stdout=subprocess.DEVNULL) as job:
        _write_root(job.stdin)
    assert job.returncode == 0
    return shlex.join(command)


def containers():
    return set(subprocess.check_output([*shlex.split(client()), "ps", "--all", "--quiet"], text=True).split())


def _write_root(stream):
    library = subprocess.check_output([PYTHON, "-Ic", "import os; print(os.path.dirname(os.__file__))"], text=True)
    library = library.strip()
    programs = {name: shutil.which(name, path=os.defpath) for name in PROGRAMS.split()} | {"python3": PYTHON}
    programs["deno"] = shutil.which("deno", path=os.path.dirname(sys.executable))
    programs = {f"/usr/bin/{name}": path for name, path in programs.items() if path}
    linked = subprocess.run(["ldd", *programs.values(), *Path(library).glob("lib-dynload/*")], capture_output=True)
    libraries = {path: path for path in re.findall(r"(/\S+) \(0x", linked.stdout.decode())}
    unwanted = re.compile(r"/(test|config-[^/]*|idlelib|lib2to3|ensurepip|sitecustomize.py)$")
    with tarfile.open(fileobj=stream, mode="w|", dereference=True) as root:
        for name, path in (programs | libraries | {library: library, "/bin/sh": "/bin/sh"}).items():
            root.add(path, name, filter=lambda entry: None if unwanted.search(entry.name) else entry)


def _remove(command, store):
    subprocess.run([*command, "rm", "--all", "--force", "--time", "0"], capture_output=True)
    shutil.rmtree(store, ignore_errors=True)

"""Root escapes some limits and an ordinary user lacks some rights, so under root the guards are tested as both."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

import sekisho

NOBODY = 65534
MODULES = ["tests/sandbox/test_guards.py", "tests/sandbox/test_repositories.py"]
SAME_FOR_ALL_USERS = "abi5 or False or unconfined or no_key"


def copy_python(home):
    """This interpreter may lie where only root can go, as pyenv's do. Its packages are linked, being large."""
    name = "python{}.{}".format(*sys.version_info)
    unwanted = shutil.ignore_patterns("test", "*-packages", "config-*", "idlelib", "*.opt-?.pyc")
    shutil.copytree(sysconfig.get_path("stdlib"), home / "lib" / name, ignore=unwanted)
    for library in Path(sys.base_prefix, "lib").glob(f"lib{name}.so*"):
        shutil.copy(library, home / "lib")
    (home / "bin").mkdir()
    shutil.copy(sys.executable, home / "bin/python")
    (home / "pyvenv.cfg").write_text(f"home = {home / 'bin'}\n")
    (home / "lib" / name / "site-packages").symlink_to(Path(pytest.__file__).parents[1])
    if (deno := Path(sys.executable).with_name("deno")).exists():
        (home / "bin/deno").symlink_to(deno)
    return home / "bin/python"


@pytest.mark.skipif(os.getuid() != 0, reason="These tests are already running as an ordinary user.")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("tiers", ["native", "portable"])
def test_the_guards_hold_for_an_ordinary_user(tiers):
    if tiers == "portable":
        pytest.importorskip("eryx")
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        shutil.copytree(Path(sekisho.__file__).parent, home / "sekisho")
        shutil.copytree(Path(__file__).parents[1], home / "tests")
        python = copy_python(home / "python")
        os.chown(home, NOBODY, NOBODY)

        def run(*arguments):
            environment = {"HOME": folder, "PATH": os.defpath, "LD_LIBRARY_PATH": f"{folder}/python/lib"}
            user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            return subprocess.run([python, *arguments], cwd=home, env=environment, capture_output=True, **user)

        if (probe := run("-c", "import pytest")).returncode:
            pytest.skip(f"An ordinary user cannot reach this environment's packages: {probe.stderr[-200:]}")
        chosen = "portable" if tiers == "portable" else f"not (portable or {SAME_FOR_ALL_USERS})"
        done = run("-m", "pytest", "-q", "-rs", "-k", chosen, *MODULES)
    print(report := (done.stdout + done.stderr).decode()[-5000:])
    assert done.returncode == 0 and " passed" in report

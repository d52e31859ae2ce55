"""Where a Python keeps its files. It is run as a script too, by interpreters that may turn out to be too old."""

import json
import os
import site
import sys
import sysconfig


def describe() -> "dict[str, object]":
    paths = [os.path.join(each, name) for each in (sys.prefix, sys.base_prefix) for name in ("bin", "lib", "lib64")]
    paths += [os.path.join(sys.prefix, "pyvenv.cfg"), sys.executable, sysconfig.get_path("stdlib")]
    paths += [os.path.dirname(getattr(sys, "_base_executable", sys.executable))]
    if os.path.isdir(os.path.join(sys.prefix, "conda-meta")):  # its libraries keep their data apart
        paths += [os.path.join(sys.prefix, name) for name in ("share", "ssl", "fonts")]
    user_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return {
        "executable": sys.executable,
        "version": sys.version_info[:3],
        "venv": sys.prefix if sys.prefix != sys.base_prefix else "",
        "sites": site.getsitepackages() + user_site,
        "user_site": user_site,
        "paths": paths,
    }


if __name__ == "__main__":
    print("\n" + json.dumps(describe()))  # on a line of its own, whatever a sitecustomize printed

"""Settings that suit a library to the sandbox, made when it is imported and at no cost to programs that do without."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def _pandas(pandas: ModuleType) -> None:
    """It fits tables to a terminal of 80 characters, and a model would reason from the columns that were left."""
    pandas.set_option("display.max_columns", None, "display.expand_frame_repr", False)


def _polars(polars: ModuleType) -> None:
    polars.Config.set_tbl_cols(-1).set_tbl_width_chars(10_000)


def _matplotlib(matplotlib: ModuleType) -> None:
    """Not by MPLBACKEND, which would pass to other interpreters, and they cannot import this backend."""
    if "MPLBACKEND" not in os.environ:
        matplotlib.rcParams["backend"] = f"module://{__package__}.charts"


def _own(name: str) -> Callable[[ModuleType], None]:
    return lambda library: importlib.import_module(f".{name}", __package__).adapt(library)


ADAPTERS = {
    "pandas": _pandas,
    "polars": _polars,
    "matplotlib": _matplotlib,
    "matplotlib.text": _own("fonts"),
    "multiprocessing.spawn": _own("spawning"),
}


class AdaptingFinder:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in ADAPTERS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):  # which serves this module alone
            vars(spec.loader)["exec_module"] = functools.partial(_load, spec.loader.exec_module)
        return spec


def _load(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    execute(module)
    try:
        ADAPTERS[module.__name__](module)
    except Exception as error:  # another version, or the program's own module of that name: the import must stand
        print(f"{module.__name__} keeps its usual settings: {error!r}", file=sys.stderr)


@functools.cache
def adapt_on_import() -> None:
    sys.meta_path.insert(0, AdaptingFinder())

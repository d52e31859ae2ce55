"""A matplotlib backend whose screen is the workspace: a figure that is shown, or left open, becomes a PNG file."""

import functools
import itertools
import os
import weakref
from typing import Any

from matplotlib._pylab_helpers import Gcf
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

FigureCanvas = FigureCanvasAgg

_saved: weakref.WeakSet[Figure] = weakref.WeakSet()
_savefig = Figure.savefig


@functools.wraps(_savefig)
def _remember(figure: Figure, fname: Any, **options: Any) -> None:
    _savefig(figure, fname, **options)
    if isinstance(fname, (str, os.PathLike)) and os.path.abspath(fname).startswith(os.environ["PWD"] + os.sep):
        _saved.add(figure)  # it comes back under the program's own name, so not a second time


Figure.savefig = _remember  # type: ignore[assignment]


def show(*_: object, **__: object) -> None:
    figures = [manager.canvas.figure for manager in Gcf.get_all_fig_managers()]
    Gcf.destroy_all()
    names = (os.path.join(os.environ["PWD"], f"figure-{number}.png") for number in itertools.count(1))
    for figure in figures:
        if figure.axes and figure not in _saved:
            _savefig(figure, next(name for name in names if not os.path.lexists(name)), bbox_inches="tight")

"""`Problem.spy` and `Result.plot`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from nlpbridge.diagnostics.summary import headline
from nlpbridge.errors import HessianUnavailableError
from nlpbridge.modeling.layout import Layout
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Evaluator, Structure, Vector, both_triangles

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INK = "#1f5fa8"
_MOST_CELLS = 300  # along an axis: fewer than its pixels, so that no entry is lost when the image is drawn
_LEAST_LABEL_GAP = 0.04
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # the user's names are not formulas


def _panels(count: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Pictures need matplotlib: pip install matplotlib") from error
    figure, axes = pyplot.subplots(1, count, figsize=(size[0] * count, size[1]), squeeze=False, layout="constrained")
    return figure, list(axes[0])


def spy(evaluator: Evaluator, variables: Layout, rows: Layout) -> Figure:
    """The patterns of the Jacobian, if there are constraints, and of the Lagrangian Hessian."""
    figure, panels = _panels(2 if rows.size else 1, (5.5, 5.0))
    if rows.size:
        _pattern(panels[0], "Jacobian", evaluator.jacobianstructure(), rows, variables)
    try:
        full, _ = both_triangles(evaluator.hessianstructure())
    except HessianUnavailableError:
        panels[-1].text(0.5, 0.5, "No exact Hessian is available", ha="center", transform=panels[-1].transAxes)
        panels[-1].set_axis_off()
        return figure
    _pattern(panels[-1], "Lagrangian Hessian", full, variables, variables)
    return figure


def _pattern(axes: Axes, title: str, structure: Structure, down: Layout, across: Layout) -> None:
    from matplotlib.colors import ListedColormap

    height, width = min(down.size, _MOST_CELLS), min(across.size, _MOST_CELLS)
    rows, columns = (index.astype(np.int64) for index in structure)
    image = np.zeros((height, width), dtype=bool)
    image[rows * height // down.size, columns * width // across.size] = True
    colours, extent = ListedColormap(["none", _INK]), (0, across.size, down.size, 0)
    axes.imshow(image, cmap=colours, vmin=0, vmax=1, extent=extent, aspect="auto", interpolation="nearest")
    share = 100 * rows.size / (down.size * across.size)
    axes.set_title(f"{title}\n{down.size:,} × {across.size:,}, {rows.size:,} entries ({share:.3g}%)")
    for layout, axis, rule, rotation in ((across, axes.xaxis, axes.axvline, 90), (down, axes.yaxis, axes.axhline, 0)):
        labels = _labels(layout)
        axis.set_ticks(list(labels), list(labels.values()), rotation=rotation if len(labels) > 5 else 0, **_PLAIN)
        for edge in sorted({block.start * 100 // layout.size: block.start for block in layout}.values()):
            rule(edge, color="0.7", linewidth=0.6, zorder=-1)
    axes.tick_params(length=0)
    # The frame stands off, or it would hide a dense first or last row or column.
    axes.set_xlim(-0.01 * across.size, 1.01 * across.size)
    axes.set_ylim(1.01 * down.size, -0.01 * down.size)


def _labels(layout: Layout) -> dict[float, str]:
    """Each block's name at its middle, the larger blocks first where names would overlap."""
    labels: dict[float, str] = {}
    for block in sorted(layout, key=lambda block: block.start - block.stop):
        middle = (block.start + block.stop) / 2
        if block.stop > block.start and all(abs(middle - other) > _LEAST_LABEL_GAP * layout.size for other in labels):
            labels[middle] = block.name
    return dict(sorted(labels.items()))


def plot(solution: Solution) -> Figure:
    """The objective by iteration, beside the violation and the solver's other errors."""
    from matplotlib.ticker import MaxNLocator

    history = solution.outcome.history
    errors = {name: history[name] for name in ("violation", "dual_infeasibility") if np.any(history.get(name, 0) > 0)}
    figure, panels = _panels(2 if errors else 1, (5.0, 3.8))
    figure.suptitle(headline(solution), **_PLAIN)
    fun = history["fun"]
    marker = "." if fun.size <= 100 else ""
    panels[0].plot(fun, marker=marker, color=_INK)
    panels[0].set(ylabel="objective", yscale="log" if _spans_decades(fun) else "linear")
    for name, values in errors.items():
        panels[1].semilogy(np.where(values > 0, values, math.nan), marker=marker, label=name.replace("_", " "))
    if errors:
        panels[1].set_ylabel("error (gaps are exact zeros)" if any(0 in v for v in errors.values()) else "error")
        panels[1].sharex(panels[0])
        panels[1].legend()
    for axes in panels:
        axes.set_xlabel("iteration")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    return figure


def _spans_decades(values: Vector) -> bool:
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() > 0 and finite.max() > 1e3 * finite.min())

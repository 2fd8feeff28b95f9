"""`Interpolant`: a table on a grid, as a function that PyTorch can differentiate and a Problem can compile.

It is a tensor-product B-spline. In each cell of a grid only `degree + 1` basis functions are not zero, and each is a
polynomial there. So a call finds the cell, evaluates those polynomials, and weights their coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from numbers import Real
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nlpbridge.errors import ModelError, counted, suggestion
from nlpbridge.pytorch.masked_arrays import has_masked_entries
from nlpbridge.pytorch.seamless import SEAMLESS

DEGREES = {"cubic": 3, "linear": 1}
MOST_GRIDS = 4  # a cubic call reads 4 ** grids coefficients


class Interpolant(nn.Module):
    """A table's values between its grid points. Call it with a tensor for each grid; they broadcast.

    Beyond a grid it continues along the edge's slope. The result has the arguments' shape, followed by any further
    dimensions of `values`, and their floating-point dtype. It is differentiable in the arguments, not in the table.

    Args:
        points: Increasing 1-D grids, evenly spaced or not: up to four, for the first dimensions of `values`.
        values: The table.
        method: "cubic" is the not-a-knot spline, which has continuous second derivatives; "linear" is multilinear.
    """

    coefficients: Tensor

    def __init__(self, points: Sequence[Any], values: Any, method: str = "cubic") -> None:
        from scipy.interpolate import make_interp_spline  # slow to load

        super().__init__()
        if not isinstance(method, str) or method not in DEGREES:
            raise ModelError(f"method must be 'cubic' or 'linear', not {method!r}.{suggestion(method, DEGREES)}")
        grids, table = _read_grids(points), _read_array(values, "values")
        lengths = tuple(map(len, grids))
        if table.shape[: len(grids)] != lengths or not table.size:
            raise ModelError(f"values has shape {table.shape}, which must begin with the grids' lengths, {lengths}.")
        self.method, self._shape = method, table.shape
        self.axes = nn.ModuleList()
        for axis, grid in enumerate(grids):
            spline = make_interp_spline(grid, table, k=min(DEGREES[method], len(grid) - 1), axis=axis)
            table = np.moveaxis(spline.c, 0, axis)
            self.axes.append(Axis(grid, spline.t, spline.k, stride=math.prod(lengths[axis + 1 :])))
        self.register_buffer("coefficients", torch.tensor(table.reshape(math.prod(lengths), -1)))
        self.to(values.device if isinstance(values, Tensor) else torch.get_default_device())

    def forward(self, *coordinates: Any) -> Tensor:
        """The interpolated values."""
        given = self._read_coordinates(coordinates)
        shape = given[0].shape
        flat = [x.reshape(-1).to(self.coefficients.dtype) for x in given]
        is_curve = self.method == "linear" and len(flat) == self.coefficients.shape[1] == 1
        result = self._along_lines(flat[0]) if is_curve else self._by_basis_functions(flat)
        dtypes = [x.dtype for x in coordinates if isinstance(x, Tensor) and x.is_floating_point()]
        result = result.reshape((*shape, *self._shape[len(flat) :]))
        return result.to(reduce(torch.promote_types, dtypes)) if dtypes else result

    def _by_basis_functions(self, coordinates: Sequence[Tensor]) -> Tensor:
        cells = [axis(x) for axis, x in zip(self.axes, coordinates, strict=True)]
        rows = reduce(lambda rows, own: (rows[:, :, None] + own[:, None]).flatten(1), [own for own, _ in cells])
        result = self.coefficients[rows]
        for _, weights in cells:
            result = (result.unflatten(1, (weights.shape[1], -1)) * weights[:, :, None, None]).sum(1)
        return result

    def _along_lines(self, x: Tensor) -> Tensor:
        """For one grid and one column. In this form the compiler can see the lines, and lift a convex table's kinks."""
        axis, values = cast(Axis, self.axes[0]), self.coefficients[:, 0]
        slopes = values.diff() / axis.origins[1:].diff()
        values, slopes = torch.cat([values[:1], values]), torch.cat([slopes[:1], slopes, slopes[-1:]])
        cell = torch.searchsorted(axis.edges, x.contiguous(), side=SEAMLESS)
        return values[cell] + slopes[cell] * (x - axis.origins[cell])

    def _read_coordinates(self, coordinates: Sequence[Any]) -> Sequence[Tensor]:
        if len(coordinates) != len(self.axes):
            raise ModelError(
                f"This Interpolant has {counted(len(self.axes), 'grid')}, so it takes as many arguments; got "
                f"{len(coordinates)}. For points in the last dimension of one tensor, pass *tensor.unbind(-1)."
            )
        for x in coordinates:
            if not isinstance(x, Tensor | Real) or (isinstance(x, Tensor) and x.is_complex()):
                kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
                raise ModelError(f"An Interpolant takes real tensors or numbers, not {kind}.")
        given = [x if isinstance(x, Tensor) else self.coefficients.new_full((), float(x)) for x in coordinates]
        return torch.broadcast_tensors(*given)

    def extra_repr(self) -> str:
        return f"shape={self._shape}, method={self.method!r}"


class Axis(nn.Module):
    """One grid's cells, with one more beyond each end, in which the polynomials are straight lines."""

    edges: Tensor  # between the cells
    origins: Tensor  # per cell, the point that its polynomials are expanded about
    polynomials: Tensor  # per cell, power and basis function
    rows: Tensor  # per cell and basis function, its share of a coefficient's position in the flat table

    def __init__(self, grid: NDArray[np.float64], knots: NDArray[np.float64], degree: int, stride: int) -> None:
        from scipy.interpolate import BSpline

        super().__init__()
        order, origins = degree + 1, np.concatenate([grid[:1], grid])
        # Basis functions `order` apart never overlap, so `order` splines hold them all, with j in j % order.
        splines = BSpline(knots, np.eye(order)[np.arange(len(grid)) % order], degree)
        polynomials = np.stack([splines(origins, power) / math.factorial(power) for power in range(order)], 1)
        polynomials[[0, -1], 2:] = 0
        first = np.minimum(np.searchsorted(knots, origins, side="right"), len(grid))[:, None] - order
        # The last point belongs to the cell before it.
        edges = np.append(grid[:-1], np.nextafter(grid[-1], np.inf))
        rows = stride * (first + (np.arange(order) - first) % order)
        for name, array in {"edges": edges, "origins": origins, "polynomials": polynomials, "rows": rows}.items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For each entry of the vector `x`, the `rows` and the values of the basis functions that are not zero."""
        cell = torch.searchsorted(self.edges, x.contiguous(), side=SEAMLESS)
        offset, powers = (x - self.origins[cell])[:, None], self.polynomials[cell].unbind(1)
        return self.rows[cell], reduce(lambda total, factor: total * offset + factor, reversed(powers))


def _read_grids(points: Any) -> list[NDArray[np.float64]]:
    if not isinstance(points, list | tuple) or not 1 <= len(points) <= MOST_GRIDS or isinstance(points[0], Real):
        raise ModelError(f"points must be a list of 1 to {MOST_GRIDS} grids. For a single grid, pass [grid].")
    grids = [_read_array(grid, f"points[{k}]") for k, grid in enumerate(points)]
    for k, grid in enumerate(grids):
        if grid.ndim != 1 or len(grid) < 2:
            raise ModelError(f"points[{k}] must be a 1-D grid of at least two points; it has shape {grid.shape}.")
        if (at := np.flatnonzero(np.diff(grid) <= 0)).size:
            raise ModelError(f"points[{k}] must increase, but {grid[at[0]]:g} is followed by {grid[at[0] + 1]:g}.")
    return grids


def _read_array(value: Any, name: str) -> NDArray[np.float64]:
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise ModelError(f"{name} requires a gradient, but an Interpolant's table is constant. Detach it.")
        value = (value.cpu().double() if value.is_floating_point() else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except (ValueError, RuntimeError):  # ragged, or tensors that require a gradient
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ModelError(f"{name} must be a tensor or an array of real, constant numbers.")
    if has_masked_entries(value) or not np.isfinite(array).all():
        raise ModelError(f"{name} has entries that are missing or not finite. Fill them in first.")
    return array.astype(np.float64)

"""A sparse matrix from few backward passes, by row compression (Curtis, Powell and Reid).

Rows that share no column can be added up without mixing their entries, so one vjp gives them all:

    a b . .   colour 0
    c d . .   colour 1      weights (1, 0, 1, 0) give a b e f
    . . e f   colour 0      weights (0, 1, 0, 1) give c d g h
    . . g h   colour 1

The colouring is a cheap one. It splits the pattern into connected components, and numbers the rows within each.
That is optimal for independent dense blocks, such as a network on a batch gives.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from nlpbridge.nlp import Indices
from nlpbridge.pytorch.autograd_products import Linearization


class Colouring:
    """The rows of a pattern, coloured. `passes` is the number of colours, each of which costs one backward pass."""

    def __init__(self, rows: Indices, cols: Indices, height: int, symmetric: bool, device: torch.device) -> None:
        """For a symmetric matrix, the entries are one triangle."""
        vertices = height if symmetric else height + int(cols.max(initial=0)) + 1
        edges = rows, cols if symmetric else height + cols
        adjacency = sp.coo_array((np.ones(len(rows), bool), edges), (vertices, vertices))
        filled = np.flatnonzero(np.bincount(rows, minlength=height))
        components = connected_components(adjacency, directed=False)[1][filled]
        order = np.argsort(components, kind="stable")
        colours = np.full(height, -1)  # an empty row is in no pass
        colours[filled[order]] = np.arange(len(order)) - np.searchsorted(components[order], components[order])
        self.passes = int(colours.max(initial=-1)) + 1
        # With the entries sorted by colour, a batch of passes fills one span of them.
        by_colour = np.argsort(colours[rows], kind="stable")
        entry_colours = colours[rows][by_colour]
        self._starts = np.searchsorted(entry_colours, np.arange(self.passes + 1))
        arrays = colours, by_colour, entry_colours, cols[by_colour].astype(np.int64)
        self._colours, self._places, self._entry_colours, self._cols = (torch.from_numpy(a).to(device) for a in arrays)

    def values_of_one_pass(self, vjp: Callable[[Tensor], Tensor]) -> Tensor:
        """Like `values`, if there is one colour. The entries are then in their order already."""
        return vjp((self._colours == 0).to(torch.float64)).index_select(0, self._cols)

    def values(self, linearization: Linearization) -> Tensor:
        """The entries of its Jacobian, in the order of the pattern."""
        found = linearization.output.new_empty(len(self._places))
        for first in range(0, self.passes, linearization.batch_size):
            stop = min(first + linearization.batch_size, self.passes)
            seeds = self._colours == torch.arange(first, stop, device=found.device)[:, None]
            compressed = linearization.batched_vjp(seeds.to(found.dtype))
            span = slice(self._starts[first], self._starts[stop])
            found[self._places[span]] = compressed[self._entry_colours[span] - first, self._cols[span]]
        return found
